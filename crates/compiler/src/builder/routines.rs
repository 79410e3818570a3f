//! The rare operations that only the host runs.

use tenstow_core::primitive::{Primitive, Routine};
use tenstow_core::{DType, Result, ensure};
use tenstow_ir::dim::Dim;

use super::Builder;
use crate::graph::{Contents, Node, Tensor, View};

impl Builder<'_> {
    /// The bits of each element as another type of the same size.
    pub fn reinterpret(&mut self, x: &Tensor, dtype: DType) -> Result<Tensor> {
        ensure!(x.dtype.size() == dtype.size(), InvalidModel, "{} and {dtype} differ in size", x.dtype);
        // Among integers a cast keeps the bits, and it makes sure that a boolean is 0 or 1.
        if x.dtype == dtype || !x.dtype.is_float() && !dtype.is_float() {
            return self.cast(x, dtype);
        }
        self.on_host(Routine::Reinterpret, vec![x.clone()], dtype, x.shape())
    }

    /// The determinant of each matrix in the last two axes.
    pub fn determinant(&mut self, x: &Tensor) -> Result<Tensor> {
        ensure!(x.rank() >= 2, InvalidModel, "its input must have rank 2 or more, not {}", x.rank());
        let (batch, sides) = x.shape().split_at(x.rank() - 2);
        self.require_equal(&sides[0], &sides[1], "a matrix of {} rows and {} columns is not square")?;
        let wide = self.cast(x, DType::F64)?;
        let result = self.on_host(Routine::Determinant, vec![wide], DType::F64, batch)?;
        self.cast(&result, x.dtype)
    }

    /// [`Routine::Fourier`], for `count` terms, which are at most as many as the samples.
    pub fn fourier(&mut self, signals: &Tensor, count: &Dim) -> Result<Tensor> {
        let (batch, [_, parts]) = signals.shape().split_last_chunk().expect("signals have two axes");
        self.require_zero(
            &((parts - 1) * (parts - 2)),
            "a number has 1 or 2 parts, not {}",
            std::slice::from_ref(parts),
        )?;
        let (wide, shape) = (self.widen_half(signals)?, [batch, &[count.clone(), Dim::of(2)]].concat());
        let spectra = self.on_host(Routine::Fourier, vec![wide.clone()], wide.dtype, &shape)?;
        self.cast(&spectra, signals.dtype)
    }

    /// [`Routine::SuppressOverlaps`], which keeps at most `most` boxes of each row of `scores`. The boxes broadcast.
    pub fn suppress_overlaps(&mut self, [boxes, scores, thresholds]: [&Tensor; 3], most: &Dim) -> Result<Tensor> {
        let (count, batch) = scores.shape().split_last().expect("scores have an axis");
        let inputs = vec![
            self.floats_of_shape(boxes, &[scores.shape(), &[Dim::of(4)]].concat())?,
            self.cast(scores, DType::F32)?,
            self.floats_of_shape(thresholds, &[Dim::of(2)])?,
        ];
        self.on_host(Routine::SuppressOverlaps, inputs, DType::I64, &[batch, &[most.at_most(count)]].concat())
    }

    /// [`Routine::LinearAttention`], as its results `[.., T, G, E]` and its last state. The other inputs broadcast to
    /// suit the queries and the values' last axis.
    pub fn linear_attention(&mut self, inputs: [&Tensor; 5], rates: Option<&Tensor>) -> Result<[Tensor; 2]> {
        let (batch, [steps, group, depth]) = inputs[0].shape().split_last_chunk().expect("queries have three axes");
        let width = inputs[2].shape().last().expect("values have an axis");
        let shape = |axes: &[&Dim]| batch.iter().chain(axes.iter().copied()).cloned().collect::<Vec<_>>();
        let shapes: [&[&Dim]; 6] =
            [&[steps, group, depth], &[steps, depth], &[steps, width], &[depth, width], &[steps, depth], &[steps]];
        let operands = inputs.into_iter().chain(rates).zip(shapes);
        let operands =
            operands.map(|(input, axes)| self.floats_of_shape(input, &shape(axes))).collect::<Result<_>>()?;
        let results = self.buffer(Contents::Computed, DType::F32, View::dense(&shape(&[steps, group, width])))?;
        let state = self.buffer(Contents::Computed, DType::F32, View::dense(&shape(&[depth, width])))?;
        let node = self.node(Primitive::Host(Routine::LinearAttention), operands, results.clone());
        self.add_writers(vec![Node { more_outputs: vec![state.clone()], ..node }])?;
        Ok([results, state])
    }

    /// [`Routine::CouplePairs`], for the matrix `pairs`.
    pub fn couple_pairs(&mut self, pairs: &Tensor, classes: usize) -> Result<Tensor> {
        self.on_host(Routine::CouplePairs, vec![pairs.clone()], DType::F32, &[pairs.shape()[0].clone(), classes.into()])
    }

    fn floats_of_shape(&mut self, x: &Tensor, shape: &[Dim]) -> Result<Tensor> {
        self.cast(x, DType::F32).and_then(|x| self.broadcast_to(&x, shape))
    }

    pub(super) fn on_host(
        &mut self,
        routine: Routine,
        inputs: Vec<Tensor>,
        dtype: DType,
        shape: &[Dim],
    ) -> Result<Tensor> {
        self.compute(Primitive::Host(routine), inputs, dtype, View::dense(shape))
    }
}
