//! Writes a graph as bytecode.

mod control;

use std::collections::HashMap;
use std::sync::Arc;

use tenstow_core::primitive::Primitive;
use tenstow_core::{Devices, Layout, Packing, Scope, Weight};
use tenstow_ir::bytecode::{Executable, Instruction, OutputSpec, Returned, Role, StorageRegister, TensorRegister};
use tenstow_ir::dim::Dim;
use tenstow_ir::{Expr, ExpressionsBuilder};

use crate::Options;
use crate::flow::Step;
use crate::graph::{Check, Contents, Graph, Node, Output, Tensor};
use crate::view::View;

/// The most inputs that a message about a bad index names.
const MAX_BLAMED: usize = 4;

/// A constant's buffer, the view of it that a device holds, and that device.
type WeightKey = (usize, Layout, usize);

struct Emitter<'a> {
    graph: &'a Graph,
    devices: &'a Devices,
    /// The register of each input on each device that reads it.
    inputs: HashMap<(usize, usize), StorageRegister>,
    expressions: ExpressionsBuilder,
    /// The instructions that load inputs and weights, which come first.
    loads: Vec<Instruction>,
    code: Vec<Instruction>,
    /// For each open branch or loop, its jump forward, whose target is not yet known.
    open_jumps: Vec<usize>,
    weights: Vec<Weight>,
    loaded: HashMap<(WeightKey, Packing, Scope), StorageRegister>,
    /// The packing of each matrix that some matmul takes as its weight.
    packed_matrices: HashMap<WeightKey, Packing>,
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
        packed_matrices: HashMap::new(),
        storages: vec![None; graph.buffers.len()],
        registers: 0,
    };
    for node in graph.nodes.iter().filter(|node| matches!(node.primitive, Primitive::MatMul(_))) {
        emitter.packed_matrices.extend(emitter.arranged(node, 1));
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
        inputs: graph.inputs,
        frozen_inputs: graph.frozen_inputs,
        outputs: outputs.collect(),
        caches,
        expressions: expressions.finish(),
        weights,
        code: control::after(loads, code),
        declined: graph.declined,
        storage_registers: registers,
        symbols: graph.symbols,
        metadata: graph.metadata,
        reads_exactly: true,
    }
}

/// For each node that looks things up, the inputs of the graph that its indices come from.
fn blames(graph: &Graph) -> Vec<Vec<usize>> {
    let origin = |contents: &Contents| if let Contents::Input(input) = *contents { vec![input] } else { Vec::new() };
    let mut origins: Vec<_> = graph.buffers.iter().map(|buffer| origin(&buffer.contents)).collect();
    let blame = |node: &Node| {
        let blame = if matches!(node.primitive, Primitive::Gather { .. } | Primitive::Scatter { .. }) {
            origins[node.inputs[1].buffer].clone()
        } else {
            Vec::new()
        };
        let operands = node.inputs.iter().chain([&node.output]);
        let mut all: Vec<usize> = operands.flat_map(|tensor| origins[tensor.buffer].iter().copied()).collect();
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

    fn returned(&mut self, Output { tensor, rank, .. }: &Output) -> Returned {
        Returned {
            storage: self.storage(tensor, 0),
            sizes: self.sizes(tensor.shape()),
            rank: self.expressions.add(rank),
        }
    }

    fn launch(&mut self, node: &Node, blame: Vec<usize>) {
        if node.changes_place {
            let (from, to) = (self.storage(&node.inputs[0], 0), self.storage(&node.output, 0));
            let places = [&node.inputs[0], &node.output].map(|tensor| self.graph.place(tensor));
            return self.code.push(Instruction::DeviceCopy { from, to, places, node: Arc::clone(&node.name) });
        }
        for (position, tensor) in node.inputs.iter().chain([&node.output]).enumerate() {
            let (storage, view) = self.operand(node, position, tensor);
            let (shape, strides, offset) =
                (self.sizes(&view.shape), self.sizes(&view.strides), self.expressions.add(&view.offset));
            self.code.push(Instruction::AllocTensor { to: TensorRegister(position), storage, shape, strides, offset });
        }
        let dims = self.sizes(&node.dims);
        self.code.push(Instruction::Launch {
            primitive: node.primitive.clone(),
            inputs: (0..node.inputs.len()).map(TensorRegister).collect(),
            output: TensorRegister(node.inputs.len()),
            dims,
            node: Arc::clone(&node.name),
            blame,
        });
    }

    fn operand(&mut self, node: &Node, position: usize, tensor: &Tensor) -> (StorageRegister, View) {
        let device = self.graph.place(&node.output).device;
        if let Some((key, packing)) = self.arranged(node, position) {
            let is_window = matches!(node.primitive, Primitive::Conv(..) | Primitive::DepthwiseConv(..));
            let in_texture = is_window
                && tensor.dtype != tenstow_core::DType::BF16
                && matches!(packing, Packing::Panels { width: 4, .. })
                && self.devices[device].textures().is_some();
            let scope = if in_texture { Scope::TextureWeight } else { Scope::Global };
            return (self.load(tensor, key, packing, scope), View::dense(tensor.shape()));
        }
        // An embedding that is also the output projection is read from that one packed copy.
        if let (Primitive::Gather { batch_axes: 0 }, 0, 2) = (&node.primitive, position, tensor.rank())
            && node.inputs[1].shape().last().is_some_and(|tuple| tuple.is(1))
            && let Some(key) = tensor.view.select([1, 0]).fixed().map(|transposed| (tensor.buffer, transposed, device))
            && let Some(&packing) = self.packed_matrices.get(&key)
        {
            return (self.load(tensor, key, packing, Scope::Global), View::dense_in_order(tensor.shape(), &[1, 0]));
        }
        (self.storage(tensor, device), tensor.view.clone())
    }

    /// How the device holds an operand, if it is a constant that the node wants arranged in its own way.
    fn arranged(&self, node: &Node, position: usize) -> Option<(WeightKey, Packing)> {
        let tensor = node.inputs.get(position).filter(|_| position == 1 && node.primitive.epilogue().is_some())?;
        let layout = self.graph.source(tensor).and(tensor.view.fixed())?;
        let device = self.graph.place(&node.output).device;
        let packing = self.devices[device].backend().packing(&node.primitive, tensor.dtype, &layout.shape);
        let as_it_lies = packing == Packing::Strided && matches!(node.primitive, Primitive::MatMul(_));
        (!as_it_lies).then_some(((tensor.buffer, layout, device), packing))
    }

    /// The register of the whole buffer of `tensor`, which is loaded or allocated here if this is its first use. An input
    /// or a constant is brought to `device`.
    fn storage(&mut self, tensor: &Tensor, device: usize) -> StorageRegister {
        let buffer = &self.graph.buffers[tensor.buffer];
        match (&buffer.contents, self.storages[tensor.buffer]) {
            (_, Some(register)) => register,
            (&Contents::Input(input), _) => self.inputs.get(&(input, device)).copied().unwrap_or_else(|| {
                let to = self.register();
                self.loads.push(Instruction::LoadInput { to, input, place: Role::global(device) });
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
            weight: self.weights.len(),
            place: Role { device: key.0.2, scope },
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
        StorageRegister(self.registers - 1)
    }

    fn sizes(&mut self, dims: &[Dim]) -> Vec<Expr> {
        dims.iter().map(|dim| self.expressions.add(dim)).collect()
    }
}
