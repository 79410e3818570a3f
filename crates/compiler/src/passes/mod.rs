//! The passes, which rewrite the graph, one to a file. Each keeps the results, up to rounding. `patterns` and `rounding`
//! are their helpers.

mod activations;
mod attention;
mod copy_propagation;
mod dead_code;
mod dequant_fusion;
mod destination_passing;
mod epilogues;
mod fuse_maps;
mod half_floats;
mod in_place;
mod normalization;
mod patterns;
mod placement;
mod powers;
mod rounding;
mod scopes;

use tenstow_core::Devices;

use crate::{Graph, Options};

pub(crate) fn run(graph: &mut Graph, devices: &Devices, options: Options) {
    // Patterns come first, while each elementwise node is still a single operation.
    let fusions = [
        half_floats::run,
        normalization::run,
        activations::run,
        attention::run,
        dequant_fusion::run,
        copy_propagation::run,
        epilogues::run,
        powers::run,
        fuse_maps::run,
        destination_passing::run,
    ];
    dead_code::run(graph);
    for pass in fusions.into_iter().filter(|_| options.fuse) {
        pass(graph);
        dead_code::run(graph);
    }
    placement::run(graph, devices);
    scopes::run(graph, devices);
    if options.reuse {
        in_place::run(graph);
    }
}
