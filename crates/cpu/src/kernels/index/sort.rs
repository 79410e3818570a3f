//! Sorting. Each element becomes a key and its position, which are unique together, so any sort is stable. When few are
//! wanted, only those that beat the worst of the best so far are kept.

use std::cell::Cell;
use std::ops::Range;

use tenstow_core::{DType, Launch, Layout, Result};

use crate::cells::{ByteCells, as_cells, sort_first};
use crate::context::{Context, CpuKernel};
use crate::elementwise::{ComputeType, with_compute_type};
use crate::simd::vectorized;
use crate::view::{Grid, Placement, Walk};

/// The elements that become keys at a time.
const CHUNK: usize = 256;
/// The keys that are passed over together if none of them is good enough.
const GROUP: usize = 16;
/// The most candidates that are kept in order as they come.
const MOST_INSERTED: usize = 16;
/// The length from which a radix sort beats comparisons.
const LEAST_FOR_RADIX: usize = 512;
const MOST_DIGIT_BITS: u32 = 11;

/// A key and its position.
type Candidate = Cell<[u64; 2]>;

/// A type whose values can be sorted by an integer key.
pub trait Ranked: Copy {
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
        let bits = (self + 0.0).to_bits();
        u64::from(if self.is_nan() { u32::MAX } else { bits ^ ((bits as i32 >> 31) as u32 | 1 << 31) })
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

/// How the first elements of a row are found.
#[derive(Clone, Copy, PartialEq)]
enum Method {
    /// Booleans need only a pass for each value.
    Flags,
    /// A few candidates are kept in order.
    Insertion,
    /// Candidates pile up, and are thinned out whenever their room is full.
    Selection,
    /// The whole row is sorted, digit by digit.
    Radix,
}

pub struct Sort {
    /// Where the rows start in the input and in the output.
    starts: [Layout; 2],
    steps: [usize; 2],
    length: usize,
    wanted: usize,
    descending: bool,
    dtype: DType,
    method: Method,
}

impl Sort {
    pub fn new(descending: bool, launch: Launch<'_>) -> Self {
        let (views, dtype) = ([&launch.inputs[0].layout, &launch.output().layout], launch.inputs[0].dtype);
        let last = views[0].rank() - 1;
        let [length, wanted] = views.map(|view| view.shape[last]);
        let method = match wanted {
            _ if dtype == DType::Bool => Method::Flags,
            ..=MOST_INSERTED => Method::Insertion,
            _ if length >= LEAST_FOR_RADIX && 4 * wanted >= length => Method::Radix,
            _ => Method::Selection,
        };
        let (starts, steps) =
            (views.map(|view| view.select_axes(0..last)), views.map(|view| view.strides[last] as usize));
        Self { starts, steps, length, wanted, descending, dtype, method }
    }

    /// The most candidates that are held at once.
    fn capacity(&self) -> usize {
        match self.method {
            Method::Flags => 0,
            Method::Insertion => self.wanted,
            Method::Selection => self.length.min(2 * self.wanted + CHUNK),
            Method::Radix => 2 * self.length,
        }
    }

    fn sort_flags(&self, flags: &[Cell<u8>], out: &[Cell<u64>]) {
        let ([step, out_step], mut rank) = (self.steps, 0);
        for value in [self.descending, !self.descending] {
            for position in 0..self.length {
                if rank == self.wanted {
                    return;
                }
                // A position that does not count is overwritten by the next, which saves a branch.
                out[rank * out_step].set(position as u64);
                rank += usize::from((flags[position * step].get() != 0) == value);
            }
        }
    }

    /// Makes the keys of the elements from `offset` on.
    fn read_keys<C: ComputeType + Ranked>(
        &self,
        context: &Context<'_>,
        offset: usize,
        room: ByteCells<'_>,
        keys: &mut [u64],
    ) {
        let grid = Grid { rows: 1, columns: keys.len(), row_stride: 0, column_stride: self.steps[0] as isize };
        let values = if self.dtype == C::DTYPE && grid.is_dense() {
            &context.inputs[0].of::<C>()[offset..]
        } else {
            C::widen(self.dtype, Placement { grid, offset }.within(context.inputs[0]), room.of());
            room.of()
        };
        let (values, flip) = (&values[..keys.len()], if self.descending { u64::MAX } else { 0 });
        vectorized!(context.isa, |_simd| for (key, value) in keys.iter_mut().zip(values) {
            *key = value.get().key() ^ flip;
        })
    }

