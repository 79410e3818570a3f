//! Follows the instructions of one region, evaluating their sizes and tracking the liveness of their storages.

use std::sync::Arc;

use tenstow_core::index::{IndexSlice, IndexVec};
use tenstow_core::memory::{Image, Texture};
use tenstow_core::{DType, DeviceId, Layout, MAX_OPERANDS, Result, Shape, WithContext};
use tenstow_core::{bail, byte_size, ensure, error};
use tenstow_ir::Expr;
use tenstow_ir::bytecode::{
    InputId, Instruction, InstructionId, OutputId, PlaceId, ReturnValue, StorageRegister, WeightId,
};
use tenstow_ir::expr::Evaluator;

use super::arena::{Life, Temporary, assign_offsets};
use super::binding::{
    Binding, DevicePart, Extent, Location, Output, Slot, Squeeze, Step, Storage, StorageId, TextureEdge, Work,
};
use super::growth::{Growth, GrowthRecorder};
use super::kernels::Kernels;
use super::kv_layout::{KvCacheId, KvLayout};
use super::operations::Operation;
use super::registers::{Content, Registers};
use super::textures::{KeptLaunch, Rewriter};
use super::unified::map_in_place;
use crate::demand::Demand;
use crate::module::{Loaded, Module};
use crate::weights::{ResidencySnapshot, WeightSlot};

/// The state of a run that a binding depends on.
pub(crate) struct Env<'a> {
    pub sizes: &'a mut Evaluator,
    /// What a register holds from earlier regions.
    pub inherited: &'a dyn Fn(StorageRegister) -> Option<Extent>,
    pub kv_caches: &'a IndexSlice<KvCacheId, [KvLayout]>,
    pub residency: &'a ResidencySnapshot,
    pub texture_edges: &'a [TextureEdge],
    /// What the run asks for, unless that is every output.
    pub demand: Option<&'a Arc<Demand>>,
    pub squeeze: Squeeze,
}

impl Env<'_> {
    pub fn reborrow(&mut self) -> Env<'_> {
        Env { sizes: self.sizes, ..*self }
    }
}

pub(super) struct Binder<'a> {
    pub module: &'a Module,
    pub binding: Binding,
    pub env: Env<'a>,
    /// What has been noted of how the binding can grow, unless that is not wanted or not possible.
    pub recorder: Option<GrowthRecorder>,
    /// The operands that have been made for the next launch.
    pub tensors: [Option<(StorageId, Layout)>; MAX_OPERANDS],
    /// The launch of each step that is a kernel. They are kept only if the caller's textures may replace their
    /// operands.
    pub launches: Vec<Option<KeptLaunch>>,
    registers: &'a mut Registers,
    pub operations: Vec<Operation<'a>>,
    /// For each storage, whether this region has allocated it and a register still holds it.
    is_held: IndexVec<StorageId, bool>,
    pub lives: IndexVec<StorageId, Life>,
    /// The storages in the arenas whose lives have ended.
    pub temporaries: Vec<Temporary>,
    pub kernels: Kernels,
}

impl<'a> Binder<'a> {
    /// A binder that goes on with `binding`, which is empty unless it is to [grow](Binder::grow).
    pub fn new(module: &'a Module, binding: Binding, env: Env<'a>, registers: &'a mut Registers) -> Self {
        env.sizes.begin();
        binding.sets.iter().for_each(|&(symbol, value)| env.sizes.set(symbol, value));
        let (recorder, tensors, launches, operations, is_held, lives, temporaries, kernels) = Default::default();
        Self {
            module,
            binding,
            env,
            recorder,
            tensors,
            launches,
            registers,
            operations,
            is_held,
            lives,
            temporaries,
            kernels,
        }
    }

    /// Binds the region that starts at `start`. With a `recorder`, it also finds how the binding can grow.
    pub fn bind(mut self, start: InstructionId, recorder: Option<GrowthRecorder>) -> Result<(Binding, Option<Growth>)> {
        self.registers.reset(self.module.executable().storage_registers);
        self.binding.devices = self.module.devices().map(|_| DevicePart::default());
        (self.binding.residency, self.recorder) = (self.env.residency.clone(), recorder);
        (self.binding.demand, self.binding.squeeze) = (self.env.demand.cloned(), self.env.squeeze);
        self.follow(start)?;
        self.give_slots_to_survivors()?;
        let operations = self.tiled_operations();
        self.add_steps(operations)?;
        self.connect_textures()?;
        map_in_place(&mut self.binding, &mut self.temporaries, self.module.devices());
        self.lives = IndexVec::new();
        let Self { module, mut binding, temporaries, env, recorder, .. } = self;
        binding.storages.shrink_to_fit();
        binding.steps.shrink_to_fit();
        binding.symbols = env.sizes.consulted().to_vec();
        assign_offsets(&mut binding, &temporaries, module.devices())?;
        Ok((binding, recorder.and_then(|recorder| recorder.finish(temporaries))))
    }

