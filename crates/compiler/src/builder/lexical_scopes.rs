//! The builder's lexical scopes. What it knows inside a branch or a loop's body holds only there.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use tenstow_core::{Result, ensure};
use tenstow_ir::dim::{Dim, Equalities, Range, Symbol, SymbolId};

use super::Builder;
use crate::graph::{BasicBlockId, BlockArgument, BufferId, Jump, Node, Terminator};

/// How deeply branches and loops may nest.
const MAX_NESTED: usize = 64;

/// The whole graph, one arm of a branch, or a loop's body.
#[derive(Default)]
pub(super) struct LexicalScope {
    /// The lexical scope's basic blocks so far, without those of the lexical scopes inside it.
    basic_blocks: Vec<BasicBlockId>,
    first_node: usize,
    pub first_buffer: BufferId,
    /// The equalities of the enclosing lexical scope.
    outer_equalities: Equalities,
    /// The sizes that are checked to be zero.
    pub checked: HashSet<Dim>,
    /// The elements of small buffers, as sizes.
    pub known: HashMap<BufferId, Vec<Dim>>,
}

impl LexicalScope {
    pub fn outermost() -> Self {
        Self { basic_blocks: vec![BasicBlockId::new(0)], ..Self::default() }
    }

    /// The first of the lexical scope's basic blocks in which `size` is known.
    pub fn first_to_know(&self, size: &Dim) -> BasicBlockId {
        let position = self.basic_blocks.partition_point(|&basic_block| basic_block.index() < size.known_from());
        self.basic_blocks[position.min(self.basic_blocks.len() - 1)]
    }
}

impl Builder<'_> {
    /// Whether all that follows the making of `symbol` lies in the innermost lexical scope.
    pub(super) fn is_local(&self, symbol: Symbol) -> bool {
        matches!(&self.scopes[..], [.., innermost] if self.scopes.len() == 1 || symbol.known_from > innermost.basic_blocks[0].index())
    }

    /// The innermost lexical scope.
    pub(super) fn scope(&mut self) -> &mut LexicalScope {
        self.scopes.last_mut().expect("there is always a scope")
    }

    /// The basic block that is being built.
    pub(super) fn basic_block(&self) -> BasicBlockId {
        self.graph.terminators.next_idx()
    }

    /// The present point of the program. A size is known here unless it is [known from](Dim::known_from) a later one.
    pub fn now(&self) -> usize {
        self.basic_block().index()
    }

    /// A symbol that the next terminator sets, with its number.
    pub(super) fn symbol(&mut self, range: Range) -> (SymbolId, Dim) {
        self.symbol_from(self.basic_block(), range)
    }

    /// A symbol that the terminator of `basic_block` sets, with its number.
    pub(super) fn symbol_from(&mut self, basic_block: BasicBlockId, range: Range) -> (SymbolId, Dim) {
        let index = SymbolId::new(self.graph.symbols);
        self.graph.symbols += 1;
        (index, Symbol { index, known_from: basic_block.index() + 1, range }.into())
    }

    /// Ends the present basic block, and returns it.
    pub(super) fn terminate(
        &mut self,
        arguments: Vec<BlockArgument>,
        sizes: Vec<(SymbolId, Dim)>,
        jump: Jump,
    ) -> BasicBlockId {
        let goes_on = matches!(jump, Jump::None | Jump::EndIf | Jump::Repeat);
        self.graph.terminators.push(Terminator { name: Arc::clone(&self.name), arguments, sizes, jump });
        let basic_block = self.basic_block();
        self.scope().basic_blocks.extend(goes_on.then_some(basic_block));
        basic_block - 1
    }

    /// Has `build` add a lexical scope that starts with the present basic block.
    pub(super) fn inside<T>(&mut self, build: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        ensure!(self.scopes.len() <= MAX_NESTED, TooLarge, "branches and loops nest more than {MAX_NESTED} deep");
        self.scopes.push(LexicalScope {
            basic_blocks: vec![self.basic_block()],
            first_node: self.graph.nodes.len(),
            first_buffer: self.graph.buffers.next_idx(),
            outer_equalities: self.equalities.clone(),
            ..LexicalScope::default()
        });
        let name = Arc::clone(&self.name);
        let result = build(self);
        self.name = name;
        self.close_frame();
        result
    }

    /// Applies what the innermost lexical scope has learnt to all of it, and then forgets that.
    pub(super) fn close_frame(&mut self) {
        let scope = self.scopes.pop().expect("there is always a scope");
        let mut equalities = std::mem::replace(&mut self.equalities, scope.outer_equalities);
        if equalities.count() > self.equalities.count() {
            let mut simplify = |dim: &Dim| equalities.simplify(dim);
            let nodes = self.graph.nodes[scope.first_node..].iter_mut();
            let operands = nodes.flat_map(Node::operands_mut);
            let outputs = self.graph.outputs.iter_mut().map(|output| &mut output.tensor);
            operands.chain(outputs).for_each(|tensor| tensor.view = tensor.view.map_dims(&mut simplify));
            let buffers = self.graph.buffers[scope.first_buffer..].iter_mut();
            buffers.flat_map(|buffer| &mut buffer.shape).for_each(|dim| *dim = simplify(dim));
        }
    }

    /// Has `build` add a branch or a loop, and takes all of that back unless it succeeds with `Some`.
    pub(super) fn attempt<T>(&mut self, build: impl FnOnce(&mut Self) -> Result<Option<T>>) -> Result<Option<T>> {
        let (nodes, checks, basic_block) = (self.graph.nodes.len(), self.graph.checks.len(), self.basic_block());
        let result = build(self);
        if !matches!(result, Ok(Some(_))) {
            self.graph.nodes.truncate(nodes);
            self.graph.checks.truncate(checks);
            self.graph.terminators.truncate(basic_block.index());
            self.scope().basic_blocks.retain(|&kept| kept <= basic_block);
        }
        result
    }
}
