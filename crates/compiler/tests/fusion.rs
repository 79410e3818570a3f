//! The usual layers of models compile to the launches and the memory that they should.

mod common;

use tenstow_compiler::{Builder, Options, Overhang, Padding, Tensor, WindowParams};
use tenstow_core::primitive::{Binary, Unary};
use tenstow_core::{DType, Result};
use tenstow_cpu::{CpuBackend, Isa};
use tenstow_ir::bytecode::Axis;
use tenstow_ir::dim::Dim;
use tenstow_vm::PlannedInput;

use crate::common::{Runner, noise, weight};

/// Compiles `body` on one input, whose axes of size 0 are dynamic.
fn compile(shape: &[usize], body: impl Fn(&mut Builder<'_>, &Tensor) -> Result<Tensor>) -> Runner {
    let isa = Isa::available()[0];
    let evaluator = CpuBackend::new(isa, 1);
    let mut graph = Builder::new(&evaluator);
    let axes = shape.iter().map(|&size| if size == 0 { graph.dynamic_axis("") } else { Axis::Fixed(size) }).collect();
    let x = graph.input("x", DType::F32, axes).unwrap();
    let y = body(&mut graph, &x).unwrap();
    graph.output("y", &y).unwrap();
    Runner::new(graph.finish(), isa, 2, Options::default())
}

fn linear(graph: &mut Builder<'_>, x: &Tensor, from: usize, to: usize) -> Result<Tensor> {
    let (weights, bias) = (weight(graph, &[from, to], 1)?, weight(graph, &[to], 2)?);
    let product = graph.matmul(x, &weights)?;
    graph.binary(Binary::Add, &product, &bias)
}

#[test]
fn a_transformer_layer_needs_no_copy_and_no_elementwise_launch() {
    let runner = compile(&[0, 0, 32], |graph, x| {
        let split = [x.shape()[0].clone(), x.shape()[1].clone(), Dim::of(4), Dim::of(8)];
        let mut heads = || linear(graph, x, 32, 32).and_then(|y| Ok(graph.reshape(&y, &split)?.move_axis(2, 1)));
        let [q, k, v] = [heads()?, heads()?, heads()?];
        let attended = common::spelt_out_attention(graph, [&q, &k, &v], None)?;
        let joined = graph.reshape(&attended.move_axis(1, 2), x.shape())?;
        let projected = linear(graph, &joined, 32, 32)?;
        let sum = graph.binary(Binary::Add, &projected, x)?;
        let normalized = common::spelt_out_norm(graph, &sum, true)?;
        let hidden = linear(graph, &normalized, 32, 64)?;
        common::spelt_out_gelu(graph, &hidden)
    });
    let expected = [
        "matmul+bias",
        "matmul+bias",
        "matmul+bias",
        "attention",
        "matmul+bias+residual",
        "normalize",
        "matmul+bias+gelu",
    ];
    assert_eq!(runner.launches(), expected);
    let arena = |length| {
        tenstow_vm::plan(&runner.module, [PlannedInput::shaped("x", &[1, length, 32])], None).unwrap().0[0].arena_bytes
    };
    assert!(arena(4000) <= 4 * arena(1000), "the score matrix would grow with the square of the length");
}

#[test]
fn channels_stay_last_between_convolutions_and_a_concatenation_is_written_in_place() {
    let runner = compile(&[0, 8, 0, 0], |graph, x| {
        let padding = Padding::Explicit(vec![1; 4]);
        let sliding = WindowParams { strides: vec![1; 2], dilations: vec![1; 2], padding, overhang: Overhang::Never };
        let mut block = |x: &Tensor, channels| {
            let weights = weight(graph, &[8, channels, 3, 3], 1)?;
            let y = graph.conv(x, &weights, 1, &sliding)?;
            graph.binary_with(Binary::Max, &y, 0.0)
        };
        let stem = block(x, 8)?;
        let branches = [block(&stem, 8)?, block(&stem, 8)?];
        let (joined, weights) = (graph.concat(&branches, 1)?, weight(graph, &[8, 16, 3, 3], 1)?);
        let mixed = graph.conv(&joined, &weights, 1, &sliding)?;
        graph.binary(Binary::Add, &mixed, &stem)
    });
    assert_eq!(runner.launches(), ["copy", "conv+relu", "conv+relu", "conv+relu", "conv+residual", "copy"]);
}

#[test]
fn a_sum_is_laid_out_as_its_product_is_whichever_comes_first() {
    let runner = compile(&[1, 16, 0], |graph, x| {
        (0..2).try_fold(x.move_axis(1, 2), |tokens, _| {
            let update = linear(graph, &tokens, 16, 16)?;
            graph.binary(Binary::Add, &tokens, &update)
        })
    });
    assert_eq!(runner.launches().last().unwrap(), "matmul+bias+residual", "{:?}", runner.launches());
}

#[test]
fn a_chain_that_can_work_in_place_needs_no_arena_for_its_tensors() {
    let runner = compile(&[0, 64], |graph, x| {
        (0..3).try_fold(x.clone(), |x, _| graph.unary(Unary::Exp, &x).and_then(|x| graph.softmax(&x, 1, false)))
    });
    let plan =
        tenstow_vm::plan(&runner.module, [PlannedInput::shaped("x", &[10_000, 64])], None).unwrap().0.remove(0.into());
    assert!(plan.arena_bytes < plan.output_bytes / 100, "{plan:?}");
}

#[test]
fn an_embedding_tied_to_the_output_projection_is_held_once() {
    let mut runner = compile(&[0], |graph, x| {
        let (table, ids) = (weight(graph, &[640, 40], 1)?, graph.cast(x, DType::I64)?);
        let rows = graph.gather(&table, &ids, 0)?;
        graph.matmul(&rows, &table.permute([1, 0]))
    });
    assert_eq!(
        tenstow_vm::plan(&runner.module, [PlannedInput::shaped("x", &[2])], None).unwrap().0[0].weight_bytes,
        640 * 40 * 4
    );
    let table: Vec<f32> = noise(640 * 40, 1).iter().map(|value| value * (640.0f32 * 40.0).powf(-0.25)).collect();
    let dot = |a: usize, b: usize| (0..40).map(|index| table[a * 40 + index] * table[b * 40 + index]).sum::<f32>();
    let logits = &runner.run(&[("x", &[2], vec![77.0, 639.0])])[0].1;
    assert!((0..1280).all(|index| (logits[index] - dot([77, 639][index / 640], index % 640)).abs() < 1e-6));
}

#[test]
fn look_ups_by_the_same_positions_are_made_once_unless_they_are_large() {
    for (width, look_ups) in [(32, 1), (1000, 2)] {
        let evaluator = CpuBackend::new(Isa::available()[0], 1);
        let mut graph = Builder::new(&evaluator);
        let axes = vec![graph.dynamic_axis("")];
        let (positions, table) =
            (graph.input("x", DType::I64, axes).unwrap(), weight(&mut graph, &[9, width], 1).unwrap());
        for (name, op) in [("y", Unary::Sin), ("z", Unary::Cos)] {
            let rows = graph.binary_with(Binary::Add, &positions, 1).and_then(|next| graph.gather(&table, &next, 0));
            rows.and_then(|rows| graph.unary(op, &rows)).and_then(|result| graph.output(name, &result)).unwrap();
        }
        let launches = Runner::new(graph.finish(), Isa::available()[0], 1, Options::default()).launches();
        assert_eq!(launches.iter().filter(|launch| launch.starts_with("gather")).count(), look_ups, "{launches:?}");
        assert_eq!(launches.len(), 3 + look_ups, "{launches:?}");
    }
}