    /// Binds each instruction on the path that the present sizes choose, up to the end of the region.
    fn follow(&mut self, mut next: InstructionId) -> Result<()> {
        loop {
            let (id, instruction) = (next, &self.module.executable().code[next]);
            next += 1;
            match instruction {
                Instruction::If { condition, otherwise } if self.is_zero(*condition) => next = *otherwise,
                Instruction::Goto(target) if *target > id => next = *target,
                Instruction::EndRegion => {
                    self.binding.next = Some(next);
                    return Ok(());
                }
                Instruction::Ret(values) => {
                    self.note_return(id);
                    return values.iter().try_for_each(|value| self.add_output(value));
                }
                _ if self.env.demand.is_some_and(|demand| demand.skips(id)) => {
                    if let Instruction::Move { from, .. } = instruction {
                        self.kill(*from)?;
                    }
                }
                _ => self.instruction(id, instruction)?,
            }
        }
    }

    fn instruction(&mut self, id: InstructionId, instruction: &Instruction) -> Result<()> {
        match instruction {
            Instruction::Check { zero, node, message, values } if !self.is_zero(*zero) => {
                let fill = |text: String, &value: &Expr| text.replacen("{}", &self.value(value).to_string(), 1);
                bail!(InvalidInput, "{node}: {}", values.iter().fold(message.clone(), fill));
            }
            Instruction::Check { .. } | Instruction::If { .. } => {}
            Instruction::AllocStorage { to, dtype, shape, place } => {
                let storage = self.alloc_storage(*to, *dtype, shape, *place)?;
                self.note_allocation(storage, id, shape);
                self.registers.set(*to, Some(storage));
            }
            Instruction::AllocTensor { to, storage, shape, strides, offset } => {
                let layout = self.layout(shape, strides, *offset)?;
                self.tensors[to.index()] = Some((self.storage(*storage)?, layout));
            }
            Instruction::Launch { inputs, output, more_outputs, node, .. } => {
                let (storages, layouts) = self.take_tensors(id, inputs.iter().chain([output]).chain(more_outputs))?;
                match self.size_launch(id, storages.clone(), layouts)? {
                    Some(launch) => self.operations.push(self.launch_operation(launch).context(|| node)?),
                    None => self.note_launch(id, storages, 0),
                }
            }
            Instruction::DeviceCopy { from, to, node, .. } => {
                let (from, to) = (self.storage(*from)?, self.storage(*to)?);
                self.note_fixed([].into_iter(), &[from, to]);
                self.operations.push(self.copy_operation(id, from, to).context(|| node)?);
            }
            Instruction::Kill(register) => self.kill(*register)?,
            Instruction::Move { from, to } => {
                let storage = self.storage(*from)?;
                self.kill(*to)?;
                self.registers.set(*from, None);
                self.registers.set(*to, Some(storage));
            }
            Instruction::SetDims(values) => {
                self.note_fixed(values.iter().map(|&(_, value)| value), &[]);
                let values: Vec<_> = values.iter().map(|&(symbol, value)| (symbol, self.value(value))).collect();
                values.iter().for_each(|&(symbol, value)| self.env.sizes.set(symbol, value));
                self.binding.sets.extend(values);
            }
            _ => bail!(InvalidModel, "instruction {id} cannot be part of a region"),
        }
        Ok(())
    }

    fn alloc_storage(
        &mut self,
        to: StorageRegister,
        dtype: DType,
        shape: &[Expr],
        place: PlaceId,
    ) -> Result<StorageId> {
        let shape = self.shape(shape)?;
        if let Some(kv_cache) = self.env.kv_caches.position(|layout| layout.register == to) {
            return self.add_kv_storage(kv_cache, dtype, &shape);
        }
        let storage = Storage::in_arena(place.device, dtype, byte_size(dtype, &shape)?);
        // A tensor that is too large for an image, or empty, is a buffer in this run. So are all where tiles cut them.
        let limits = self.module.devices()[place.device].textures().filter(|_| self.env.squeeze.tile_target.is_none());
        let fits = |(_, image): &(Texture, Image)| limits.is_some_and(|limits| limits.allow(*image));
        let (texture, image) = Texture::of(place.scope, dtype, &shape).filter(fits).unzip();
        let storage = self.add_storage(Storage { texture, ..storage });
        (self.is_held[storage], self.lives[storage]) = (true, Life::Unused(image));
        Ok(storage)
    }

