//! Memory as slices of cells.
//!
//! Tasks write interleaved tiles of one output, which may also be an input, so `&mut` slices cannot describe it. With
//! cells, every access is bounds-checked and aliasing is allowed. They are not `Sync`: [`crate::context`] says how they
//! reach other threads.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::marker::PhantomData;

use bytemuck::Pod;
use fearless_simd::prelude::*;
use tenstow_core::memory::MemoryRange;

pub type Floats<'a> = &'a [Cell<f32>];

/// Views a local array as cells.
#[inline(always)]
pub fn as_cells<T>(values: &mut [T]) -> &[Cell<T>] {
    Cell::from_mut(values).as_slice_of_cells()
}

/// Copies between slices of one length, which may overlap.
#[inline(always)]
pub fn copy<T: Copy>(from: &[Cell<T>], to: &[Cell<T>]) {
    assert_eq!(from.len(), to.len());
    // SAFETY: both ranges are in bounds, and cells may be written through a shared reference.
    unsafe { std::ptr::copy(from.as_ptr(), to.as_ptr().cast_mut(), to.len()) }
}

#[inline(always)]
pub fn fill<T: Copy>(cells: &[Cell<T>], value: T) {
    for cell in cells {
        cell.set(value);
    }
}

/// Copies between slices of one length that don't overlap, without the call that would cost more than a short copy.
#[inline(always)]
pub fn copy_short<T: Copy>(from: &[Cell<T>], to: &[Cell<T>]) {
    let (len, chunk) = (to.len(), 32 / size_of::<T>());
    if !(chunk..=32 * chunk).contains(&len) {
        return copy(from, to);
    }
    let mut start = 0;
    while start + chunk < len {
        // Keeps the compiler from turning the loop back into that call.
        std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
        copy(&from[start..start + chunk], &to[start..start + chunk]);
        start += chunk;
    }
    copy(&from[len - chunk..len], &to[len - chunk..]);
}

/// Reads the first `N` elements of `from`.
#[inline(always)]
pub fn read<T: Copy, const N: usize>(from: &[Cell<T>]) -> [T; N] {
    // SAFETY: the range is in bounds, and an array has the layout of its elements.
    unsafe { from[..N].as_ptr().cast::<[T; N]>().read() }
}

/// Loads the first vector of `from`, of any element type.
#[inline(always)]
pub fn load_as<S: Simd, V: SimdBase<S>>(simd: S, from: &[Cell<V::Element>]) -> V {
    let from = &from[..V::LEN];
    // SAFETY: the range is in bounds, and nothing writes it while the temporary slice lives.
    V::from_slice(simd, unsafe { std::slice::from_raw_parts(from.as_ptr().cast(), from.len()) })
}

/// Brings the `count` smallest elements to the front, in order.
pub fn sort_first(cells: &[Cell<[u64; 2]>], count: usize) {
    // SAFETY: cells may be written through a shared reference, and nothing else reaches these while the slice lives.
    let values = unsafe { std::slice::from_raw_parts_mut(cells.as_ptr().cast_mut().cast::<[u64; 2]>(), cells.len()) };
    let key = |&[high, low]: &[u64; 2]| u128::from(high) << 64 | u128::from(low);
    if count < values.len() {
        values.select_nth_unstable_by_key(count, key);
    }
    values[..count].sort_unstable_by_key(key);
}

/// Loads the first vector of `from`.
#[inline(always)]
pub fn load<S: Simd>(simd: S, from: Floats<'_>) -> S::f32s {
    load_as(simd, from)
}

/// Overwrites the first vector of `to`.
#[inline(always)]
pub fn store<S: Simd>(vector: S::f32s, to: Floats<'_>) {
    store_as(vector, to);
}

/// Overwrites the first vector of `to`, of any element type.
#[inline(always)]
pub fn store_as<S: Simd, V: SimdBase<S>>(vector: V, to: &[Cell<V::Element>]) {
    let to = &to[..V::LEN];
    // SAFETY: the range is in bounds, and nothing else reaches it while the temporary slice lives.
    vector.store_slice(unsafe { std::slice::from_raw_parts_mut(to.as_ptr().cast_mut().cast(), to.len()) });
}

/// Panics unless `cells` has `count` rows of `len` elements that start `step` apart.
#[inline(always)]
fn expect_rows(cells: Floats<'_>, count: usize, len: usize, step: usize) {
    assert!((count - 1).saturating_mul(step).saturating_add(len) <= cells.len());
}

/// Loads `V` vectors from each of `R` places that are `step` apart, for the price of one bounds check.
#[inline(always)]
pub fn load_rows<S: Simd, const R: usize, const V: usize>(simd: S, from: Floats<'_>, step: usize) -> [[S::f32s; V]; R] {
    expect_rows(from, R, V * S::f32s::LEN, step);
    let mut rows = [[S::f32s::splat(simd, 0.0); V]; R];
    for (row, vectors) in rows.iter_mut().enumerate() {
        for (index, vector) in vectors.iter_mut().enumerate() {
            let start = row * step + index * S::f32s::LEN;
            // SAFETY: the last vector of the last row was checked, and the others lie before it.
            *vector = load(simd, unsafe { from.get_unchecked(start..start + S::f32s::LEN) });
        }
    }
    rows
}

