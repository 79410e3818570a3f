//! Launches whose weights are not resident. Each weight is read into the arena just before its launch, and a large one in
//! panels or in rows.

use tenstow_core::primitive::Primitive;
use tenstow_core::{DType, Layout, Operand, Packing, Result, Shape, Weight, byte_size};

use super::{Binder, Call};
use crate::binding::{Home, Storage, Work};
use crate::pieces::{narrowed, outer_axis, ranges};
use crate::residence::MIN_PART_BYTES;
use crate::rows::Rows;

impl Binder<'_> {
    pub(super) fn launch_streaming(&mut self, mut call: Call<'_>) -> Result<()> {
        let large = |position: usize, most: usize| {
            let weight = self.source(*call.storages.get(position)?)?;
            (weight.bytes().ok()? > most).then_some(weight)
        };
        let table = large(0, MIN_PART_BYTES).filter(|_| *call.primitive == Primitive::Gather { batch_axes: 0 });
        let panels = large(1, self.binding.supply.part_bytes).filter(|weight| splits_by_columns(&call, weight));

        let (in_parts, mut loaded) = (table.map(|_| 0).or(panels.map(|_| 1)), Vec::new());
        for position in (0..call.storages.len()).filter(|&position| Some(position) != in_parts) {
            if let Some(weight) = self.source(call.storages[position]) {
                let weight = match weight.packing {
                    Packing::Strided => what_is_read(weight, &mut call.operands[position].layout),
                    Packing::Panels { .. } => self.readable(call.storages[position]),
                };
                loaded.push(self.load(&mut call, position, weight)?);
            }
        }
        match (table, panels) {
            (Some(table), _) => self.gather_rows(call, table)?,
            (_, Some(weight)) => self.launch_panels(&call, weight)?,
            _ => self.launch(call)?,
        }
        loaded.into_iter().for_each(|storage| self.close(storage));
        Ok(())
    }

    fn launch_panels(&mut self, whole: &Call<'_>, weight: &Weight) -> Result<()> {
        let (last, readable) = (weight.layout.rank() - 1, self.readable(whole.storages[1]));
        for range in ranges(weight, self.binding.supply.part_bytes) {
            let (mut call, part) = (whole.clone(), narrowed(weight, last, range.clone()));
            for Operand { layout, .. } in &mut call.operands[2..] {
                if layout.shape.last() == weight.layout.shape.last() {
                    *layout = layout.narrow(layout.rank() - 1, range.clone());
                }
            }
            call.operands[1].layout = Layout::dense(&part.layout.shape);
            let width = outer_axis(weight).1;
            let panels = range.start / width..range.end.div_ceil(width);
            let part = if readable.packing == Packing::Strided { narrowed(&readable, 0, panels) } else { part };
            let storage = self.load(&mut call, 1, part)?;
            self.launch(call)?;
            self.close(storage);
        }
        Ok(())
    }

    fn readable(&self, storage: usize) -> Weight {
        let Home::Source(weight) = self.binding.storages[storage].home else { unreachable!("it is a weight") };
        self.module.readable(weight)
    }

    /// Reads only the rows that the indices pick, and copies them to the output.
    fn gather_rows(&mut self, call: Call<'_>, table: &Weight) -> Result<()> {
        let (&[_, indices, output], [view, index_operand, result]) = (&call.storages[..], &call.operands[..]) else {
            unreachable!("a gather has two inputs");
        };
        // A packed table is the transpose of a matmul's weight.
        let layout =
            if view.packing == Packing::Strided { view.layout.clone() } else { table.layout.select_axes([1, 0]) };
        let table = Weight { layout, packing: Packing::Strided, ..table.clone() };
        let Storage { device, bytes: index_bytes, .. } = self.binding.storages[indices];
        let rows = Rows::new(table, index_operand);
        let (shape, dtype) = (&result.layout.shape, result.dtype);
        let picked = self.open(Storage::in_arena(device, dtype, byte_size(dtype, shape)?), None);
        let host_indices = self.on_host(device, index_bytes);
        let staging = self.module.loader().staging_bytes(&[rows.row(0)]);
        self.add_reading(
            call.instruction,
            Work::Rows(Box::new(rows)),
            picked,
            staging,
            &[indices, host_indices],
            shape,
        );
        self.close(host_indices);

        let operands = vec![Operand::strided(dtype, Layout::dense(shape)), result.clone()];
        self.launch(Call { primitive: &Primitive::Copy, storages: vec![picked, output], operands, ..call })?;
        self.close(picked);
        Ok(())
    }

    /// Has a step read `weight` into a new storage, which becomes an operand of `call`.
    fn load(&mut self, call: &mut Call<'_>, position: usize, weight: Weight) -> Result<usize> {
        let own = self.binding.storages[call.storages[position]];
        let storage = self.open(Storage { home: Home::Arena, bytes: weight.bytes()?, ..own }, None);
        let (staging, shape) =
            (self.module.loader().staging_bytes(std::slice::from_ref(&weight)), weight.layout.shape.clone());
        self.add_reading(call.instruction, Work::Load(Box::new(weight)), storage, staging, &[], &shape);
        call.storages[position] = storage;
        Ok(storage)
    }

    /// Adds a step that fills `target` from a file. Its operands are as [`Work`] says.
    fn add_reading(
        &mut self,
        instruction: usize,
        work: Work,
        target: usize,
        staging: usize,
        others: &[usize],
        shape: &Shape,
    ) {
        let Storage { device, bytes, .. } = self.binding.storages[target];
        let staging = self.open(Storage::in_arena(self.module.devices().host(), DType::U8, staging), None);
        let twin = self.on_host(device, bytes);
        self.add_step(instruction, work, device, [&[twin, staging], others, &[target]].concat(), shape.clone());
        [twin, staging].into_iter().for_each(|storage| self.close(storage));
    }

    /// Host memory for a copy of so many bytes of `device`. It is empty if that is the host.
    fn on_host(&mut self, device: usize, bytes: usize) -> usize {
        let host = self.module.devices().host();
        self.open(Storage::in_arena(host, DType::U8, if device == host { 0 } else { bytes }), None)
    }
}

/// Whether the launch can be made for one range of its result's last axis at a time.
fn splits_by_columns(call: &Call<'_>, weight: &Weight) -> bool {
    let is_by_columns = weight.packing != Packing::Strided && outer_axis(weight).0 == weight.layout.rank() - 1;
    let result = &call.operands[call.operands.len() - 1].layout;
    call.primitive.splits_by_columns()
        && is_by_columns
        && result.shape.last() == weight.layout.shape.last()
        && call.operands[2..].iter().all(|operand| operand.texture.is_none() && operand.packing == Packing::Strided)
}

/// The stretch of a weight that `view` reaches. The view is made relative to that.
fn what_is_read(weight: &Weight, view: &mut Layout) -> Weight {
    match view.span() {
        Some(span) if weight.packing == Packing::Strided && weight.layout == Layout::dense(&weight.layout.shape) => {
            view.offset -= span.start;
            Weight { layout: Layout { offset: span.start, ..Layout::dense(&[span.len()]) }, ..weight.clone() }
        }
        _ => weight.clone(),
    }
}