    fn kill(&mut self, register: StorageRegister) -> Result<()> {
        if let Some(storage) = self.content(register)? {
            self.is_held[storage] = false;
            self.registers.set(register, None);
        }
        Ok(())
    }

    fn add_output(&mut self, value: &ReturnValue) -> Result<()> {
        let id = self.binding.outputs.next_idx();
        if self.env.demand.is_some_and(|demand| !demand.wanted[id]) {
            let (device, dtype, location) = (self.module.devices().host(), DType::U8, Location::Unwanted);
            let storage = self.add_storage(Storage::at(location, Extent { device, dtype, bytes: 0 }));
            self.binding.outputs.push(Output { storage, device, shape: Shape::from_elem(0, 1), location });
            return self.kill(value.storage);
        }
        let storage = self.storage(value.storage)?;
        let shape = self.output_shape(id, storage, value)?;
        let Storage { location, device, .. } = &mut self.binding.storages[storage];
        let is_new = self.binding.outputs.iter().all(|other| other.location != *location);
        ensure!(is_new, InvalidModel, "output {id} does not fit its storage");
        if std::mem::take(&mut self.is_held[storage]) {
            *location = Location::Output(id);
        }
        self.binding.outputs.push(Output { storage, device: *device, shape, location: *location });
        Ok(())
    }

    /// The shape of an output, if that fits the storage from which it is returned.
    pub fn output_shape(&mut self, id: OutputId, storage: StorageId, value: &ReturnValue) -> Result<Shape> {
        let absent = value.sizes.len().saturating_sub(self.value(value.rank) as usize);
        let shape = self.shape(&value.sizes[absent..])?;
        let Storage { location, dtype, bytes, texture, pitched, .. } = self.binding.storages[storage];
        let is_whole = match location {
            // The session reads the new length of a KV cache from the shape of its output.
            Location::KvCache(kv_cache) => {
                let layout = &self.env.kv_caches[kv_cache];
                layout.spec.output == id && layout.pitched(&shape).ok() == pitched
            }
            _ => byte_size(dtype, &shape)? == bytes && self.env.kv_caches.iter().all(|layout| layout.spec.output != id),
        };
        let fits = is_whole && dtype == self.module.executable().outputs[id].dtype && texture.is_none();
        ensure!(fits, InvalidModel, "output {id} does not fit its storage");
        Ok(shape)
    }

    /// Has the region read and write the caller's textures.
    fn connect_textures(&mut self) -> Result<()> {
        self.binding.texture_edges = self.env.texture_edges.into();
        for &edge in self.env.texture_edges {
            let (shape, name) = match edge.location {
                Location::Input(id) => (self.input_shape(id), &self.module.executable().inputs[id].name),
                Location::Output(id) => {
                    (self.binding.outputs[id].shape.clone(), &self.module.executable().outputs[id].name)
                }
                _ => unreachable!("an edge is an input or an output"),
            };
            let Self { module, binding, temporaries, launches, .. } = self;
            launches.resize(binding.steps.len(), None);
            Rewriter { module, binding, temporaries, launches }
                .connect(edge, &shape)
                .context(|| format!("'{name}'"))?;
        }
        Ok(())
    }

    /// Gives each storage that outlives the region a block of its own.
    fn give_slots_to_survivors(&mut self) -> Result<()> {
        let (Binding { storages, slots, .. }, mut keeps_texture) = (&mut self.binding, false);
        for (register, id) in self.registers.held() {
            let storage = &mut storages[id];
            if self.is_held[id] {
                keeps_texture |= storage.texture.is_some();
                storage.location = Location::Slot(slots.push(Slot { extent: storage.extent(), from: None, to: None }));
            }
            if let Location::Slot(slot) = storage.location {
                slots[slot].to = Some(register);
            }
        }
        // A storage is lost if its register has been given another.
        let is_lost = |(&is_held, storage): (&bool, &Storage)| is_held && storage.location == Location::Arena;
        let is_sound = !keeps_texture && !self.is_held.iter().zip(&*storages).any(is_lost);
        ensure!(is_sound, InvalidModel, "a storage outlives its region, and cannot");
        Ok(())
    }

    fn storage(&mut self, register: StorageRegister) -> Result<StorageId> {
        self.content(register)?.ok_or_else(|| error!(InvalidModel, "storage {register} is used while it is not alive"))
    }

