//! Binds a launch whose weights are not resident. Each weight is read into the arena just before the launch. A large
//! matrix is read in slices of columns, each with its own launch, and of a table only the rows that are picked.

use std::ops::Range;

use tenstow_core::primitive::Primitive;
use tenstow_core::{DType, Layout, Operand, Packing, Result, Shape, Weight, byte_size};
use tenstow_ir::bytecode::{InstructionId, WeightId};

use super::binder::Binder;
use super::binding::{Location, Selection, Storage, StorageId, WeightRead, Work};
use super::launch::SizedLaunch;
use crate::weights::slices::{narrowed, outer_axis, slice_ranges};
use crate::weights::{MIN_SLICE_BYTES, Rows};

/// The position of the table among the operands of a gather.
const TABLE: usize = 0;
/// The position of the weights among the operands of a matmul or a convolution.
const RHS: usize = 1;
/// What reading a row by itself costs beside its own bytes, as bytes of a long read.
const ROW_OVERHEAD: usize = 1024;
/// The most rows of a product for which reading its weights takes longer than multiplying by them.
const FEW_ROWS: usize = 16;

impl<'a> Binder<'a> {
    /// The weight that a storage stands for, if that is not resident.
    pub fn streamed(&self, storage: StorageId) -> Option<WeightId> {
        if let Location::Streamed(weight) = self.binding.storages[storage].location { Some(weight) } else { None }
    }

    pub fn launch_streaming(&mut self, mut launch: SizedLaunch<'_>) -> Result<()> {
        let larger_than = |operand: usize, bytes: usize| {
            self.streamed(*launch.storages.get(operand)?).filter(|&id| self.module.weights.slot(id).bytes > bytes)
        };
        let is_lookup = *launch.primitive == Primitive::Gather { batch_axes: 0 };
        let table = is_lookup.then(|| larger_than(TABLE, cost_of_rows(&launch).min(MIN_SLICE_BYTES))).flatten();
        let table = table.and_then(|id| table_at_source(self.weight(id), &launch.operands[TABLE]));
        let matrix = larger_than(RHS, self.slice_bytes(&launch));
        let matrix = matrix.filter(|&id| splits_by_columns(&launch, self.weight(id)));

        let mut read_whole = Vec::new();
        for operand in 0..launch.storages.len() {
            let is_sliced = matrix.is_some() && launch.operands[operand].packing != Packing::Strided;
            if is_sliced || table.is_some() && operand == TABLE {
                continue;
            }
            let Some(id) = self.streamed(launch.storages[operand]) else { continue };
            let slice = match self.weight(id).packing {
                Packing::Strided => slice_reached(self.weight(id), &mut launch.operands[operand].layout),
                Packing::Panels { .. } => self.module.weights.readable(id).clone(),
            };
            read_whole.push(self.read_slice(&mut launch, operand, slice)?);
        }
        match (table, matrix) {
            (Some(table), _) => self.gather_rows(&launch, table)?,
            (_, Some(matrix)) => self.launch_by_columns(&launch, matrix)?,
            _ => self.add_kernel(launch)?,
        }
        read_whole.into_iter().for_each(|storage| self.end_life(storage));
        Ok(())
    }

