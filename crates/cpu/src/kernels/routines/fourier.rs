//! The discrete Fourier transform of any length, by `rustfft` and `realfft`. It is computed in `f64` for both types.

use std::cell::Cell;
use std::sync::Arc;

use bytemuck::Pod;
use num_complex::Complex64;
use realfft::{RealFftPlanner, RealToComplex};
use rustfft::{Fft, FftPlanner};
use tenstow_core::{DType, Launch, Result, ensure};

use super::Batch;
use crate::context::{Context, CpuKernel};

/// The most samples in a signal.
const LONGEST: usize = 1 << 26;
/// The most samples for which a kernel keeps its plan. A plan's tables are on the heap, so a longer one is made for each
/// launch, and the kernel asks for as much scratch as they take and leaves that untouched.
const LONGEST_KEPT: usize = 1 << 16;

#[derive(Clone)]
enum Plan {
    Real(Arc<dyn RealToComplex<f64>>),
    Complex(Arc<dyn Fft<f64>>),
}

impl Plan {
    fn new([length, parts]: [usize; 2]) -> Self {
        match parts {
            1 => Self::Real(RealFftPlanner::new().plan_fft_forward(length)),
            _ => Self::Complex(FftPlanner::new().plan_fft_forward(length)),
        }
    }

    /// The complex numbers of scratch that a transform takes.
    fn scratch_len(&self) -> usize {
        match self {
            Self::Real(plan) => plan.get_scratch_len(),
            Self::Complex(plan) => plan.get_inplace_scratch_len(),
        }
    }

    /// About the most complex numbers in the tables of a plan, and in the scratch of each of its transforms. A large prime
    /// factor is transformed as a convolution of up to four times its length.
    fn most_numbers(length: usize) -> usize {
        let without = |rest: usize, prime| {
            std::iter::successors(Some(rest), |&n| n.is_multiple_of(prime).then_some(n / prime)).last()
        };
        if [2, 3, 5, 7].into_iter().try_fold(length, without) == Some(1) { 3 * length } else { 10 * length }
    }
}

pub struct Fourier {
    signals: Batch<2>,
    spectra: Batch<2>,
    is_double: bool,
    kept: Option<Plan>,
}

impl Fourier {
    pub fn new(launch: Launch<'_>) -> Result<Self> {
        let (signals, spectra) = (Batch::new(&launch.inputs[0].layout), Batch::new(&launch.output().layout));
        let length = signals.shape[0];
        ensure!(length <= LONGEST, TooLarge, "a signal has {length} samples, but a transform takes at most {LONGEST}");
        let kept = (length <= LONGEST_KEPT).then(|| Plan::new(signals.shape));
        Ok(Self { signals, spectra, is_double: launch.output().dtype == DType::F64, kept })
    }

    /// How many complex numbers the scratch has for a spectrum, for a real signal, and for the plan's own use.
    fn scratch_lengths(&self) -> [usize; 3] {
        let [length, parts] = self.signals.shape;
        let own = self.kept.as_ref().map_or_else(|| Plan::most_numbers(length), Plan::scratch_len);
        [length, if parts == 1 { length.div_ceil(2) } else { 0 }, own]
    }

    /// Copies the numbers of one signal to `to`.
    fn read<T: Pod + Into<f64>>(&self, from: &[Cell<T>], to: &mut [f64]) {
        let Batch { shape: [_, parts], strides: [step, part_step], .. } = self.signals;
        if step == parts && (parts == 1 || part_step == 1) {
            return to.iter_mut().zip(from).for_each(|(to, from)| *to = from.get().into());
        }
        for (index, number) in to.chunks_exact_mut(parts).enumerate() {
            for (part, to) in number.iter_mut().enumerate() {
                *to = from[index * step + part * part_step].get().into();
            }
        }
    }

    fn transform(&self, context: &Context<'_>, plan: &Plan, row: usize, scratch: &mut [Complex64]) {
        let ([length, parts], [terms, _], [_, real_room, own]) =
            (self.signals.shape, self.spectra.shape, self.scratch_lengths());
        let (spectrum, rest) = scratch.split_at_mut(length);
        let (reals, own) = rest[..real_room + own].split_at_mut(real_room);
        let signal =
            &mut bytemuck::cast_slice_mut(if parts == 1 { &mut *reals } else { &mut *spectrum })[..length * parts];
        match (self.is_double, self.signals.starts.position(row)) {
            (true, start) => self.read::<f64>(&context.inputs[0].of()[start..], signal),
            (false, start) => self.read::<f32>(&context.inputs[0].of()[start..], signal),
        }
        match plan {
            Plan::Complex(plan) => plan.process_with_scratch(spectrum, own),
            Plan::Real(plan) => {
                let (half, mirrored) = spectrum.split_at_mut(plan.complex_len());
                let signal = &mut bytemuck::cast_slice_mut(reals)[..length];
                plan.process_with_scratch(signal, half, own).expect("the slices have the plan's lengths");
                // Rounding must not give a sign to what is exactly zero, since a phase would jump with it.
                half[0].im = 0.0;
                if length.is_multiple_of(2) {
                    half[length / 2].im = 0.0;
                }
                // At these lengths ONNX Runtime's rounding leaves a negative first term just above the axis. Vocoders rely
                // on that, since PyTorch exports `atan2` so that one on the axis gets -π instead of π.
                if half[0].re < 0.0 && half[0].re.is_finite() && !length.is_power_of_two() {
                    half[0].im = -half[0].re * f64::EPSILON;
                }
                if terms > half.len() {
                    mirrored.iter_mut().rev().zip(&half[1..]).for_each(|(image, term)| *image = term.conj());
                }
            }
        }
        let (numbers, start) = (bytemuck::cast_slice::<_, f64>(&spectrum[..terms]), self.spectra.starts.position(row));
        match self.is_double {
            true => numbers.iter().zip(&context.output().of()[start..]).for_each(|(&x, to)| to.set(x)),
            false => numbers.iter().zip(&context.output().of()[start..]).for_each(|(&x, to)| to.set(x as f32)),
        }
    }
}

// SAFETY: a task writes its own signals' spectra, which are dense, and its thread's scratch.
#[allow(unsafe_code)]
unsafe impl CpuKernel for Fourier {
    fn max_threads(&self) -> usize {
        self.signals.starts.len()
    }

    fn scratch_per_thread(&self) -> usize {
        self.scratch_lengths().iter().sum::<usize>() * size_of::<Complex64>()
    }

    fn shared_scratch(&self) -> usize {
        if self.kept.is_some() { 0 } else { Plan::most_numbers(self.signals.shape[0]) * size_of::<Complex64>() }
    }

    fn run(&self, context: &Context<'_>) -> Result<()> {
        let (length, plan) =
            (self.signals.shape[0], self.kept.clone().unwrap_or_else(|| Plan::new(self.signals.shape)));
        let has_room = plan.scratch_len() <= self.scratch_lengths()[2];
        ensure!(has_room, TooLarge, "a transform of {length} samples needs more scratch than was planned");
        context.parallel_for(
            self.signals.starts.len(),
            length * (4 + length.ilog2() as usize),
            |context, rows, thread| {
                let cells = context.thread_scratch(thread).of::<Complex64>();
                // SAFETY: cells may be written through a shared reference, and only this slice reaches the thread's scratch.
                let scratch = unsafe { std::slice::from_raw_parts_mut(cells.as_ptr().cast_mut().cast(), cells.len()) };
                rows.for_each(|row| self.transform(context, &plan, row, scratch));
            },
        );
        Ok(())
    }
}
