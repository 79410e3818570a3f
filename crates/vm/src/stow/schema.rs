//! The codes and the field orders of the format. Files depend on them for ever: add at the end, and change nothing.
//!
//! Fields after a semicolon came later. A file may lack them, and they then have their defaults.

use std::collections::BTreeMap;
use std::sync::Arc;

use tenstow_core::primitive::*;
use tenstow_core::{DType, DeviceId, Encoding, Layout, Metadata, Result, Scalar, Scope, Source, Weight};
use tenstow_ir::bytecode::*;
use tenstow_ir::dim::{Real, SymbolId};
use tenstow_ir::expr::{Entry, Expr, Function};

use super::wire::{Wire, choices, read_fields, records, through, write_fields};

/// One variant in a file, without the bytes of its weights.
pub(super) type StoredProgram = Executable<StoredWeight>;

/// A weight as a file describes it.
#[derive(Clone)]
pub(super) struct StoredWeight {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub packing: Packing,
    /// Where the weight's bytes lie, from the start of all the weights.
    pub offset: u64,
}

impl StoredWeight {
    /// A weight of this type and packing that is a view of `source`.
    pub fn with_source(&self, source: Arc<dyn Source>, layout: Layout) -> Weight {
        Weight { source, dtype: self.dtype, layout, packing: self.packing }
    }
}

const DTYPES: [DType; 13] = {
    use DType::*;
    [F16, BF16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64, Bool]
};

through! {
    DType as usize: |dtype| DTYPES.iter().position(|known| known == dtype).expect("each type has a code"), |code| DTYPES.get(code).copied();
    Expr as u32: |expr| expr.raw(), |index| Some(Expr::from_raw(index));
    Route as (PlaceId, PlaceId): |route| (route.from, route.to), |ends| Some(Route { from: ends.0, to: ends.1 });
    RandomStream as Option<u64>: |stream| stream.seed, |seed| Some(RandomStream::new(seed));
    BTreeMap<String, String> as Vec<(String, String)>: |map| map.clone().into_iter().collect(), |pairs| Some(pairs.into_iter().collect());
}

/// Encodes typed indices as their numbers.
macro_rules! indices {
    ($($name:ident),*) => { through! { $($name as usize: |id| id.index(), |index| Some($name::new(index));)* } };
}
indices!(DeviceId, SymbolId, StorageRegister, TensorRegister, InputId, OutputId, WeightId, InstructionId);

/// Encodes `Metadata` as a record. It is non-exhaustive, so this crate cannot build it from a literal.
macro_rules! metadata_record {
    ($($field:ident),* $(; $($optional:ident),*)?) => {
        impl Wire for Metadata {
            fn write(&self, bytes: &mut Vec<u8>) {
                let Self { $($field,)* $($($optional,)*)? .. } = self;
                write_fields!(bytes: $($field)* $($($optional)*)?);
            }

            fn read(bytes: &mut &[u8]) -> Result<Self> {
                read_fields!(bytes, Metadata: $($field)* ; $($($optional)*)?);
                let mut metadata = Self::default();
                $(metadata.$field = $field;)*
                $($(metadata.$optional = $optional;)*)?
                Ok(metadata)
            }
        }
    };
}
metadata_record! {
    producer_name, producer_version, domain, version, description, graph_name, graph_description, properties
}

records! {
    StoredProgram {
        device_count, host, storage_registers, symbols, inputs, frozen_inputs, outputs, kv_caches, expressions, weights,
        code, fallbacks; metadata, reads_exactly, data_sizes, variance, strings
    }
    StoredWeight { dtype, shape, packing, offset }
    InputSpec { name, dtype, axes }
    OutputSpec { name, dtype, shape; labels, encoding }
    Variance { inputs, outputs, guard }
    Declaration { name, dtype, shape, labels, has_default }
    Strings { table, inputs }
    KvCacheSpec { input, output, axis }
    HostFallback { node, device, reason }
    DataSize { name, node, symbol, kind, bound }
    PlaceId { device, scope }
    ReturnValue { storage, sizes, rank }

    Program { steps }
    Step { op, dtype }
    Epilogue { bias, residual, activation }
    Window { axes }
    WindowAxis { size, stride, dilation }
    Normalization { epsilon, center, scale, shift }
    Masking { before, after, flags, offsets, lengths, fill, replaces }
    BlockQuant { bits, rows; int8_lhs }
    IntegerGemm { window, scales, epilogue; output, residual }
    Quantization { scale, zero }
    Requantization { input, output }
    Recurrence { cell, backwards, functions, clip, lengths }
}

