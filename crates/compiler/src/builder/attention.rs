//! Attention, and the KV cache that it reads.

use tenstow_core::primitive::Primitive;
use tenstow_core::{DType, Result, ensure};
use tenstow_ir::dim::Dim;

use super::Builder;
use crate::graph::{AttentionMask, Contents, Node, Tensor, View};

/// The settings of [`Builder::attention`], which mean what those of [`Primitive::Attention`] do.
#[derive(Default)]
pub struct AttentionParams {
    /// The factor on the scores.
    pub scale: f32,
    /// The bound on the scaled scores, if it is above zero.
    pub softcap: f32,
    /// Whether a row whose softmax is NaN gives zeros.
    pub zero_nan_rows: bool,
    /// The mask, whose last two axes the caller has made sure of fitting the scores.
    pub mask: AttentionMask,
    /// How many of the axes before the queries' lie inside that one in the result, as heads that are joined next should.
    pub inner_axes: usize,
}

impl Builder<'_> {
    /// Attention in `float32`, from queries `[.., L, D]`, keys `[.., S, D]` and values `[.., S, E]`.
    pub fn attention(&mut self, [queries, keys, values]: [&Tensor; 3], params: AttentionParams) -> Result<Tensor> {
        let AttentionParams { scale, softcap, zero_nan_rows, mask, inner_axes } = params;
        let [length, depth] = last_two(queries);
        self.require_equal(&depth, &last_two(keys)[1], "a query has {} features, but a key has {}")?;
        let (masking, more, dims) = mask.into_parts();
        let mut inputs = vec![self.cast(queries, DType::F32)?, self.as_kv_rows(keys)?, self.as_kv_rows(values)?];
        inputs.extend(more);
        let mut shape = self.broadcast_shapes(inputs.iter().map(|input| &input.shape()[..input.rank() - 2]))?;
        let rows = shape.len();
        shape.extend([length, last_two(values)[1].clone()]);
        let mut order: Vec<_> = (0..shape.len()).collect();
        order[rows - inner_axes..=rows].rotate_right(1);
        let output = self.buffer(Contents::Computed, DType::F32, View::dense_in_order(&shape, &order))?;
        let primitive = Primitive::Attention { scale, zero_nan_rows, softcap, masking, allows_bf16: false };
        self.add_writers(vec![Node { dims, ..self.node(primitive, inputs, output.clone()) }])?;
        Ok(output)
    }

    /// A KV cache of `rows` rows, which is no fewer than `past` `[.., P, D]` has. It holds the past rows before `starts`
    /// `[.., 1, 1]`, the `new` ones `[.., L, D]` from there, and zeros in the rest.
    pub fn kv_append(&mut self, past: &Tensor, new: &Tensor, starts: &Tensor, rows: &Dim) -> Result<Tensor> {
        ensure!(past.dtype.is_float(), InvalidModel, "a cache must hold floats, not {}", past.dtype);
        let (mut shape, axis) = (new.shape().to_vec(), new.rank() - 2);
        shape[axis] = past.shape().get(axis).cloned().unwrap_or_default();
        self.require_shape("the cache", past, &shape)?;
        shape[axis] = rows.clone();
        let inputs = vec![self.as_kv_rows(past)?, self.cast(new, DType::F32)?, starts.clone()];
        let dtype = inputs[0].dtype;
        let present = self.compute(Primitive::KvAppend, inputs, dtype, View::dense(&shape))?;
        self.cast(&present, past.dtype)
    }

    /// Keys or values in a type that a KV cache can hold.
    fn as_kv_rows(&mut self, rows: &Tensor) -> Result<Tensor> {
        self.cast(rows, if rows.dtype == DType::F16 { DType::F16 } else { DType::F32 })
    }
}

fn last_two(matrices: &Tensor) -> [Dim; 2] {
    matrices.shape().last_chunk().expect("there are two axes").clone()
}
