//! Fits a stored program to the devices that it is loaded on. Its roles become those devices, and each weight gets the place
//! and the packing that its launches want there. On the devices that it was compiled for, nothing changes.

use std::collections::HashMap;
use std::sync::Arc;

use tenstow_core::primitive::{Epilogue, Primitive};
use tenstow_core::{DType, Devices, Layout, Packing, Result, Scope, Weight, ensure};

use super::schema::{Description, StoredWeight};
use super::unpacked::unpacked;
use super::{Section, Stowage};
use tenstow_ir::bytecode::{Declined, Executable, Instruction, Role, StorageRegister};
use tenstow_ir::expr::Entry;
use tenstow_ir::{Expr, Expressions};

/// A stored weight, the view of it that a device holds, and how and where.
type Key = (usize, Layout, Packing, Scope, usize);

struct Retargeting<'a> {
    devices: &'a Devices,
    stored: &'a [StoredWeight],
    sections: &'a [Arc<Section>],
    expressions: Vec<Entry>,
    /// For each register of the file, its type and device as far as they are known.
    registers: Vec<Option<(DType, usize)>>,
    /// For each register of the file that holds a weight, that and its scope.
    constants: HashMap<usize, (usize, Scope)>,
    made: HashMap<Key, StorageRegister>,
    loads: Vec<Instruction>,
    weights: Vec<Weight>,
    stowage: Stowage,
    declined: Vec<Declined>,
}

pub(super) fn retarget(
    file: Description,
    sections: &[Arc<Section>],
    devices: &Devices,
) -> Result<(Executable, Stowage)> {
    let Description { mut code, expressions, weights: stored, mut declined, .. } = file;
    // A program for a host alone goes to the first device.
    let device_of = |role: usize| {
        if role == file.host && file.devices > 1 { devices.host() } else { role.min(devices.named() - 1) }
    };
    code.iter_mut().flat_map(places).for_each(|place| place.device = device_of(place.device));
    declined.iter_mut().for_each(|declined| declined.device = device_of(declined.device));
    declined.retain(|declined| declined.device != devices.host());

    let (constants, made, loads, weights) = Default::default();
    let (registers, stowage) =
        (vec![None; file.storage_registers], Stowage { sections: Vec::new(), detours: Vec::new() });
    let mut own = Retargeting {
        devices,
        stored: &stored,
        sections,
        expressions,
        registers,
        constants,
        made,
        loads,
        weights,
        stowage,
        declined,
    };
    let mut operands = Vec::new();
    for index in 0..code.len() {
        match code[index] {
            Instruction::LoadInput { to, input, place } => {
                own.registers[to.0] = Some((file.inputs[input].dtype, place.device));
                own.loads.push(code[index].clone());
            }
            Instruction::LoadConst { to, weight, place } => {
                own.registers[to.0] = Some((stored[weight].dtype, place.device));
                own.constants.insert(to.0, (weight, place.scope));
            }
            Instruction::AllocStorage { to, dtype, place, .. } => own.registers[to.0] = Some((dtype, place.device)),
            Instruction::Move { from, to } => own.registers[to.0] = own.registers[from.0],
            Instruction::AllocTensor { .. } => operands.push(index),
            Instruction::Launch { .. } => own.launch(&mut code, index, &std::mem::take(&mut operands))?,
            _ => {}
        }
    }

    let Retargeting { expressions, registers, mut loads, weights, mut stowage, declined, .. } = own;
    let start = code
        .iter()
        .take_while(|own| matches!(own, Instruction::LoadInput { .. } | Instruction::LoadConst { .. }))
        .count();
    let targets = code.iter_mut().filter_map(Instruction::target_mut);
    targets.chain(&mut stowage.detours).for_each(|target| *target = *target - start + loads.len());
    // The host cannot reach a texture.
    let images = code.iter_mut().flat_map(places).filter(|_| !stowage.detours.is_empty());
    images.for_each(|place| place.scope = Scope::Global);
    loads.extend(code.drain(start..));
    let executable = Executable {
        inputs: file.inputs,
        frozen_inputs: file.frozen_inputs,
        outputs: file.outputs,
        caches: file.caches,
        expressions: Expressions(expressions),
        weights,
        code: loads,
        declined,
        storage_registers: registers.len(),
        symbols: file.symbols,
        metadata: file.metadata,
        reads_exactly: file.reads_exactly,
    };
    Ok((executable, stowage))
}

fn places(instruction: &mut Instruction) -> &mut [Role] {
    match instruction {
        Instruction::LoadInput { place, .. }
        | Instruction::LoadConst { place, .. }
        | Instruction::AllocStorage { place, .. } => std::slice::from_mut(place),
        Instruction::DeviceCopy { places, .. } => places,
        _ => &mut [],
    }
}

