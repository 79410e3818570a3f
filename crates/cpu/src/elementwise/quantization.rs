//! Conversions between quantised bytes and their *steps*, which are their distances from the zero point, as floats.

use std::cell::Cell;

use fearless_simd::prelude::*;
use tenstow_core::DType;
use tenstow_core::primitive::{Activation, Quantization, byte_range};

use crate::simd::Native;
use crate::simd::bytes::{load_some_bytes, store_low_bytes};
use crate::simd::lanes::clamp;
use crate::simd::math::ROUNDER;

/// The float whose lowest bit counts 1, and whose mantissa is empty.
const WHOLE_NUMBERS: f32 = (1 << 23) as f32;

/// Reads bytes as steps.
#[derive(Clone, Copy, Default)]
pub struct ByteReader {
    /// The bits that turn a byte into a float that grows with it.
    pub bits: i32,
    /// That float for the zero point.
    pub zero: f32,
}

impl ByteReader {
    pub fn new(dtype: DType, zero: i32) -> Self {
        let sign = if dtype == DType::I8 { 0x80 } else { 0 };
        Self { bits: WHOLE_NUMBERS.to_bits() as i32 | sign, zero: WHOLE_NUMBERS + (zero + sign) as f32 }
    }

    /// The steps of one byte.
    #[inline(always)]
    pub fn get(self, byte: u8) -> f32 {
        f32::from_bits(self.bits as u32 ^ u32::from(byte)) - self.zero
    }

    /// The steps of up to one vector of bytes.
    #[inline(always)]
    pub fn load<S: Native>(self, simd: S, from: &[Cell<u8>]) -> S::f32s {
        (load_some_bytes(simd, from) ^ self.bits).bitcast::<S::f32s>() - self.zero
    }
}

/// Rounds steps to bytes.
#[derive(Clone, Copy, Default)]
pub struct ByteWriter {
    /// The fewest and the most steps.
    pub low: f32,
    pub high: f32,
    pub zero: f32,
}

impl ByteWriter {
    /// A writer of `dtype` that also applies `activation`, if that is a clamp.
    pub fn new(dtype: DType, Quantization { scale, zero }: Quantization, activation: Option<Activation>) -> Self {
        let [least, most] = byte_range(dtype).expect("it writes bytes").map(|bound| (bound - zero) as f32);
        let (low, high) =
            if let Some(Activation::Clamp(low, high)) = activation { (low, high) } else { (f32::MIN, f32::MAX) };
        let [low, high] = [low, high].map(|bound| (bound / scale).clamp(least, most));
        Self { low, high, zero: zero as f32 }
    }

    /// Stores as many of `steps` as `to` has room for. The zero point is added after rounding, or it would move ties.
    #[inline(always)]
    pub fn store<S: Simd>(self, simd: S, steps: S::f32s, to: &[Cell<u8>]) {
        store_low_bytes::<S>(clamp(simd, steps, self.low, self.high) + ROUNDER + self.zero, to);
    }
}
