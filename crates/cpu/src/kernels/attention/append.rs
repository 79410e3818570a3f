//! Appends rows to a KV cache. Past rows that lie in the output already are left alone.

use std::ops::Range;

use bytemuck::Pod;
use fearless_simd::prelude::*;
use half::f16;
use half::slice::HalfFloatSliceExt;
use tenstow_core::primitive::KV_SCALE_BYTES;
use tenstow_core::{BadIndex, DType, Launch, Layout, Result, Shape};

use crate::cells::{ByteCells, Floats, as_cells};
use crate::context::{Context, CpuKernel};
use crate::simd::lanes::{clamp, fold, map, max_or_nan};
use crate::simd::math::ROUNDER;
use crate::simd::{Isa, inlined, vectorized};
use crate::threads::even_part;
use crate::view::{Grid, Matrices, Matrix};

/// The most features that are converted at once.
const CHUNK: usize = 128;

pub struct KvAppend {
    past: Matrices,
    new: Matrices,
    /// Where the start of each head is, if there is such an operand.
    starts: Option<Layout>,
    out: Matrices,
    dtype: DType,
}

impl KvAppend {
    pub fn new(launch: Launch<'_>) -> Result<Self> {
        let [past, new, out] =
            [&launch.inputs[0], &launch.inputs[1], launch.output()].map(|one| Matrices::new(&one.layout));
        let each_head = || out.starts.shape.iter().copied().chain([1, 1]).collect::<Shape>();
        let starts = launch.inputs.get(2).map(|starts| starts.layout.broadcast_to(&each_head())).transpose()?;
        Ok(Self { past, new, starts, out, dtype: launch.output().dtype })
    }

    fn start(&self, context: &Context<'_>, head: usize) -> i64 {
        let given = |starts: &Layout| context.inputs[2].of()[starts.position(head)].get();
        self.starts.as_ref().map_or(self.past.grid.rows as i64, given)
    }

    /// Whether the past rows are the first rows of the output.
    fn is_in_place(&self, context: &Context<'_>) -> bool {
        let address = |bytes: ByteCells<'_>, matrices: &Matrices| {
            bytes.of::<u8>().as_ptr().wrapping_add(matrices.starts.offset.wrapping_mul(self.dtype.size()))
        };
        // The views may overlap in no other way, so it is enough that their first elements are one.
        address(context.inputs[0], &self.past) == address(context.output(), &self.out)
    }

    /// Writes every head, with `encode` to turn a new row into a row of the cache.
    fn append<T: Pod>(&self, context: &Context<'_>, encode: impl Fn(Isa, Matrix<'_>, Matrix<'_, T>) + Sync) {
        let (Grid { rows: total, columns: width, .. }, count) = (self.out.grid, self.new.grid.rows);
        let (is_in_place, heads) = (self.is_in_place(context), self.out.count());
        let kept = (0..heads).map(|head| self.past.grid.rows.min(self.start(context, head) as usize)).min();
        let written = total - kept.filter(|_| is_in_place).unwrap_or(0);
        let parts = context.thread_count().min(written.div_ceil(64));
        context.parallel_for(heads * parts, written.div_ceil(parts.max(1)) * width, |context, items, _| {
            for (head, part) in items.map(|item| (item / parts, item % parts)) {
                let (past, new) = (self.past.get(context.inputs[0].of(), head), self.new.get(context.floats(1), head));
                let (out, start) = (self.out.get(context.output().of(), head), self.start(context, head) as usize);
                let share = |rows: Range<usize>| {
                    let share = even_part(rows.len(), part, parts);
                    rows.start + share.start..rows.start + share.end
                };
                let kept = start.min(past.grid.rows);
                if !is_in_place {
                    past.block(share(0..kept), 0..width).copy_scalar(out.block(share(0..kept), 0..width));
                }
                for row in share(0..count) {
                    let to = out.block(start + row..start + row + 1, 0..width);
                    encode(context.isa, new.block(row..row + 1, 0..new.grid.columns), to);
                }
                for rows in [kept..start, start + count..total] {
                    let zeros = out.block(share(rows), 0..width);
                    let repeated = Grid { row_stride: 0, column_stride: 0, ..zeros.grid };
                    repeated.over(as_cells(&mut [T::zeroed()]), 0).convert(zeros, |zero| zero);
                }
            }
        });
    }
}