choices! {
    #[non_exhaustive]
    Encoding { 0 Strings, 1 IntegerMaps(keys), 2 StringMaps(keys), 3 Sequence(sizes) }
    Axis { 0 Fixed(size), 1 Dynamic { symbol, label } }
    Scope { 0 Global, 1 Pinned, 2 Texture, 3 TextureNhwc, 4 TextureWeight }
    DataSizeKind { 0 Integer, 1 Real, 2 Flag, 3 Count, 4 Iterations, 5 Trips }
    Lhs { 0 Exact, 1 Half }
    Packing { 0 Strided, 1 Panels { width, batch_axes; interleaved } }
    Entry { 0 Fixed(value), 1 Symbol(symbol), 2 Apply(function, a, b) }
    Function { 0 Add, 1 Mul, 2 FloorDiv, 3 Min, 4 Max, 5 Broadcast, 6 Real(function) }
    Real {
        0 FromInteger, 1 ToInteger, 2 Single, 3 Floor, 4 Ceil, 5 Sqrt, 6 Add, 7 Sub, 8 Mul, 9 Div, 10 Pow, 11 Min, 12 Max,
    }
    Instruction {
        0 LoadInput { to, input, place },
        1 LoadConst { to, weight, place },
        2 Check { zero, node, message, values },
        3 AllocStorage { to, dtype, shape, place },
        4 AllocTensor { to, storage, shape, strides, offset },
        5 Launch { primitive, inputs, output, dims, node, blame; more_outputs },
        6 DeviceCopy { from, to, route, node },
        7 Kill(storage),
        8 Move { from, to },
        9 Append { from, to, expected, node },
        10 ReadDims { from, first_symbol },
        11 SetDims(values),
        12 If { condition, otherwise },
        13 Goto(target),
        14 EndRegion,
        15 Ret(outputs),
    }

    Primitive {
        0 Map(program),
        1 Copy,
        2 Dims,
        3 Iota,
        4 Random(stream),
        5 Reduce { op, axes },
        6 Cumulative { op, exclusive },
        7 Sort { descending },
        8 Gather { batch_axes },
        9 Scatter { batch_axes, combine },
        10 Blend { ; largest },
        11 MatMul(epilogue; lhs),
        12 BlockQuantMatMul(blocks, epilogue),
        13 IntegerGemm(settings),
        14 Conv(window, epilogue; lhs),
        15 DepthwiseConv(window, epilogue; quantized),
        16 Pool(window, pooling; quantized),
        17 Softmax { log },
        18 Normalize(settings),
        19 Attention { scale, zero_nan_rows; softcap, masking, allows_bf16 },
        20 Host(routine),
        21 KvAppend,
        22 Recurrent(recurrence),
    }
    Op { 0 Input(input), 1 Constant(value), 2 Cast(a), 3 Unary(op, a), 4 Binary(op, a, b), 5 Select(condition, a, b) }
    Scalar { 0 Float(value), 1 Int(value) }
    Unary {
        0 Neg, 1 Abs, 2 Sign, 3 Not, 4 Floor, 5 Ceil, 6 Round, 7 Sqrt, 8 Exp, 9 Log, 10 Expm1, 11 Log1p, 12 Sin, 13 Cos,
        14 Tan, 15 Asin, 16 Acos, 17 Atan, 18 Sinh, 19 Cosh, 20 Tanh, 21 Asinh, 22 Acosh, 23 Atanh, 24 Erf, 25 Sigmoid,
        26 Softplus, 27 Gelu, 28 GeluTanh, 29 Silu, 30 HardSwish,
    }
    Binary {
        0 Add, 1 Sub, 2 Mul, 3 Div, 4 Rem, 5 Mod, 6 Pow, 7 Min, 8 Max, 9 LogAddExp, 10 And, 11 Or, 12 Xor, 13 ShiftLeft,
        14 ShiftRight, 15 Equal, 16 Less, 17 LessOrEqual,
    }
    Reduction { 0 Sum, 1 Mean, 2 Product, 3 Max, 4 Min, 5 LogSumExp, 6 ArgMax, 7 ArgMin, 8 L1Norm, 9 L2Norm, 10 SumOfSquares }
    Activation { 0 Clamp(low, high), 1 Unary(op) }
    Pooling { 0 Max, 1 Mean, 2 MeanWithPadding }
    RecurrentCell { 0 Rnn, 1 Gru { resets_last }, 2 Lstm { peepholes, coupled } }
    GateFunction { 0 Sigmoid, 1 Tanh, 2 Relu, 3 HardSigmoid { slope, offset } }
    Routine {
        0 Reinterpret, 1 Determinant, 2 Fourier, 3 SuppressOverlaps, 4 LinearAttention, 5 Dequantize(format),
        6 Trees(op), 7 CouplePairs,
    }
    GgufFormat {
        0 Q1_0, 1 Q2_0, 2 Q4_0, 3 Q4_1, 4 Q5_0, 5 Q5_1, 6 Q8_0, 7 Q8_1, 8 Q2_K, 9 Q3_K, 10 Q4_K, 11 Q5_K,
        12 Q6_K, 13 Q8_K, 14 IQ4_NL, 15 IQ4_XS, 16 TQ1_0, 17 TQ2_0, 18 MXFP4, 19 NVFP4,
    }
}
