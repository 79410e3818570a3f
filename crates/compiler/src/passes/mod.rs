//! Rewrites of the graph, one to a file. Each keeps the results, up to rounding.

mod activations;
mod attention;
pub(crate) mod caches;
mod dead_code;
mod epilogues;
mod forward_copies;
mod fuse_maps;
mod half_floats;
mod in_place;
mod narrow_weights;
mod normalization;
mod patterns;
mod placement;
mod powers;
mod redirect_outputs;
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
        narrow_weights::run,
        forward_copies::run,
        epilogues::run,
        powers::run,
        fuse_maps::run,
        redirect_outputs::run,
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
