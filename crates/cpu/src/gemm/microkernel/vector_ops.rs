//! The operations that microkernels ask of a vector. Skylake and Cascade Lake have only these at full width.

#![allow(unsafe_code)]

use fearless_simd::prelude::*;

use crate::simd::{Native, bytes, lanes};

/// The vectors of an instruction set. A lane holds a float, or the bits of an integer.
pub trait VectorOps: Copy {
    type Vector: Copy;
    const LANES: usize;
    /// Whether a float product and its sum are one operation, so that the product cannot overflow by itself.
    const HAS_FMA: bool;

    fn splat(self, value: f32) -> Self::Vector;
    /// Loads a whole vector.
    ///
    /// # Safety
    /// `LANES` floats can be read at `from`.
    unsafe fn load(self, from: *const f32) -> Self::Vector;
    /// Stores a whole vector.
    ///
    /// # Safety
    /// `LANES` floats can be written at `to`.
    unsafe fn store(self, vector: Self::Vector, to: *mut f32);
    /// Loads the first `count` lanes, and zeroes the others.
    ///
    /// # Safety
    /// `count` is at most `LANES`, and so many floats can be read at `from`.
    unsafe fn load_partial(self, from: *const f32, count: usize) -> Self::Vector;
    /// Stores the first `count` lanes.
    ///
    /// # Safety
    /// `count` is at most `LANES`, and so many floats can be written at `to`.
    unsafe fn store_partial(self, vector: Self::Vector, to: *mut f32, count: usize);
    /// Loads a byte into each of the first `count` lanes, and zeroes the others.
    ///
    /// # Safety
    /// `count` is at most `LANES`, and so many bytes can be read at `from`.
    unsafe fn load_bytes(self, from: *const u8, count: usize) -> Self::Vector;
    /// Stores the lowest byte of each of the first `count` lanes.
    ///
    /// # Safety
    /// `count` is at most `LANES`, and so many bytes can be written at `to`.
    unsafe fn store_bytes(self, vector: Self::Vector, to: *mut u8, count: usize);
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul_add(self, a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector;
    /// The same for lanes that hold `i32`s, which wrap.
    fn integer_mul_add(self, a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector;
    fn and(self, x: Self::Vector, bits: u32) -> Self::Vector;
    fn xor(self, x: Self::Vector, bits: u32) -> Self::Vector;
    /// Shifts zeros into each lane.
    fn shift_right(self, x: Self::Vector, count: u32) -> Self::Vector;
    /// Converts lanes that hold `i32`s.
    fn to_float(self, x: Self::Vector) -> Self::Vector;
    /// Raises `x` to `low` and then lowers it to `high`. NaN stays NaN.
    fn clamp(self, x: Self::Vector, low: f32, high: f32) -> Self::Vector;
}

impl<S: Native> VectorOps for S {
    type Vector = S::f32s;
    const LANES: usize = S::f32s::LEN;
    const HAS_FMA: bool = <S as Native>::HAS_FMA;

    #[inline(always)]
    fn splat(self, value: f32) -> S::f32s {
        lanes::splat(self, value)
    }

    #[inline(always)]
    unsafe fn load(self, from: *const f32) -> S::f32s {
        // SAFETY: by the contract.
        unsafe {
            std::hint::assert_unchecked(!from.is_null());
            S::f32s::from_slice(self, std::slice::from_raw_parts(from, Self::LANES))
        }
    }

    #[inline(always)]
    unsafe fn store(self, vector: S::f32s, to: *mut f32) {
        // SAFETY: by the contract; nothing else reaches the floats while the slice lives.
        vector.store_slice(unsafe { std::slice::from_raw_parts_mut(to, Self::LANES) });
    }

    #[inline(always)]
    unsafe fn load_partial(self, from: *const f32, count: usize) -> S::f32s {
        // SAFETY: by the contract, and a cell has the layout of its value.
        lanes::load_some(self, unsafe { std::slice::from_raw_parts(from.cast(), count) }, 0.0)
    }

    #[inline(always)]
    unsafe fn store_partial(self, vector: S::f32s, to: *mut f32, count: usize) {
        // SAFETY: by the contract, and a cell has the layout of its value.
        lanes::store_some::<S>(vector, unsafe { std::slice::from_raw_parts(to.cast_const().cast(), count) });
    }

    #[inline(always)]
    unsafe fn load_bytes(self, from: *const u8, count: usize) -> S::f32s {
        // SAFETY: by the contract, and a cell has the layout of its value.
        bytes::load_some_bytes(self, unsafe { std::slice::from_raw_parts(from.cast(), count) }).bitcast()
    }

    #[inline(always)]
    unsafe fn store_bytes(self, vector: S::f32s, to: *mut u8, count: usize) {
        // SAFETY: by the contract, and a cell has the layout of its value.
        bytes::store_low_bytes::<S>(vector, unsafe { std::slice::from_raw_parts(to.cast_const().cast(), count) });
    }

    #[inline(always)]
    fn add(self, a: S::f32s, b: S::f32s) -> S::f32s {
        a + b
    }

    #[inline(always)]
    fn sub(self, a: S::f32s, b: S::f32s) -> S::f32s {
        a - b
    }

    #[inline(always)]
    fn mul(self, a: S::f32s, b: S::f32s) -> S::f32s {
        a * b
    }

    #[inline(always)]
    fn mul_add(self, a: S::f32s, b: S::f32s, sum: S::f32s) -> S::f32s {
        a.mul_add(b, sum)
    }

    #[inline(always)]
    fn integer_mul_add(self, a: S::f32s, b: S::f32s, sum: S::f32s) -> S::f32s {
        S::f32s::from_bits(a.to_bits() * b.to_bits() + sum.to_bits())
    }

    #[inline(always)]
    fn and(self, x: S::f32s, bits: u32) -> S::f32s {
        S::f32s::from_bits(x.to_bits() & bits)
    }

    #[inline(always)]
    fn xor(self, x: S::f32s, bits: u32) -> S::f32s {
        S::f32s::from_bits(x.to_bits() ^ bits)
    }

    #[inline(always)]
    fn shift_right(self, x: S::f32s, count: u32) -> S::f32s {
        S::f32s::from_bits(x.to_bits() >> count)
    }

    #[inline(always)]
    fn to_float(self, x: S::f32s) -> S::f32s {
        x.bitcast::<S::i32s>().to_float()
    }

    #[inline(always)]
    fn clamp(self, x: S::f32s, low: f32, high: f32) -> S::f32s {
        lanes::clamp(self, x, low, high)
    }
}
