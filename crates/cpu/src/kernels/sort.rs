//! Sorting. Each element becomes a key and its position, which are unique together, so any sort is stable. When few are
//! wanted, only those that beat the worst of the best so far are kept.

use tenstow_core::{DType, Launch, Layout, Result};

use super::{Context, CpuKernel};
use crate::matrix::Grid;
use crate::shared::{Shared, share, sort_first};
use crate::wide::{Wide, with_wide};

const CHUNK: usize = 256;

/// An unsigned number that sorts as the element does, with NaN last and the two zeros equal.
pub trait Ranked: Wide {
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
    /// Where the rows of the input and of the output start.
    starts: [Layout; 2],
    steps: [isize; 2],
    length: usize,
    wanted: usize,
    /// All ones to sort downwards.
    flip: u64,
    dtype: DType,
}

impl Sort {
    pub fn new(descending: bool, launch: Launch<'_>) -> Self {
        let (views, last) = ([&launch.inputs[0].layout, &launch.output().layout], launch.output().layout.rank() - 1);
        Self {
            starts: views.map(|view| view.select_axes(0..last)),
            steps: views.map(|view| view.strides[last]),
            length: views[0].shape[last],
            wanted: views[1].shape[last],
            flip: if descending { u64::MAX } else { 0 },
            dtype: launch.inputs[0].dtype,
        }
    }

    /// The most candidates that are held at once.
    fn capacity(&self) -> usize {
        self.length.min(2 * self.wanted + CHUNK)
    }

    fn sort_row<W: Ranked>(&self, context: &Context<'_>, row: usize, candidates: &[Shared<[u64; 2]>]) {
        let mut chunk = [W::zeroed(); CHUNK];
        let (chunk, mut held, mut bar) = (share(&mut chunk), 0, None);
        let [from, to] = self.starts.each_ref().map(|starts| starts.position(row));
        for start in (0..self.length).step_by(CHUNK) {
            let columns = CHUNK.min(self.length - start);
            let grid = Grid { rows: 1, columns, row_stride: 0, column_stride: self.steps[0] };
            W::widen(self.dtype, (context.inputs[0], (grid, from + start * self.steps[0] as usize)), chunk);
            for (value, position) in chunk[..columns].iter().zip(start as u64..) {
                let key = value.get().key() ^ self.flip;
                if bar.is_some_and(|bar| key >= bar) {
                    continue;
                }
                if held == candidates.len() {
                    sort_first(candidates, self.wanted);
                    (held, bar) = (self.wanted, Some(candidates[self.wanted - 1].get()[0]));
                }
                candidates[held].set([key, position]);
                held += 1;
            }
        }
        sort_first(&candidates[..held], self.wanted);
        for (rank, candidate) in candidates[..self.wanted].iter().enumerate() {
            context.output.of()[to + rank * self.steps[1] as usize].set(candidate.get()[1]);
        }
    }
}

impl CpuKernel for Sort {
    fn scratch_per_thread(&self) -> usize {
        self.capacity() * size_of::<[u64; 2]>()
    }

    fn run(&self, context: &Context<'_>) -> Result<()> {
        context.threads.split(self.starts[0].len(), 4 * self.length + 50 * self.wanted, |rows, thread| {
            let candidates = &context.scratch(thread).of()[..self.capacity()];
            rows.for_each(|row| with_wide!(self.dtype, |W| self.sort_row::<W>(context, row, candidates)));
        });
        Ok(())
    }
}
