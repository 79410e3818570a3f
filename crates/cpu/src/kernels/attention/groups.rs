//! The operands of attention, by groups of heads that share their keys and values.
//!
//! A group's queries are taken as one tall matrix, whose row `r` is query `r / heads` of head `r % heads`. Neighbouring
//! rows then see nearly the same keys, so that little work is wasted at the edges of a band.

use std::ops::Range;

use bytemuck::Pod;
use tenstow_core::primitive::{AttentionViews, MASKED, Masking};
use tenstow_core::{DType, Launch, Layout, Result};

use super::kv_rows::KvRows;
use super::scoring::{Band, Scoring};
use crate::cells::{ByteCells, Floats};
use crate::context::Context;
use crate::simd::{Isa, vectorized};
use crate::view::{Grid, Matrix, UntypedMatrix};

/// Where one operand's matrices lie.
struct Place {
    /// The operand's position among the inputs or the outputs.
    operand: usize,
    /// The first element of each group.
    starts: Layout,
    head_stride: isize,
    grid: Grid,
}

/// Where the operands of every group lie.
pub struct Groups {
    queries: Place,
    keys: Place,
    values: Place,
    bias: Option<Place>,
    flags: Option<Place>,
    offsets: Option<Place>,
    lengths: Option<Place>,
    out: Place,
    masking: Masking,
    offset: i64,
    /// The heads in a group.
    pub heads: usize,
    /// The types of the keys and of the values.
    pub dtypes: [DType; 2],
}

/// The operands of one group.
pub struct Group<'a> {
    pub queries: Rows<'a, f32>,
    pub keys: KvRows<'a>,
    pub values: KvRows<'a>,
    pub bias: Option<Rows<'a, f32>>,
    pub flags: Option<Rows<'a, u8>>,
    pub out: Rows<'a, f32>,
    pub band: Band,
}

/// What changes the scores of one block.
pub struct Masks<'a> {
    pub bias: Option<Rows<'a, f32>>,
    pub flags: Option<Rows<'a, u8>>,
    /// Whether the flags or the band hide any of them.
    pub hides: bool,
}

impl<'a> Group<'a> {
    /// The masks of a block, or `None` if they leave its keys no weight. Each row has a score of `least_max` or more.
    pub fn masks(
        &self,
        scoring: &Scoring,
        rows: &Range<usize>,
        keys: &Range<usize>,
        least_max: impl Fn() -> f32,
    ) -> Option<Masks<'a>> {
        // Most blocks of a mask for padding change nothing.
        let bias = self.bias.filter(|bias| !(bias.repeats() && bias.all(rows, keys, |bias| bias == 0.0)));
        let flags = self.flags.filter(|flags| !flags.all(rows, keys, |flag| flag != 0));
        let hides = flags.is_some() || !self.band.covers(rows, keys);
        let keeps_bias = !hides || (!scoring.masking.replaces && scoring.masking.fill <= 0.0);
        let is_masked = bias
            .is_some_and(|bias| keeps_bias && bias.all(rows, keys, |bias| bias < MASKED) && least_max() > MASKED / 2.0)
            || flags
                .is_some_and(|flags| flags.all(rows, keys, |flag| flag == 0) && scoring.ignores_hidden(least_max()));
        (!is_masked).then_some(Masks { bias, flags, hides })
    }
}