/// Calls `visit` with a copy of each chunk of a row, and the chunk's columns.
#[inline(always)]
fn each_chunk(row: Matrix<'_>, mut visit: impl FnMut(&mut [f32], Range<usize>)) {
    let mut copy = [0.0; CHUNK];
    for first in (0..row.grid.columns).step_by(CHUNK) {
        let columns = first..row.grid.columns.min(first + CHUNK);
        let copy = &mut copy[..columns.len()];
        row.block(0..1, columns.clone()).copy_scalar(line(copy));
        visit(copy, columns);
    }
}

#[inline(always)]
fn line<T>(values: &mut [T]) -> Matrix<'_, T> {
    Grid::rows(1, values.len(), 0).over(as_cells(values), 0)
}

/// Rounds a row to `float16`. What is too large becomes the largest finite number, since infinity would turn into NaN.
#[inline(always)]
fn to_halves<S: Simd>(simd: S, row: Matrix<'_>, to: Matrix<'_, f16>) {
    let (largest, mut halves) = (f16::MAX.to_f32_const(), [f16::ZERO; CHUNK]);
    each_chunk(
        row,
        inlined!(|values: &mut [f32], columns: Range<usize>| {
            let (cells, halves): (Floats<'_>, _) = (as_cells(values), &mut halves[..columns.len()]);
            map(simd, [cells], cells, inlined!(|[x]: [S::f32s; 1]| clamp(simd, x, -largest, largest)));
            halves.convert_from_f32_slice(values);
            line(halves).copy_scalar(to.block(0..1, columns));
        }),
    );
}

/// Quantises a row to `int8`, and puts its scale after it.
#[inline(always)]
fn to_bytes<S: Simd>(simd: S, row: Matrix<'_>, to: Matrix<'_, u8>) {
    let (features, larger) = (row.grid.columns, inlined!(|most: S::f32s, x: S::f32s| max_or_nan::<S>(most, x.abs())));
    let mut most = S::f32s::splat(simd, 0.0);
    each_chunk(
        row,
        inlined!(|values: &mut [f32], _| {
            let [a, b, c, d] = fold(simd, as_cells(values), 0.0, 0.0, larger);
            most = larger(most, larger(larger(a, b), larger(c, d)));
        }),
    );
    let scale = if most.is_nan().any_true() { f32::NAN } else { most.reduce_max() / 127.0 };
    each_chunk(
        row,
        inlined!(|values: &mut [f32], columns: Range<usize>| {
            let cells: Floats<'_> = as_cells(values);
            map(
                simd,
                [cells],
                cells,
                inlined!(|[x]: [S::f32s; 1]| {
                    let steps = clamp(simd, x / scale, -127.0, 127.0);
                    steps.is_nan().select(S::f32s::splat(simd, 0.0), steps) + ROUNDER
                }),
            );
            line(values).convert(to.block(0..1, columns), |rounded| rounded.to_bits() as u8);
        }),
    );
    line(&mut scale.to_le_bytes()).convert(to.block(0..1, features..features + KV_SCALE_BYTES), |byte| byte);
}

// SAFETY: a task writes its own share of the rows of one head, from a checked start. It reads the past rows only if they
// are not the output's.
#[allow(unsafe_code)]
unsafe impl CpuKernel for KvAppend {
    fn run(&self, context: &Context<'_>) -> Result<()> {
        let last = self.out.grid.rows - self.new.grid.rows;
        let mut starts = (0..self.out.count()).map(|head| self.start(context, head));
        if let Some(start) = starts.find(|start| !(0..=last as i64).contains(start)) {
            return Err(BadIndex::start_error(start, last));
        }
        match self.dtype {
            DType::F32 => self.append(context, |_, row, to| row.copy_scalar(to)),
            DType::F16 => self.append(context, |isa, row, to| vectorized!(isa, |simd| to_halves(simd, row, to))),
            _ => self.append(context, |isa, row, to| vectorized!(isa, |simd| to_bytes(simd, row, to))),
        }
        Ok(())
    }
}