/// Loads one vector from each of `R` places that are `step` apart, for the price of one bounds check.
#[inline(always)]
pub fn load_every<S: Simd, const R: usize>(simd: S, from: Floats<'_>, step: usize) -> [S::f32s; R] {
    let (rows, mut vectors) = (load_rows::<S, R, 1>(simd, from, step), [S::f32s::splat(simd, 0.0); R]);
    vectors.copy_from_slice(rows.as_flattened());
    vectors
}

/// Stores one vector at each of `R` places that are `step` apart, for the price of one bounds check.
#[inline(always)]
pub fn store_every<S: Simd, const R: usize>(vectors: [S::f32s; R], to: Floats<'_>, step: usize) {
    expect_rows(to, R, S::f32s::LEN, step);
    for (row, &vector) in vectors.iter().enumerate() {
        // SAFETY: the last vector was checked, and the others lie before it.
        store::<S>(vector, unsafe { to.get_unchecked(row * step..row * step + S::f32s::LEN) });
    }
}

/// Up to 32 evenly spaced slices of one length, some of which may be missing.
#[derive(Clone, Copy)]
pub struct Spacing {
    /// A bit for each slice that is there.
    present: u32,
    step: usize,
    len: usize,
    /// The distances from the first slice to the start of the first that is there, and to the end of the last.
    bounds: (usize, usize),
}

impl Spacing {
    #[inline(always)]
    pub fn new(present: u32, step: usize, len: usize) -> Self {
        let start_of = |index: u32| step.checked_mul(index as usize).expect("the slices lie in memory");
        let bounds = match present.checked_ilog2() {
            Some(last) => (start_of(present.trailing_zeros()), start_of(last).saturating_add(len)),
            None => (0, 0),
        };
        Self { present, step, len, bounds }
    }

    /// The slices of `cells` if the first would start at `first`, which may have wrapped. Their bounds are checked at once.
    #[inline(always)]
    pub fn over<T>(self, cells: &[Cell<T>], first: usize) -> Slices<'_, T> {
        let (low, high) = self.bounds;
        let cells = if self.present == 0 { &[] } else { &cells[first.wrapping_add(low)..][..high - low] };
        Slices { first: cells.as_ptr().wrapping_sub(low), spacing: self, cells: PhantomData }
    }
}

/// A [`Spacing`] over cells.
pub struct Slices<'a, T> {
    first: *const Cell<T>,
    spacing: Spacing,
    cells: PhantomData<&'a [Cell<T>]>,
}

impl<'a, T> Slices<'a, T> {
    #[inline(always)]
    pub fn get(&self, index: usize) -> Option<&'a [Cell<T>]> {
        let Spacing { present, step, len, .. } = self.spacing;
        if index >= 32 || present >> index & 1 == 0 {
            return None;
        }
        // SAFETY: the first and the last slices that are there were checked, and this one lies between them.
        Some(unsafe { std::slice::from_raw_parts(self.first.wrapping_add(index.wrapping_mul(step)), len) })
    }
}

/// The bytes of one operand's storage, or of scratch.
#[derive(Clone, Copy)]
pub struct ByteCells<'a>(&'a [Cell<u8>]);

impl<'a> ByteCells<'a> {
    pub const EMPTY: Self = Self(&[]);

    /// Views raw memory as cells.
    ///
    /// # Safety
    /// `range` is host memory that stays allocated for `'a`. It is written only if it is writable, and never while
    /// another thread touches the same bytes. (It is always initialised: host pages start as zeros.)
    pub unsafe fn new(range: MemoryRange) -> Self {
        // SAFETY: by the contract above.
        Self(unsafe { &*(range.host_bytes() as *const [Cell<u8>]) })
    }

    /// The bytes of some elements.
    #[inline(always)]
    pub fn of_cells<T: Pod>(cells: &'a [Cell<T>]) -> Self {
        // SAFETY: the bytes are those of the cells, a `T` has no padding, and any bytes are a valid `T`.
        Self(unsafe { std::slice::from_raw_parts(cells.as_ptr().cast(), size_of_val(cells)) })
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.0.len()
    }

    #[inline(always)]
    pub fn part(self, offset: usize, bytes: usize) -> Self {
        Self(&self.0[offset..][..bytes])
    }

    /// Cuts off parts of the given sizes, one after another.
    pub fn split<const N: usize>(self, sizes: [usize; N]) -> [Self; N] {
        let mut end = 0;
        sizes.map(|bytes| {
            end += bytes;
            self.part(end - bytes, bytes)
        })
    }

    /// Part `index` of `parts` equal parts.
    pub fn equal_part(self, index: usize, parts: usize) -> Self {
        self.part(index * (self.len() / parts), self.len() / parts)
    }

    /// The bytes as elements of `T`.
    #[inline(always)]
    pub fn of<T: Pod>(self) -> &'a [Cell<T>] {
        let start = self.0.as_ptr().cast::<Cell<T>>();
        if self.0.is_empty() {
            return &[];
        }
        assert!(start.is_aligned());
        // SAFETY: the elements lie within the bytes and are aligned, and any bytes are a valid `T`.
        unsafe { std::slice::from_raw_parts(start, self.0.len() / size_of::<T>()) }
    }

    /// Fills the bytes with those of `source` from `offset` on.
    pub fn read_from(self, source: &dyn tenstow_core::Source, offset: usize) -> tenstow_core::Result<()> {
        // SAFETY: a source cannot reach the cells, so the slice is the only way to these bytes while it lives.
        source.read(offset, unsafe { std::slice::from_raw_parts_mut(self.0.as_ptr().cast_mut().cast(), self.len()) })
    }
}