    fn sort_rows(&self, context: &Context<'_>, rows: Range<usize>, scratch: ByteCells<'_>) {
        let [candidates, room] = scratch.split([self.capacity() * size_of::<Candidate>(), CHUNK * size_of::<u64>()]);
        let (candidates, out, mut keys) = (candidates.of(), context.output().of::<u64>(), [0; CHUNK]);
        for [from, to] in Walk::new(self.starts.each_ref(), rows) {
            if self.method == Method::Flags {
                self.sort_flags(&context.inputs[0].of()[from..], &out[to..]);
                continue;
            }
            let mut best = Best { candidates, wanted: self.wanted, held: 0, threshold: None };
            for start in (0..self.length).step_by(CHUNK) {
                let (keys, offset) = (&mut keys[..CHUNK.min(self.length - start)], from + start * self.steps[0]);
                with_compute_type!(self.dtype, |C| self.read_keys::<C>(context, offset, room, keys));
                vectorized!(context.isa, |_simd| best.offer(self.method, keys, start));
            }
            let held = &candidates[..best.held];
            let sorted = match self.method {
                Method::Radix => radix_sort(held, &candidates[best.held..]),
                Method::Selection => {
                    sort_first(held, self.wanted);
                    held
                }
                _ => held,
            };
            for (rank, candidate) in sorted[..self.wanted].iter().enumerate() {
                out[to + rank * self.steps[1]].set(candidate.get()[1]);
            }
        }
    }
}

/// The candidates for the first places of a row.
struct Best<'a> {
    candidates: &'a [Candidate],
    wanted: usize,
    held: usize,
    /// The key that a new candidate must be below.
    threshold: Option<u64>,
}

impl Best<'_> {
    /// Considers the keys of the elements from `start` on.
    #[inline(always)]
    fn offer(&mut self, method: Method, keys: &[u64], start: usize) {
        for (keys, first) in keys.chunks(GROUP).zip((start as u64..).step_by(GROUP)) {
            if let (Some(threshold), Ok(group)) = (self.threshold, <&[u64; GROUP]>::try_from(keys))
                && !group.iter().fold(false, |any, &key| any | (key < threshold))
            {
                continue;
            }
            for (&key, position) in keys.iter().zip(first..) {
                match method {
                    _ if self.threshold.is_some_and(|threshold| key >= threshold) => {}
                    Method::Insertion => self.insert(key, position),
                    _ => self.push(key, position),
                }
            }
        }
    }

    #[inline(always)]
    fn insert(&mut self, key: u64, position: u64) {
        self.held = self.wanted.min(self.held + 1);
        let mut rank = self.held - 1;
        while rank > 0 && key < self.candidates[rank - 1].get()[0] {
            self.candidates[rank].set(self.candidates[rank - 1].get());
            rank -= 1;
        }
        self.candidates[rank].set([key, position]);
        self.threshold = (self.held == self.wanted).then(|| self.candidates[self.held - 1].get()[0]);
    }

    #[inline(always)]
    fn push(&mut self, key: u64, position: u64) {
        if self.held == self.candidates.len() {
            sort_first(self.candidates, self.wanted);
            (self.held, self.threshold) = (self.wanted, Some(self.candidates[self.wanted - 1].get()[0]));
        }
        self.candidates[self.held].set([key, position]);
        self.held += 1;
    }
}

/// Sorts `from` by its keys, through `to`, and returns whichever holds the result. Only the digits of the keys' range
/// cost a pass.
fn radix_sort<'a>(mut from: &'a [Candidate], mut to: &'a [Candidate]) -> &'a [Candidate] {
    let keys = from.iter().map(|candidate| candidate.get()[0]);
    let (least, most) = keys.fold((u64::MAX, 0), |(least, most), key| (key.min(least), key.max(most)));
    let bits = u64::BITS - (most - least).leading_zeros();
    let passes = bits.div_ceil(MOST_DIGIT_BITS.min(from.len().ilog2() - 1));
    let (digit_bits, mut starts) = (bits.div_ceil(passes.max(1)), [0; 1 << MOST_DIGIT_BITS]);
    for shift in (0..passes).map(|pass| pass * digit_bits) {
        starts[..1 << digit_bits].fill(0);
        let starts = &as_cells(&mut starts)[..1 << digit_bits];
        let start_of =
            |candidate: &Candidate| &starts[((candidate.get()[0] - least) >> shift) as usize & (starts.len() - 1)];
        from.iter().for_each(|candidate| start_of(candidate).update(|count| count + 1));
        starts.iter().fold(0, |start, count| start + count.replace(start));
        for candidate in from {
            let start = start_of(candidate);
            to[start.replace(start.get() + 1)].set(candidate.get());
        }
        (from, to) = (to, from);
    }
    from
}

// SAFETY: a task writes its own rows of the output, and its thread's scratch.
#[allow(unsafe_code)]
unsafe impl CpuKernel for Sort {
    fn max_threads(&self) -> usize {
        self.starts[0].len()
    }

    fn scratch_per_thread(&self) -> usize {
        self.capacity() * size_of::<Candidate>() + CHUNK * size_of::<u64>()
    }

    fn run(&self, context: &Context<'_>) -> Result<()> {
        context.parallel_for(self.starts[0].len(), self.length + 50 * self.wanted, |context, rows, thread| {
            self.sort_rows(context, rows, context.thread_scratch(thread))
        });
        Ok(())
    }
}
