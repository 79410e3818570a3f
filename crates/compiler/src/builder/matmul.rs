//! Matrix products.

use tenstow_core::primitive::{Epilogue, Lhs, Primitive};
use tenstow_core::{DType, Result, ensure};
use tenstow_ir::dim::Dim;

use super::Builder;
use crate::graph::{Tensor, View};

impl Builder<'_> {
    /// NumPy's `matmul`.
    pub fn matmul(&mut self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        self.unrounded_matmul(a, b).and_then(|product| self.cast(&product, a.dtype))
    }

    /// The same, with the result in the type in which it is summed, which is `float32` for half floats.
    pub fn unrounded_matmul(&mut self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        Self::require_same_type(a, b)?;
        ensure!(a.rank() > 0 && b.rank() > 0, InvalidModel, "a matrix product cannot take a scalar");
        let wide = match a.dtype {
            DType::F32 | DType::F16 | DType::BF16 => DType::F32,
            DType::F64 | DType::U64 => a.dtype,
            _ => DType::I64,
        };
        let (left, right) = (self.cast(a, wide)?, self.cast(b, wide)?);
        let left = if a.rank() == 1 { left.insert_axis(0) } else { left };
        let right = if b.rank() == 1 { right.insert_axis(1) } else { right };
        let (right, shape) = self.matmul_operands(&left, &right)?;
        let mut product = self.compute(
            Primitive::MatMul(Epilogue::default(), Lhs::of(a.dtype)),
            vec![left, right],
            wide,
            View::dense(&shape),
        )?;
        if a.rank() == 1 {
            product = product.remove_axis(shape.len() - 2);
        }
        if b.rank() == 1 {
            product = product.remove_axis(product.rank() - 1);
        }
        Ok(product)
    }

    /// For factors of rank two or more, the RHS as a primitive takes it, and the shape of the product.
    pub(super) fn matmul_operands(&mut self, left: &Tensor, right: &Tensor) -> Result<(Tensor, Vec<Dim>)> {
        let (left_batch, [rows, depth]) = left.shape().split_last_chunk().expect("there are two axes");
        let (right_batch, [right_depth, columns]) = right.shape().split_last_chunk().expect("there are two axes");
        self.require_equal(depth, right_depth, "cannot multiply a matrix of {} columns by one of {} rows")?;
        let mut shape = self.broadcast_shapes([left_batch, right_batch])?;
        shape.extend([rows.clone(), columns.clone()]);
        // A weight is packed only as a plain matrix.
        let needless = right_batch.iter().take_while(|size| size.is(1)).count();
        Ok((right.permute(needless..right.rank()), shape))
    }
}