    /// The storage in a register, which on its first use is what the register held before the region.
    fn content(&mut self, register: StorageRegister) -> Result<Option<StorageId>> {
        let inherited = match (self.registers.get(register), self.module.loaded[register]) {
            (Content::Storage(storage), _) => return Ok(Some(storage)),
            (Content::Nothing, _) => return Ok(None),
            (Content::Untouched, Some(Loaded::Weight(weight))) => Some(self.add_weight(weight)),
            (Content::Untouched, Some(Loaded::Input { input, device })) => Some(self.add_input(input, device)?),
            (Content::Untouched, None) => self.add_inherited(register),
        };
        self.registers.set(register, inherited);
        Ok(inherited)
    }

    fn add_weight(&mut self, id: WeightId) -> StorageId {
        let WeightSlot { device, chunk, offset, bytes, texture } = self.module.weights.slot(id);
        let (dtype, packing) =
            (self.module.executable().weights[id].dtype, self.module.executable().weights[id].packing);
        let streamed = Storage { packing, ..Storage::at(Location::Streamed(id), Extent { device, dtype, bytes }) };
        let is_resident = chunk < self.env.residency.resident_chunks(device);
        let resident = Storage { location: Location::Chunk(chunk), offset, texture, ..streamed };
        self.add_storage(if is_resident { resident } else { streamed })
    }

    fn add_input(&mut self, input: InputId, device: DeviceId) -> Result<StorageId> {
        let (dtype, shape) = (self.module.executable().inputs[input].dtype, self.input_shape(input));
        let storage = match self.env.kv_caches.position(|layout| layout.spec.input == input) {
            Some(kv_cache) => self.add_kv_storage(kv_cache, dtype, &shape)?,
            None => {
                let bytes = byte_size(dtype, &shape)?;
                self.add_storage(Storage::at(Location::Input(input), Extent { device, dtype, bytes }))
            }
        };
        self.note_input(storage, input);
        Ok(storage)
    }

    pub fn input_shape(&mut self, input: InputId) -> Shape {
        self.module.executable().inputs[input].shape(|symbol| self.env.sizes.consult(symbol))
    }

    /// Adds the storage that an earlier region left in `register`, if there is one.
    fn add_inherited(&mut self, register: StorageRegister) -> Option<StorageId> {
        let extent = (self.env.inherited)(register);
        self.binding.inherited.push((register, extent));
        let slot = self.binding.slots.push(Slot { extent: extent?, from: Some(register), to: None });
        Some(self.add_storage(Storage::at(Location::Slot(slot), extent?)))
    }

    /// Adds a storage that the program sees as a dense tensor of this shape, and that lies in a KV cache.
    fn add_kv_storage(&mut self, kv_cache: KvCacheId, dtype: DType, shape: &[usize]) -> Result<StorageId> {
        let layout = &self.env.kv_caches[kv_cache];
        let (pitched, extent) = (layout.pitched(shape)?, Extent { device: layout.device, dtype, bytes: layout.bytes });
        Ok(self.add_storage(Storage { pitched: Some(pitched), ..Storage::at(Location::KvCache(kv_cache), extent) }))
    }

    pub fn add_storage(&mut self, storage: Storage) -> StorageId {
        self.is_held.push(false);
        self.lives.push(Life::Elsewhere);
        self.binding.storages.push(storage)
    }

    pub fn add_step(&mut self, instruction: InstructionId, work: Work, device: DeviceId, output_shape: Shape) {
        let Binding { steps, allocated, .. } = &mut self.binding;
        let allocated = steps.last().map_or(0, |step| step.allocated.end)..allocated.len();
        steps.push(Step { work, device, instruction, allocated, output_shape, mapped: Box::default() });
    }

    /// Evaluates a check or a condition.
    fn is_zero(&mut self, test: Expr) -> bool {
        let is_zero = self.value(test) == 0;
        self.note_test(test, is_zero);
        is_zero
    }

    pub fn layout(&mut self, shape: &[Expr], strides: &[Expr], offset: Expr) -> Result<Layout> {
        let strides = strides.iter().map(|&stride| self.value(stride) as isize).collect();
        Ok(Layout { shape: self.shape(shape)?, strides, offset: self.value(offset) as usize })
    }

    pub fn value(&mut self, expression: Expr) -> i64 {
        self.env.sizes.value(&self.module.executable().expressions, expression)
    }

    pub fn shape(&mut self, sizes: &[Expr]) -> Result<Shape> {
        let size =
            |value: i64| usize::try_from(value).map_err(|_| error!(InvalidInput, "an axis would have size {value}"));
        sizes.iter().map(|&expression| size(self.value(expression))).collect()
    }
}
