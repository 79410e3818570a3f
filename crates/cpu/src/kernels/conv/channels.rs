//! The elements of a depthwise convolution or a pooling, which computes in `f32` whether they are floats or bytes.

use std::cell::Cell;

use bytemuck::Pod;
use fearless_simd::prelude::*;
use tenstow_core::Launch;
use tenstow_core::primitive::{Activation, Requantization};

use crate::elementwise::quantization::{ByteReader, ByteWriter};
use crate::simd::Native;
use crate::simd::lanes::{clamp, load_some, max_or_nan, store_some};

/// How elements become totals, and totals elements. The totals of bytes count steps of the input.
#[derive(Clone, Copy, Default)]
pub struct Coding {
    /// The bounds of results that are floats.
    clamp: Option<(f32, f32)>,
    reader: ByteReader,
    /// The steps of the input in 1.
    input_steps: f32,
    /// The steps of the output in one of the input.
    output_steps: f32,
    writer: ByteWriter,
}

impl Coding {
    pub fn new(requantization: Option<Requantization>, launch: Launch<'_>) -> Self {
        let activation = launch.primitive.epilogue().and_then(|epilogue| epilogue.activation);
        match (requantization, activation) {
            (Some(Requantization { input, output }), _) => Self {
                clamp: None,
                reader: ByteReader::new(launch.inputs[0].dtype, input.zero),
                input_steps: 1.0 / input.scale,
                output_steps: input.scale / output.scale,
                writer: ByteWriter::new(launch.output().dtype, output, activation),
            },
            (None, Some(Activation::Clamp(low, high))) => Self { clamp: Some((low, high)), ..Self::default() },
            (None, _) => Self::default(),
        }
    }
}

/// The bits of one channel of a pixel: `f32`, or `u8` for either kind of byte.
pub trait Channel: Pod {
    const IS_FLOAT: bool;

    /// Loads up to one vector.
    fn load<S: Native>(simd: S, coding: &Coding, from: &[Cell<Self>]) -> S::f32s;

    /// The total that stands for a bias.
    fn start<S: Simd>(coding: &Coding, bias: S::f32s) -> S::f32s;

    fn larger<S: Simd>(a: S::f32s, b: S::f32s) -> S::f32s;

    /// Clamps as many totals as `to` has room for, and stores them.
    fn store<S: Simd>(simd: S, coding: &Coding, totals: S::f32s, to: &[Cell<Self>]);
}

impl Channel for f32 {
    const IS_FLOAT: bool = true;

    #[inline(always)]
    fn load<S: Native>(simd: S, _: &Coding, from: &[Cell<f32>]) -> S::f32s {
        load_some(simd, from, 0.0)
    }

    #[inline(always)]
    fn start<S: Simd>(_: &Coding, bias: S::f32s) -> S::f32s {
        bias
    }

    #[inline(always)]
    fn larger<S: Simd>(a: S::f32s, b: S::f32s) -> S::f32s {
        max_or_nan::<S>(a, b)
    }

    #[inline(always)]
    fn store<S: Simd>(simd: S, coding: &Coding, mut totals: S::f32s, to: &[Cell<f32>]) {
        if let Some((low, high)) = coding.clamp {
            totals = clamp(simd, totals, low, high);
        }
        store_some::<S>(totals, to);
    }
}

impl Channel for u8 {
    const IS_FLOAT: bool = false;

    #[inline(always)]
    fn load<S: Native>(simd: S, coding: &Coding, from: &[Cell<u8>]) -> S::f32s {
        coding.reader.load(simd, from)
    }

    #[inline(always)]
    fn start<S: Simd>(coding: &Coding, bias: S::f32s) -> S::f32s {
        bias * coding.input_steps
    }

    #[inline(always)]
    fn larger<S: Simd>(a: S::f32s, b: S::f32s) -> S::f32s {
        a.max(b)
    }

    #[inline(always)]
    fn store<S: Simd>(simd: S, coding: &Coding, totals: S::f32s, to: &[Cell<u8>]) {
        coding.writer.store(simd, totals * coding.output_steps, to);
    }
}
