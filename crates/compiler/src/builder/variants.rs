//! Decisions that a program cannot make as it runs, such as a rank. They are made for sample shapes, and the program's
//! guard then says which other shapes lead to the same ones.

use tenstow_core::{DType, Result};
use tenstow_ir::ExpressionsBuilder;
use tenstow_ir::bytecode::{Axis, Declaration};
use tenstow_ir::dim::Dim;
use tenstow_ir::expr::{Entry, Evaluator};

use super::Builder;

impl Builder<'_> {
    /// Gives the dynamic `axes` of an input the sizes of `shape`, for what [`Builder::specialize`] decides.
    pub fn set_sample(&mut self, axes: &[Axis], shape: &[usize]) {
        let sizes = axes.iter().zip(shape).filter_map(|(axis, &size)| Some((axis.symbol()?, size as i64)));
        self.sample.extend(sizes);
    }

    /// Whether `flag` holds in the variant that is being built, unless that depends on more than the inputs' shapes. With
    /// no sample it is taken not to hold. The caller still checks it, in its own words.
    pub fn specialize(&mut self, flag: &Dim) -> Option<bool> {
        let flag = self.simplify(flag);
        let holds = self.sampled(&flag)?.is_some_and(|value| value != 0);
        self.add_guard(if holds { Dim::ONE - flag } else { flag });
        Some(holds)
    }

    /// The value of `size`, which a lowering needs as a number. If it follows from the inputs' shapes, each value gets a
    /// variant. It is `None` if it depends on data, or if there is no sample yet.
    pub fn fixed_size(&mut self, size: &Dim) -> Result<Option<i64>> {
        let size = self.simplify(size);
        let Some(sampled) = self.sampled(&size) else { return Ok(None) };
        self.add_guard(sampled.map_or(Dim::ONE, |value| Dim::ONE - size.equals(&Dim::of(value))));
        let message = "no variant of the model was compiled for a size of {} here, where the nearest has {}";
        sampled.map(|value| self.require_equal(&size, &Dim::of(value), message).map(|_| value)).transpose()
    }

    /// Whether anything so far depended on the sample.
    pub fn is_specialized(&self) -> bool {
        !self.graph.guards.is_empty()
    }

    /// The value of `size` for the sample, if that has all the axes that it needs. The outer `None` is for a size that
    /// depends on more than the inputs' shapes.
    fn sampled(&self, size: &Dim) -> Option<Option<i64>> {
        if let Some(value) = size.fixed() {
            return Some(Some(value));
        }
        let axes = self.graph.inputs.iter().flat_map(|input| &input.axes).filter_map(Axis::symbol).count();
        let mut table = ExpressionsBuilder::default();
        let (expression, table) = (table.add(size), table.finish());
        let (mut sizes, mut is_sampled) = (Evaluator::new(axes, &table), true);
        for entry in &table {
            let &Entry::Symbol(symbol) = entry else { continue };
            match self.sample.get(&symbol) {
                _ if symbol >= axes => return None,
                Some(&size) => sizes.set(symbol, size),
                None => is_sampled = false,
            }
        }
        sizes.begin();
        Some(is_sampled.then(|| sizes.value(&table, expression)))
    }

    /// Notes a flag that is 1 for inputs which need another variant. It outlives a branch that is taken back, since that may
    /// have failed because of the sample.
    fn add_guard(&mut self, flag: Dim) {
        if !flag.is(0) && !self.graph.guards.contains(&flag) {
            self.graph.guards.push(flag);
        }
    }

    /// Notes an input that has a default or no rank, whether or not this variant takes it.
    pub fn declare_input(&mut self, declaration: Declaration) {
        self.graph.variance.inputs.push(declaration);
    }

    /// Notes what the file says of the outputs, whose ranks differ between variants. `declare` gets each one's position and
    /// type.
    pub fn declare_outputs(&mut self, declare: impl Fn(usize, DType) -> Declaration) {
        let outputs = self.graph.outputs.iter().enumerate();
        self.graph.variance.outputs =
            outputs.map(|(position, output)| declare(position, output.tensor.dtype)).collect();
    }
}
