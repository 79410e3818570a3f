//! Lets a graph rely on sizes that a decoder always gives it.

use std::sync::Arc;

use tenstow_ir::dim::{Dim, Equalities};

use crate::graph::{BasicBlockId, Check, Graph};

/// Rewrites every size of the graph on the assumption that `zeros` are zero, and drops the checks that this proves.
pub(super) fn substitute(graph: &mut Graph, zeros: &[Dim]) {
    let mut equalities = Equalities::default();
    zeros.iter().for_each(|zero| equalities.learn_zero(zero));
    graph.map_dims(|dim| equalities.simplify(dim));
    graph.checks.retain(|check| !check.zero.is(0));
}

/// Adds a check of the inputs. A decoder meets it, but a saved program can also be opened as an ordinary model.
pub(super) fn require_zero(graph: &mut Graph, zero: Dim, message: &str) {
    let (node, basic_block) = (Arc::from("the decoder"), BasicBlockId::new(0));
    graph.checks.insert(0, Check { zero, node, message: message.into(), values: Vec::new(), basic_block });
}
