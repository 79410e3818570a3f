//! What the builder knows inside a branch or a loop's body holds only there.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use tenstow_core::{Result, ensure};
use tenstow_ir::dim::{Dim, Equalities, Range, Symbol, SymbolId};

use super::Builder;
use crate::flow::{Control, Jump, Pass};

/// How deeply branches and loops may nest.
const MAX_NESTED: usize = 64;

/// The whole graph, one arm of a branch, or a loop's body.
#[derive(Default)]
pub(super) struct Block {
    /// Its stretches so far, without those of the blocks inside it.
    stretches: Vec<usize>,
    first_node: usize,
    pub first_buffer: usize,
    /// Those of the block around it.
    outer_equalities: Equalities,
    pub checked: HashSet<Dim>,
    /// The elements of small buffers, as sizes.
    pub known: HashMap<usize, Vec<Dim>>,
}

impl Block {
    pub fn outermost() -> Self {
        Self { stretches: vec![0], ..Self::default() }
    }

    /// The first of its stretches in which `size` is known.
    pub fn first_to_know(&self, size: &Dim) -> usize {
        let position = self.stretches.partition_point(|&stretch| stretch < size.known_from());
        self.stretches[position.min(self.stretches.len() - 1)]
    }
}

impl Builder<'_> {
    pub(super) fn block(&mut self) -> &mut Block {
        self.blocks.last_mut().expect("there is always a block")
    }

    pub(super) fn stretch(&self) -> usize {
        self.graph.controls.len()
    }

    /// A symbol that the next control sets, with its number.
    pub(super) fn symbol(&mut self, range: Range) -> (SymbolId, Dim) {
        self.symbol_from(self.stretch(), range)
    }

    /// The same for the control with this number.
    pub(super) fn symbol_from(&mut self, control: usize, range: Range) -> (SymbolId, Dim) {
        let index = SymbolId::new(self.graph.symbols);
        self.graph.symbols += 1;
        (index, Symbol { index, known_from: control + 1, range }.into())
    }

    /// Ends the present stretch, and returns the number of the control.
    pub(super) fn control(&mut self, passes: Vec<Pass>, sizes: Vec<(SymbolId, Dim)>, jump: Jump) -> usize {
        let goes_on = matches!(jump, Jump::None | Jump::EndIf | Jump::Repeat);
        self.graph.controls.push(Control { name: Arc::clone(&self.name), passes, sizes, jump });
        let stretch = self.stretch();
        self.block().stretches.extend(goes_on.then_some(stretch));
        stretch - 1
    }

    /// Has `build` add a block that starts with the present stretch.
    pub(super) fn inside<T>(&mut self, build: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        ensure!(self.blocks.len() <= MAX_NESTED, TooLarge, "branches and loops nest more than {MAX_NESTED} deep");
        self.blocks.push(Block {
            stretches: vec![self.stretch()],
            first_node: self.graph.nodes.len(),
            first_buffer: self.graph.buffers.len(),
            outer_equalities: self.equalities.clone(),
            ..Block::default()
        });
        let name = Arc::clone(&self.name);
        let result = build(self);
        self.name = name;
        self.close_block();
        result
    }

    /// Applies what the innermost block has learnt to all of it, and then forgets that.
    pub(super) fn close_block(&mut self) {
        let block = self.blocks.pop().expect("there is always a block");
        let mut equalities = std::mem::replace(&mut self.equalities, block.outer_equalities);
        if equalities.count() > self.equalities.count() {
            let mut simplify = |dim: &Dim| equalities.simplify(dim);
            let nodes = self.graph.nodes[block.first_node..].iter_mut();
            let operands = nodes.flat_map(|node| node.inputs.iter_mut().chain([&mut node.output]));
            let outputs = self.graph.outputs.iter_mut().map(|output| &mut output.tensor);
            operands.chain(outputs).for_each(|tensor| tensor.view = tensor.view.map_dims(&mut simplify));
            let buffers = self.graph.buffers[block.first_buffer..].iter_mut();
            buffers.flat_map(|buffer| &mut buffer.shape).for_each(|dim| *dim = simplify(dim));
        }
    }

    /// Has `build` add a branch or a loop, and takes all of that back unless it succeeds with `Some`.
    pub(super) fn attempt<T>(&mut self, build: impl FnOnce(&mut Self) -> Result<Option<T>>) -> Result<Option<T>> {
        let (nodes, checks, stretch) = (self.graph.nodes.len(), self.graph.checks.len(), self.stretch());
        let result = build(self);
        if !matches!(result, Ok(Some(_))) {
            self.graph.nodes.truncate(nodes);
            self.graph.checks.truncate(checks);
            self.graph.controls.truncate(stretch);
            self.block().stretches.retain(|&own| own <= stretch);
        }
        result
    }
}
