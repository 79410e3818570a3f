//! Turns one region of bytecode, at the present sizes, into a list of prepared launches over packed arenas.

mod detour;
mod streaming;

use tenstow_core::memory::{Image, Texture};
use tenstow_core::primitive::Primitive;
use tenstow_core::{DType, Launch, Layout, MAX_OPERANDS, Operand, Result, Shape, WithContext};
use tenstow_core::{Weight, bail, byte_size, ensure, error};

use crate::Module;
use crate::arrange::{Temporary, arrange};
use crate::binding::{Binding, Home, Output, Share, Slot, Step, Storage, Work};
use crate::cache::Spread;
use crate::frame::Frame;
use crate::module::Loaded;
use crate::residence::Supply;
use tenstow_ir::Expr;
use tenstow_ir::bytecode::{Axis, Instruction, Returned, Role, StorageRegister};

/// What a register holds at the binder's present instruction.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Content {
    /// Whatever it held when the region began.
    #[default]
    Untouched,
    Nothing,
    Storage(usize),
}

/// A launch with its sizes.
#[derive(Clone)]
struct Call<'a> {
    instruction: usize,
    primitive: &'a Primitive,
    /// For each operand, the output last.
    storages: Vec<usize>,
    operands: Vec<Operand>,
    dims: &'a [i64],
}

struct Binder<'a> {
    module: &'a Module,
    frame: &'a mut Frame,
    binding: Binding,
    registers: &'a mut [Content],
    touched: Vec<usize>,
    /// For each storage, its life so far if this region has allocated it and not yet killed it.
    open: Vec<Option<Temporary>>,
    temporaries: Vec<Temporary>,
    /// The storages that lie in the session's caches.
    spreads: Vec<(usize, Spread)>,
    tensors: [Option<(usize, Layout)>; MAX_OPERANDS],
}

/// Binds the region that starts at instruction `start`. `registers` are all untouched, before and after; they are the
/// caller's so that a short region of a long program is cheap.
pub(crate) fn bind(
    module: &Module,
    start: usize,
    supply: &Supply,
    frame: &mut Frame,
    registers: &mut [Content],
) -> Result<Binding> {
    frame.sizes.begin();
    let shares = vec![Share::default(); module.devices().all().len()];
    let mut binder = Binder {
        module,
        frame,
        binding: Binding { shares, supply: supply.clone(), ..Binding::default() },
        registers,
        touched: Vec::new(),
        open: Vec::new(),
        temporaries: Vec::new(),
        spreads: Vec::new(),
        tensors: Default::default(),
    };
    let traced = binder.trace(start);
    let left = binder.leave();
    traced.and(left)?;
    let Binder { mut binding, temporaries, frame, .. } = binder;
    binding.symbols = frame.sizes.consulted().to_vec();
    for (position, device) in module.devices().all().iter().enumerate() {
        arrange(&mut binding, &temporaries, device, position)?;
    }
    Ok(binding)
}

impl<'a> Binder<'a> {
    fn trace(&mut self, mut next: usize) -> Result<()> {
        loop {
            let (index, instruction) = (next, &self.module.executable().code[next]);
            next += 1;
            match instruction {
                Instruction::If { condition, otherwise } if self.value(*condition) == 0 => next = *otherwise,
                Instruction::Goto(target) if *target > index => next = *target,
                Instruction::EndRegion => {
                    self.binding.next = Some(next);
                    return Ok(());
                }
                Instruction::Ret(outputs) => return outputs.iter().try_for_each(|output| self.output(output)),
                _ => self.step(index, instruction)?,
            }
        }
    }