    fn weight(&self, id: WeightId) -> &'a Weight {
        &self.module.executable().weights[id]
    }

    /// The most of its weights that the launch reads at once. With few rows the host gains nothing from long launches,
    /// and small slices are still in its cache when they are used, and leave more room for resident weights. That takes
    /// weights whose source has them column by column, or a narrow slice would need a read for each row.
    fn slice_bytes(&self, launch: &SizedLaunch<'_>) -> usize {
        let rows: usize = launch.as_launch().output().layout.shape.iter().rev().skip(1).product();
        let device = self.binding.storages[launch.storages[launch.input_count]].device;
        let is_short = rows <= FEW_ROWS && device == self.module.devices().host();
        let is_by_columns = |id: WeightId| {
            let Weight { layout, packing, .. } = self.module.weights.readable(id);
            *packing != self.weight(id).packing || layout.strides.last() == layout.strides.iter().max()
        };
        let rhs = launch.storages.get(RHS).and_then(|&storage| self.streamed(storage));
        if is_short && rhs.is_some_and(is_by_columns) { MIN_SLICE_BYTES } else { self.binding.residency.slice_bytes }
    }

    /// Makes one launch for each slice of the columns of `matrix`, which is the RHS.
    fn launch_by_columns(&mut self, whole: &SizedLaunch<'_>, matrix: WeightId) -> Result<()> {
        let weight = self.weight(matrix);
        for columns in slice_ranges(weight, self.slice_bytes(whole)) {
            let (mut launch, mut read) = (whole.clone(), Vec::new());
            for operand in RHS..launch.operands.len() {
                let Operand { layout, packing, .. } = &mut launch.operands[operand];
                if *packing != Packing::Strided {
                    read.push(self.narrow_panels(&mut launch, operand, columns.clone())?);
                } else if layout.shape.last() == weight.layout.shape.last() {
                    *layout = layout.narrow(layout.rank() - 1, columns.clone());
                }
            }
            self.add_kernel(launch)?;
            read.into_iter().for_each(|storage| self.end_life(storage));
        }
        Ok(())
    }

    /// Replaces a packed operand of `launch` with its panels that hold `columns`, and returns their storage.
    fn narrow_panels(
        &mut self,
        launch: &mut SizedLaunch<'_>,
        operand: usize,
        columns: Range<usize>,
    ) -> Result<StorageId> {
        let Operand { layout, packing: Packing::Panels { width, .. }, .. } = &mut launch.operands[operand] else {
            unreachable!("the operand is packed");
        };
        let (last, panels) = (layout.rank() - 1, columns.start / *width..columns.end.div_ceil(*width));
        let all_panels = layout.shape[last].div_ceil(*width);
        *layout = Layout::dense(&layout.narrow(last, columns.clone()).shape);
        let Some(id) = self.streamed(launch.storages[operand]) else {
            let whole = self.binding.storages[launch.storages[operand]];
            let panel_bytes = whole.bytes / all_panels;
            let (offset, bytes) = (whole.offset + panels.start * panel_bytes, panels.len() * panel_bytes);
            launch.storages[operand] = self.add_storage(Storage { offset, bytes, ..whole });
            return Ok(launch.storages[operand]);
        };
        // A file that has the weight packed already has a row for each panel.
        let readable = self.module.weights.readable(id);
        let slice = match readable.packing {
            Packing::Strided => narrowed(readable, 0, panels),
            Packing::Panels { .. } => narrowed(readable, last, columns),
        };
        self.read_slice(launch, operand, slice)
    }

    /// Reads only the rows of `table` that the indices pick, and copies them to the output.
    fn gather_rows(&mut self, launch: &SizedLaunch<'_>, table: Weight) -> Result<()> {
        let (&[_, indices, output], [_, index_view, result]) = (&launch.storages[..], &launch.operands[..]) else {
            unreachable!("a gather has two inputs");
        };
        let rows = Box::new(Rows::new(table, index_view));
        let device = self.binding.storages[indices].device;
        let (shape, dtype) = (&result.layout.shape, result.dtype);
        let picked = self.begin_life(Storage::in_arena(device, dtype, byte_size(dtype, shape)?));
        let host_indices = self.host_mirror(indices);
        self.add_read(launch.instruction, Selection::Rows { rows, indices, host_indices }, picked, shape.clone());
        self.end_life(host_indices);

        let picked_view = Operand::strided(dtype, Layout::dense(shape));
        self.add_kernel(SizedLaunch::copy(launch.instruction, (picked, picked_view), (output, result.clone())))?;
        self.end_life(picked);
        Ok(())
    }

    /// Has a step read `slice` into a new storage, which replaces an operand of `launch`.
    fn read_slice(&mut self, launch: &mut SizedLaunch<'_>, operand: usize, slice: Weight) -> Result<StorageId> {
        let streamed = self.binding.storages[launch.storages[operand]];
        let target = self.begin_life(Storage { location: Location::Arena, bytes: slice.bytes()?, ..streamed });
        let shape = slice.layout.shape.clone();
        self.add_read(launch.instruction, Selection::Slice(slice), target, shape);
        launch.storages[operand] = target;
        Ok(target)
    }

    /// Adds a step that fills `target` from a weight's source.
    fn add_read(&mut self, instruction: InstructionId, selection: Selection, target: StorageId, shape: Shape) {
        let (Storage { device, bytes, .. }, loader) = (self.binding.storages[target], self.module.weights.loader());
        let weight = match &selection {
            Selection::Slice(slice) => slice.clone(),
            Selection::Rows { rows, .. } => rows.row(0),
        };
        let most = bytes.saturating_mul(2).min(self.env.squeeze.scratch_bytes.unwrap_or(usize::MAX));
        let staging_bytes = loader.staging_within(&[weight], most);
        self.binding.scratch_bytes = self.binding.scratch_bytes.max(staging_bytes);
        let staging = self.begin_life(Storage::in_arena(self.module.devices().host(), DType::U8, staging_bytes));
        let host_target = self.host_mirror(target);
        let read = WeightRead { selection, target, host_target, staging };
        self.add_step(instruction, Work::Read(Box::new(read)), device, shape);
        [host_target, staging].into_iter().for_each(|storage| self.end_life(storage));
    }

    /// The host's way to a storage: a mapping of it, or memory for a copy. It is empty if the storage is on the host.
    fn host_mirror(&mut self, original: StorageId) -> StorageId {
        let (Storage { device, bytes, .. }, host) = (self.binding.storages[original], self.module.devices().host());
        let mirror = Storage::in_arena(host, DType::U8, if device == host { 0 } else { bytes });
        match self.module.devices()[device].global().unified() {
            Some(_) => self.add_storage(Storage { location: Location::Mapped(original), ..mirror }),
            None => self.begin_life(mirror),
        }
    }
}

