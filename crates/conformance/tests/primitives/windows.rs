//! Convolution and pooling.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use tenstow_compiler::{Builder, Overhang, Padding, Tensor, WindowParams};
use tenstow_core::Result;
use tenstow_core::primitive::{Binary, Pooling};

use crate::harness::{Array, SMALL, TARGETS, Target, check_on, floats, quick_targets, sizes};

fn sliding(strides: &[usize], dilations: &[usize], pads: &[i64]) -> WindowParams {
    WindowParams {
        strides: strides.into(),
        dilations: dilations.into(),
        padding: Padding::Explicit(pads.into()),
        overhang: Overhang::Never,
    }
}

/// The same values through a window of one pixel, which makes a neighbouring tensor a texture.
pub fn through_window(graph: &mut Builder<'_>, x: &Tensor) -> Result<Tensor> {
    let ones = vec![1; x.rank() - 2];
    graph.pool(x, Pooling::Max, &ones, &sliding(&ones, &ones, &vec![0; 2 * ones.len()]))
}

/// A window on one axis.
#[derive(Clone, Copy, Debug)]
struct Axis {
    input: usize,
    size: usize,
    stride: usize,
    dilation: usize,
    padding: [usize; 2],
}

/// A window over pictures.
#[derive(Clone, Copy, Debug)]
struct Window([Axis; 2]);

impl Window {
    /// A window that differs on its two axes in every way.
    fn uneven(input: usize) -> Self {
        Self([
            Axis { input, size: 3, stride: 2, dilation: 1, padding: [1, 1] },
            Axis { input, size: 2, stride: 1, dilation: 2, padding: [0, 1] },
        ])
    }

    fn sliding(self) -> WindowParams {
        let pads = [0, 1].map(|side| self.0.map(|axis| axis.padding[side] as i64));
        sliding(&self.0.map(|axis| axis.stride), &self.0.map(|axis| axis.dilation), pads.as_flattened())
    }

    fn input_shape(self, batch: usize, channels: usize) -> [usize; 4] {
        [batch, channels, self.0[0].input, self.0[1].input]
    }

    fn output_shape(self, batch: usize, channels: usize) -> [usize; 4] {
        let [height, width] = self.0.map(|Axis { input, size, stride, dilation, padding }| {
            (input + padding[0] + padding[1] - (size - 1) * dilation - 1) / stride + 1
        });
        [batch, channels, height, width]
    }

    /// The taps for the output `at` that lie inside `x`, with their values.
    fn taps(self, x: &Array, at: &[usize], channel: usize) -> Vec<([usize; 2], f64)> {
        let inside = |axis: Axis, output: usize| {
            let position = move |tap: usize| (output * axis.stride + tap * axis.dilation).wrapping_sub(axis.padding[0]);
            (0..axis.size).map(move |tap| (tap, position(tap))).filter(move |&(_, position)| position < axis.input)
        };
        let line =
            |(i, row)| inside(self.0[1], at[3]).map(move |(j, column)| ([i, j], x.at(&[at[0], channel, row, column])));
        inside(self.0[0], at[2]).flat_map(line).collect()
    }

