//! Random graphs give the same results with and without fusion and reuse, on every instruction set.

mod common;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tenstow_compiler::{Builder, Graph, Options, Overhang, Padding, Tensor, WindowParams};
use tenstow_core::primitive::{Binary, Pooling, Reduction, Unary};
use tenstow_core::{DType, Result};
use tenstow_cpu::{CpuBackend, Isa};
use tenstow_ir::bytecode::Axis;
use tenstow_ir::dim::Dim;

use crate::common::{Runner, noise, weight};

/// An operation, and three numbers with which it makes its choices.
type Step = (u8, [usize; 3]);

/// Adds one operation on `x`. Every value has rank 4 and stays near 1 in size, so that errors can be compared.
fn add(graph: &mut Builder<'_>, x: &Tensor, earlier: &[Tensor], (op, [a, b, c]): Step) -> Result<Tensor> {
    let (axis, shape) = (a % 4, x.shape().to_vec());
    let alike: Vec<_> = earlier.iter().filter(|other| other.shape() == shape).collect();
    let other = alike[b % alike.len()];
    let fixed = |axis: usize| shape[axis].fixed().map(|size| size as usize);
    let sliding = WindowParams {
        strides: vec![1 + b % 2, 1],
        dilations: vec![1, 1 + c % 2],
        padding: Padding::Same { extra_first: a % 2 == 0 },
        overhang: Overhang::Never,
    };
    Ok(match (op, fixed(1), fixed(3)) {
        (0, ..) => graph.unary([Unary::Tanh, Unary::Neg, Unary::Sigmoid, Unary::Abs, Unary::Sin][a % 5], x)?,
        (1 | 2, ..) => {
            graph.binary([Binary::Add, Binary::Add, Binary::Sub, Binary::Max, Binary::Mul][a % 5], x, other)?
        }
        (3, ..) => graph.binary_with([Binary::Max, Binary::Min, Binary::Mul][a % 3], x, [0.0, 0.5, -0.25][b % 3])?,
        (4, ..) => x.move_axis(axis, b % 4),
        (5, ..) => {
            let merged = graph.reshape(x, &[&shape[0] * &shape[1], shape[2].clone(), shape[3].clone()])?;
            let merged = if b % 2 == 0 { graph.unary(Unary::Tanh, &merged)? } else { merged };
            graph.reshape(&merged, &shape)?
        }
        (6, ..) if b % 2 == 0 => graph.slice(x, axis, &Dim::ZERO, &shape[axis].ceil_div(2), 2)?,
        (6, ..) => graph.slice(x, axis, &(&shape[axis] - 1), &shape[axis], -1)?,
        (7, ..) if Dim::product(&shape).typical() < 1 << 26 => graph.concat(&[x.clone(), other.clone()], axis)?,
        (8 | 9, _, Some(depth)) => {
            let weights = weight(graph, &[depth, if b % 2 == 0 { depth } else { 1 + c % 70 }], a)?;
            graph.matmul(x, &weights)?
        }
        (10 | 11, ..) if fixed(axis).is_some() => {
            let mut sizes = [1; 4];
            sizes[axis] = fixed(axis).unwrap();
            let vector = weight(graph, &sizes, b)?;
            graph.binary([Binary::Add, Binary::Add, Binary::Mul][c % 3], x, &vector)?
        }
        (12, Some(channels), _) => {
            let (groups, features) = [(1, channels), (channels, channels), (1, 1 + c % 20)][a % 3];
            let weights = weight(graph, &[features, channels / groups, 1 + b % 3, 1 + c % 3], a)?;
            graph.conv(x, &weights, groups, &sliding)?
        }
        (13, ..) => graph.pool(x, [Pooling::Max, Pooling::Mean][a % 2], &[2, 3], &sliding)?,
        (14, ..) => graph.softmax(x, axis, false)?,
        (15, ..) => {
            let reduced = graph.reduce([Reduction::Mean, Reduction::Max][b % 2], x, &[axis])?;
            if c % 2 == 0 { graph.binary(Binary::Sub, x, &reduced)? } else { graph.expand(&reduced, &shape)? }
        }
        (16, ..) => common::spelt_out_norm(graph, x, b % 2 == 0)?,
        (17, ..) => common::spelt_out_gelu(graph, x)?,
        (18, ..) => {
            let mask = (c % 2 == 0).then(|| graph.reduce(Reduction::Max, other, &[3])).transpose()?;
            common::spelt_out_attention(graph, [x, other, x], mask.map(|mask| mask.move_axis(3, 2)).as_ref())?
        }
        _ => x.clone(),
    })
}

fn build(steps: &[Step], channels: usize, width: usize) -> Result<Graph> {
    let evaluator = CpuBackend::new(Isa::available()[0], 1);
    let mut graph = Builder::new(&evaluator);
    let mut inputs = Vec::new();
    for name in ["x", "y"] {
        let axes = vec![graph.dynamic_axis(""), Axis::Fixed(channels), graph.dynamic_axis(""), Axis::Fixed(width)];
        inputs.push(graph.input(name, DType::F32, axes)?);
    }
    let mut values = vec![inputs[0].clone(), graph.binary(Binary::Add, &inputs[0], &inputs[1])?];
    for &step in steps {
        let back = if step.1[2] % 5 == 0 { step.1[1] % values.len() } else { 0 };
        values = values.iter().map(|value| graph.refresh(value)).collect();
        values.push(add(&mut graph, &values[values.len() - 1 - back], &values, step)?);
    }
    graph.output("last", &values[values.len() - 1])?;
    graph.output("other", &values[steps[0].1[0] % values.len()])?;
    Ok(graph.finish())
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 600, ..ProptestConfig::default() })]

    #[test]
    fn optimisation_does_not_change_results(
        steps in prop::collection::vec((0..19u8, [0..420usize, 0..420usize, 0..420usize]), 1..14),
        (channels, width) in (1..5usize, 1..36usize),
        runs in [(1..3usize, 1..20usize, 0..4u8), (0..3usize, 1..8usize, 0..4u8)],
        isa in prop::sample::select(Isa::available()),
    ) {
        let runner = |fuse, reuse, threads| Runner::new(build(&steps, channels, width).unwrap(), isa, threads, Options { fuse, reuse });
        let mut plain = runner(false, false, 1);
        let mut others = [runner(true, true, 3), runner(true, false, 1), runner(false, true, 1)];
        for (batch, length, broadcast) in runs {
            // Sizes that look alike to the compiler may still differ, by broadcasting.
            let x = [batch, channels, if broadcast == 0 { 1 } else { length }, width];
            let y = [if broadcast == 1 { 1 } else { batch }, channels, length, width];
            let inputs = [("x", &x[..], noise(x.iter().product(), 1)), ("y", &y[..], noise(y.iter().product(), 2))];
            let expected = plain.run(&inputs);
            for other in &mut others {
                for ((shape, got), (expected_shape, want)) in other.run(&inputs).iter().zip(&expected) {
                    prop_assert_eq!(shape, expected_shape);
                    let tolerance = 1e-4 * want.iter().fold(1.0f32, |most, value| most.max(value.abs()));
                    prop_assert!(got.iter().zip(want).all(|(a, b)| (a - b).abs() <= tolerance), "{}", other.listing());
                }
            }
        }
    }
}