/// The table that a gather sees in `weight`, laid out as its source has it, if a layout can say that.
fn table_at_source(weight: &Weight, table: &Operand) -> Option<Weight> {
    let dense = Layout::dense(&weight.layout.shape);
    let layout = match table.packing {
        // A packed table is the transpose of a matmul's weight.
        Packing::Panels { .. } => weight.layout.select_axes([1, 0]),
        Packing::Strided if weight.layout == dense => table.layout.clone(),
        Packing::Strided if table.layout == dense => weight.layout.clone(),
        Packing::Strided => return None,
    };
    Some(Weight { layout, packing: Packing::Strided, ..weight.clone() })
}

/// The size of a table that is as quick to read whole as only the rows that a gather picks, which are then copied.
fn cost_of_rows(gather: &SizedLaunch<'_>) -> usize {
    let [_, indices, output] = &gather.operands[..] else { unreachable!("a gather has two inputs") };
    let lookups: usize = indices.layout.shape.iter().rev().skip(1).product();
    let picked = output.layout.len().saturating_mul(output.dtype.size());
    lookups.saturating_mul(ROW_OVERHEAD).saturating_add(picked.saturating_mul(2))
}

/// Whether the launch can be made for one range of its result's last axis at a time, given that `weight` is its RHS.
fn splits_by_columns(launch: &SizedLaunch<'_>, weight: &Weight) -> bool {
    let is_by_columns = weight.packing != Packing::Strided && outer_axis(weight).0 == weight.layout.rank() - 1;
    let has_same_panels = |operand: &Operand| match operand.packing {
        Packing::Strided => true,
        Packing::Panels { width, .. } => {
            width == outer_axis(weight).1 && operand.layout.shape.last() == weight.layout.shape.last()
        }
    };
    launch.primitive.splits_by_columns()
        && is_by_columns
        && launch.as_launch().output().layout.shape.last() == weight.layout.shape.last()
        && launch.operands[RHS + 1..].iter().all(|operand| operand.texture.is_none() && has_same_panels(operand))
}

/// The contiguous slice of a strided weight that `view` reaches. The view is made relative to that slice.
fn slice_reached(weight: &Weight, view: &mut Layout) -> Weight {
    match view.span() {
        Some(span) if weight.layout == Layout::dense(&weight.layout.shape) => {
            view.offset -= span.start;
            Weight { layout: Layout { offset: span.start, ..Layout::dense(&[span.len()]) }, ..weight.clone() }
        }
        _ => weight.clone(),
    }
}
