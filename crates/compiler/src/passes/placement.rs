//! Device placement: gives each node a device, and copies what crosses between devices.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use tenstow_core::{DeviceId, Devices};
use tenstow_ir::bytecode::PlaceId;
use tenstow_ir::dim::Dim;
use tenstow_ir::target::device_for;

use crate::graph::{BasicBlockId, BufferId, Graph, Node};

pub(super) fn run(graph: &mut Graph, devices: &Devices) {
    if devices.all().len() > 1 {
        assign(graph, devices);
        insert_copies(graph, devices.host());
    }
}

/// Cuts the nodes into one run for each named device, with about as many weights in each. What a device declines goes
/// to the host.
fn assign(graph: &mut Graph, devices: &Devices) {
    let mut seen = HashSet::new();
    let mut new_weights = |node: &Node| -> u128 {
        let constants = node.inputs.iter().filter(|input| graph.source(input).is_some() && seen.insert(input.buffer));
        constants
            .map(|input| {
                Dim::product(&graph.buffers[input.buffer].shape).typical() as u128 * input.dtype.size() as u128
            })
            .sum()
    };
    // Counting a byte for each node also spreads a model that has no weights.
    let loads: Vec<u128> = graph.nodes.iter().map(|node| 1 + new_weights(node)).collect();
    let (total, mut before) = (loads.iter().sum::<u128>(), 0);

    let mut placed = HashSet::new();
    for (node, load) in graph.nodes.iter().zip(loads) {
        let mut device = DeviceId::new(((2 * before + load) * devices.named() as u128 / (2 * total)) as usize);
        before += load;
        // The parts of a concatenation are all written where the first is.
        if !placed.insert(node.output.buffer) {
            device = graph.place(&node.output).device;
        }
        let operands = node.operands().map(|tensor| (tensor.dtype, tensor.rank()));
        let place =
            PlaceId::global(device_for(devices, device, &node.name, &node.primitive, operands, &mut graph.fallbacks));
        node.outputs().for_each(|output| graph.buffers[output.buffer].place = place);
    }
}

/// The copies that one basic block has made, by their original and their device.
struct DeviceCopies {
    made: HashMap<(BufferId, DeviceId), BufferId>,
    host: DeviceId,
    basic_block: BasicBlockId,
}

impl DeviceCopies {
    /// A buffer on `device` with the elements of `buffer`, for the node called `name`.
    fn bring(&mut self, graph: &mut Graph, mut buffer: BufferId, device: DeviceId, name: &Arc<str>) -> BufferId {
        // Two GPUs exchange data through the host.
        for stop in [self.host, device] {
            if ![stop, device].contains(&graph.buffers[buffer].place.device) {
                buffer = *self.made.entry((buffer, stop)).or_insert_with(|| {
                    let (id, copy) = graph.copy_to(buffer, PlaceId::global(stop), name, self.basic_block);
                    graph.nodes.push(copy);
                    id
                });
            }
        }
        buffer
    }
}

fn insert_copies(graph: &mut Graph, host: DeviceId) {
    let (mut nodes, mut terminators) =
        (std::mem::take(&mut graph.nodes).into_iter().peekable(), graph.terminators.clone());
    let mut placed = HashSet::new();
    for basic_block in graph.basic_blocks() {
        let mut copies = DeviceCopies { made: HashMap::new(), host, basic_block };
        while let Some(mut node) = nodes.next_if(|node| node.basic_block == basic_block) {
            let device = graph.place(&node.output).device;
            for input in &mut node.inputs {
                if graph.is_computed(input) {
                    input.buffer = copies.bring(graph, input.buffer, device, &node.name);
                }
            }
            graph.nodes.push(node);
        }
        let Some(terminator) = terminators.get_mut(basic_block) else { break };
        for argument in &mut terminator.arguments {
            let Some(variable) = argument.variable() else { continue };
            // A variable is wherever its first value is.
            if placed.insert(variable) {
                graph.buffers[variable].place = graph.buffers[argument.from].place;
            }
            argument.from = copies.bring(graph, argument.from, graph.buffers[variable].place.device, &terminator.name);
        }
    }
    graph.terminators = terminators;
}
