//! Quantisation, and products of quantised factors.

use tenstow_core::primitive::{Binary, BlockQuant, Epilogue, IntegerGemm, Op, Primitive, Program, Unary};
use tenstow_core::{DType, Result, ensure};
use tenstow_ir::dim::Dim;

use super::windows::Geometry;
use super::{Builder, WindowParams};
use crate::graph::{Contents, Node, Tensor, View};

/// The most taps whose products of bytes a `float32` sums exactly.
const EXACT_TAPS: i64 = (1 << 24) / (255 * 255);

/// Integers, and the one that stands for zero.
#[derive(Clone, Copy)]
pub struct Quantized<'a> {
    /// The quantised integers.
    pub values: &'a Tensor,
    /// The zero point, which has the type of the values and broadcasts to them.
    pub zero: &'a Tensor,
}

/// `(values - zero) * scale` in `float32`, from three inputs of these types. Passes know a dequantisation by this program.
pub(crate) fn dequantization(dtypes: [DType; 3]) -> Program {
    let mut program = Program::default();
    let [value, zero, scale] = [0, 1, 2].map(|input| match program.push(Op::Input(input), dtypes[input]) {
        stored if dtypes[input] == DType::F32 => stored,
        stored => program.push(Op::Cast(stored), DType::F32),
    });
    let centered = program.push(Op::Binary(Binary::Sub, value, zero), DType::F32);
    program.push(Op::Binary(Binary::Mul, centered, scale), DType::F32);
    program
}

/// Input 0, which is `float32`, over any `scale`: rounded, added to the zero point, and held to `bits` bits of `dtype`.
/// `zero` is the step that gives the zero point. Passes and back ends know a quantisation by this program.
pub(crate) fn quantization(scale: Option<f32>, (zero, zero_dtype): (Op, DType), dtype: DType, bits: usize) -> Program {
    let mut program = Program::default();
    let with = |program: &mut Program, op, x, number: f64| {
        let number = program.push(Op::Constant(number.into()), DType::F32);
        program.push(Op::Binary(op, x, number), DType::F32)
    };
    let floats = program.push(Op::Input(0), DType::F32);
    let steps = scale.map_or(floats, |scale| with(&mut program, Binary::Div, floats, scale.into()));
    let (rounded, mut zero) =
        (program.push(Op::Unary(Unary::Round, steps), DType::F32), program.push(zero, zero_dtype));
    if zero_dtype != DType::F32 {
        zero = program.push(Op::Cast(zero), DType::F32);
    }
    let (shifted, count) = (program.push(Op::Binary(Binary::Add, rounded, zero), DType::F32), f64::from(1 << bits));
    let lowest = if matches!(dtype, DType::I8 | DType::I16) { -count / 2.0 } else { 0.0 };
    let raised = with(&mut program, Binary::Max, shifted, lowest);
    let held = with(&mut program, Binary::Min, raised, lowest + count - 1.0);
    program.push(Op::Cast(held), dtype);
    program
}

/// Whether the groups of a convolution have too few features to fill the vectors of an integer product. The kernels for
/// floats run theirs across the groups.
pub(crate) fn has_narrow_groups(groups: &Dim, features_of_group: &Dim) -> bool {
    !groups.is(1) && features_of_group.fixed().is_some_and(|features| features < 8)
}

