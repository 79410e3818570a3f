//! An order that computes each buffer only when it is needed, and frees it as soon as it can.
//!
//! The search is depth first. Of the inputs of a node, the one that needs most memory beyond its own result goes first, as
//! Sethi and Ullman order the subtrees of an expression. Whatever is ready and lets go of memory goes ahead of its turn.

use std::cmp::Reverse;
use std::collections::HashMap;

use super::{Block, Sizes};
use crate::graph::BufferId;

/// Nodes that stay together: each but the first is the only reader of the one before, and waits for nothing else.
#[derive(Default)]
struct Chain {
    nodes: Vec<usize>,
    /// The values that the first node reads and the last writes.
    inputs: Vec<usize>,
    outputs: Vec<usize>,
    /// The bytes of the largest buffer that it writes.
    largest: i128,
    /// How many of the inputs are not complete yet.
    missing: usize,
    is_done: bool,
}

/// A buffer that the block writes.
#[derive(Default)]
struct Value {
    bytes: i128,
    /// The chains that write it and that read it.
    writers: Vec<usize>,
    readers: Vec<usize>,
    /// How many of those have yet to run.
    unwritten: usize,
    unread: usize,
    outlives: bool,
    /// The peak of computing it from nothing, if nothing were shared.
    need: i128,
}

#[derive(Default)]
struct Schedule {
    chains: Vec<Chain>,
    values: Vec<Value>,
    order: Vec<usize>,
}

enum Visit {
    Value(usize),
    Chain(usize),
    Run(usize),
}

/// The positions of the nodes of `block`, in their new order.
pub(super) fn by_demand(block: &Block<'_>, sizes: &Sizes) -> Vec<usize> {
    let mut schedule = Schedule::of(block, sizes);
    schedule.rank_inputs();
    let is_last =
        |chain: &usize| schedule.chains[*chain].outputs.iter().all(|&value| schedule.values[value].readers.is_empty());
    let mut pending: Vec<_> = (0..schedule.chains.len()).rev().filter(is_last).map(Visit::Chain).collect();
    while let Some(visit) = pending.pop() {
        match visit {
            Visit::Value(value) if schedule.values[value].unwritten > 0 => {
                pending.extend(schedule.values[value].writers.iter().rev().copied().map(Visit::Chain));
            }
            Visit::Chain(chain) if !schedule.chains[chain].is_done => {
                pending.push(Visit::Run(chain));
                pending.extend(schedule.chains[chain].inputs.iter().rev().copied().map(Visit::Value));
            }
            Visit::Run(chain) => schedule.run(chain),
            _ => {}
        }
    }
    schedule.order
}

impl Schedule {
    fn of(block: &Block<'_>, sizes: &Sizes) -> Self {
        let (mut schedule, mut known) = (Self::default(), HashMap::<BufferId, usize>::new());
        let Self { chains, values, .. } = &mut schedule;
        for (index, node) in block.nodes.clone().map(|index| (index, block.node(index))) {
            let mut inputs: Vec<_> = node.inputs.iter().filter_map(|input| known.get(&input.buffer).copied()).collect();
            inputs.sort_unstable();
            inputs.dedup();
            let is_link = |input| block.uses.writer(input).is_some() && block.uses.is_only_read(input);
            let chain = match inputs[..] {
                [only] if node.inputs.iter().any(|input| known.get(&input.buffer) == Some(&only) && is_link(input)) => {
                    values[only].writers[0]
                }
                _ => {
                    inputs.iter().for_each(|&input| values[input].readers.push(chains.len()));
                    chains.push(Chain { missing: inputs.len(), inputs, ..Chain::default() });
                    chains.len() - 1
                }
            };
            chains[chain].nodes.push(index);
            chains[chain].outputs.clear();
            for buffer in node.outputs().map(|output| output.buffer) {
                let value = *known.entry(buffer).or_insert_with(|| {
                    values.push(Value { bytes: sizes[buffer], outlives: block.outlives(buffer), ..Value::default() });
                    values.len() - 1
                });
                values[value].writers.push(chain);
                chains[chain].outputs.push(value);
                chains[chain].largest = chains[chain].largest.max(sizes[buffer]);
            }
        }
        values
            .iter_mut()
            .for_each(|value| (value.unwritten, value.unread) = (value.writers.len(), value.readers.len()));
        schedule
    }

    /// Sorts the inputs of each chain into the order in which they are best computed.
    fn rank_inputs(&mut self) {
        // A chain comes after all that write its inputs, since only its first node waits for any.
        for chain in &mut self.chains {
            chain.inputs.sort_by_key(|&input| Reverse(self.values[input].need - self.values[input].bytes));
            let (mut held, mut need) = (0, 0);
            for value in chain.inputs.iter().map(|&input| &self.values[input]) {
                (held, need) = (held + value.bytes, need.max(held + value.need));
            }
            for &output in &chain.outputs {
                let value = &mut self.values[output];
                value.need = value.need.max(need).max(held + chain.largest);
            }
        }
    }

    /// Runs `first`, and then all that this makes [worth running early](Schedule::frees_memory).
    fn run(&mut self, first: usize) {
        let mut pending = vec![first];
        while let Some(index) = pending.pop() {
            let chain = &self.chains[index];
            if chain.is_done || index != first && (chain.missing > 0 || !self.frees_memory(chain)) {
                continue;
            }
            self.chains[index].is_done = true;
            self.order.extend(&self.chains[index].nodes);
            for &input in &self.chains[index].inputs {
                let value = &mut self.values[input];
                value.unread -= 1;
                if value.unread == 1 {
                    pending.extend(&value.readers);
                }
            }
            for output in std::mem::take(&mut self.chains[index].outputs) {
                let value = &mut self.values[output];
                value.unwritten -= 1;
                if value.unwritten == 0 {
                    value.readers.iter().for_each(|&reader| self.chains[reader].missing -= 1);
                    pending.extend(value.readers.iter().rev());
                }
            }
        }
    }

    /// Whether a chain adds no more than its share of the inputs that will go when all their readers have run.
    fn frees_memory(&self, chain: &Chain) -> bool {
        let [inputs, outputs] = [&chain.inputs, &chain.outputs].map(|all| all.iter().map(|&value| &self.values[value]));
        let freed: i128 = inputs.filter(|value| !value.outlives).map(|value| value.bytes / value.unread as i128).sum();
        let added = outputs.filter(|value| value.unwritten == value.writers.len()).map(|value| value.bytes).sum();
        freed > 0 && freed >= added
    }
}
