//! Fits a stored program to the devices that it is loaded on. Its places get those devices, and each weight gets the place
//! and the packing that its launches want there. On the devices that it was compiled for, nothing changes.

use std::collections::HashMap;
use std::sync::Arc;

use tenstow_core::index::{IndexSlice, IndexVec};
use tenstow_core::primitive::Primitive;
use tenstow_core::{DType, DeviceId, Devices, Layout, Packing, Result, Scope, Weight, error};
use tenstow_ir::bytecode::{HostFallback, Instruction, InstructionId, PlaceId, StorageRegister, WeightId};
use tenstow_ir::expr::{Entry, Expr, Expressions};
use tenstow_ir::target::{PackedWeight, WeightUse, device_for};

use super::schema::{StoredProgram, StoredWeight};
use super::unpacked::unpacked;
use crate::module::{Module, Origin};
use crate::weights::{Section, Sections};

/// A stored weight as some device holds it.
#[derive(PartialEq, Eq, Hash)]
struct HeldWeight {
    stored: WeightId,
    view: Layout,
    packing: Packing,
    place: PlaceId,
}

/// What a register of the file holds.
#[derive(Clone, Copy)]
struct Content {
    dtype: DType,
    device: DeviceId,
    /// The stored weight, with the scope that the file gives it, if the register holds one.
    weight: Option<(WeightId, Scope)>,
}

/// A matmul's use of a stored weight, whose copy a gather can share.
struct Product {
    view: Layout,
    primitive: Primitive,
    position: usize,
}

struct Retargeter<'a> {
    devices: &'a Devices,
    stored: &'a IndexSlice<WeightId, [StoredWeight]>,
    stored_sections: &'a IndexSlice<WeightId, [Arc<Section>]>,
    expressions: &'a mut Expressions,
    fallbacks: &'a mut Vec<HostFallback>,
    registers: IndexVec<StorageRegister, Option<Content>>,
    products: HashMap<WeightId, Vec<Product>>,
    /// The new register of each weight that has been given one.
    held: HashMap<HeldWeight, StorageRegister>,
    /// The loads of the new program.
    loads: Vec<Instruction>,
    weights: IndexVec<WeightId, Weight>,
    sections: Sections,
    host_launches: Vec<InstructionId>,
}

/// Makes a module of a verified program, as the variant after `latest`. `sections` has the bytes of each stored weight.
pub(super) fn retarget(
    latest: Option<&Module>,
    mut program: StoredProgram,
    sections: &IndexSlice<WeightId, [Arc<Section>]>,
    devices: &Devices,
) -> Result<Module> {
    assign_devices(&mut program, devices);
    let (old_entry, products) = (program.entry(), products(&program));
    let mut retargeter = Retargeter {
        devices,
        stored: &program.weights,
        stored_sections: sections,
        expressions: &mut program.expressions,
        fallbacks: &mut program.fallbacks,
        registers: vec![None; program.storage_registers].into(),
        products,
        held: HashMap::new(),
        loads: Vec::new(),
        weights: IndexVec::new(),
        sections: Sections::new(),
        host_launches: Vec::new(),
    };
    let mut operands = Vec::new();
    for id in program.code.indices() {
        let content = |dtype, place: PlaceId, weight| Some(Content { dtype, device: place.device, weight });
        match program.code[id] {
            Instruction::LoadInput { to, input, place } => {
                retargeter.registers[to] = content(program.inputs[input].dtype, place, None);
                retargeter.loads.push(program.code[id].clone());
            }
            Instruction::LoadConst { to, weight, place } => {
                retargeter.registers[to] = content(program.weights[weight].dtype, place, Some((weight, place.scope)));
            }
            Instruction::AllocStorage { to, dtype, place, .. } => {
                retargeter.registers[to] = content(dtype, place, None)
            }
            Instruction::Move { from, to } => retargeter.registers[to] = retargeter.registers[from],
            Instruction::AllocTensor { .. } => operands.push(id),
            Instruction::Launch { .. } => retargeter.launch(&mut program.code, id, &std::mem::take(&mut operands))?,
            _ => {}
        }
    }

    let Retargeter { registers, loads, weights, sections, mut host_launches, .. } = retargeter;
    let targets = program.code.iter_mut().filter_map(Instruction::target_mut).chain(&mut host_launches);
    targets.for_each(|target| *target = *target - old_entry + loads.len());
    if !host_launches.is_empty() {
        // The host cannot reach a texture.
        program.code.iter_mut().flat_map(places).for_each(|place| place.scope = Scope::Global);
    }
    program.code.splice(..old_entry, loads);
    program.storage_registers = registers.len();
    Module::of_verified(latest, program.with_weights(weights), Origin::File { host_launches }, sections, devices)
}