impl Builder<'_> {
    /// The floats that quantised values stand for, as `float32`.
    pub fn dequantize(&mut self, Quantized { values, zero }: Quantized<'_>, scale: &Tensor) -> Result<Tensor> {
        Self::require_same_type(values, zero)?;
        ensure!(values.dtype.is_integer(), InvalidModel, "quantised values are integers, not {}", values.dtype);
        self.scale_from_zero(values, zero, scale)
    }

    /// A [dequantisation](Builder::dequantize) whose zero point may be of any type.
    pub(super) fn scale_from_zero(&mut self, values: &Tensor, zero: &Tensor, scale: &Tensor) -> Result<Tensor> {
        let inputs = vec![values.clone(), zero.clone(), self.cast(scale, DType::F32)?];
        let shape = self.broadcast_shapes(inputs.iter().map(Tensor::shape))?;
        let view = self.layout_after(&inputs[..1], &shape);
        let primitive = Primitive::Map(dequantization([values.dtype, zero.dtype, DType::F32]));
        let result = self.compute(primitive.clone(), inputs.clone(), DType::F32, view)?;
        if values.dtype.size() == 1 && self.graph.source(&result).is_some() {
            let node = self.node(primitive, inputs, result.clone());
            self.graph.folded_dequantizations.insert(result.buffer, node);
        }
        Ok(result)
    }

    /// The integers nearest to `steps`, plus `zero`, in the type of `zero` and held to its range.
    pub fn quantize(&mut self, steps: &Tensor, zero: &Tensor) -> Result<Tensor> {
        self.quantize_to_bits(steps, zero, 8 * zero.dtype.size())
    }

    /// [Quantises](Builder::quantize) to the range of `bits` bits, which the type of `zero` has at least.
    pub fn quantize_to_bits(&mut self, steps: &Tensor, zero: &Tensor, bits: usize) -> Result<Tensor> {
        let is_known = matches!(zero.dtype, DType::U8 | DType::I8 | DType::U16 | DType::I16);
        ensure!(is_known, Unsupported, "values cannot be quantised to {}", zero.dtype);
        let shape = self.broadcast_shapes([steps.shape(), zero.shape()])?;
        let mut inputs = vec![self.cast(steps, DType::F32)?];
        let zero_step = match self.values(zero)?.as_deref() {
            Some([first, rest @ ..]) if rest.iter().all(|other| other == first) => {
                (Op::Constant(first.as_f64().into()), DType::F32)
            }
            _ => {
                inputs.push(zero.clone());
                (Op::Input(1), zero.dtype)
            }
        };
        let (program, view) =
            (quantization(None, zero_step, zero.dtype, bits), self.layout_after(&inputs[..1], &shape));
        self.compute(Primitive::Map(program), inputs, zero.dtype, view).inspect(|result| self.note_bits(result, bits))
    }

    /// The matrix product of 8-bit factors less their zero points: `int32`, or `float32` if there is a `scale` for it.
    pub fn integer_matmul(&mut self, factors: [Quantized<'_>; 2], scale: Option<&Tensor>) -> Result<Tensor> {
        let [a, b] = Self::require_bytes(factors)?;
        let per_column = |tensor: &Tensor| tensor.shape().iter().rev().skip(1).all(|size| size.is(1));
        let is_usual = a.zero.view.len().is(1) && per_column(b.zero) && a.values.rank().min(b.values.rank()) >= 2;
        if !is_usual || !scale.is_none_or(per_column) {
            let sums = match is_usual {
                true => self.integer_matmul(factors, None)?,
                false => self
                    .centered(a, DType::I32)
                    .and_then(|a| self.centered(b, DType::I32).and_then(|b| self.matmul(&a, &b)))?,
            };
            return self.scaled(&sums, scale);
        }
        let (right, shape) = self.matmul_operands(a.values, b.values)?;
        let parameters = self.parameters(factors, scale, &[Dim::ONE, shape[shape.len() - 1].clone()])?;
        let settings = IntegerGemm { scales: scale.iter().len(), ..IntegerGemm::default() };
        let (inputs, dtype) =
            ([vec![a.values.clone(), right], parameters].concat(), scale.map_or(DType::I32, |_| DType::F32));
        self.compute(Primitive::IntegerGemm(settings), inputs, dtype, View::dense(&shape))
    }

    /// A [convolution](Builder::conv) of 8-bit factors, with the result type of [`Builder::integer_matmul`]. The input
    /// has one zero point. The weights' zero point and the scale have one element, or one for each feature.
    pub fn integer_conv(
        &mut self,
        factors: [Quantized<'_>; 2],
        scale: Option<&Tensor>,
        groups: usize,
        sliding: &WindowParams,
    ) -> Result<Tensor> {
        let [x, weights] = Self::require_bytes(factors)?;
        ensure!(x.zero.view.len().is(1), InvalidModel, "the input must have one zero point, not {}", x.zero.view.len());
        let Geometry { window, padding, outputs } = self.conv_geometry(x.values, weights.values, groups, sliding)?;
        let [features, channels, kernel @ ..] = weights.values.shape() else { unreachable!("the rank was checked") };
        if window.is_none() || has_narrow_groups(&groups.into(), &features.floor_div(&groups.into())) {
            let along = |tensor: &Tensor| (0..=kernel.len()).fold(tensor.clone(), |t, _| t.insert_axis(t.rank()));
            let weights = Quantized { zero: &along(weights.zero), ..weights };
            if let Some(scale) = scale {
                let one = self.scalar(DType::F32, 1.0)?;
                let (x, weights) = (self.dequantize(x, &one)?, self.dequantize(weights, &along(scale))?);
                return self.conv(&x, &weights, groups, sliding);
            }
            let has_few_taps = channels.is(1) && Dim::product(kernel).fixed().is_some_and(|taps| taps <= EXACT_TAPS);
            if has_few_taps || window.is_none() {
                let exact = if has_few_taps { DType::F32 } else { DType::F64 };
                let (x, weights) = (self.centered(x, exact)?, self.centered(weights, exact)?);
                return self.conv(&x, &weights, groups, sliding).and_then(|sums| self.cast(&sums, DType::I32));
            }
        }
        let (last, arranged) = (x.values.rank() - 1, self.grouped_weights(weights.values, groups)?);
        let columns = [groups.into(), arranged.shape()[last + 1].clone()];
        let parameters = self.parameters(factors, scale, &columns)?;
        let inputs = [vec![self.with_adjacent_rows(&x.values.move_axis(1, last))?, arranged], parameters].concat();
        let settings = IntegerGemm { window, scales: scale.iter().len(), ..IntegerGemm::default() };
        let view = View::dense(&[&x.values.shape()[..1], &outputs, &weights.values.shape()[..1]].concat());
        let output = self.buffer(Contents::Computed, scale.map_or(DType::I32, |_| DType::F32), view)?;
        self.graph
            .nodes
            .push(Node { dims: padding, ..self.node(Primitive::IntegerGemm(settings), inputs, output.clone()) });
        Ok(output.move_axis(last, 1))
    }

    /// `a` times a constant matrix of as many rows as `a` has columns. See [`BlockQuant`] for how that is coded.
    pub fn blocked_matmul(
        &mut self,
        a: &Tensor,
        blocks: BlockQuant,
        [weights, scales, zeros]: [&Tensor; 3],
    ) -> Result<Tensor> {
        let is_weight =
            self.graph.source(weights).is_some() && weights.view.fixed().is_some_and(|view| !view.is_empty());
        ensure!(is_weight, Unsupported, "weights of {} bits must be a constant that is not empty", blocks.bits);
        let is_known = |tensor: &Tensor| matches!(tensor.dtype, DType::F32 | DType::F16 | DType::BF16);
        ensure!(a.rank() > 0 && is_known(a), InvalidModel, "it cannot multiply {} of rank {}", a.dtype, a.rank());
        ensure!(is_known(scales), InvalidModel, "the scales must be floats, not {}", scales.dtype);
        ensure!(
            is_known(zeros) || zeros.dtype == weights.dtype,
            InvalidModel,
            "the zero points cannot be {}",
            zeros.dtype
        );
        let left = self.widen_half(&a.insert_axis(0))?;
        let shape = [&left.shape()[..a.rank()], &weights.shape()[1..]].concat();
        let output = self.buffer(Contents::Computed, DType::F32, View::dense(&shape))?;
        let inputs = vec![left, weights.clone(), scales.clone(), zeros.clone()];
        self.graph.nodes.push(self.node(
            Primitive::BlockQuantMatMul(blocks, Epilogue::default()),
            inputs,
            output.clone(),
        ));
        self.cast(&output.remove_axis(0), a.dtype)
    }

    fn require_bytes(factors: [Quantized<'_>; 2]) -> Result<[Quantized<'_>; 2]> {
        for Quantized { values, zero } in factors {
            ensure!(
                matches!(values.dtype, DType::I8 | DType::U8),
                InvalidModel,
                "it takes int8 or uint8, not {}",
                values.dtype
            );
            Self::require_same_type(values, zero)?;
        }
        Ok(factors)
    }

    fn centered(&mut self, Quantized { values, zero }: Quantized<'_>, dtype: DType) -> Result<Tensor> {
        let (values, zero) = (self.cast(values, dtype)?, self.cast(zero, dtype)?);
        self.binary(Binary::Sub, &values, &zero)
    }

    fn scaled(&mut self, sums: &Tensor, scale: Option<&Tensor>) -> Result<Tensor> {
        let Some(scale) = scale else { return self.cast(sums, DType::I32) };
        let (sums, scale) = (self.cast(sums, DType::F32)?, self.cast(scale, DType::F32)?);
        self.binary(Binary::Mul, &sums, &scale)
    }

    /// The last inputs of an integer product whose columns have the shape `columns`.
    fn parameters(
        &mut self,
        [a, b]: [Quantized<'_>; 2],
        scale: Option<&Tensor>,
        columns: &[Dim],
    ) -> Result<Vec<Tensor>> {
        let scale = scale.map(|scale| self.cast(scale, DType::F32)).transpose()?;
        let shaped = |tensor: &Tensor| match tensor.view.len() {
            len if len.is(1) => Ok(tensor.permute([])),
            len => {
                self.require_equal(&len, &Dim::product(columns), "there are {} scales or zero points for {} features")?;
                self.reshape(tensor, columns)
            }
        };
        [a.zero, b.zero].into_iter().chain(&scale).map(shaped).collect()
    }
}
