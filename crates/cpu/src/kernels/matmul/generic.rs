//! Matmuls of `float64` and the 64-bit integers. They have no epilogue, and pack their RHS as they go.

#![allow(clippy::needless_range_loop)]

use std::cell::Cell;
use std::ops::Range;

use bytemuck::Pod;
use fearless_simd::prelude::*;
use tenstow_core::primitive::Epilogue;
use tenstow_core::{DType, Launch, Result, ensure};

use crate::cells::{load_as, store_as};
use crate::context::{Context, CpuKernel};
use crate::kernels::operands::MatMulOperands;
use crate::simd::any_width::{load_some_as, store_some_as};
use crate::simd::{MAX_LANES, Native, inlined, vectorized};
use crate::view::{Grid, Matrices, Matrix};

/// The rows of a tile.
const ROWS: usize = 6;
/// The most rows and columns of the output that a task takes at a time.
const BAND: usize = 32 * ROWS;
const SPAN: usize = 256;
/// The rows of a packed panel, which stays in the first-level cache, and its most columns.
const DEPTH: usize = 128;
const WIDTH: usize = 2 * MAX_LANES;
/// The rows of an RHS that are read side by side, where there are too few rows of the LHS to repay packing it.
const STREAMS: usize = 16;

pub struct GenericMatMul {
    lhs: Matrices,
    rhs: Matrices,
    out: Matrices,
    /// The inputs that are the LHS and the RHS.
    inputs: [usize; 2],
    is_float: bool,
}

impl GenericMatMul {
    pub fn new(launch: Launch<'_>) -> Result<Self> {
        let dtype = launch.output().dtype;
        let supported = dtype.size() == 8 && launch.primitive.epilogue() == Some(Epilogue::default());
        ensure!(supported, Unsupported, "the CPU has no such matmul for {dtype}");
        let MatMulOperands { lhs, rhs, outputs } = MatMulOperands::new(launch)?;
        let mut kernel = Self { lhs, rhs, out: outputs.out, inputs: [0, 1], is_float: dtype == DType::F64 };
        // For one row, transposing the whole product is cheaper than transposing the RHS.
        if kernel.out.grid.rows == 1 && kernel.rhs.grid.column_stride != 1 {
            (kernel.lhs, kernel.rhs, kernel.inputs) = (kernel.rhs, kernel.lhs, [1, 0]);
            for Matrices { grid, .. } in [&mut kernel.lhs, &mut kernel.rhs, &mut kernel.out] {
                let column_stride = if grid.rows == 1 { 1 } else { grid.row_stride };
                *grid = Grid { rows: grid.columns, columns: grid.rows, row_stride: grid.column_stride, column_stride };
            }
        }
        Ok(kernel)
    }

    #[inline(always)]
    fn multiply<S: Native>(&self, simd: S, context: &Context<'_>, blocks: Range<usize>, thread: usize) {
        let scratch = context.thread_scratch(thread);
        let floats = inlined!(|a: S::f64s, b: S::f64s, sum: S::f64s| a.mul_add(b, sum));
        let integers = inlined!(|a: S::u64s, b: S::u64s, sum: S::u64s| a * b + sum);
        for block in blocks {
            match self.is_float {
                true => self.block(context, block).multiply(simd, scratch.of(), floats),
                false => self.block(context, block).multiply(simd, scratch.of(), integers),
            }
        }
    }

    /// The numbers of blocks down and across one matrix of the output.
    fn blocks(&self) -> [usize; 2] {
        [self.out.grid.rows.div_ceil(BAND), self.out.grid.columns.div_ceil(SPAN)]
    }

    #[inline(always)]
    fn block<'a, T: Pod>(&self, context: &Context<'a>, index: usize) -> Product<'a, T> {
        let ([bands, spans], Grid { rows, columns, .. }) = (self.blocks(), self.out.grid);
        let (matrix, row, column) = (index / spans / bands, index / spans % bands * BAND, index % spans * SPAN);
        let (rows, columns, ks) =
            (row..rows.min(row + BAND), column..columns.min(column + SPAN), 0..self.lhs.grid.columns);
        Product {
            lhs: self.lhs.get(context.inputs[self.inputs[0]].of(), matrix).block(rows.clone(), ks.clone()),
            rhs: self.rhs.get(context.inputs[self.inputs[1]].of(), matrix).block(ks, columns.clone()),
            out: self.out.get(context.output().of(), matrix).block(rows, columns),
        }
    }
}

#[derive(Clone, Copy)]
struct Product<'a, T> {
    lhs: Matrix<'a, T>,
    rhs: Matrix<'a, T>,
    out: Matrix<'a, T>,
}