/// The uses of each stored weight that a gather can be tied to, in order.
fn products(program: &StoredProgram) -> HashMap<WeightId, Vec<Product>> {
    let (mut products, mut loaded, mut operands) = (HashMap::<_, Vec<_>>::new(), HashMap::new(), Vec::new());
    for instruction in &program.code {
        match instruction {
            Instruction::LoadConst { to, weight, .. } => _ = loaded.insert(*to, *weight),
            Instruction::AllocTensor { storage, shape, strides, offset, .. } => operands.push(
                loaded
                    .get(storage)
                    .and_then(|&id| Some((id, fixed_view(&program.expressions, shape, strides, *offset)?))),
            ),
            Instruction::Launch { primitive, .. } => {
                for (position, operand) in operands.drain(..).enumerate() {
                    let Some((id, view)) = operand else { continue };
                    if (WeightUse { primitive, position, dtype: program.weights[id].dtype, view: &view }).can_be_tied()
                    {
                        products.entry(id).or_default().push(Product { view, primitive: primitive.clone(), position });
                    }
                }
            }
            _ => {}
        }
    }
    products
}

/// Gives the program's places the devices that it is loaded on. A program for a host alone goes to the first.
fn assign_devices(program: &mut StoredProgram, devices: &Devices) {
    let stored_host = Some(program.host).filter(|_| program.device_count > 1);
    let last_named = DeviceId::new(devices.named() - 1);
    let assigned = |stored| if Some(stored) == stored_host { devices.host() } else { last_named.min(stored) };
    program.code.iter_mut().flat_map(places).for_each(|place| place.device = assigned(place.device));
    program.fallbacks.iter_mut().for_each(|fallback| fallback.device = assigned(fallback.device));
    program.fallbacks.retain(|fallback| fallback.device != devices.host());
    (program.device_count, program.host) = (devices.all().len(), devices.host());
}

fn places(instruction: &mut Instruction) -> impl Iterator<Item = &mut PlaceId> {
    let places = match instruction {
        Instruction::LoadInput { place, .. }
        | Instruction::LoadConst { place, .. }
        | Instruction::AllocStorage { place, .. } => [Some(place), None],
        Instruction::DeviceCopy { route, .. } => [Some(&mut route.from), Some(&mut route.to)],
        _ => [None, None],
    };
    places.into_iter().flatten()
}

