//! Look-ups in a table that is still in its file.

use tenstow_core::memory::MemoryRange;
use tenstow_core::{BadIndex, DType, Layout, Operand, Result, Scalar, Weight};

/// How many reads are handed to the loader at once.
const BATCH: usize = 512;

/// The rows of a table that some indices pick, which are known only when the run gets there.
pub(crate) struct Rows {
    /// The row that indices of 0 would pick.
    first: Weight,
    /// The table's axes that the indices address.
    indexed: Layout,
    indices: Layout,
    index_dtype: DType,
}

impl Rows {
    /// The rows of `table` that the operand `indices` picks, as [`Gather`](tenstow_core::primitive::Primitive::Gather) does.
    pub fn new(table: Weight, indices: &Operand) -> Self {
        let (axes, layout) = (indices.layout.shape[indices.layout.rank() - 1], &table.layout);
        let (indexed, layout) = (layout.select_axes(0..axes), layout.select_axes(axes..layout.rank()));
        Self { first: Weight { layout, ..table }, indexed, indices: indices.layout.clone(), index_dtype: indices.dtype }
    }

    /// The row that starts so many elements after the first.
    pub fn row(&self, distance: isize) -> Weight {
        let mut row = self.first.clone();
        row.layout.offset = row.layout.offset.wrapping_add_signed(distance);
        row
    }

    /// Has `load` fill `target` with the rows that `indices`, the bytes of their storage, pick.
    pub fn read(
        &self,
        indices: &[u8],
        target: MemoryRange,
        mut load: impl FnMut(&[Weight], &[MemoryRange]) -> Result<()>,
    ) -> Result<()> {
        let (axes, size, row_bytes) = (self.indexed.rank(), self.index_dtype.size(), self.first.bytes()?);
        let (length, lookups) = (self.first.layout.len(), target.bytes / row_bytes);
        let pick = |lookup: usize| {
            let mut distance = 0;
            for (axis, (&extent, &stride)) in self.indexed.shape.iter().zip(&self.indexed.strides).enumerate() {
                let bytes = &indices[self.indices.position(lookup * axes + axis) * size..][..size];
                distance += BadIndex::resolve(Scalar::read(self.index_dtype, bytes).as_i128() as i64, extent)? as isize
                    * stride;
            }
            Result::Ok(distance)
        };
        let dense = Layout { offset: self.first.layout.offset, ..Layout::dense(&self.first.layout.shape) };
        let (is_dense, mut rows, mut targets) = (self.first.layout.same_elements(&dense), Vec::new(), Vec::new());
        let mut first = 0;
        while first < lookups {
            // Rows that follow each other in the file are one read, which needs no staging.
            let (distance, mut count) = (pick(first)?, 1);
            while is_dense && first + count < lookups && pick(first + count)? == distance + (count * length) as isize {
                count += 1;
            }
            let mut row = self.row(distance);
            if count > 1 {
                row.layout = Layout { offset: row.layout.offset, ..Layout::dense(&[count * length]) };
            }
            rows.push(row);
            targets.push(target.part(first * row_bytes, count * row_bytes));
            first += count;
            if rows.len() == BATCH || first == lookups {
                load(&rows, &targets)?;
                rows.clear();
                targets.clear();
            }
        }
        Ok(())
    }
}
