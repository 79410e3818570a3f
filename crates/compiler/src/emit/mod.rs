//! Writes a graph as bytecode. This file has the order of the code and the launches; `operands` finds their storages,
//! `terminators` writes the control flow, and `data_sizes` lists what a plan cannot know.

mod data_sizes;
mod operands;
mod terminators;

use std::collections::HashMap;
use std::sync::Arc;

use tenstow_core::index::IndexVec;
use tenstow_core::primitive::Primitive;
use tenstow_core::{DeviceId, Devices, Layout, Packing, Scope, Weight};
use tenstow_ir::bytecode::{
    Executable, InputId, Instruction, OutputSpec, ReturnValue, Route, StorageRegister, TensorRegister, Variance,
};
use tenstow_ir::dim::Dim;
use tenstow_ir::{Expr, ExpressionsBuilder};

use crate::Options;
use crate::analysis::{blame, kv_cache, liveness};
use crate::graph::{BasicBlockId, BufferId, Check, Graph, Node, Output, Step};

/// The view of a constant that a device holds.
#[derive(PartialEq, Eq, Hash)]
struct HeldView {
    buffer: BufferId,
    layout: Layout,
    device: DeviceId,
}

/// What tells one weight of a program from another.
#[derive(PartialEq, Eq, Hash)]
struct WeightKey {
    held: HeldView,
    packing: Packing,
    scope: Scope,
}

struct Emitter<'a> {
    graph: &'a Graph,
    devices: &'a Devices,
    /// The register of each input on each device that reads it.
    inputs: HashMap<(InputId, DeviceId), StorageRegister>,
    expressions: ExpressionsBuilder,
    /// The instructions that load inputs and weights, which come first.
    loads: Vec<Instruction>,
    code: Vec<Instruction>,
    /// For each open branch or loop, its jump forward, whose target is not yet known.
    open_jumps: Vec<usize>,
    weights: Vec<Weight>,
    loaded: HashMap<WeightKey, StorageRegister>,
    /// The constant matrices on the right of matmuls, each with the first primitive and position that take it.
    matmul_weights: HashMap<HeldView, (Primitive, usize)>,
    /// For each computed buffer, its register once it has one.
    storages: IndexVec<BufferId, Option<StorageRegister>>,
    registers: usize,
}

pub(crate) fn emit(graph: Graph, devices: &Devices, options: Options) -> Executable {
    let mut emitter = Emitter::new(&graph, devices);
    emitter.find_matmul_weights();
    emitter.read_inputs();
    emitter.body(options);
    let returned = graph.outputs.iter().map(|output| emitter.returned(output)).collect();
    emitter.code.push(Instruction::Ret(returned));

    let Emitter { mut expressions, loads, code, weights, registers, .. } = emitter;
    let (kv_caches, data_sizes) = (kv_cache::find(&graph), data_sizes::list(&graph, &mut expressions));
    let guard = graph.guards.into_iter().reduce(|sum, flag| sum.running_total(&flag)).map(|sum| expressions.add(&sum));
    let outputs = graph.outputs.into_iter().map(|Output { name, tensor, labels, encoding, .. }| {
        let shape = tensor.shape().iter().map(|size| Some(size.fixed()? as usize)).collect();
        OutputSpec { name, dtype: tensor.dtype, shape, labels, encoding }
    });
    Executable {
        device_count: devices.all().len(),
        host: devices.host(),
        inputs: graph.inputs,
        frozen_inputs: graph.frozen_inputs,
        outputs: outputs.collect(),
        strings: graph.strings,
        kv_caches,
        expressions: expressions.finish(),
        weights: weights.into(),
        code: terminators::after(loads, code).into(),
        fallbacks: graph.fallbacks,
        storage_registers: registers,
        symbols: graph.symbols,
        metadata: graph.metadata,
        reads_exactly: true,
        data_sizes,
        variance: Variance { guard, ..graph.variance },
    }
}

