//! Updates of a table. One thread applies them in order, so repeated indices give the same result on every run.

use tenstow_core::primitive::{Binary, GatherViews};
use tenstow_core::{BadIndex, DType, Launch, Layout, Result};

use crate::cells::as_cells;
use crate::context::{Context, CpuKernel};
use crate::elementwise::{ComputeType, with_compute_type};
use crate::kernels::copy::Copy;
use crate::view::Tiles;

/// The most elements that are combined at once.
const CHUNK: usize = 256;

pub struct Scatter {
    copy: Copy,
    /// Whether the table and the output are the same view, so that sharing a storage saves the copy.
    same_view: bool,
    views: GatherViews,
    /// One slice of the output and of the updates, unless there is nothing to update.
    slice: Option<Tiles>,
    combine: Option<Binary>,
    dtype: DType,
    index_dtype: DType,
}

impl Scatter {
    pub fn new(batch_axes: usize, combine: Option<Binary>, launch: Launch<'_>) -> Result<Self> {
        let views = GatherViews::of_scatter(batch_axes, launch);
        let [from, to]: [Layout; 2] = views.slice.clone();
        let slice = (!launch.inputs[2].layout.is_empty()).then(|| match combine {
            Some(_) => Tiles::new(&mut [to, from], CHUNK),
            None => Tiles::for_copy(to, from),
        });
        Ok(Self {
            copy: Copy::new(launch)?,
            same_view: launch.inputs[0].layout == launch.output().layout,
            views,
            slice,
            combine,
            dtype: launch.output().dtype,
            index_dtype: launch.inputs[1].dtype,
        })
    }

    /// Calls `update` with where each slice starts in the output and in the updates.
    #[inline(always)]
    fn each_slice(&self, context: &Context<'_>, mut update: impl FnMut(usize, usize)) -> Result<()> {
        let GatherViews { starts, indexed, index_stride, .. } = &self.views;
        let length = starts[0].shape.last().copied().unwrap_or(1);
        let steps = starts.each_ref().map(|view| view.strides.last().map_or(0, |&stride| stride as usize));
        for first in (0..starts[0].len()).step_by(length) {
            let line = starts.each_ref().map(|view| view.position(first));
            for along in 0..length {
                let [from, row, mut to] = [0, 1, 2].map(|view| line[view] + along * steps[view]);
                for (axis, (&size, &stride)) in indexed.shape.iter().zip(&indexed.strides).enumerate() {
                    let given = match self.index_dtype {
                        DType::I32 => context.inputs[1].of::<i32>()[row + axis * index_stride].get().into(),
                        _ => context.inputs[1].of::<i64>()[row + axis * index_stride].get(),
                    };
                    to += BadIndex::resolve(given, size)? * stride as usize;
                }
                update(to, from);
            }
        }
        Ok(())
    }

    fn accumulate<C: ComputeType>(&self, context: &Context<'_>, slice: &Tiles, op: Binary) -> Result<()> {
        let mut buffer = [C::zeroed(); 2 * CHUNK];
        let (totals, updates) = as_cells(&mut buffer).split_at(CHUNK);
        self.each_slice(context, |to, from| {
            for tile in (0..slice.count()).map(|index| slice.get(index)) {
                let (target, count) = (tile.of(0).moved_by(to).within(context.output()), tile.rows * tile.columns);
                C::widen(self.dtype, target, totals);
                C::widen(self.dtype, tile.of(1).moved_by(from).within(context.inputs[2]), updates);
                C::binary(context.isa, op, &totals[..count], &updates[..count], &totals[..count]);
                C::narrow(self.dtype, totals, target);
            }
        })
    }
}

// SAFETY: it writes only the output, at checked indices, and starts no tasks but those of `Copy`.
#[allow(unsafe_code)]
unsafe impl CpuKernel for Scatter {
    fn run(&self, context: &Context<'_>) -> Result<()> {
        if !(self.same_view && std::ptr::eq(context.inputs[0].of::<u8>(), context.output().of())) {
            self.copy.run(context)?;
        }
        let Some(slice) = &self.slice else { return Ok(()) };
        if self.dtype == DType::F32 && self.views.slice[0].len() == 1 {
            let (table, updates) = (context.output().of::<f32>(), context.floats(2));
            match self.combine {
                None => return self.each_slice(context, |to, from| table[to].set(updates[from].get())),
                Some(Binary::Add) => {
                    return self.each_slice(context, |to, from| table[to].set(table[to].get() + updates[from].get()));
                }
                Some(_) => {}
            }
        }
        match self.combine {
            Some(op) => with_compute_type!(self.dtype, |C| self.accumulate::<C>(context, slice, op)),
            None => self.each_slice(context, |to, from| {
                for tile in 0..slice.count() {
                    slice.copy(context.isa, tile, self.dtype.size(), (context.output(), to), (context.inputs[2], from));
                }
            }),
        }
    }
}