impl Groups {
    pub fn new(masking: Masking, launch: Launch<'_>) -> Result<Self> {
        let (views, out) = (AttentionViews::new(&masking, launch)?, &launch.output().layout);
        let row_axis = out.rank() - 2;
        let batch = (0..row_axis).filter(|&axis| out.shape[axis] > 1);
        let positions = views.offsets.iter().chain(&views.lengths).map(|(_, view)| view);
        let shared = [&views.keys, &views.values].into_iter().chain(positions);
        let head_axis = batch.clone().rfind(|&axis| shared.clone().all(|view| view.strides[axis] == 0));
        let place = |operand: usize, view: &Layout| Place {
            operand,
            starts: view.select_axes(batch.clone().filter(|&axis| Some(axis) != head_axis)),
            head_stride: head_axis.map_or(0, |axis| view.strides[axis]),
            grid: Grid {
                rows: view.shape[row_axis],
                columns: view.shape[row_axis + 1],
                row_stride: view.strides[row_axis],
                column_stride: view.strides[row_axis + 1],
            },
        };
        let optional = |view: &Option<(usize, Layout)>| view.as_ref().map(|(input, view)| place(*input, view));
        Ok(Self {
            queries: place(0, &views.queries),
            keys: place(1, &views.keys),
            values: place(2, &views.values),
            bias: optional(&views.bias),
            flags: optional(&views.flags),
            offsets: optional(&views.offsets),
            lengths: optional(&views.lengths),
            out: place(0, out),
            masking,
            offset: views.offset,
            heads: head_axis.map_or(1, |axis| out.shape[axis]),
            dtypes: [1, 2].map(|input| launch.inputs[input].dtype),
        })
    }

    pub fn count(&self) -> usize {
        self.out.starts.len()
    }

    /// The queries of all the heads of a group.
    pub fn rows(&self) -> usize {
        self.out.grid.rows * self.heads
    }

    /// The keys that there is room for. A group may have fewer.
    pub fn key_count(&self) -> usize {
        self.keys.grid.rows
    }

    /// The features of a key, and of a value.
    pub fn features(&self) -> [usize; 2] {
        [self.keys.grid.columns, self.values.grid.columns]
    }

    /// Whether the features of a key are adjacent, and whether those of a value are.
    pub fn have_adjacent_features(&self) -> [bool; 2] {
        [&self.keys, &self.values].map(|rows| rows.grid.column_stride == 1)
    }

    pub fn has_bias(&self) -> bool {
        self.bias.is_some()
    }

    pub fn band(&self, context: &Context<'_>, index: usize) -> Band {
        let read = |place: &Place| context.inputs[place.operand].of::<i64>()[place.starts.position(index)].get();
        let (offset, most) = (self.offsets.as_ref().map_or(self.offset, read), self.key_count());
        let length = self.lengths.as_ref().map_or(most, |place| read(place).clamp(0, most as i64) as usize);
        Band::new(&self.masking, offset, self.out.grid.rows, self.heads, length)
    }

    pub fn get<'a>(&self, context: &Context<'a>, index: usize) -> Group<'a> {
        let kv_rows = |place: &Place, dtype| {
            let (bytes, offset) = (context.inputs[place.operand], place.starts.position(index));
            KvRows { dtype, matrix: UntypedMatrix { bytes, grid: place.grid, offset } }
        };
        Group {
            queries: self.rows_in(context.inputs, &self.queries, index),
            keys: kv_rows(&self.keys, self.dtypes[0]),
            values: kv_rows(&self.values, self.dtypes[1]),
            bias: self.bias.as_ref().map(|bias| self.rows_in(context.inputs, bias, index)),
            flags: self.flags.as_ref().map(|flags| self.rows_in(context.inputs, flags, index)),
            out: self.rows_in(context.outputs, &self.out, index),
            band: self.band(context, index),
        }
    }

    fn rows_in<'a, T: Pod>(&self, operands: &[ByteCells<'a>], place: &Place, index: usize) -> Rows<'a, T> {
        let first = place.grid.over(operands[place.operand].of(), place.starts.position(index));
        Rows { first, heads: self.heads, head_stride: place.head_stride }
    }
}

/// An operand with a row for each query of each head of a group.
#[derive(Clone, Copy)]
pub struct Rows<'a, T> {
    /// The rows of the first head.
    first: Matrix<'a, T>,
    heads: usize,
    head_stride: isize,
}