impl<'a> Emitter<'a> {
    fn new(graph: &'a Graph, devices: &'a Devices) -> Self {
        Self {
            graph,
            devices,
            inputs: HashMap::new(),
            expressions: ExpressionsBuilder::default(),
            loads: Vec::new(),
            code: Vec::new(),
            open_jumps: Vec::new(),
            weights: Vec::new(),
            loaded: HashMap::new(),
            matmul_weights: HashMap::new(),
            storages: graph.per_buffer(None),
            registers: 0,
        }
    }

    /// Writes the graph's steps. Each check comes at the start of its basic block, and each kill where a live range ends.
    fn body(&mut self, options: Options) {
        let (graph, live_until) = (self.graph, liveness::live_until(self.graph));
        let mut kills: Vec<_> = graph.buffers.indices().filter(|&id| live_until[id] != liveness::NEVER).collect();
        kills.sort_by_key(|&buffer| live_until[buffer]);
        let mut checks: Vec<&Check> = graph.checks.iter().collect();
        checks.sort_by_key(|check| check.basic_block);
        let (mut kills, mut checks) = (kills.into_iter().peekable(), checks.into_iter().peekable());
        let (mut blames, mut basic_block) = (blame::blames(graph).into_iter(), BasicBlockId::new(0));

        for (now, step) in graph.steps().enumerate() {
            while let Some(check) = checks.next_if(|check| check.basic_block == basic_block) {
                self.check(check);
            }
            match step {
                Step::Node(node) => self.launch(node, blames.next().expect("each node has its blame")),
                Step::Arguments(terminator) => self.arguments(terminator, |buffer| live_until[buffer] == now),
                Step::Jump(terminator) => {
                    self.jump(terminator);
                    basic_block += 1;
                }
            }
            while let Some(buffer) = kills.next_if(|&buffer| options.reuse && live_until[buffer] == now) {
                self.kill(buffer);
            }
        }
        checks.for_each(|check| self.check(check));
        kills.for_each(|buffer| self.kill(buffer));
    }

    fn check(&mut self, Check { zero, node, message, values, .. }: &Check) {
        let (zero, values) = (self.expressions.add(zero), self.sizes(values));
        self.code.push(Instruction::Check { zero, node: Arc::clone(node), message: message.clone(), values });
    }

    fn returned(&mut self, Output { tensor, rank, .. }: &Output) -> ReturnValue {
        ReturnValue {
            storage: self.computed_storage(tensor.buffer),
            sizes: self.sizes(tensor.shape()),
            rank: self.expressions.add(rank),
        }
    }

    fn launch(&mut self, node: &Node, blame: Vec<InputId>) {
        if node.changes_place {
            let (from, to) = (self.computed_storage(node.inputs[0].buffer), self.computed_storage(node.output.buffer));
            let route = Route { from: self.graph.place(&node.inputs[0]), to: self.graph.place(&node.output) };
            return self.code.push(Instruction::DeviceCopy { from, to, route, node: Arc::clone(&node.name) });
        }
        for (position, tensor) in node.operands().enumerate() {
            let (storage, view) = self.operand(node, position, tensor);
            let (shape, strides, offset) =
                (self.sizes(&view.shape), self.sizes(&view.strides), self.expressions.add(&view.offset));
            self.code.push(Instruction::AllocTensor {
                to: TensorRegister::new(position),
                storage,
                shape,
                strides,
                offset,
            });
        }
        let dims = self.sizes(&node.dims);
        self.code.push(Instruction::Launch {
            primitive: node.primitive.clone(),
            inputs: (0..node.inputs.len()).map(TensorRegister::new).collect(),
            output: TensorRegister::new(node.inputs.len()),
            more_outputs: (node.inputs.len() + 1..node.operands().count()).map(TensorRegister::new).collect(),
            dims,
            node: Arc::clone(&node.name),
            blame,
        });
    }

    fn kill(&mut self, buffer: BufferId) {
        self.code.extend(self.storages[buffer].take().map(Instruction::Kill));
    }

    fn register(&mut self) -> StorageRegister {
        self.registers += 1;
        StorageRegister::new(self.registers - 1)
    }

    fn sizes(&mut self, dims: &[Dim]) -> Vec<Expr> {
        dims.iter().map(|dim| self.expressions.add(dim)).collect()
    }
}