impl Retargeter<'_> {
    /// Chooses the device of the launch at `id`, and places its weights there. `operands` are its `AllocTensor`s.
    fn launch(
        &mut self,
        code: &mut IndexSlice<InstructionId, [Instruction]>,
        id: InstructionId,
        operands: &[InstructionId],
    ) -> Result<()> {
        let (before, from_launch) = code.split_at_mut(id);
        let Some(Instruction::Launch { primitive, node, .. }) = from_launch.first() else {
            unreachable!("the instruction is a launch");
        };
        let describe = |&operand: &InstructionId| {
            let Instruction::AllocTensor { storage, shape, .. } = &before[operand] else {
                unreachable!("the instruction makes an operand")
            };
            let content = self.registers[*storage].map(|content| (content, shape.len()));
            content.ok_or_else(|| error!(InvalidModel, "storage {storage} is used before it is made"))
        };
        let described = operands.iter().map(describe).collect::<Result<Vec<_>>>()?;
        let (wanted, types) = (described[described.len() - 1].0.device, described.iter());
        let types = types.map(|(content, rank)| (content.dtype, *rank));
        let device = device_for(self.devices, wanted, node, primitive, types, self.fallbacks);
        self.host_launches.extend((device != wanted).then_some(id));
        let picks_rows = operands.get(1).is_some_and(|&indices| match &before[indices] {
            Instruction::AllocTensor { shape, .. } => {
                shape.last().is_some_and(|&tuple| matches!(self.expressions[tuple], Entry::Fixed(1)))
            }
            _ => false,
        });
        for (position, &operand) in operands.iter().enumerate() {
            self.place_weight(&mut before[operand], primitive, position, picks_rows, device);
        }
        Ok(())
    }

    /// If the operand is a view of a weight, has it name a copy that suits its launch on `device`. `picks_rows` says
    /// whether the launch, if it is a gather, has one index for each look-up.
    fn place_weight(
        &mut self,
        operand: &mut Instruction,
        primitive: &Primitive,
        position: usize,
        picks_rows: bool,
        device: DeviceId,
    ) {
        let Instruction::AllocTensor { storage, shape, strides, offset, .. } = operand else { return };
        let Some((id, stored_scope)) = self.registers[*storage].and_then(|content| content.weight) else { return };
        let (stored, whole) = (&self.stored[id], Layout::dense(&self.stored[id].shape));
        let (mut weight, mut scope) = (unpacked(stored, &self.stored_sections[id]), Scope::Global);
        let was_packed = stored.packing != Packing::Strided;
        let packed =
            fixed_view(self.expressions, shape, strides, *offset).filter(|view| !view.is_empty()).and_then(|view| {
                let product_of = |view: &Layout| {
                    let product = self.products.get(&id)?.iter().find(|product| product.view.same_elements(view))?;
                    picks_rows.then_some((&product.primitive, product.position))
                };
                WeightUse { primitive, position, dtype: stored.dtype, view: &view }
                    .packing(&self.devices[device], product_of)
            });
        if let Some(PackedWeight { held, packing, scope: wanted_scope, axis_order }) = packed {
            let is_inside = held.span().is_some_and(|span| span.end <= whole.len());
            if held.same_elements(&whole) {
                weight.packing = packing;
            } else if packing != Packing::Strided && !was_packed && is_inside {
                // The device that the program was compiled for read this view where it lay.
                let mut constant = |value| self.expressions.push(Entry::Fixed(value as i64));
                let dense = Layout::dense(&held.shape);
                *strides = axis_order
                    .map_or(dense.clone(), |order| dense.select_axes(order))
                    .strides
                    .into_iter()
                    .map(&mut constant)
                    .collect();
                *offset = constant(0);
                (weight.layout, weight.packing) = (held, packing);
            }
            // A program uses textures only if it was compiled with them.
            if stored_scope == wanted_scope {
                scope = wanted_scope;
            }
        }
        *storage = self.load(id, weight, PlaceId { device, scope });
    }

    /// The register of `weight`, which is a view of a stored one, at `place`. Its load is added on its first use.
    fn load(&mut self, id: WeightId, weight: Weight, place: PlaceId) -> StorageRegister {
        let key = HeldWeight { stored: id, view: weight.layout.clone(), packing: weight.packing, place };
        *self.held.entry(key).or_insert_with(|| {
            let stored = &self.stored[id];
            let is_as_stored = weight.packing == stored.packing
                && (stored.packing != Packing::Strided || weight.layout == Layout::dense(&stored.shape));
            self.sections.push(is_as_stored.then(|| Arc::clone(&self.stored_sections[id])));
            let to = self.registers.push(None);
            self.loads.push(Instruction::LoadConst { to, weight: self.weights.push(weight), place });
            to
        })
    }
}

/// The view with these sizes, if it is the same in every run and of a size that can be counted.
fn fixed_view(expressions: &Expressions, shape: &[Expr], strides: &[Expr], offset: Expr) -> Option<Layout> {
    let size = |&expr: &Expr| match expressions[expr] {
        Entry::Fixed(value) => usize::try_from(value).ok(),
        _ => None,
    };
    let strides = strides.iter().map(|stride| Some(size(stride)? as isize)).collect::<Option<_>>()?;
    let layout = Layout { shape: shape.iter().map(size).collect::<Option<_>>()?, strides, offset: size(&offset)? };
    tenstow_core::byte_size(DType::F64, &layout.shape).is_ok().then_some(layout)
}