    fn step(&mut self, index: usize, instruction: &Instruction) -> Result<()> {
        match instruction {
            Instruction::Check { zero, node, message, values } if self.value(*zero) != 0 => {
                let fill = |text: String, &value: &Expr| text.replacen("{}", &self.value(value).to_string(), 1);
                bail!(InvalidInput, "{node}: {}", values.iter().fold(message.clone(), fill));
            }
            Instruction::Check { .. } | Instruction::If { .. } => {}
            Instruction::AllocStorage { to, dtype, shape, place } => self.allocate(*to, *dtype, shape, *place)?,
            Instruction::AllocTensor { to, storage, shape, strides, offset } => {
                let strides = strides.iter().map(|&stride| self.value(stride) as isize).collect();
                let layout = Layout { shape: self.shape(shape)?, strides, offset: self.value(*offset) as usize };
                self.tensors[to.0] = Some((self.storage(*storage)?, layout));
            }
            Instruction::Launch { primitive, inputs, output, dims, node, .. } => {
                let tensors = inputs.iter().chain([output]).map(|register| self.tensors[register.0].take());
                let Some((storages, layouts)) = tensors.collect::<Option<(Vec<_>, Vec<_>)>>() else {
                    bail!(InvalidModel, "instruction {index} lacks an operand");
                };
                // Nothing is read for an empty result, so its inputs may be views of empty storages.
                if layouts[inputs.len()].shape.contains(&0) {
                    return Ok(());
                }
                let operands = storages.iter().zip(layouts).map(|(&storage, layout)| self.operand(storage, layout));
                let operands = operands.collect::<Result<_>>()?;
                let dims: Vec<i64> = dims.iter().map(|&dim| self.value(dim)).collect();
                let call = Call { instruction: index, primitive, storages, operands, dims: &dims };
                let detours =
                    self.module.stowage().is_some_and(|stowage| stowage.detours.binary_search(&index).is_ok());
                if detours { self.launch_on_host(call) } else { self.launch_here(call) }.context(|| node)?;
            }
            Instruction::DeviceCopy { from, to, node, .. } => {
                let storages = [self.storage(*from)?, self.storage(*to)?];
                self.copy_whole(index, storages).context(|| node)?;
            }
            Instruction::Kill(register) => self.kill(*register)?,
            Instruction::Move { from, to } => {
                let storage = self.storage(*from)?;
                self.kill(*to)?;
                self.hold(*from, Content::Nothing);
                self.hold(*to, Content::Storage(storage));
            }
            Instruction::SetDims(values) => {
                let values: Vec<_> = values.iter().map(|&(symbol, value)| (symbol, self.value(value))).collect();
                values.iter().for_each(|&(symbol, value)| self.frame.sizes.set(symbol, value));
                self.binding.sets.extend(values);
            }
            _ => bail!(InvalidModel, "instruction {index} cannot be part of a region"),
        }
        Ok(())
    }

    fn copy_whole(&mut self, instruction: usize, storages: [usize; 2]) -> Result<()> {
        let [from, to] = storages.map(|storage| self.binding.storages[storage]);
        ensure!((from.dtype, from.bytes) == (to.dtype, to.bytes), InvalidModel, "it copies between unlike storages");
        if from.device != to.device {
            let has_route = [from.device, to.device].contains(&self.module.devices().host());
            ensure!(
                has_route && from.texture.or(to.texture).is_none(),
                InvalidModel,
                "it copies where there is no route"
            );
            self.exchange(instruction, storages);
            return Ok(());
        }
        let whole = |&storage: &usize| self.operand(storage, Layout::dense(&[from.bytes / from.dtype.size()]));
        let operands = storages.iter().map(whole).collect::<Result<_>>()?;
        self.launch(Call { instruction, primitive: &Primitive::Copy, storages: storages.into(), operands, dims: &[] })
    }

    fn allocate(&mut self, to: StorageRegister, dtype: DType, shape: &[Expr], place: Role) -> Result<()> {
        let shape = self.shape(shape)?;
        if let Some(index) = self.frame.kept.iter().position(|kept| kept.register == to) {
            let storage = self.in_cache(index, dtype, &shape).map(|storage| self.add_storage(storage))?;
            self.hold(to, Content::Storage(storage));
            return Ok(());
        }
        let storage = Storage::in_arena(place.device, dtype, byte_size(dtype, &shape)?);
        // A tensor that is too large for an image, or empty, is a buffer in this run.
        let limits = self.module.devices()[place.device].textures();
        let fits = |(_, image): &(Texture, Image)| limits.is_some_and(|limits| limits.allow(*image));
        let (texture, image) = Texture::of(place.scope, dtype, &shape).filter(fits).unzip();
        let storage = self.open(Storage { texture, ..storage }, image);
        self.hold(to, Content::Storage(storage));
        Ok(())
    }

    /// The next storage, which is a dense tensor of this shape in one of the session's caches.
    fn in_cache(&mut self, index: usize, dtype: DType, shape: &[usize]) -> Result<Storage> {
        let kept = &self.frame.kept[index];
        self.spreads.push((self.binding.storages.len(), kept.spread(shape)?));
        Ok(Storage { home: Home::Kept(index), ..Storage::in_arena(kept.device, dtype, kept.block.range().bytes) })
    }

    fn kill(&mut self, register: StorageRegister) -> Result<()> {
        if let Content::Storage(storage) = self.content(register)? {
            self.close(storage);
            self.hold(register, Content::Nothing);
        }
        Ok(())
    }

    /// Starts the life of a temporary storage at the next step.
    fn open(&mut self, storage: Storage, image: Option<Image>) -> usize {
        let (storage, now) = (self.add_storage(storage), self.binding.steps.len());
        self.binding.fresh.push(storage);
        self.open[storage] = Some(Temporary { storage, first: now, last: now, image });
        storage
    }

