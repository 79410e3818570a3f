//! Lets a region read the caller's textures as its inputs, and write them as its outputs.
//!
//! A program is compiled for buffers at its edges. So each such texture first gets a copy between it and that buffer.
//! Then, wherever the launches on the other side of a copy can reach the texture themselves, they do, and the copy
//! goes. That also removes the program's own copies between `[N, C, H, W]` and channels-last.

use std::sync::Arc;

use tenstow_core::primitive::Primitive;
use tenstow_core::{DType, DeviceId, Kernel, Launch, Layout, Operand, Place, Result, Shape, TextureForm};

use super::arena::Temporary;
use super::binding::{Binding, Location, Step, Storage, StorageId, TextureEdge, Work};
use crate::module::Module;

/// What a step's kernel was prepared from.
#[derive(Clone)]
pub(super) struct KeptLaunch {
    pub primitive: Primitive,
    /// The inputs and then the outputs.
    pub operands: Vec<Operand>,
    pub dims: Vec<i64>,
}

/// A bound region whose arenas have not been packed yet.
pub(super) struct Rewriter<'a> {
    pub module: &'a Module,
    pub binding: &'a mut Binding,
    pub temporaries: &'a mut Vec<Temporary>,
    /// For each step, its launch if it is a kernel.
    pub launches: &'a mut Vec<Option<KeptLaunch>>,
}

