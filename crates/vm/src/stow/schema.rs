//! The codes and the field orders of the format. Files depend on them for ever: add at the end, and change nothing.

use std::collections::BTreeMap;

use tenstow_core::primitive::*;
use tenstow_core::{DType, Metadata, Packing, Result, Scalar, Scope};

use super::wire::{Wire, choices, records, through};
use tenstow_ir::Expr;
use tenstow_ir::bytecode::*;
use tenstow_ir::dim::Real;
use tenstow_ir::expr::{Entry, Function};

/// All of a file but the bytes of its weights.
pub(super) struct Description {
    /// How many roles its places have.
    pub devices: usize,
    /// The role of the host.
    pub host: usize,
    pub storage_registers: usize,
    pub symbols: usize,
    pub inputs: Vec<InputSpec>,
    pub frozen_inputs: Vec<String>,
    pub outputs: Vec<OutputSpec>,
    pub caches: Vec<Cache>,
    pub expressions: Vec<Entry>,
    pub weights: Vec<StoredWeight>,
    pub code: Vec<Instruction>,
    pub declined: Vec<Declined>,
    pub metadata: Metadata,
    pub reads_exactly: bool,
}

pub(super) struct StoredWeight {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub packing: Packing,
    /// From the start of the weights.
    pub offset: u64,
}

const DTYPES: [DType; 13] = {
    use DType::*;
    [F16, BF16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64, Bool]
};

through! {
    DType as usize: |own| DTYPES.iter().position(|known| known == own).expect("each type has a code"), |code| DTYPES.get(code).copied();
    Expr as u32: |own| own.0, |index| Some(Expr(index));
    StorageRegister as usize: |own| own.0, |index| Some(StorageRegister(index));
    TensorRegister as usize: |own| own.0, |index| Some(TensorRegister(index));
    [Role; 2] as (Role, Role): |own| (*own).into(), |pair| Some(pair.into());
    RandomStream as Option<u64>: |own| own.seed, |seed| Some(RandomStream::new(seed));
    BTreeMap<String, String> as Vec<(String, String)>: |own| own.clone().into_iter().collect(), |pairs| Some(pairs.into_iter().collect());
}

/// Its fields cannot be listed in a literal from here, since it may gain some.
macro_rules! metadata_record {
    ($($field:ident),*) => {
        impl Wire for Metadata {
            fn write(&self, bytes: &mut Vec<u8>) {
                [$(stringify!($field)),*].len().write(bytes);
                $(self.$field.write(bytes);)*
            }

            fn read(bytes: &mut &[u8]) -> Result<Self> {
                super::wire::expect_fields(bytes, "Metadata", [$(stringify!($field)),*].len(), 0)?;
                let mut metadata = Self::default();
                $(metadata.$field = Wire::read(bytes)?;)*
                Ok(metadata)
            }
        }
    };
}
metadata_record!(
    producer_name,
    producer_version,
    domain,
    version,
    description,
    graph_name,
    graph_description,
    properties
);

records! {
    Description {
        devices, host, storage_registers, symbols, inputs, frozen_inputs, outputs, caches, expressions, weights, code, declined;
        metadata, reads_exactly
    }
    StoredWeight { dtype, shape, packing, offset }
    InputSpec { name, dtype, axes }
    OutputSpec { name, dtype, shape; labels }
    Cache { input, output, axis }
    Declined { node, device, reason }
    Role { device, scope }
    Returned { storage, sizes, rank }

    Program { steps }
    Step { op, dtype }
    Epilogue { bias, residual, activation }
    Window { axes }
    WindowAxis { size, stride, dilation }
    Normalization { epsilon, center, scale, shift }
    BlockQuant { bits, rows }
    IntegerGemm { window, scales, epilogue }
}

choices! {
    Axis { 0 Fixed(size), 1 Dynamic { symbol, label } }
    Scope { 0 Global, 1 Pinned, 2 Texture, 3 TextureNhwc, 4 TextureWeight }
    Packing { 0 Strided, 1 Panels { width, batch_axes } }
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
        5 Launch { primitive, inputs, output, dims, node, blame },
        6 DeviceCopy { from, to, places, node },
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
        10 Blend,
        11 MatMul(epilogue),
        12 BlockQuantMatMul(blocks, epilogue),
        13 IntegerGemm(settings),
        14 Conv(window, epilogue),
        15 DepthwiseConv(window, epilogue),
        16 Pool(window, pooling),
        17 Softmax { log },
        18 Normalize(settings),
        19 Attention { scale, zero_nan_rows },
        20 Host(routine),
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
    Reduction { 0 Sum, 1 Mean, 2 Product, 3 Max, 4 Min, 5 LogSumExp, 6 ArgMax, 7 ArgMin }
    Activation { 0 Clamp(low, high), 1 Unary(op) }
    Pooling { 0 Max, 1 Mean, 2 MeanWithPadding }
    Routine { 0 Reinterpret, 1 Determinant, 2 Fourier, 3 SuppressOverlaps, 4 LinearAttention }
}