    /// Ends it with the last step.
    fn close(&mut self, storage: usize) {
        let last = self.binding.steps.len().saturating_sub(1);
        self.temporaries.extend(self.open[storage].take().map(|open| Temporary { last: open.first.max(last), ..open }));
    }

    /// The weight that a storage stands for, if it is not resident.
    fn source(&self, storage: usize) -> Option<&'a Weight> {
        let Home::Source(weight) = self.binding.storages[storage].home else { return None };
        Some(&self.module.executable().weights[weight])
    }

    fn output(&mut self, Returned { storage, sizes, rank }: &Returned) -> Result<()> {
        let (absent, storage) = (sizes.len().saturating_sub(self.value(*rank) as usize), self.storage(*storage)?);
        let (shape, position) = (self.shape(&sizes[absent..])?, self.binding.outputs.len());
        let Storage { home, device, dtype, bytes, texture, .. } = &mut self.binding.storages[storage];
        let is_whole = matches!(home, Home::Kept(_)) || byte_size(*dtype, &shape)? == *bytes;
        let is_new = self.binding.outputs.iter().all(|other| other.home != *home);
        let fits =
            is_whole && is_new && *dtype == self.module.executable().outputs[position].dtype && texture.is_none();
        ensure!(fits, InvalidModel, "output {position} does not fit its storage");
        if self.open[storage].take().is_some() {
            *home = Home::Output(position);
        }
        self.binding.outputs.push(Output { device: *device, shape, home: *home });
        Ok(())
    }

    /// Gives what outlives the region a block of its own, and forgets the registers.
    fn leave(&mut self) -> Result<()> {
        let mut keeps_texture = false;
        for &register in &self.touched {
            let Content::Storage(index) = std::mem::take(&mut self.registers[register]) else { continue };
            let (storage, slots) = (&mut self.binding.storages[index], &mut self.binding.slots);
            if self.open[index].is_some() {
                keeps_texture |= storage.texture.is_some();
                storage.home = Home::Block(slots.len());
                slots.push(Slot { extent: storage.extent(), from: None, to: None });
            }
            if let Home::Block(slot) = storage.home {
                slots[slot].to = Some(register);
            }
        }
        // A storage is lost if its register has been given another.
        let is_lost = |(open, storage): (&Option<_>, &Storage)| open.is_some() && storage.home == Home::Arena;
        let is_sound = !keeps_texture && !self.open.iter().zip(&self.binding.storages).any(is_lost);
        ensure!(is_sound, InvalidModel, "a storage outlives its region, and cannot");
        Ok(())
    }

    fn storage(&mut self, register: StorageRegister) -> Result<usize> {
        match self.content(register)? {
            Content::Storage(storage) => Ok(storage),
            _ => bail!(InvalidModel, "storage {} is used while it is not alive", register.0),
        }
    }

    fn content(&mut self, register: StorageRegister) -> Result<Content> {
        if self.registers[register.0] == Content::Untouched {
            let inherited = self.inherit(register)?.map(|storage| self.add_storage(storage));
            self.hold(register, inherited.map_or(Content::Nothing, Content::Storage));
        }
        Ok(self.registers[register.0])
    }

    /// What a register holds from before the region.
    fn inherit(&mut self, register: StorageRegister) -> Result<Option<Storage>> {
        let (home, extent) = match self.module.loaded(register) {
            Some(Loaded::Weight(weight)) => {
                let own = self.module.weights().storage(weight);
                let is_resident =
                    matches!(own.home, Home::Weights(chunk) if chunk < self.binding.supply.counts[own.device]);
                let streamed = Storage { home: Home::Source(weight), offset: 0, texture: None, ..own };
                return Ok(Some(if is_resident { own } else { streamed }));
            }
            Some(Loaded::Input { input, device }) => {
                let spec = &self.module.executable().inputs[input];
                let size = |axis: &Axis| match *axis {
                    Axis::Fixed(size) => size,
                    Axis::Dynamic { symbol, .. } => self.frame.sizes.consult(symbol) as usize,
                };
                let shape: Shape = spec.axes.iter().map(size).collect();
                if let Some(index) = self.frame.kept.iter().position(|kept| kept.cache.input == input) {
                    return self.in_cache(index, spec.dtype, &shape).map(Some);
                }
                let bytes = byte_size(spec.dtype, &shape)?;
                (Home::Input(input), Storage::in_arena(device, spec.dtype, bytes).extent())
            }
            None => {
                let extent = self.frame.extent(register.0);
                self.binding.inherited.push((register.0, extent));
                let Some(extent) = extent else { return Ok(None) };
                self.binding.slots.push(Slot { extent, from: Some(register.0), to: None });
                (Home::Block(self.binding.slots.len() - 1), extent)
            }
        };
        Ok(Some(Storage { home, ..Storage::in_arena(extent.device, extent.dtype, extent.bytes) }))
    }

    fn hold(&mut self, register: StorageRegister, content: Content) {
        if std::mem::replace(&mut self.registers[register.0], content) == Content::Untouched {
            self.touched.push(register.0);
        }
    }

    fn add_storage(&mut self, storage: Storage) -> usize {
        self.binding.storages.push(storage);
        self.open.push(None);
        self.open.len() - 1
    }

    fn operand(&self, storage: usize, mut layout: Layout) -> Result<Operand> {
        let Storage { dtype, packing, bytes, texture, .. } = self.binding.storages[storage];
        if byte_size(dtype, &layout.shape)? == 0 {
            layout.offset = 0;
        }
        if let Some((_, spread)) = self.spreads.iter().find(|own| own.0 == storage) {
            layout = spread
                .apply(&layout)
                .ok_or_else(|| error!(Unsupported, "the model reads its cache as if it had no gaps"))?;
        }
        let inside = layout.span().is_some_and(|span| span.end <= bytes / dtype.size());
        ensure!(inside, InvalidModel, "a view lies outside storage {storage}");
        // Only a stride that reaches no element can be this long, but kernels would overflow what they compute from it.
        layout.strides.iter_mut().filter(|stride| stride.unsigned_abs() >= 1 << 42).for_each(|stride| *stride = 0);
        Ok(Operand { dtype, layout, packing, texture })
    }

    fn launch_here(&mut self, call: Call<'_>) -> Result<()> {
        let (output, inputs) = call.operands.split_last().expect("a launch has an output");
        // Debug builds hold the compiler to the same contract as a file.
        if cfg!(debug_assertions) || self.module.stowage().is_some() {
            let device = |storage: &usize| self.binding.storages[*storage].device;
            ensure!(
                call.storages.iter().all(|own| device(own) == device(&call.storages[0])),
                InvalidModel,
                "its operands are on several devices"
            );
            Launch { primitive: call.primitive, inputs, outputs: std::slice::from_ref(output), dims: call.dims }
                .check()?;
        }
        let streams = call.storages.iter().any(|&storage| self.source(storage).is_some());
        if streams { self.launch_streaming(call) } else { self.launch(call) }
    }

    fn launch(&mut self, Call { instruction, primitive, storages, operands, dims }: Call<'_>) -> Result<()> {
        let (output, inputs) = operands.split_last().expect("a launch has an output");
        let home = |position: usize| self.binding.storages[storages[position]].home;
        let is_in_place = *primitive == Primitive::Copy
            && matches!(home(0), Home::Kept(_))
            && home(0) == home(1)
            && inputs[0].layout.same_elements(&output.layout);
        if !output.layout.is_empty() && !is_in_place {
            let device = self.binding.storages[storages[inputs.len()]].device;
            let kernel = self.module.devices()[device].backend().prepare(Launch {
                primitive,
                inputs,
                outputs: std::slice::from_ref(output),
                dims,
            })?;
            self.binding.shares[device].launches += 1;
            self.binding.shares[device].needs_report |= kernel.reports_later();
            self.add_step(instruction, Work::Kernel(kernel), device, storages, output.layout.shape.clone());
        }
        Ok(())
    }

    fn add_step(&mut self, instruction: usize, work: Work, device: usize, storages: Vec<usize>, output_shape: Shape) {
        let scratch_bytes = if let Work::Kernel(kernel) = &work { kernel.scratch_bytes() } else { 0 };
        let scratch = self.open(Storage::in_arena(device, DType::U8, scratch_bytes), None);
        let binding = &mut self.binding;
        let operands = binding.operands.len()..binding.operands.len() + storages.len();
        binding.operands.extend(storages);
        let fresh = binding.steps.last().map_or(0, |step| step.fresh.end)..binding.fresh.len();
        binding.steps.push(Step { work, device, instruction, operands, fresh, output_shape });
        self.close(scratch);
    }

    fn value(&mut self, expression: Expr) -> i64 {
        self.frame.sizes.value(&self.module.executable().expressions, expression)
    }

    fn shape(&mut self, sizes: &[Expr]) -> Result<Shape> {
        let size =
            |value: i64| usize::try_from(value).map_err(|_| error!(InvalidInput, "an axis would have size {value}"));
        sizes.iter().map(|&expression| size(self.value(expression))).collect()
    }
}
