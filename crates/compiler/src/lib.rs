//! From operators to bytecode: a [`Builder`] lowers them to a [`Graph`] of primitives over strided views, passes
//! rewrite the graph, and [`compile`] emits it.
//!
//! The folders are layers, and each imports only those listed before it:
//!
//! - `graph`: buffers, views of them, nodes and control flow.
//! - `analysis`: facts about a graph, such as liveness, which change nothing.
//! - `builder`: the lowering of operators. A new composition of primitives goes here.
//! - `passes`: the rewrites of a graph. A new pass is a file there and a line in `passes::run`.
//! - `emit`: the bytecode for a graph.
//!
//! This crate is internal to Tenstow and has no stable API; use the `tenstow` crate.

mod analysis;
mod builder;
mod emit;
mod graph;
mod passes;

pub use builder::{
    Arithmetic, Arm, AttentionParams, Builder, ConvTransposeParams, Ensemble, Formula, Iteration, Overhang, Padding,
    Quantized, RecurrentOperands, Subtree, WindowParams,
};
pub use graph::{AttentionMask, Graph, QueryOffset, SubByte, Tensor};
use tenstow_core::{Devices, Result};
use tenstow_ir::bytecode::Executable;
use tenstow_ir::decoder::CacheType;

/// Which optimisations run. Tests turn them off to get a reference.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// Whether to recognise patterns, and merge primitives and copies.
    pub fuse: bool,
    /// Whether to write results over inputs, and share the arena between tensors.
    pub reuse: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self { fuse: true, reuse: true }
    }
}

/// Optimises `graph`, places it on `devices`, and emits it.
pub fn compile(mut graph: Graph, devices: &Devices, options: Options) -> Executable {
    passes::run(&mut graph, devices, options);
    emit::emit(graph, devices, options)
}

/// Compiles a language model for one sequence. The program returns only the last position's logits and its KV caches, which
/// have the type `cache` unless more than attention reads them.
pub fn compile_decoder(mut graph: Graph, devices: &Devices, cache: CacheType) -> Result<Executable> {
    passes::run_for_decoder(&mut graph, devices, cache)?;
    Ok(emit::emit(graph, devices, Options::default()))
}
