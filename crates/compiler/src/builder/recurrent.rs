//! Recurrent layers.

use tenstow_core::primitive::{Primitive, Recurrence};
use tenstow_core::{DType, Result};
use tenstow_ir::dim::Dim;

use super::Builder;
use crate::graph::{Contents, Node, Tensor, View};

/// The most half floats that are held as `float32`. So few stay in the cache, and widening them at each step costs more than
/// reading them does.
const FEW_WEIGHTS: i64 = 1 << 17;

/// The most bytes of constant weights in one launch. Under a memory limit it needs them whole, where a matmul takes slices.
const MAX_WEIGHT_BYTES: i64 = 8 << 20;

/// The operands of a [`Recurrence`], which gives their shapes. They are floats of up to 32 bits, but for the lengths.
#[allow(missing_docs)]
pub struct RecurrentOperands {
    pub projected: Tensor,
    pub weights: Tensor,
    pub states: Vec<Tensor>,
    pub vectors: Option<Tensor>,
    pub lengths: Option<Tensor>,
}

impl Builder<'_> {
    /// The matmul of `[T, B, K]` by `[K, N]`, in the type in which it is summed. It is one GEMM whichever of the first two
    /// axes is outermost in memory.
    pub fn project_steps(&mut self, x: &Tensor, weights: &Tensor) -> Result<Tensor> {
        let order = if is_batch_major(x, 1) { [1, 0, 2] } else { [0, 1, 2] };
        Ok(self.unrounded_matmul(&x.permute(order), weights)?.permute(order))
    }

    /// Whether [`Builder::recurrent`] suits these weights. Larger ones lose little in a loop of matmuls.
    pub fn suits_recurrent(&self, weights: &Tensor) -> bool {
        let is_large =
            weights.view.len().fixed().is_some_and(|len| len > MAX_WEIGHT_BYTES / weights.dtype.size() as i64);
        weights.dtype != DType::F64 && !(is_large && self.graph.source(weights).is_some())
    }

    /// [`Primitive::Recurrent`]. It returns the hidden state after each step, and then the last of each state.
    pub fn recurrent(&mut self, recurrence: Recurrence, operands: RecurrentOperands) -> Result<Vec<Tensor>> {
        let RecurrentOperands { projected, mut weights, states, vectors, lengths } = operands;
        let are_few = weights.view.len().fixed().is_some_and(|len| len <= FEW_WEIGHTS);
        if are_few && weights.dtype.is_half() && self.graph.source(&weights).is_some() {
            weights = self.cast(&weights, DType::F32)?;
            self.compute_on_load(&weights);
        }
        let state_shape = states[0].shape().to_vec();
        let shape: Vec<Dim> = projected.shape()[..1].iter().chain(&state_shape).cloned().collect();
        // The next layer reads the directions side by side, in the order in which this one read its input.
        let order = if is_batch_major(&projected, 2) { [2, 0, 1, 3] } else { [0, 2, 1, 3] };

        let forward = |graph: &mut Self, x: Tensor| if x.view.runs_backwards() { graph.copy(&x) } else { Ok(x) };
        let rows = |graph: &mut Self, x: &Tensor| graph.cast(x, DType::F32).and_then(|x| graph.with_adjacent_rows(&x));
        let mut inputs = vec![rows(self, &projected)?, weights];
        for state in &states {
            inputs.push(self.cast(state, DType::F32)?);
        }
        inputs.extend(vectors.map(|vectors| rows(self, &vectors)).transpose()?);
        inputs.extend(lengths.map(|lengths| self.cast(&lengths, DType::I32)).transpose()?);
        let inputs = inputs.into_iter().map(|input| forward(self, input)).collect::<Result<_>>()?;

        let mut outputs = vec![self.buffer(Contents::Computed, DType::F32, View::dense_in_order(&shape, &order))?];
        for _ in &states {
            outputs.push(self.buffer(Contents::Computed, DType::F32, View::dense(&state_shape))?);
        }
        let node = self.node(Primitive::Recurrent(recurrence), inputs, outputs[0].clone());
        self.add_writers(vec![Node { more_outputs: outputs[1..].to_vec(), ..node }])?;
        Ok(outputs)
    }
}

/// Whether the axis `batch` lies outside the first axis, which is time.
fn is_batch_major(x: &Tensor, batch: usize) -> bool {
    !x.shape()[batch].is(1) && x.view.order().into_iter().find(|axis| [0, batch].contains(axis)) == Some(batch)
}