impl Rewriter<'_> {
    /// Connects the storages at `edge`, whose tensor has this shape, to the caller's texture.
    pub fn connect(&mut self, edge: TextureEdge, shape: &Shape) -> Result<()> {
        for buffer in self.binding.storages.indices() {
            let Storage { location, device, dtype, bytes, .. } = self.binding.storages[buffer];
            if (location, device) == (edge.location, edge.device) && bytes > 0 && self.users(buffer).next().is_some() {
                let form =
                    Place { device: &self.module.devices()[device], scope: edge.scope }.texture_form(dtype, shape)?;
                let texture = self.add_conversion(buffer, &form)?;
                while (0..self.binding.steps.len()).any(|step| self.forward(step, texture, &form.buffer_view.shape)) {}
                while (0..self.binding.steps.len()).any(|step| self.forward_next_to(step, texture)) {}
            }
        }
        Ok(())
    }

    /// Makes `buffer` a temporary, puts a texture in its place, and adds the copy between them. Returns the texture.
    fn add_conversion(&mut self, buffer: StorageId, form: &TextureForm) -> Result<StorageId> {
        let storage @ Storage { location, device, .. } = self.binding.storages[buffer];
        let texture = self.binding.storages.push(Storage { texture: Some(form.texture), ..storage });
        self.binding.storages[buffer].location = Location::Arena;
        let mut ends = [(texture, form.operand(true)), (buffer, form.operand(false))];

        let (first, last) = self.users(buffer).fold((usize::MAX, 0), |(first, _), step| (first.min(step), step));
        let (position, neighbour) = if let Location::Output(id) = location {
            self.binding.outputs[id].storage = texture;
            ends.reverse();
            (last + 1, last)
        } else {
            (first, first)
        };
        let (storages, operands) = ends.into_iter().unzip();
        let launch = KeptLaunch { primitive: Primitive::Copy, operands, dims: Vec::new() };
        let scratch = self.binding.storages.push(Storage::in_arena(device, DType::U8, 0));
        let work =
            Work::Kernel { kernel: self.prepare(device, &launch, 1)?, operands: storages, input_count: 1, scratch };
        let (instruction, output_shape) = (self.binding.steps[neighbour].instruction, form.buffer_view.shape.clone());
        let step = Step { work, device, instruction, allocated: 0..0, output_shape, mapped: Box::default() };
        self.binding.steps.insert(position, step);
        self.launches.insert(position, Some(launch));
        self.binding.devices[device].launches += 1;
        for step in self.temporaries.iter_mut().flat_map(|life| [&mut life.first, &mut life.last]) {
            *step += usize::from(*step >= position);
        }
        self.temporaries.push(Temporary { storage: buffer, first, last: last + 1, image: None });
        Ok(texture)
    }

    /// If the step `copy` copies between `texture` and a temporary whose other users can all use the texture instead,
    /// has them do so and removes the step. Says whether it did. `shape` is the texture's `[N, H, W, C]`.
    fn forward(&mut self, copy: usize, texture: StorageId, shape: &[usize]) -> bool {
        let Some((temporary, rewritten)) = self.forwarded(copy, texture, shape) else { return false };
        for (step, launch, work) in rewritten {
            (self.launches[step], self.binding.steps[step].work) = (Some(launch), work);
        }
        self.binding.devices[self.binding.steps.remove(copy).device].launches -= 1;
        self.launches.remove(copy);
        let position = self.temporaries.iter().position(|life| life.storage == temporary);
        let replaced = self.temporaries.remove(position.expect("a storage in an arena is a temporary"));
        for life in self.temporaries.iter_mut().filter(|life| life.storage == texture) {
            (life.first, life.last) = (life.first.min(replaced.first), life.last.max(replaced.last));
        }
        // Nothing uses the storage any more, but it may still be poisoned.
        self.binding.storages[temporary].bytes = 0;
        for life in self.temporaries.iter_mut() {
            life.first -= usize::from(life.first > copy);
            life.last = (life.last - usize::from(life.last >= copy.max(1))).max(life.first);
        }
        true
    }

    /// [Forwards](Self::forward) the step `copy` if it fills one of the program's own textures with the result of a
    /// launch that reads `input`. That is how an input which is normalised and then convolved stays in textures.
    fn forward_next_to(&mut self, copy: usize, input: StorageId) -> bool {
        let (steps, launch) = (&self.binding.steps, &self.launches[copy]);
        let (Work::Kernel { operands, .. }, Some(KeptLaunch { operands: views, .. })) = (&steps[copy].work, launch)
        else {
            return false;
        };
        let (&[source, target], [_, view]) = (&operands[..], &views[..]) else { return false };
        let (shape, writes_source) = (view.layout.shape.clone(), |step: usize| steps[step].work.outputs() == [source]);
        let is_whole_texture = view.texture.is_some() && shape.len() == 4 && view.layout == Layout::dense(&shape);
        is_whole_texture && self.users(input).any(writes_source) && self.forward(copy, target, &shape)
    }

    /// The temporary that [forwarding](Self::forward) would replace, and the new work of each other step that uses it.
    fn forwarded(&self, copy: usize, texture: StorageId, shape: &[usize]) -> Option<(StorageId, Vec<Rewritten>)> {
        let (Step { work: Work::Kernel { operands: ends, .. }, device, .. }, Some(launch)) =
            (&self.binding.steps[copy], &self.launches[copy])
        else {
            return None;
        };
        let near = ends.iter().position(|&end| end == texture).filter(|_| launch.primitive == Primitive::Copy)?;
        let (temporary, storages) = (ends[1 - near], &self.binding.storages);
        let writers = self.binding.steps.iter().filter(|step| step.work.outputs().contains(&temporary)).count();
        let is_twin = storages[temporary].location == Location::Arena
            && storages[temporary].extent() == storages[texture].extent()
            && writers == 1
            && temporary != texture;
        let order = [Order::ChannelsLast, Order::ChannelsFirst].into_iter().find(|order| {
            let translated = order.translate(&launch.operands[1 - near].layout, shape);
            is_twin && translated.is_some_and(|view| view.same_elements(&launch.operands[near].layout))
        })?;

        let rewrite = |step: usize| {
            let Work::Kernel { ref operands, input_count, scratch, .. } = self.binding.steps[step].work else {
                return None;
            };
            let (mut launch, mut operands) = (self.launches[step].clone()?, operands.clone());
            for (operand, storage) in launch.operands.iter_mut().zip(&mut operands).filter(|(_, id)| **id == temporary)
            {
                (operand.layout, operand.texture) =
                    (order.translate(&operand.layout, shape)?, storages[texture].texture);
                *storage = texture;
            }
            let (inputs, outputs) = operands.split_at(input_count);
            let reaches =
                |position| operands[position] != texture || reaches_texture(&launch, input_count, position, shape);
            let is_possible =
                !(inputs.contains(&texture) && outputs.contains(&texture)) && (0..operands.len()).all(reaches);
            let kernel = is_possible.then(|| self.prepare(*device, &launch, input_count).ok())??;
            (kernel.scratch_bytes() <= storages[scratch].bytes).then_some((
                step,
                launch,
                Work::Kernel { kernel, operands, input_count, scratch },
            ))
        };
        Some((temporary, self.users(temporary).filter(|&step| step != copy).map(rewrite).collect::<Option<_>>()?))
    }

    /// The steps that read or write a storage, in order.
    fn users(&self, storage: StorageId) -> impl Iterator<Item = usize> {
        (0..self.binding.steps.len()).filter(move |&step| self.binding.steps[step].work.uses(storage))
    }

    fn prepare(&self, device: DeviceId, launch: &KeptLaunch, input_count: usize) -> Result<Arc<dyn Kernel>> {
        let (inputs, outputs) = launch.operands.split_at(input_count);
        let launch = Launch { primitive: &launch.primitive, inputs, outputs, dims: &launch.dims };
        self.module.devices()[device].backend().prepare(launch).map(Into::into)
    }
}

