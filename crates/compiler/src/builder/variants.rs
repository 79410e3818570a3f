//! Decisions that a program cannot make as it runs, such as a rank. They are made for sample shapes, and the program's
//! guard then says which other shapes lead to the same ones.

use tenstow_core::DType;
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
        if let Some(value) = flag.fixed() {
            return Some(value != 0);
        }
        let axes = self.graph.inputs.iter().flat_map(|input| &input.axes).filter_map(Axis::symbol).count();
        let mut table = ExpressionsBuilder::default();
        let (expression, table) = (table.add(&flag), table.finish());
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
        let holds = is_sampled && sizes.value(&table, expression) != 0;
        // A guard outlives a branch that is taken back, since that may have failed because of this decision.
        let broken = if holds { Dim::ONE - flag } else { flag };
        if !self.graph.guards.contains(&broken) {
            self.graph.guards.push(broken);
        }
        Some(holds)
    }

    /// Whether anything so far was [decided](Builder::specialize) by the sample.
    pub fn is_specialized(&self) -> bool {
        !self.graph.guards.is_empty()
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
