//! Writes a graph as bytecode.

mod control;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use tenstow_core::primitive::Primitive;
use tenstow_core::{DeviceId, Devices, Layout, Packing, Scope, Weight};
use tenstow_ir::bytecode::{
    Executable, Instruction, OutputSpec, PlaceId, ReturnValue, StorageRegister, TensorRegister,
};
use tenstow_ir::bytecode::{InputId, Route};
use tenstow_ir::dim::Dim;
use tenstow_ir::target::{PackedWeight, WeightUse};
use tenstow_ir::{Expr, ExpressionsBuilder};

use crate::Options;
use crate::flow::Step;
use crate::graph::{Check, Contents, Graph, Node, Output, Tensor};
use crate::view::View;

/// The most inputs that a message about a bad index names.
const MAX_BLAMED: usize = 4;

/// A constant's buffer, the view of it that a device holds, and that device.
type WeightKey = (usize, Layout, DeviceId);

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
    loaded: HashMap<(WeightKey, Packing, Scope), StorageRegister>,
    /// The matrices that some matmul takes as its packed weight.
    matmul_weights: HashSet<WeightKey>,
    /// For each buffer, its register once it has one.
    storages: Vec<Option<StorageRegister>>,
    registers: usize,
}

pub(crate) fn emit(graph: Graph, devices: &Devices, options: Options) -> Executable {
    let mut emitter = Emitter {
        graph: &graph,
        devices,
        inputs: HashMap::new(),
        expressions: ExpressionsBuilder::default(),
        loads: Vec::new(),
        code: Vec::new(),
        open_jumps: Vec::new(),
        weights: Vec::new(),
        loaded: HashMap::new(),
        matmul_weights: HashSet::new(),
        storages: vec![None; graph.buffers.len()],
        registers: 0,
    };
    for node in graph.nodes.iter().filter(|node| matches!(node.primitive, Primitive::MatMul(_))) {
        let key = |packed: PackedWeight| (node.inputs[1].buffer, packed.held, graph.place(&node.output).device);
        emitter.matmul_weights.extend(emitter.packed(node, 1).map(key));
    }
    let last_uses = graph.last_uses();
    let mut deaths: Vec<usize> = (0..graph.buffers.len()).filter(|&buffer| last_uses[buffer] != usize::MAX).collect();
    deaths.sort_by_key(|&buffer| last_uses[buffer]);
    let mut checks: Vec<&Check> = graph.checks.iter().collect();
    checks.sort_by_key(|check| check.stretch);
    let (mut deaths, mut checks) = (deaths.into_iter().peekable(), checks.into_iter().peekable());
    let (mut blames, mut stretch) = (blames(&graph).into_iter(), 0);

    emitter.read_inputs();
    for (now, step) in graph.steps().enumerate() {
        std::iter::from_fn(|| checks.next_if(|check| check.stretch == stretch)).for_each(|check| emitter.check(check));
        match step {
            Step::Node(node) => emitter.launch(node, blames.next().expect("each node has its blame")),
            Step::Passes(control) => emitter.passes(control),
            Step::Jump(control) => {
                emitter.jump(control);
                stretch += 1;
            }
        }
        let dying = std::iter::from_fn(|| deaths.next_if(|&buffer| options.reuse && last_uses[buffer] == now));
        dying.for_each(|buffer| emitter.kill(buffer));
    }
    checks.for_each(|check| emitter.check(check));
    deaths.for_each(|buffer| emitter.kill(buffer));
    let returned = graph.outputs.iter().map(|output| emitter.returned(output)).collect();
    emitter.code.push(Instruction::Ret(returned));

    let Emitter { expressions, loads, code, weights, registers, .. } = emitter;
    let caches = crate::passes::caches::find(&graph);
    let outputs = graph.outputs.into_iter().map(|Output { name, tensor, labels, .. }| {
        let shape = tensor.shape().iter().map(|size| Some(size.fixed()? as usize)).collect();
        OutputSpec { name, dtype: tensor.dtype, shape, labels }
    });
    Executable {
        device_count: devices.all().len(),
        host: devices.host(),
        inputs: graph.inputs,
        frozen_inputs: graph.frozen_inputs,
        outputs: outputs.collect(),
        kv_caches: caches,
        expressions: expressions.finish(),
        weights: weights.into(),
        code: control::after(loads, code).into(),
        fallbacks: graph.fallbacks,
        storage_registers: registers,
        symbols: graph.symbols,
        metadata: graph.metadata,
        reads_exactly: true,
    }
}

/// For each node that looks things up, the inputs of the graph that its indices come from.
fn blames(graph: &Graph) -> Vec<Vec<InputId>> {
    let origin = |contents: &Contents| if let Contents::Input(input) = *contents { vec![input] } else { Vec::new() };
    let mut origins: Vec<_> = graph.buffers.iter().map(|buffer| origin(&buffer.contents)).collect();
    let blame = |node: &Node| {
        let blame = if matches!(node.primitive, Primitive::Gather { .. } | Primitive::Scatter { .. }) {
            origins[node.inputs[1].buffer].clone()
        } else {
            Vec::new()
        };
        let operands = node.inputs.iter().chain([&node.output]);
        let mut all: Vec<InputId> = operands.flat_map(|tensor| origins[tensor.buffer].iter().copied()).collect();
        all.sort_unstable();
        all.dedup();
        all.truncate(MAX_BLAMED);
        origins[node.output.buffer] = all;
        blame
    };
    graph.nodes.iter().map(blame).collect()
}

