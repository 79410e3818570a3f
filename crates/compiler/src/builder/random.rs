//! Random numbers.

use tenstow_core::primitive::{Primitive, RandomStream, Unary};
use tenstow_core::{DType, Result};
use tenstow_ir::dim::Dim;

use super::{Arithmetic, Builder};
use crate::graph::{Contents, Tensor, View};

impl Builder<'_> {
    /// `float32` numbers that are uniform between 0 and 1, drawn anew on each run. A seed fixes the sequence of runs.
    pub fn random_uniform(&mut self, shape: &[Dim], seed: Option<u64>) -> Result<Tensor> {
        let output = self.buffer(Contents::Computed, DType::F32, View::dense(shape))?;
        // The node has no inputs, yet is no constant, so it must not be folded.
        self.graph.nodes.push(self.node(Primitive::Random(RandomStream::new(seed)), Vec::new(), output.clone()));
        Ok(output)
    }

    /// `float32` numbers from the standard normal distribution, drawn anew on each run by the Box-Muller transform.
    pub fn random_normal(&mut self, shape: &[Dim], seed: Option<u64>) -> Result<Tensor> {
        let pairs = self.random_uniform(&[&[Dim::of(2)], shape].concat(), seed)?;
        let radius = (pairs.at(0, 0).apply(Unary::Log) * -2.0).apply(Unary::Sqrt);
        self.eval(radius * (pairs.at(0, 1) * std::f64::consts::TAU).apply(Unary::Cos))
    }
}
