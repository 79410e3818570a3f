//! Sorting. Each element becomes a key and its position, which are unique together, so any sort is stable. When few are
//! wanted, only those that beat the worst of the best so far are kept.

use std::cell::Cell;

use tenstow_core::{DType, Launch, Layout, Result};

use crate::cells::{as_cells, sort_first};
use crate::context::{Context, CpuKernel};
use crate::elementwise::{ComputeType, with_compute_type};
use crate::view::{Grid, Placement};

const CHUNK: usize = 256;

/// A type whose values can be sorted by an integer key.
pub trait Ranked: ComputeType {
    /// An unsigned number that sorts as the element does, with NaN last and the two zeros equal.
    fn key(self) -> u64;
}

impl Ranked for f64 {
    #[inline(always)]
    fn key(self) -> u64 {
        let bits = (self + 0.0).to_bits();
        if self.is_nan() { u64::MAX } else { bits ^ ((bits as i64 >> 63) as u64 | 1 << 63) }
    }
}

impl Ranked for f32 {
    #[inline(always)]
    fn key(self) -> u64 {
        f64::from(self).key()
    }
}

impl Ranked for i64 {
    #[inline(always)]
    fn key(self) -> u64 {
        self as u64 ^ 1 << 63
    }
}

impl Ranked for u64 {
    #[inline(always)]
    fn key(self) -> u64 {
        self
    }
}

pub struct Sort {
    /// Where the rows of the input start.
    input_starts: Layout,
    /// Where the rows of the output start.
    output_starts: Layout,
    input_step: isize,
    output_step: isize,
    length: usize,
    wanted: usize,
    /// The mask that each key is flipped with: all ones to sort downwards, and otherwise zero.
    flip: u64,
    dtype: DType,
}

impl Sort {
    pub fn new(descending: bool, launch: Launch<'_>) -> Self {
        let (input, output) = (&launch.inputs[0].layout, &launch.output().layout);
        let last = output.rank() - 1;
        Self {
            input_starts: input.select_axes(0..last),
            output_starts: output.select_axes(0..last),
            input_step: input.strides[last],
            output_step: output.strides[last],
            length: input.shape[last],
            wanted: output.shape[last],
            flip: if descending { u64::MAX } else { 0 },
            dtype: launch.inputs[0].dtype,
        }
    }

    /// The most candidates that are held at once.
    fn capacity(&self) -> usize {
        self.length.min(2 * self.wanted + CHUNK)
    }

    fn sort_row<C: Ranked>(&self, context: &Context<'_>, row: usize, candidates: &[Cell<[u64; 2]>]) {
        let mut chunk = [C::zeroed(); CHUNK];
        let (chunk, mut held, mut threshold) = (as_cells(&mut chunk), 0, None);
        let (from, to) = (self.input_starts.position(row), self.output_starts.position(row));
        for start in (0..self.length).step_by(CHUNK) {
            let columns = CHUNK.min(self.length - start);
            let grid = Grid { rows: 1, columns, row_stride: 0, column_stride: self.input_step };
            C::widen(
                self.dtype,
                Placement { grid, offset: from + start * self.input_step as usize }.within(context.inputs[0]),
                chunk,
            );
            for (value, position) in chunk[..columns].iter().zip(start as u64..) {
                let key = value.get().key() ^ self.flip;
                if threshold.is_some_and(|threshold| key >= threshold) {
                    continue;
                }
                if held == candidates.len() {
                    sort_first(candidates, self.wanted);
                    (held, threshold) = (self.wanted, Some(candidates[self.wanted - 1].get()[0]));
                }
                candidates[held].set([key, position]);
                held += 1;
            }
        }
        sort_first(&candidates[..held], self.wanted);
        for (rank, candidate) in candidates[..self.wanted].iter().enumerate() {
            context.output().of()[to + rank * self.output_step as usize].set(candidate.get()[1]);
        }
    }
}

// SAFETY: a task writes its own rows of the output, and its thread's scratch.
#[allow(unsafe_code)]
unsafe impl CpuKernel for Sort {
    fn scratch_per_thread(&self) -> usize {
        self.capacity() * size_of::<[u64; 2]>()
    }

    fn run(&self, context: &Context<'_>) -> Result<()> {
        context.parallel_for(self.input_starts.len(), 4 * self.length + 50 * self.wanted, |context, rows, thread| {
            let candidates = &context.thread_scratch(thread).of()[..self.capacity()];
            rows.for_each(|row| with_compute_type!(self.dtype, |C| self.sort_row::<C>(context, row, candidates)));
        });
        Ok(())
    }
}
