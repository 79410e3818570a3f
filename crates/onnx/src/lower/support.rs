//! Refuses a model whose operators or opset are not supported, before any of it is lowered.

use std::collections::{BTreeMap, BTreeSet};

use tenstow_core::{Result, ensure, error};

use super::operator::FindOperator;
use crate::file::proto;

fn canonical(domain: &str) -> &str {
    if domain.is_empty() { "ai.onnx" } else { domain }
}

/// The version of `domain` that the model or one of its functions imports, or 0 if none does.
fn version_of(model: &proto::Model, domain: &str) -> i64 {
    let mut sets = model.opset_import.iter().chain(model.functions.iter().flat_map(|function| &function.opset_import));
    sets.find(|set| canonical(&set.domain) == canonical(domain)).map_or(0, |set| set.version)
}

/// Refuses a model that uses unknown operators, and lists them all, so that the user learns at once what is missing.
/// Returns the number of nodes, with those of subgraphs.
pub(super) fn require_operators(
    model: &proto::Model,
    graph: &proto::Graph,
    find_operator: FindOperator,
) -> Result<usize> {
    let mut unsupported: BTreeMap<(&str, &str), (&proto::Node, usize)> = BTreeMap::new();
    let (mut graphs, mut nodes) = (vec![graph], 0);
    while let Some(graph) = graphs.pop() {
        nodes += graph.node.len();
        for node in &graph.node {
            graphs.extend(node.subgraphs());
            if find_operator(node).is_none() {
                unsupported.entry((canonical(&node.domain), &node.op_type)).or_insert((node, 0)).1 += 1;
            }
        }
    }
    let lines = unsupported.iter().map(|(&(domain, name), &(first, count))| {
        let others = if count > 1 { format!(" and {} more", count - 1) } else { String::new() };
        format!("{name} ({domain}, version {}): {}{others}", version_of(model, domain), first.label())
    });
    let remedies: BTreeSet<_> = unsupported.keys().filter_map(|&(domain, name)| remedy(domain, name)).collect();
    let lines = lines.chain(remedies.into_iter().map(String::from));
    match unsupported.is_empty() {
        true => Ok(nodes),
        false => Err(error!(Unsupported, "the model uses operators that are not supported:").with_lines(lines)),
    }
}

/// Returns the model's version of the `ai.onnx` domain, which it must name if any node uses that domain.
pub(super) fn require_opset(model: &proto::Model, graph: &proto::Graph) -> Result<i64> {
    let opset = version_of(model, "");
    ensure!(
        opset >= 1 || graph.node.iter().all(|node| canonical(&node.domain) != canonical("")),
        InvalidModel,
        "the model uses standard operators, but does not say which opset of ai.onnx they are from"
    );
    Ok(opset)
}

/// What a user can do about an operator that one of ONNX Runtime's tools wrote, and that only it can run.
fn remedy(domain: &str, name: &str) -> Option<&'static str> {
    Some(match (domain, name) {
        ("com.microsoft.nchwc" | "com.ms.internal.nhwc", _) => {
            "ONNX Runtime saved this model in a layout for one kind of processor; use the original, or save it with \
             graph_optimization_level at ORT_ENABLE_EXTENDED or lower"
        }
        ("com.microsoft", "EPContext") => {
            "this model holds code that ONNX Runtime compiled for one accelerator; use the model that it was compiled from"
        }
        ("com.microsoft", "BeamSearch" | "GreedySearch" | "Sampling" | "WhisperBeamSearch") => {
            "this model holds ONNX Runtime's loop that generates tokens; export the encoder and the decoder without it"
        }
        ("ai.onnx.contrib", _) => {
            "ai.onnx.contrib is the domain of onnxruntime-extensions; export the model without its pre- and post-processing"
        }
        ("org.pytorch.aten", _) | ("ai.onnx", "ATen") => {
            "PyTorch left some operators untranslated; export the model without the ATen fallback"
        }
        _ => return None,
    })
}
