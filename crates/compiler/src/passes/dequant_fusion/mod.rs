//! Dequant fusion: has products and look-ups read half-float and quantised tensors as they are stored, instead of a
//! `float32` copy. `stored` finds that form, and `products` and `lookups` rewrite the nodes. Once epilogues are
//! fused, `requantization` has results written as bytes too.

mod lookups;
mod products;
pub(super) mod requantization;
mod stored;

use crate::graph::Graph;

pub(super) fn run(graph: &mut Graph) {
    requantization::copy_bytes(graph);
    products::run(graph);
    lookups::run(graph);
}