impl<T: Pod> Product<'_, T> {
    #[inline(always)]
    fn multiply<S: Native, V: SimdBase<S, ByteVector = S::u8s, Element = T>>(
        self,
        simd: S,
        scratch: &[Cell<T>],
        mul_add: impl Fn(V, V, V) -> V + Copy,
    ) {
        let (Self { lhs, rhs, out }, lanes) = (self, V::LEN);
        let (Grid { rows, columns: k, .. }, columns) = (lhs.grid, out.grid.columns);
        let streams = rows <= ROWS && rhs.grid.column_stride == 1 && columns >= WIDTH;
        let depth = if streams { STREAMS } else { DEPTH };
        for first in (0..k.max(1)).step_by(depth) {
            let (ks, mut done) = (first..k.min(first + depth), 0);
            while done < columns {
                let width = lanes * if 2 * (columns - done) > S::PANEL_VECTORS * lanes { S::PANEL_VECTORS } else { 1 };
                let part = done..columns.min(done + width);
                let mut panel = rhs.block(ks.clone(), part.clone());
                if !streams || part.len() < width {
                    let packed = Grid::rows(ks.len(), width, width).over(scratch, 0);
                    pack::<S, V>(simd, panel, packed);
                    panel = packed;
                }
                let block = Product { lhs: lhs.block(0..rows, ks.clone()), rhs: panel, out: out.block(0..rows, part) };
                match S::PANEL_VECTORS {
                    _ if width == lanes => block.tiles::<S, V, 1>(simd, first > 0, mul_add),
                    2 => block.tiles::<S, V, 2>(simd, first > 0, mul_add),
                    _ => block.tiles::<S, V, 4>(simd, first > 0, mul_add),
                }
                done += width;
            }
        }
    }

    /// Multiplies by an RHS of `N` whole vectors, and adds to the output if `adds`.
    #[inline(always)]
    fn tiles<S: Simd, V: SimdBase<S, ByteVector = S::u8s, Element = T>, const N: usize>(
        self,
        simd: S,
        adds: bool,
        mul_add: impl Fn(V, V, V) -> V,
    ) {
        let (Self { lhs, rhs, out }, lanes) = (self, V::LEN);
        let (Grid { rows, columns: k, .. }, step) = (lhs.grid, lhs.grid.column_stride as usize);
        let (span, columns) = (k.checked_sub(1).map_or(0, |last| last * step + 1), out.grid.columns);
        // A whole vector is quicker to store than a part, and the rows after it will overwrite what it spills.
        let spills = N == 1 && !adds && out.grid.is_dense();
        for first in (0..rows).step_by(ROWS) {
            let mut sums = [[V::splat(simd, T::zeroed()); N]; ROWS];
            if k > 0 {
                // The last row stands in for those beyond it.
                let mut factors = [&lhs.cells[..span]; ROWS];
                for row in 0..ROWS {
                    factors[row] = &lhs.cells[lhs.position((first + row).min(rows - 1), 0)..][..span];
                }
                for index in 0..k {
                    let (from, mut vectors) = (&rhs.cells[rhs.position(index, 0)..][..N * lanes], sums[0]);
                    for vector in 0..N {
                        vectors[vector] = load_as(simd, &from[vector * lanes..]);
                    }
                    for row in 0..ROWS {
                        let factor = V::splat(simd, factors[row][index * step].get());
                        for vector in 0..N {
                            sums[row][vector] = mul_add(factor, vectors[vector], sums[row][vector]);
                        }
                    }
                }
            }
            // Spelt out, since the sums stay in registers only if every index is a constant.
            macro_rules! store_rows {
                ($($row:literal)*) => {$(
                    if first + $row < rows {
                        let to = &out.cells[out.position(first + $row, 0)..];
                        let to = &to[..if spills { (rows - first - $row) * columns } else { columns }];
                        for vector in 0..N {
                            let (to, sum) = (&to[columns.min(vector * lanes)..], sums[$row][vector]);
                            store_some_as(simd, if adds { sum + load_some_as::<S, V>(simd, to) } else { sum }, to);
                        }
                    }
                )*};
            }
            store_rows!(0 1 2 3 4 5);
        }
    }
}

/// Copies `from` into the rows of `to`, which have whole vectors, with zeros after its last column.
#[inline(always)]
fn pack<S: Simd, V: SimdBase<S, ByteVector = S::u8s, Element: Pod>>(
    simd: S,
    from: Matrix<'_, V::Element>,
    to: Matrix<'_, V::Element>,
) {
    let Grid { rows, columns, column_stride, .. } = from.grid;
    for row in 0..rows {
        let values = if column_stride == 1 { from.row(row) } else { &[] };
        for (index, to) in to.row(row).chunks_exact(V::LEN).enumerate() {
            store_as(load_some_as::<S, V>(simd, &values[values.len().min(index * V::LEN)..]), to);
        }
    }
    if column_stride != 1 && rows > 0 {
        from.transposed().convert(to.block(0..rows, 0..columns).transposed(), |value| value);
    }
}

// SAFETY: a task writes its own blocks of the output, which is not an input, and its thread's scratch.
#[allow(unsafe_code)]
unsafe impl CpuKernel for GenericMatMul {
    fn max_threads(&self) -> usize {
        self.out.count() * self.blocks().iter().product::<usize>()
    }

    fn scratch_per_thread(&self) -> usize {
        self.lhs.grid.columns.min(DEPTH) * WIDTH * size_of::<f64>()
    }

    fn run(&self, context: &Context<'_>) -> Result<()> {
        let ([bands, spans], Grid { rows, columns, .. }) = (self.blocks(), self.out.grid);
        let cycles = rows.min(BAND) * self.lhs.grid.columns * columns.min(SPAN).div_ceil(context.isa.lanes()) + 100;
        context.parallel_for(self.out.count() * bands * spans, cycles, |context, blocks, thread| {
            vectorized!(context.isa, |simd| self.multiply(simd, context, blocks, thread));
        });
        Ok(())
    }
}
