//! `tenstow bench`: times repeated runs of a model, and with `--profile` each node.

use std::time::Duration;

use serde_json::json;
use tenstow::{NodeTime, Result, Session};
use tenstow_core::{PROGRESS, text};
use tracing::info_span;

use super::loaded::{Loaded, milliseconds};
use crate::arguments::Bench;
use crate::inputs;
use crate::report::{Report, table};

pub fn run(arguments: &Bench) -> Result<Report> {
    let mut loaded = Loaded::run_once(&arguments.job.target, |model| {
        let mut arrays = inputs::open(&arguments.job.files, model)?;
        inputs::make_up(&mut arrays, &arguments.job.shapes, model)?;
        Ok(arrays)
    })?;
    let runs = u64::from(arguments.runs);
    let mut times = info_span!("bench", runs).in_scope(|| {
        loaded.run(Session::run_into)?;
        repeat(runs, || Ok(loaded.run(Session::run_into)?.1))
    })?;
    let [median, least, most] = [median(&mut times), times[0], times[times.len() - 1]].map(milliseconds);

    let (mut text, mut json) = (String::new(), loaded.json());
    for (key, value) in [("median_ms", median), ("min_ms", least), ("max_ms", most)] {
        json[key] = value.into();
    }
    if arguments.profile {
        let profiles = info_span!("profile", runs).in_scope(|| repeat(runs, || Ok(loaded.run(Session::profile)?.0)));
        let nodes = typical_profile(profiles?);
        text = profile_tables(&nodes);
        let entry = |time: &NodeTime| json!({"node": time.node, "operation": time.operation, "shape": time.shape, "median_ms": milliseconds(time.duration)});
        json["profile"] = nodes.iter().map(entry).collect();
        let entry =
            |sum: Sum<'_>| json!({"kind": sum.name, "launches": sum.launches, "total_ms": milliseconds(sum.duration)});
        json["profile_by_kind"] = sums(&nodes, kind).into_iter().map(entry).collect();
    }
    text += &loaded.summary();
    text += &format!("median {median:.3} ms over {} runs (fastest {least:.3}, slowest {most:.3})\n", arguments.runs);
    Ok(Report { text, json })
}

fn repeat<T>(runs: u64, mut run: impl FnMut() -> Result<T>) -> Result<Vec<T>> {
    (0..runs).map(|_| run().inspect(|_| tracing::trace!(target: PROGRESS, runs = 1u64))).collect()
}

/// Sorts `times`, and returns their median.
fn median(times: &mut [Duration]) -> Duration {
    times.sort_unstable();
    (times[(times.len() - 1) / 2] + times[times.len() / 2]) / 2
}

/// The launches of the first run, each with its median time. Runs with another number of launches, which data can
/// cause, are left out.
fn typical_profile(runs: Vec<Vec<NodeTime>>) -> Vec<NodeTime> {
    let mut nodes = runs[0].clone();
    let runs: Vec<_> = runs.iter().filter(|run| run.len() == nodes.len()).collect();
    for (index, node) in nodes.iter_mut().enumerate() {
        node.duration = median(&mut runs.iter().map(|run| run[index].duration).collect::<Vec<_>>());
    }
    nodes
}

/// The launches that have one name.
struct Sum<'a> {
    name: &'a str,
    launches: usize,
    duration: Duration,
}

/// An operation without what has been fused into it: `matmul` for `matmul+bias+relu`.
fn kind(operation: &str) -> &str {
    operation.split_once('+').map_or(operation, |(kind, _)| kind)
}

/// Sums the launches whose operations have the same `name`, the largest first.
fn sums(nodes: &[NodeTime], name: fn(&str) -> &str) -> Vec<Sum<'_>> {
    let mut sums: Vec<Sum<'_>> = Vec::new();
    for node in nodes {
        let name = name(&node.operation);
        match sums.iter_mut().find(|sum| sum.name == name) {
            Some(sum) => (sum.launches, sum.duration) = (sum.launches + 1, sum.duration + node.duration),
            None => sums.push(Sum { name, launches: 1, duration: node.duration }),
        }
    }
    sums.sort_by_key(|sum| std::cmp::Reverse(sum.duration));
    sums
}

fn profile_tables(nodes: &[NodeTime]) -> String {
    let total: Duration = nodes.iter().map(|node| node.duration).sum();
    let time = |duration: Duration| format!("{:.3}", milliseconds(duration));
    let share = |duration: Duration| format!("{:.1}%", 100.0 * duration.div_duration_f64(total));

    let by_node = nodes.iter().map(|node| {
        [time(node.duration), share(node.duration), node.operation.clone(), text::shape(&node.shape), node.node.clone()]
    });
    let by_node =
        table(">><<<", [["ms", "share", "operation", "result", "node"].map(String::from)].into_iter().chain(by_node));
    let summed = |heading: &str, name: fn(&str) -> &str| {
        let row = |sum: Sum<'_>| [time(sum.duration), share(sum.duration), sum.name.into(), sum.launches.to_string()];
        let headings = ["ms", "share", heading, "launches"].map(String::from);
        table(">><>", [headings].into_iter().chain(sums(nodes, name).into_iter().map(row)))
    };
    format!("{by_node}\n{}\n{}\n", summed("operation", |operation| operation), summed("kind", kind))
}