impl<'a, T: Copy> Rows<'a, T> {
    /// A block, as a matrix for each of its heads. Matrix `k` has the block's rows `k`, `k + heads` and so on.
    fn by_head(self, rows: &Range<usize>, columns: &Range<usize>) -> impl Iterator<Item = Matrix<'a, T>> {
        let (heads, end) = (if columns.is_empty() { 0 } else { self.heads }, rows.end);
        rows.clone().take(heads).map(move |row| {
            let query = row / heads;
            let head = self.first.block(query..query + (end - row).div_ceil(heads), columns.clone());
            Matrix { offset: head.offset.wrapping_add_signed((row % heads) as isize * self.head_stride), ..head }
        })
    }

    /// Calls `visit` with each head's part of a block, and the same part of `staged`, which has the block's shape.
    fn pair(
        self,
        rows: &Range<usize>,
        columns: &Range<usize>,
        staged: Matrix<'_>,
        visit: impl Fn(Matrix<'a, T>, Matrix<'_>),
    ) {
        let row_stride = staged.grid.row_stride * self.heads as isize;
        for (first, head) in self.by_head(rows, columns).enumerate() {
            let grid = Grid { rows: head.grid.rows, row_stride, ..staged.grid };
            visit(head, grid.over(staged.cells, staged.position(first, 0)));
        }
    }

    /// Whether every query has the same row, as in a mask for padding.
    fn repeats(self) -> bool {
        self.first.grid.row_stride == 0
    }

    /// Whether `test` holds throughout a block. It starts from the last query, from which a causal mask hides least.
    pub fn all(self, rows: &Range<usize>, columns: &Range<usize>, test: impl Fn(T) -> bool) -> bool {
        let distinct_heads = if self.repeats() && self.head_stride == 0 { 1 } else { self.heads };
        self.by_head(rows, columns).take(distinct_heads).all(|head| {
            let holds = |row: usize, column: usize| test(head.cells[head.position(row, column)].get());
            (0..if self.repeats() { 1 } else { head.grid.rows }).rev().all(|row| match head.grid.column_stride {
                // A loop with no early exit is vectorised.
                1 => holds(row, 0) && head.row(row).iter().fold(true, |all, cell| all & test(cell.get())),
                _ => (0..head.grid.columns).all(|column| holds(row, column)),
            })
        })
    }
}

impl Rows<'_, u8> {
    /// Writes a block of flags to `to`, as zeros and ones.
    pub fn read(self, isa: Isa, rows: &Range<usize>, columns: &Range<usize>, to: Matrix<'_>) {
        self.pair(rows, columns, to, |flags, to| {
            vectorized!(isa, |_simd| flags.convert(to, |flag| f32::from(flag.min(1))));
        });
    }
}

impl Rows<'_, f32> {
    /// Copies a block to `to`.
    pub fn read(self, isa: Isa, rows: &Range<usize>, columns: &Range<usize>, to: Matrix<'_>) {
        self.pair(rows, columns, to, |head, to| head.copy_to(isa, to));
    }

    /// Overwrites whole rows with `from`.
    pub fn write(self, isa: Isa, rows: &Range<usize>, from: Matrix<'_>) {
        self.pair(rows, &(0..from.grid.columns), from, |head, from| from.copy_to(isa, head));
    }

    /// Packs the transpose of a block into `panel`. Several heads go by way of `staging`.
    pub fn pack(self, isa: Isa, rows: &Range<usize>, columns: &Range<usize>, staging: Floats<'_>, panel: Matrix<'_>) {
        let mut block = Grid::rows(rows.len(), columns.len(), columns.len()).over(staging, 0);
        match self.heads {
            _ if columns.is_empty() => return,
            1 => block = self.first.block(rows.clone(), columns.clone()),
            _ => self.read(isa, rows, columns, block),
        }
        block.transposed().pack(isa, panel.cells, panel.grid.columns);
    }

    /// Overwrites whole rows with the columns of `panel`. Several heads go by way of `staging`.
    pub fn unpack(self, isa: Isa, rows: &Range<usize>, staging: Floats<'_>, panel: Matrix<'_>) {
        let mut block = panel.block(0..panel.grid.rows, 0..rows.len()).transposed();
        if self.heads > 1 {
            let staged = block.grid.dense().over(staging, 0);
            block.copy_to(isa, staged);
            block = staged;
        }
        self.write(isa, rows, block);
    }
}