    fn check_conv(self, targets: &[Target], [batch, channels, features, groups]: [usize; 4], constant: bool) {
        let (shape, each) = (self.output_shape(batch, features), channels / groups);
        let x = floats(&self.input_shape(batch, channels));
        let weights = floats(&[features, each, self.0[0].size, self.0[1].size]).constant(constant);
        let (bias, residual) = (floats(&[features, 1, 1]), floats(&shape));
        let body = |graph: &mut Builder<'_>, [x, weights, bias, residual]: [Tensor; 4]| {
            let (x, residual) = (through_window(graph, &x)?, through_window(graph, &residual)?);
            let product = graph.conv(&x, &weights, groups, &self.sliding())?;
            let sum =
                [bias, residual].iter().try_fold(product, |sum, addend| graph.binary(Binary::Add, &sum, addend))?;
            graph.binary_with(Binary::Max, &sum, 0).and_then(|result| through_window(graph, &result))
        };
        let is_depthwise = groups > 1 && [channels, features] == [groups; 2];
        let operation = if is_depthwise { "depthwise+bias+residual+relu" } else { "conv+bias+residual+relu" };
        check_on(targets, (operation, true), [&x, &weights, &bias, &residual], body, &shape, |at| {
            let channel = |in_group: usize| {
                let taps = self.taps(&x, at, at[1] / (features / groups) * each + in_group);
                taps.iter().map(|&([i, j], x)| x * weights.at(&[at[1], in_group, i, j])).sum::<f64>()
            };
            ((0..each).map(channel).sum::<f64>() + bias.at(at) + residual.at(at)).max(0.0)
        });
    }

    fn check_pool(self, targets: &[Target], [batch, channels]: [usize; 2], pooling: Pooling) {
        let (x, kernel) = (floats(&self.input_shape(batch, channels)), self.0.map(|axis| axis.size));
        let body = |graph: &mut Builder<'_>, [x]: [Tensor; 1]| {
            graph.pool(&x, pooling, &kernel, &self.sliding()).and_then(|x| through_window(graph, &x))
        };
        check_on(targets, ("pool", true), [&x], body, &self.output_shape(batch, channels), |at| {
            let values = self.taps(&x, at, at[1]).into_iter().map(|tap| tap.1);
            match pooling {
                Pooling::Max => values.fold(f64::MIN, f64::max),
                Pooling::Mean => values.clone().sum::<f64>() / values.len() as f64,
                Pooling::MeanWithPadding => values.sum::<f64>() / (kernel[0] * kernel[1]) as f64,
            }
        });
    }
}

const POOLINGS: [Pooling; 3] = [Pooling::Max, Pooling::Mean, Pooling::MeanWithPadding];

#[test]
fn conv_and_depthwise_with_their_epilogue() {
    let cases: [[usize; 5]; 6] =
        [[2, 3, 5, 1, 5], [1, 8, 24, 2, 4], [1, 6, 9, 3, 4], [2, 7, 7, 7, 5], [0, 4, 4, 1, 3], [2, 70, 67, 1, 21]];
    for constant in [true, false] {
        for &[batch, channels, features, groups, size] in sizes(&cases) {
            Window::uneven(size).check_conv(&TARGETS, [batch, channels, features, groups], constant);
        }
    }
}

#[test]
fn pool() {
    for &[batch, channels, size] in sizes(&[[2, 5, 5], [0, 4, 3], [2, 70, 33]]) {
        POOLINGS.into_iter().for_each(|pooling| Window::uneven(size).check_pool(&TARGETS, [batch, channels], pooling));
    }
}

/// Windows that each hold some of the input, on pictures up to `widest` pixels wider than one of them.
fn windows(sizes: &'static [usize], widest: usize) -> impl Strategy<Value = Window> {
    let axis = |spare: usize| {
        let choices = (select(sizes), select(&[1, 1, 2, 2, 3]), select(&[1, 1, 1, 2, 3]), [0..4usize, 0..4], 0..=spare);
        choices.prop_map(|(size, stride, dilation, padding, spare)| {
            let padding = padding.map(|pixels| pixels.min(size / 2 * dilation));
            let input = ((size - 1) * dilation + 1).saturating_sub(padding[0] + padding[1]).max(dilation) + spare;
            Axis { input, size, stride, dilation, padding }
        })
    };
    [axis(3), axis(widest)].prop_map(Window)
}

fn seeded(cases: u32) -> ProptestConfig {
    let cases = if SMALL.is_some() { 1 } else { cases };
    ProptestConfig { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() }
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn depthwise_over_any_window(
        window in windows(&[1, 2, 3, 3, 5, 5, 7], 40),
        (batch, channels) in (1..3usize, 2..50usize),
    ) {
        window.check_conv(quick_targets(), [batch, channels, channels, channels], true);
    }

    #[test]
    fn pool_over_any_window(
        window in windows(&[1, 2, 3, 3, 5], 40),
        (channels, pooling) in (1..50usize, select(&POOLINGS)),
    ) {
        window.check_pool(quick_targets(), [2, channels], pooling);
    }
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn conv_over_any_window(
        window in windows(&[1, 2, 3, 3, 5], 12),
        [channels, features] in [select(&[1, 3, 4, 9, 16, 33, 100]), select(&[2, 7, 16, 21, 70])],
        [batch, groups] in [1..3usize, 1..3],
        constant: bool,
    ) {
        window.check_conv(quick_targets(), [batch, groups * channels, groups * features, groups], constant);
    }
}
