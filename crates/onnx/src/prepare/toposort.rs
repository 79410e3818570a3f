//! Topological sort of a graph's nodes, by depth-first search. Files are meant to be sorted already, but not all are.

use std::collections::{HashMap, HashSet};

use tenstow_core::{Result, bail, text};

use crate::file::proto::{Graph, Node};

#[derive(Clone, Copy, PartialEq)]
enum Visit {
    New,
    Open,
    Done,
}

/// The names that a node reads: its inputs, and what its subgraphs take from outside.
pub(crate) fn needs(node: &Node) -> Vec<&str> {
    node.input.iter().map(String::as_str).chain(node.subgraphs().flat_map(captures)).collect()
}

/// The names that a subgraph reads from the scopes around it.
fn captures(graph: &Graph) -> Vec<&str> {
    let weights = graph.initializer.iter().map(|tensor| &tensor.name[..]);
    let weights = weights.chain(graph.sparse_initializer.iter().map(|sparse| sparse.name()));
    let made = graph.input.iter().map(|info| &info.name).chain(graph.node.iter().flat_map(|node| &node.output));
    let local: HashSet<&str> = made.map(String::as_str).chain(weights).collect();
    let read = graph.node.iter().flat_map(needs).chain(graph.output.iter().map(|info| &info.name[..]));
    read.filter(|name| !local.contains(name)).collect()
}

/// Orders `nodes` so that each follows those whose outputs it reads. Nodes that are sorted already keep their order.
pub(crate) fn sorted(nodes: &[Node]) -> Result<Vec<&Node>> {
    let outputs =
        nodes.iter().enumerate().flat_map(|(index, node)| node.output.iter().map(move |name| (&name[..], index)));
    let producers: HashMap<&str, usize> = outputs.filter(|(name, _)| !name.is_empty()).collect();
    let needs: Vec<_> = nodes.iter().map(needs).collect();
    let (mut visits, mut order) = (vec![Visit::New; nodes.len()], Vec::with_capacity(nodes.len()));
    // The search stack holds each open node, with the number of its inputs that have been followed.
    let mut path: Vec<(usize, usize)> = Vec::new();
    for root in 0..nodes.len() {
        path.extend((visits[root] == Visit::New).then_some((root, 0)));
        while let Some((index, followed)) = path.pop() {
            let Some(input) = needs[index].get(followed) else {
                visits[index] = Visit::Done;
                order.push(&nodes[index]);
                continue;
            };
            visits[index] = Visit::Open;
            path.push((index, followed + 1));
            match producers.get(input).map(|&producer| (producer, visits[producer])) {
                Some((producer, Visit::New)) => path.push((producer, 0)),
                Some((producer, Visit::Open)) => {
                    let cycle = path
                        .iter()
                        .skip_while(|&&(index, _)| index != producer)
                        .map(|&(index, _)| nodes[index].label());
                    bail!(InvalidModel, "the graph has a cycle through {}", text::list(cycle.take(10)));
                }
                _ => {}
            }
        }
    }
    Ok(order)
}
