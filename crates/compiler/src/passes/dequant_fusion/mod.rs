//! Dequant fusion: has products and look-ups read half-float and quantised tensors as they are stored, instead of a
//! `float32` copy. `stored` finds that form, and `products` and `lookups` rewrite the nodes.

mod lookups;
mod products;
mod stored;

use crate::graph::Graph;

pub(super) fn run(graph: &mut Graph) {
    products::run(graph);
    lookups::run(graph);
}
