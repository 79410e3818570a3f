//! The passes, which rewrite the graph, one to a file. Each keeps the results, up to rounding. `additions`,
//! `patterns` and `rounding` are their helpers.

mod activations;
mod additions;
mod attention;
mod common_subexpressions;
mod copy_propagation;
mod dead_code;
mod decoder;
mod dequant_fusion;
mod destination_passing;
mod epilogues;
mod fuse_maps;
mod half_floats;
mod half_weights;
mod in_place;
mod moves;
mod normalization;
mod patterns;
mod placement;
mod planar_pools;
mod powers;
mod rounding;
mod scheduling;
mod scopes;
mod sub_bytes;

use tenstow_core::{Devices, Result};
use tenstow_ir::decoder::{CacheType, DecoderInputs};

use crate::{Graph, Options};

pub(crate) fn run(graph: &mut Graph, devices: &Devices, options: Options) {
    fuse(graph, options);
    assign_memory(graph, devices, options);
}

/// Runs the passes, and between them fits a language model to decoding.
pub(crate) fn run_for_decoder(graph: &mut Graph, devices: &Devices, cache: CacheType) -> Result<()> {
    let inputs = DecoderInputs::find(&graph.inputs)?;
    decoder::fix_batch(graph, &inputs);
    fuse(graph, Options::default());
    decoder::fix_outputs(graph, &inputs, cache)?;
    assign_memory(graph, devices, Options::default());
    Ok(())
}

/// The passes that decide what is computed.
fn fuse(graph: &mut Graph, options: Options) {
    // Patterns come first, while each elementwise node is still a single operation.
    let fusions = [
        half_floats::run,
        normalization::run,
        activations::run,
        attention::run,
        dequant_fusion::run,
        sub_bytes::run,
        copy_propagation::run,
        epilogues::run,
        dequant_fusion::requantization::run,
        powers::run,
        fuse_maps::run,
        common_subexpressions::run,
    ];
    dead_code::run(graph);
    for pass in fusions.into_iter().filter(|_| options.fuse) {
        pass(graph);
        dead_code::run(graph);
    }
}

/// The passes that decide where each result is written.
fn assign_memory(graph: &mut Graph, devices: &Devices, options: Options) {
    if options.fuse {
        planar_pools::run(graph, devices);
        destination_passing::run(graph);
    }
    if options.reuse {
        moves::run(graph);
        dead_code::run(graph);
        scheduling::run(graph);
    }
    placement::run(graph, devices);
    half_weights::run(graph, devices);
    scopes::run(graph, devices);
    if options.reuse {
        in_place::run(graph, devices);
    }
}
