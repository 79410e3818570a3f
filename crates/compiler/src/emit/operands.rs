//! Finds the storage of each operand: loads inputs and weights, and allocates what is computed.

use std::sync::Arc;

use tenstow_core::{DeviceId, Layout, Packing, Scope, Weight};
use tenstow_ir::bytecode::{Instruction, PlaceId, StorageRegister};
use tenstow_ir::target::{PackedWeight, WeightUse};

use super::{Emitter, HeldView, WeightKey};
use crate::graph::{BufferId, Contents, Node, Tensor, View};

impl Emitter<'_> {
    /// Notes the constant matrices that matmuls take, so that a look-up in a tied embedding can share them.
    pub(super) fn find_matmul_weights(&mut self) {
        for node in self.graph.nodes.iter().filter(|node| node.primitive.epilogue().is_some()) {
            let device = self.graph.place(&node.output).device;
            for (position, tensor) in node.inputs.iter().enumerate() {
                let Some(layout) = self.graph.source(tensor).and_then(|_| tensor.view.fixed()) else { continue };
                if (WeightUse { primitive: &node.primitive, position, dtype: tensor.dtype, view: &layout })
                    .can_be_tied()
                {
                    let held = HeldView { buffer: tensor.buffer, layout, device };
                    self.matmul_weights.entry(held).or_insert_with(|| (node.primitive.clone(), position));
                }
            }
        }
    }

    /// The storage of the operand of `node` at `position`, and the view of it that the launch takes.
    pub(super) fn operand(&mut self, node: &Node, position: usize, tensor: &Tensor) -> (StorageRegister, View) {
        let device = self.graph.place(&node.output).device;
        let Some(PackedWeight { held, packing, scope, axis_order }) = self.packed(node, position) else {
            return (self.storage(tensor.buffer, device), tensor.view.clone());
        };
        let view = match axis_order {
            Some(order) => View::dense_in_order(tensor.shape(), &order),
            None => View::dense(tensor.shape()),
        };
        let held = HeldView { buffer: tensor.buffer, layout: held, device };
        (self.load(WeightKey { held, packing, scope }), view)
    }

    /// How the device holds an operand of `node`, if it is a constant that the device wants packed.
    fn packed(&self, node: &Node, position: usize) -> Option<PackedWeight> {
        let (tensor, device) = (node.inputs.get(position)?, self.graph.place(&node.output).device);
        self.graph.source(tensor)?;
        let product_of = |view: &Layout| {
            let picks_rows = node.inputs[1].shape().last().is_some_and(|tuple| tuple.is(1));
            let product = self.matmul_weights.get(&HeldView { buffer: tensor.buffer, layout: view.clone(), device });
            product.filter(|_| picks_rows).map(|(primitive, position)| (primitive, *position))
        };
        let weight =
            WeightUse { primitive: &node.primitive, position, dtype: tensor.dtype, view: &tensor.view.fixed()? };
        weight.packing(&self.devices[device], product_of)
    }

    /// The register of a whole buffer. An input or a constant is brought to `device`.
    pub(super) fn storage(&mut self, buffer: BufferId, device: DeviceId) -> StorageRegister {
        match self.graph.buffers[buffer].contents {
            Contents::Input(input) => self.inputs.get(&(input, device)).copied().unwrap_or_else(|| {
                let to = self.register();
                self.loads.push(Instruction::LoadInput { to, input, place: PlaceId::global(device) });
                self.inputs.insert((input, device), to);
                to
            }),
            Contents::Constant(_) => {
                let layout =
                    View::dense(&self.graph.buffers[buffer].shape).fixed().expect("a constant has a fixed shape");
                let held = HeldView { buffer, layout, device };
                self.load(WeightKey { held, packing: Packing::Strided, scope: Scope::Global })
            }
            Contents::Computed => self.computed_storage(buffer),
        }
    }

    /// The register of a computed buffer, which is allocated here if this is its first use.
    pub(super) fn computed_storage(&mut self, id: BufferId) -> StorageRegister {
        self.storages[id].unwrap_or_else(|| {
            let buffer = &self.graph.buffers[id];
            let (to, shape) = (self.register(), self.sizes(&buffer.shape));
            self.code.push(Instruction::AllocStorage { to, dtype: buffer.dtype, shape, place: buffer.place });
            *self.storages[id].insert(to)
        })
    }

    /// The register of a weight, which is loaded here if this is its first use.
    fn load(&mut self, key: WeightKey) -> StorageRegister {
        if let Some(&register) = self.loaded.get(&key) {
            return register;
        }
        let (to, buffer) = (self.register(), &self.graph.buffers[key.held.buffer]);
        let Contents::Constant(source) = &buffer.contents else { unreachable!("a weight is a constant") };
        let place = PlaceId { device: key.held.device, scope: key.scope };
        self.loads.push(Instruction::LoadConst { to, weight: self.weights.len().into(), place });
        let (source, layout) = (Arc::clone(source), key.held.layout.clone());
        self.weights.push(Weight { source, dtype: buffer.dtype, layout, packing: key.packing });
        self.loaded.insert(key, to);
        to
    }
}
