//! Elementwise operations, each as a program of one step. Passes fuse them later.

use tenstow_core::primitive::{Binary, Op, Primitive, Program, Unary};
use tenstow_core::{DType, Result, Scalar, ensure};
use tenstow_ir::dim::Dim;

use super::Builder;
use crate::graph::Tensor;

impl Builder<'_> {
    /// A function of each element.
    pub fn unary(&mut self, op: Unary, x: &Tensor) -> Result<Tensor> {
        ensure!(op.accepts(x.dtype), InvalidModel, "{op:?} is not defined on {}", x.dtype);
        self.map(Op::Unary(op, 0), &[x], x.dtype)
    }

    /// A function of each pair of elements, after broadcasting.
    pub fn binary(&mut self, op: Binary, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        Self::require_same_type(a, b)?;
        ensure!(op.accepts(a.dtype), InvalidModel, "{op:?} is not defined on {}", a.dtype);
        self.map(Op::Binary(op, 0, 1), &[a, b], if op.is_comparison() { DType::Bool } else { a.dtype })
    }

    /// A function of each element and a number.
    pub fn binary_with(&mut self, op: Binary, a: &Tensor, number: impl Into<Scalar>) -> Result<Tensor> {
        let number = self.scalar(a.dtype, number)?;
        self.binary(op, a, &number)
    }

    /// `a` where `condition` holds and `b` elsewhere, after broadcasting.
    pub fn select(&mut self, condition: &Tensor, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        ensure!(condition.dtype == DType::Bool, InvalidModel, "the condition must be bool, not {}", condition.dtype);
        Self::require_same_type(a, b)?;
        // Exporters leave masks that hide nothing.
        let flag = condition.without_repeats();
        if flag.view.len().is(1)
            && let Some(values) = self.values(&flag)?
        {
            let shape = self.broadcast_shapes([condition, a, b].map(Tensor::shape))?;
            let chosen = if values[0].as_i128() == 0 { b } else { a };
            return Ok(chosen.viewed(chosen.view.expand(&shape)));
        }
        self.map(Op::Select(0, 1, 2), &[condition, a, b], a.dtype)
    }

    /// The elements as another type. Half floats may keep more precision, as long as nothing can observe them exactly.
    pub fn cast(&mut self, x: &Tensor, dtype: DType) -> Result<Tensor> {
        if x.dtype == dtype { Ok(x.clone()) } else { self.map(Op::Cast(0), &[x], dtype) }
    }

    /// A [cast](Builder::cast) that the model asks for, which always rounds.
    pub fn cast_exactly(&mut self, x: &Tensor, dtype: DType) -> Result<Tensor> {
        let result = self.cast(x, dtype)?;
        self.graph.explicit_casts.extend((x.dtype != dtype).then_some(result.buffer));
        Ok(result)
    }

    /// Half floats as `float32`, which is what the heavier primitives compute in; other types as they are.
    pub fn widen_half(&mut self, x: &Tensor) -> Result<Tensor> {
        self.cast(x, if x.dtype.is_half() { DType::F32 } else { x.dtype })
    }

    pub(super) fn require_same_type(a: &Tensor, b: &Tensor) -> Result<()> {
        ensure!(a.dtype == b.dtype, InvalidModel, "its inputs must have one type, but are {} and {}", a.dtype, b.dtype);
        Ok(())
    }

    /// Adds `op`, whose arguments index `arguments`.
    fn map(&mut self, op: Op, arguments: &[&Tensor], dtype: DType) -> Result<Tensor> {
        let shape = self.broadcast_shapes(arguments.iter().map(|argument| argument.shape()))?;
        let (mut program, mut inputs, mut steps) = (Program::default(), Vec::<Tensor>::new(), Vec::new());
        for argument in arguments {
            let argument = argument.without_repeats();
            let single = if argument.view.len().is(1) { self.values(&argument)? } else { None };
            steps.push(match single {
                Some(values) => program.push(Op::Constant(values[0]), argument.dtype),
                None => {
                    let known = inputs.iter().position(|input| *input == argument);
                    let step = program.push(Op::Input(known.unwrap_or(inputs.len())), argument.dtype);
                    inputs.extend(known.is_none().then_some(argument));
                    step
                }
            });
        }
        program.push(op.with_arguments(|argument| steps[argument]), dtype);

        // Along an axis where every input repeats itself, so does the result: compute it once.
        let varies = |from_end: usize| {
            inputs.iter().filter_map(|input| input.shape().iter().nth_back(from_end)).any(|size| !size.is(1))
        };
        let needed: Vec<_> = shape
            .iter()
            .enumerate()
            .map(|(axis, size)| if varies(shape.len() - 1 - axis) { size.clone() } else { Dim::ONE })
            .collect();
        // A product's layout goes first, so that a residual can become its epilogue.
        let mut leaders = inputs.clone();
        leaders.sort_by_key(|input| !self.products.contains(&input.buffer));
        let view = self.layout_after(&leaders, &needed);
        let follows_product =
            leaders.first().is_some_and(|first| self.products.contains(&first.buffer) && first.view == view);
        let result = self.compute(Primitive::Map(program), inputs, dtype, view)?;
        self.products.extend(follows_product.then_some(result.buffer));
        Ok(result.viewed(result.view.expand(&shape)))
    }
}