impl Emitter<'_> {
    fn check(&mut self, Check { zero, node, message, values, .. }: &Check) {
        let (zero, values) = (self.expressions.add(zero), self.sizes(values));
        self.code.push(Instruction::Check { zero, node: Arc::clone(node), message: message.clone(), values });
    }

    fn returned(&mut self, Output { tensor, rank, .. }: &Output) -> ReturnValue {
        ReturnValue {
            storage: self.storage(tensor, 0.into()),
            sizes: self.sizes(tensor.shape()),
            rank: self.expressions.add(rank),
        }
    }

    fn launch(&mut self, node: &Node, blame: Vec<InputId>) {
        if node.changes_place {
            let (from, to) = (self.storage(&node.inputs[0], 0.into()), self.storage(&node.output, 0.into()));
            let route = Route { from: self.graph.place(&node.inputs[0]), to: self.graph.place(&node.output) };
            return self.code.push(Instruction::DeviceCopy { from, to, route, node: Arc::clone(&node.name) });
        }
        for (position, tensor) in node.inputs.iter().chain([&node.output]).enumerate() {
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
            more_outputs: Vec::new(),
            dims,
            node: Arc::clone(&node.name),
            blame,
        });
    }

    fn operand(&mut self, node: &Node, position: usize, tensor: &Tensor) -> (StorageRegister, View) {
        let device = self.graph.place(&node.output).device;
        let Some(PackedWeight { held, packing, scope, axis_order }) = self.packed(node, position) else {
            return (self.storage(tensor, device), tensor.view.clone());
        };
        let view = match axis_order {
            Some(order) => View::dense_in_order(tensor.shape(), &order),
            None => View::dense(tensor.shape()),
        };
        (self.load(tensor, (tensor.buffer, held, device), packing, scope), view)
    }

    /// How the device holds an operand of `node`, if it is a constant that the device wants packed.
    fn packed(&self, node: &Node, position: usize) -> Option<PackedWeight> {
        let (tensor, device) = (node.inputs.get(position)?, self.graph.place(&node.output).device);
        self.graph.source(tensor)?;
        let is_matmul_weight = |view: &Layout| {
            // A gather from panels can pick only whole rows.
            node.inputs[1].shape().last().is_some_and(|tuple| tuple.is(1))
                && self.matmul_weights.contains(&(tensor.buffer, view.clone(), device))
        };
        let weight =
            WeightUse { primitive: &node.primitive, position, dtype: tensor.dtype, view: &tensor.view.fixed()? };
        weight.packing(&self.devices[device], is_matmul_weight)
    }

    /// The register of the whole buffer of `tensor`, which is loaded or allocated here if this is its first use. An input
    /// or a constant is brought to `device`.
    fn storage(&mut self, tensor: &Tensor, device: DeviceId) -> StorageRegister {
        let buffer = &self.graph.buffers[tensor.buffer];
        match (&buffer.contents, self.storages[tensor.buffer]) {
            (_, Some(register)) => register,
            (&Contents::Input(input), _) => self.inputs.get(&(input, device)).copied().unwrap_or_else(|| {
                let to = self.register();
                self.loads.push(Instruction::LoadInput { to, input, place: PlaceId::global(device) });
                self.inputs.insert((input, device), to);
                to
            }),
            (Contents::Constant(_), _) => {
                let layout = View::dense(&buffer.shape).fixed().expect("a constant has a fixed shape");
                self.load(tensor, (tensor.buffer, layout, device), Packing::Strided, Scope::Global)
            }
            (Contents::Computed, _) => {
                let (to, shape) = (self.register(), self.sizes(&buffer.shape));
                self.code.push(Instruction::AllocStorage { to, dtype: buffer.dtype, shape, place: buffer.place });
                *self.storages[tensor.buffer].insert(to)
            }
        }
    }

    fn load(&mut self, tensor: &Tensor, key: WeightKey, packing: Packing, scope: Scope) -> StorageRegister {
        let key = (key, packing, scope);
        if let Some(&register) = self.loaded.get(&key) {
            return register;
        }
        let (to, source) = (self.register(), Arc::clone(self.graph.source(tensor).expect("the tensor is a constant")));
        self.loads.push(Instruction::LoadConst {
            to,
            weight: self.weights.len().into(),
            place: PlaceId { device: key.0.2, scope },
        });
        self.weights.push(Weight { source, dtype: tensor.dtype, layout: key.0.1.clone(), packing });
        self.loaded.insert(key, to);
        to
    }

    fn kill(&mut self, buffer: usize) {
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
