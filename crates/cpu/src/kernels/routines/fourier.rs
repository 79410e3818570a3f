//! The discrete Fourier transform, by Stockham's algorithm in `f64`. A stage takes one prime factor of the length, so a
//! length with large factors costs more: a prime one, its square.

use std::cell::Cell;
use std::ops::Range;

use tenstow_core::{DType, Launch, Result};

use super::Batch;
use crate::context::{Context, CpuKernel};

type Complex = [f64; 2];

pub struct Fourier {
    signals: Batch<2>,
    spectra: Batch<2>,
    is_double: bool,
    factors: Vec<usize>,
}

#[inline(always)]
fn times([a, b]: Complex, [c, d]: Complex) -> Complex {
    [a * c - b * d, a * d + b * c]
}

impl Fourier {
    pub fn new(launch: Launch<'_>) -> Self {
        let signals = Batch::new(&launch.inputs[0].layout);
        let (mut rest, mut factors) = (signals.shape[0], Vec::new());
        while rest > 1 {
            factors.push((2..=rest.isqrt()).find(|&factor| rest.is_multiple_of(factor)).unwrap_or(rest));
            rest /= factors[factors.len() - 1];
        }
        Self {
            signals,
            spectra: Batch::new(&launch.output().layout),
            is_double: launch.output().dtype == DType::F64,
            factors,
        }
    }

    /// Transforms `from`, through `to`, and returns whichever holds the result. `roots` holds the roots of unity.
    fn transform<'a>(
        &self,
        [mut from, mut to]: [&'a [Cell<Complex>]; 2],
        roots: &[Cell<Complex>],
    ) -> &'a [Cell<Complex>] {
        // The number of interleaved transforms.
        let mut count = 1;
        for &radix in &self.factors {
            let part = roots.len() / radix;
            for (group, results) in to.chunks_exact(radix * count).enumerate() {
                for (digit, results) in results.chunks_exact(count).enumerate() {
                    let twiddle = roots[group * digit * count].get();
                    for (transform, result) in results.iter().enumerate() {
                        let (first, mut root) = (group * count + transform, 0);
                        let mut sum = from[first].get();
                        for term in 1..radix {
                            root = if root + digit >= radix { root + digit - radix } else { root + digit };
                            let [real, imaginary] = times(from[first + term * part].get(), roots[root * part].get());
                            sum = [sum[0] + real, sum[1] + imaginary];
                        }
                        result.set(times(sum, twiddle));
                    }
                }
            }
            (from, to, count) = (to, from, count * radix);
        }
        from
    }

    fn transform_rows(&self, context: &Context<'_>, rows: Range<usize>, thread: usize) {
        let ([length, parts], input, output) = (self.signals.shape, context.inputs[0], context.output());
        let read =
            |at: usize| if self.is_double { input.of()[at].get() } else { f64::from(input.of::<f32>()[at].get()) };
        let write = |at: usize, value: f64| {
            if self.is_double { output.of()[at].set(value) } else { output.of()[at].set(value as f32) }
        };
        let [roots, first, second] =
            [0, 1, 2].map(|index| &context.thread_scratch(thread).of::<Complex>()[index * length..][..length]);
        for (index, root) in roots.iter().enumerate() {
            let (sine, cosine) = (-std::f64::consts::TAU * index as f64 / length as f64).sin_cos();
            root.set([cosine, sine]);
        }
        for row in rows {
            let (from, to) = (self.signals.item(row), self.spectra.item(row));
            for (index, cell) in first.iter().enumerate() {
                cell.set([0, 1].map(|part| if part < parts { read(from([index, part])) } else { 0.0 }));
            }
            for (index, cell) in self.transform([first, second], roots)[..self.spectra.shape[0]].iter().enumerate() {
                // Rounding must not give a sign to what is exactly zero, since a phase would jump with it.
                let is_real = parts == 1 && (2 * index).is_multiple_of(length);
                write(to([index, 0]), cell.get()[0]);
                write(to([index, 1]), if is_real { 0.0 } else { cell.get()[1] });
            }
        }
    }
}

// SAFETY: a task writes its own signals' spectra, and its thread's scratch.
#[allow(unsafe_code)]
unsafe impl CpuKernel for Fourier {
    fn scratch_per_thread(&self) -> usize {
        3 * self.signals.shape[0] * size_of::<Complex>()
    }

    fn run(&self, context: &Context<'_>) -> Result<()> {
        let cycles = 4 * self.signals.shape[0] * self.factors.iter().sum::<usize>();
        context.parallel_for(self.signals.starts.len(), cycles, |context, rows, thread| {
            self.transform_rows(context, rows, thread)
        });
        Ok(())
    }
}