/// A step's position, with its new launch and work.
type Rewritten = (usize, KeptLaunch, Work);

/// The order in which a buffer holds the elements of a texture.
#[derive(Clone, Copy)]
enum Order {
    ChannelsLast,
    ChannelsFirst,
}

impl Order {
    /// The view of a texture of `shape` that has the same elements as this view of a buffer, if it reaches each of them
    /// once and strides can say that.
    fn translate(self, view: &Layout, shape: &[usize]) -> Option<Layout> {
        let mut in_memory_order = [view.clone()];
        Layout::sort_axes(&mut in_memory_order);
        Layout::merge_axes(&mut in_memory_order, 1);
        if !in_memory_order[0].same_elements(&Layout::dense(&[shape.iter().product()])) {
            return None;
        }
        let (pixels, channels) = ((shape[1] * shape[2]) as isize, shape[3] as isize);
        let stride = |(&size, &stride): (&usize, &isize)| match (self, stride * size as isize) {
            (Self::ChannelsLast, _) => Some(stride),
            _ if size == 1 || stride >= pixels * channels => Some(stride),
            (_, reach) if reach <= pixels => Some(stride * channels),
            (_, reach) => (stride >= pixels && reach <= pixels * channels).then(|| stride / pixels),
        };
        Some(Layout {
            strides: view.shape.iter().zip(&view.strides).map(stride).collect::<Option<_>>()?,
            ..view.clone()
        })
    }
}

/// Whether the kernel of `launch` can reach its operand at `position` in a texture of `shape`.
fn reaches_texture(launch: &KeptLaunch, input_count: usize, position: usize, shape: &[usize]) -> bool {
    let (operands, operand) = (&launch.operands, &launch.operands[position]);
    let residual = launch.primitive.epilogue().and_then(|epilogue| epilogue.residual_input());
    let is_activation = (position == 0 || position == input_count || Some(position) == residual)
        && operand.layout.same_elements(&Layout::dense(shape));
    match (&launch.primitive, operands.get(1).map(|weights| &weights.layout.shape[..])) {
        // A work-item takes the same texel of each texture.
        (Primitive::Map(_) | Primitive::Copy, _) => {
            let is_aligned = |other: &Operand| {
                other
                    .texture
                    .is_none_or(|texture| texture.channels == shape[3] && other.layout.same_elements(&operand.layout))
            };
            operand.layout.shape == operands[input_count].layout.shape && operands.iter().all(is_aligned)
        }
        (Primitive::Conv(..), Some(&[groups, .., channels, features])) => {
            is_activation && (groups == 1 || channels % 4 == 0 && features % 4 == 0)
        }
        (primitive, _) => {
            is_activation && matches!(primitive, Primitive::DepthwiseConv(.., None) | Primitive::Pool(.., None))
        }
    }
}
