//! Reductions of every type and layout. A task takes a band of results, and reads their elements a block at a time.
//!
//! `ArgMax` and `ArgMin` find the extremes first, and then read the blocks again for their positions.

use std::cell::Cell;

use tenstow_core::primitive::{Binary, Reduction, Unary};
use tenstow_core::{DType, Launch, Layout, Result, Scalar, ensure};

use crate::cells::{self, ByteCells};
use crate::context::{Context, CpuKernel};
use crate::elementwise::cast::cast;
use crate::elementwise::{convert, dense, fold};
use crate::simd::Isa;
use crate::view::{Grid, Matrices, Placement, UntypedMatrix};

/// The most elements of a block that is copied or cast before it is read.
const BLOCK: usize = 1024;
/// The fewest elements that are worth a loop of their own.
const SHORT: usize = 16;

pub struct GenericReduce {
    op: Reduction,
    dtype: DType,
    /// The type in which elements combine.
    wide: DType,
    /// The input, with a row for each result that is its first run of evenly spaced elements.
    input: Matrices,
    /// The output, as single columns.
    output: Matrices,
    /// Where each run starts, relative to the first.
    runs: Layout,
    /// Whether vectors lie along the runs, rather than across neighbouring results.
    along: bool,
    /// Whether blocks are read where they lie.
    in_place: bool,
    /// The results in a band, and the elements of each in a block.
    band: usize,
    depth: usize,
}

/// A band of results while it is reduced.
struct Band<'a> {
    kernel: &'a GenericReduce,
    isa: Isa,
    input: UntypedMatrix<'a>,
    /// Scratch for a block as it is stored, and in the wide type.
    copied: ByteCells<'a>,
    widened: ByteCells<'a>,
}

impl GenericReduce {
    pub fn new(op: Reduction, axes: usize, launch: Launch<'_>) -> Self {
        let (input, dtype) = (&launch.inputs[0].layout, launch.inputs[0].dtype);
        let kept_axes = input.rank() - axes;
        let mut reduced = [Layout { offset: 0, ..input.select_axes(kept_axes..input.rank()) }];
        let mut views = [input.select_axes(0..kept_axes), launch.output().layout.clone()];
        for views in [&mut reduced[..], &mut views[..]] {
            Layout::sort_axes(views);
            Layout::merge_axes(views, 1);
        }
        let ([mut runs], shape) = (reduced, views[0].shape.clone());
        let (length, stride) = (runs.shape.pop().unwrap_or(1), runs.strides.pop().unwrap_or(1));
        let line = shape.iter().rposition(|&size| size >= SHORT).unwrap_or(shape.len() - 1);
        let [input, output] = [(&views[0], length, stride), (&views[1], 1, 1)].map(|(view, size, stride)| {
            let mut view = view.select_axes((0..shape.len()).filter(|&axis| axis != line).chain([line]));
            view.shape.push(size);
            view.strides.push(stride);
            Matrices::new(&view)
        });
        let wide = match dtype {
            DType::F16 | DType::BF16 => DType::F32,
            DType::Bool => DType::U8,
            // The square of every `float32` is in range.
            _ if op.sums_magnitudes() => DType::F64,
            _ if op == Reduction::Mean && dtype.is_integer() && dtype != DType::U64 => DType::I64,
            _ => dtype,
        };
        let Grid { rows: results, row_stride, column_stride, .. } = input.grid;
        let is_long = column_stride == 1 && length >= 2 * SHORT || results < SHORT && length > results;
        let along = is_long && fold::is_foldable(op.combiner(dtype).0);
        let in_place = wide == dtype && if along { column_stride == 1 } else { row_stride == 1 };
        let (band, depth) = match (along, in_place) {
            (true, true) => ((16 * BLOCK / dtype.size() / length).clamp(1, BLOCK), length),
            (true, false) => (BLOCK / length.min(BLOCK), BLOCK),
            (false, true) => (BLOCK, length),
            (false, false) => {
                // A block takes short runs whole, so that it reads on through the memory.
                let band = if row_stride == 1 { BLOCK } else { BLOCK / length.clamp(1, SHORT) / 32 * 32 };
                (band, BLOCK / band.min(results))
            }
        };
        let (band, depth) = (band.min(results), depth.min(length).max(1));
        Self { op, dtype, wide, input, output, runs, along, in_place, band, depth }
    }

    fn count(&self) -> usize {
        self.runs.len() * self.input.grid.columns
    }

    fn finds_positions(&self) -> bool {
        matches!(self.op, Reduction::ArgMax | Reduction::ArgMin)
    }

    fn bands(&self) -> usize {
        self.input.count() * self.input.grid.rows.div_ceil(self.band)
    }

    /// The bytes of a band's totals, of as many other results, and of a block in each type.
    fn scratch_parts(&self) -> [usize; 4] {
        let block = if self.in_place { 0 } else { self.band * self.depth };
        let (size, wide) = (self.dtype.size(), self.wide.size());
        let other = if self.finds_positions() { size_of::<i64>() } else { wide };
        let widened = if self.wide == self.dtype { 0 } else { block * wide };
        [self.band * wide, self.band * other, block * size + convert::SLACK, widened]
            .map(|bytes| bytes.next_multiple_of(64))
    }

