//! Lists the sizes that depend on data, under names that stay the same for as long as the model's own do.

use std::collections::HashMap;

use tenstow_core::index::IndexVec;
use tenstow_ir::ExpressionsBuilder;
use tenstow_ir::bytecode::{DataSize, DataSizeId, DataSizeKind};

use crate::graph::{self, Graph};

/// The graph's data sizes on which any of `expressions` depends.
pub(super) fn list(graph: &Graph, expressions: &mut ExpressionsBuilder) -> IndexVec<DataSizeId, DataSize> {
    let mut sizes = Vec::new();
    // A bound may be the only use of an earlier size.
    for graph::DataSize { name, node, symbol, kind, bound } in graph.data_sizes.iter().rev() {
        if expressions.uses(symbol.index) {
            let (name, node, bound) = (name.clone(), node.clone(), bound.as_ref().map(|bound| expressions.add(bound)));
            sizes.push(DataSize { name, node, symbol: symbol.index, kind: *kind, bound });
        }
    }
    sizes.reverse();
    // For each name that is taken, the last number that was added to it.
    let mut numbers = HashMap::new();
    for DataSize { name, .. } in sizes.iter_mut().filter(|size| size.kind != DataSizeKind::Trips) {
        let plain = name.clone();
        while numbers.contains_key(name) {
            let number: &mut usize = numbers.get_mut(&plain).expect("the plain name is taken");
            *number += 1;
            *name = format!("{plain}#{number}");
        }
        numbers.insert(name.clone(), 1);
    }
    sizes.into()
}