impl Retargeting<'_> {
    /// `operands` are the instructions that make those of the launch at `index`.
    fn launch(&mut self, code: &mut [Instruction], index: usize, operands: &[usize]) -> Result<()> {
        let (before, [Instruction::Launch { primitive, node, .. }, ..]) = code.split_at_mut(index) else {
            unreachable!("it is a launch");
        };
        let (mut dtypes, mut rank, mut device) = (Vec::new(), 0, 0);
        for &operand in operands {
            let Instruction::AllocTensor { storage, shape, .. } = &before[operand] else {
                unreachable!("it is an operand")
            };
            let known = self.registers[storage.0];
            ensure!(known.is_some(), InvalidModel, "storage {} is used before it is made", storage.0);
            dtypes.extend(known.map(|(dtype, _)| dtype));
            (rank, device) = (rank.max(shape.len()), known.map_or(0, |(_, device)| device));
        }
        if let Some(reason) = self.devices[device].backend().declines(primitive, &dtypes, rank) {
            self.declined.push(Declined { node: Arc::clone(node), device, reason });
            self.stowage.detours.push(index);
            device = self.devices.host();
        }
        for (position, &operand) in operands.iter().enumerate() {
            self.place_weight(&mut before[operand], primitive, position, device);
        }
        Ok(())
    }

    /// If the operand is a weight, has it name one that suits its launch on `device`.
    fn place_weight(&mut self, operand: &mut Instruction, primitive: &Primitive, position: usize, device: usize) {
        let Instruction::AllocTensor { storage, shape, strides, offset, .. } = operand else { return };
        let Some(&(index, scope)) = self.constants.get(&storage.0) else { return };
        let (stored, view) = (&self.stored[index], self.fixed(shape, strides, *offset));
        let (mut weight, whole) = (unpacked(stored, &self.sections[index]), Layout::dense(&stored.shape));
        let packing =
            |primitive, shape: &[usize]| self.devices[device].backend().packing(primitive, stored.dtype, shape);
        let is_whole = |view: &Layout| view.same_elements(&whole);
        let is_table = *primitive == Primitive::Gather { batch_axes: 0 } && position == 0;
        let is_table = is_table && stored.packing != Packing::Strided;
        match view {
            Some(view) if position == 1 && primitive.epilogue().is_some() && view.rank() >= 2 && !view.is_empty() => {
                let (wanted, is_inside) =
                    (packing(primitive, &view.shape), view.span().is_some_and(|span| span.end <= whole.len()));
                if is_whole(&view) {
                    weight.packing = wanted;
                } else if wanted != Packing::Strided && stored.packing == Packing::Strided && is_inside {
                    // The device that it was compiled for read this view where it lay.
                    let dense = Layout::dense(&view.shape).strides;
                    (*strides, *offset) = (dense.iter().map(|&stride| self.add(stride as i64)).collect(), self.add(0));
                    (weight.layout, weight.packing) = (view, wanted);
                }
            }
            // A table that is also a matmul's weight.
            Some(view) if is_table && view.rank() == 2 && is_whole(&view.select_axes([1, 0])) => {
                weight.packing = packing(&Primitive::MatMul(Epilogue::default()), &stored.shape)
            }
            _ => {}
        }
        let is_window = matches!(primitive, Primitive::Conv(..) | Primitive::DepthwiseConv(..));
        let is_image = is_window && scope == Scope::TextureWeight && matches!(stored.dtype, DType::F32 | DType::F16);
        let place = Role { device, scope: if is_image { scope } else { Scope::Global } };
        *storage = *self
            .made
            .entry((index, weight.layout.clone(), weight.packing, place.scope, device))
            .or_insert_with(|| {
                let to = StorageRegister(self.registers.len());
                self.registers.push(None);
                self.loads.push(Instruction::LoadConst { to, weight: self.weights.len(), place });
                let is_as_stored =
                    weight.packing == stored.packing && (stored.packing != Packing::Strided || weight.layout == whole);
                self.stowage.sections.push(is_as_stored.then(|| Arc::clone(&self.sections[index])));
                self.weights.push(weight);
                to
            });
    }

    /// The view, if it is the same in every run and of a size that can be counted.
    fn fixed(&self, shape: &[Expr], strides: &[Expr], offset: Expr) -> Option<Layout> {
        let value =
            |own: &Expr| if let Entry::Fixed(value) = self.expressions[own.index()] { Some(value) } else { None };
        let size = |own: &Expr| usize::try_from(value(own)?).ok();
        let strides = strides.iter().map(|stride| Some(size(stride)? as isize)).collect::<Option<_>>()?;
        let layout = Layout { shape: shape.iter().map(size).collect::<Option<_>>()?, strides, offset: size(&offset)? };
        tenstow_core::byte_size(DType::F64, &layout.shape).is_ok().then_some(layout)
    }

    fn add(&mut self, value: i64) -> Expr {
        self.expressions.push(Entry::Fixed(value));
        Expr(self.expressions.len() as u32 - 1)
    }
}
