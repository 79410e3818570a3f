//! Makes one primitive of attention, which reads its operands where they lie and has its mask as parameters.
//!
//! `recognition` finds attention that is spelt out. `operands` and `band` then improve any attention node, from there or
//! from the importer. `affine`, `expression` and `trace` are their helpers.

mod affine;
mod band;
mod expression;
mod operands;
mod recognition;
mod trace;

use super::additions::expand_nodes;
use super::dead_code;
use super::patterns::rewrite_nodes;
use crate::graph::Graph;

pub(super) fn run(graph: &mut Graph) {
    expand_nodes(graph, recognition::recognise);
    dead_code::run(graph);
    rewrite_nodes(graph, operands::read_in_place);
    expand_nodes(graph, band::extract);
}