    fn run_band(&self, context: &Context<'_>, index: usize, scratch: ByteCells<'_>) {
        let (&Self { dtype, wide, .. }, isa) = (self, context.isa);
        let bands = self.input.grid.rows.div_ceil(self.band);
        let (matrix, first) = (index / bands, index % bands * self.band);
        let rows = self.band.min(self.input.grid.rows - first);
        let of_band = |Matrices { starts, grid }: &Matrices| Placement {
            grid: Grid { rows, ..*grid },
            offset: starts.position(matrix).wrapping_add_signed(first as isize * grid.row_stride),
        };
        let [totals, others, copied, widened] = scratch.split(self.scratch_parts());
        let band = Band { kernel: self, isa, input: of_band(&self.input).within(context.inputs[0]), copied, widened };
        let (totals, spare) = (totals.part(0, rows * wide.size()), others.part(0, rows * wide.size()));
        let output = of_band(&self.output);
        let line = Grid { rows: 1, columns: rows, row_stride: 0, column_stride: output.grid.row_stride };
        let output = Placement { grid: line, ..output }.within(context.output());

        band.combine(totals, spare);
        if self.finds_positions() {
            band.find(totals, &others.of()[..rows]);
            return convert::store(isa, size_of::<i64>(), others, output);
        } else if self.op == Reduction::Mean {
            dense::fill(wide, Scalar::Int(self.count().max(1) as i128).to_bits(wide), spare);
            dense::binary(isa, Binary::Div, wide, [totals, spare], totals);
        } else if self.op == Reduction::L2Norm {
            dense::unary(isa, Unary::Sqrt, wide, totals, totals);
        }
        cast(isa, (wide, totals), (dtype, others.part(0, rows * dtype.size())));
        convert::store(isa, dtype.size(), others, output);
    }
}

impl Band<'_> {
    /// Calls `visit(position, block)` for each block, in the wide type and with adjacent columns. Its rows are the
    /// results if vectors lie along the runs, and otherwise its columns are.
    fn each_block(&self, mut visit: impl FnMut(usize, UntypedMatrix<'_>)) {
        let GenericReduce { dtype, wide, along, in_place, depth, ref runs, .. } = *self.kernel;
        let Grid { rows, columns: length, row_stride, column_stride } = self.input.grid;
        for (run, start) in (0..runs.len()).flat_map(|run| (0..length).step_by(depth).map(move |start| (run, start))) {
            let columns = depth.min(length - start);
            let grid = match along {
                true => Grid { columns, ..self.input.grid },
                false => Grid { rows: columns, columns: rows, row_stride: column_stride, column_stride: row_stride },
            };
            let offset = (self.input.offset + runs.position(run)).wrapping_add_signed(start as isize * column_stride);
            let mut block = UntypedMatrix { grid, offset, ..self.input };
            if !in_place && !grid.is_dense() {
                convert::load(self.isa, dtype.size(), block, self.copied);
                block = UntypedMatrix { bytes: self.copied, grid: grid.dense(), offset: 0 };
            }
            if wide != dtype {
                let from = block.bytes.part(block.offset * dtype.size(), rows * columns * dtype.size());
                let terms = self.widened.part(0, rows * columns * wide.size());
                cast(self.isa, (dtype, from), (wide, terms));
                if self.kernel.op == Reduction::L1Norm {
                    dense::unary(self.isa, Unary::Abs, wide, terms, terms);
                } else if self.kernel.op.sums_magnitudes() {
                    dense::binary(self.isa, Binary::Mul, wide, [terms, terms], terms);
                }
                block = UntypedMatrix { bytes: self.widened, grid: grid.dense(), offset: 0 };
            }
            visit(run * length + start, block);
        }
    }

    /// The rows of a block.
    fn rows<'b>(&self, block: UntypedMatrix<'b>) -> impl Iterator<Item = ByteCells<'b>> {
        let (size, Grid { rows, columns, row_stride, .. }) = (self.kernel.wide.size(), block.grid);
        (0..rows as isize)
            .map(move |row| block.bytes.part(block.offset.wrapping_add_signed(row * row_stride) * size, columns * size))
    }

    fn combine(&self, totals: ByteCells<'_>, spare: ByteCells<'_>) {
        let (&GenericReduce { dtype, wide, along, .. }, isa) = (self.kernel, self.isa);
        let (op, start) = self.kernel.op.combiner(dtype);
        dense::fill(wide, start.to_bits(wide), totals);
        self.each_block(|_, block| match along {
            true => {
                fold::rows(isa, op, wide, block, spare);
                dense::binary(isa, op, wide, [totals, spare], totals);
            }
            false => self.rows(block).for_each(|row| dense::binary(isa, op, wide, [totals, row], totals)),
        });
    }

    fn find(&self, extremes: ByteCells<'_>, found: &[Cell<i64>]) {
        let (&GenericReduce { wide, along, .. }, isa) = (self.kernel, self.isa);
        cells::fill(found, i64::MAX);
        self.each_block(|first, block| match along {
            true => fold::find_in_rows(isa, wide, block, extremes, first as i64, found),
            false => (self.rows(block).zip(first as i64..))
                .for_each(|(row, position)| fold::find_across(isa, wide, [row, extremes], position, found)),
        });
    }
}

// SAFETY: a task writes its own bands of the output, and its thread's scratch.
#[allow(unsafe_code)]
unsafe impl CpuKernel for GenericReduce {
    fn max_threads(&self) -> usize {
        self.bands()
    }

    fn scratch_per_thread(&self) -> usize {
        self.scratch_parts().iter().sum()
    }

    fn run(&self, context: &Context<'_>) -> Result<()> {
        ensure!(
            !self.finds_positions() || self.count() > 0,
            InvalidInput,
            "an empty axis has no largest or smallest element"
        );
        context.parallel_for(self.bands(), self.band * self.count() / 2 + 100, |context, bands, thread| {
            bands.for_each(|band| self.run_band(context, band, context.thread_scratch(thread)));
        });
        Ok(())
    }
}
