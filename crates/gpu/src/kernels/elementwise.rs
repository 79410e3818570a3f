//! Elementwise programs and copies, whose bodies are generated.

use std::fmt::Write;

use tenstow_core::primitive::{Op, Program, Step};
use tenstow_core::{DType, Launch, Layout, Operand, Result};

use super::call::KernelCall;
use super::expressions::{binary, bits, cast, compute_type, constant, rounded, unary};
use super::target::Target;

/// The side of the square that a work-group transposes, and the least that the two axes must have for that to pay.
const SIDE: usize = 32;
const SHORTEST_SIDE: usize = 8;
/// The most inputs that are transposed in local memory, which then holds them whatever their type.
const MOST_SQUARES: usize = 3;

pub fn copy(target: Target, launch: Launch<'_>) -> Result<KernelCall> {
    let has_texture = launch.inputs[0].texture.or(launch.output().texture).is_some();
    let dtype = if has_texture { launch.output().dtype } else { bits(launch.output().dtype) };
    let [input, output] = [&launch.inputs[0], launch.output()].map(|operand| Operand { dtype, ..operand.clone() });
    map(
        target,
        &Program { steps: vec![Step { op: Op::Input(0), dtype }] },
        Launch { inputs: &[input], outputs: &[output], ..launch },
    )
}

pub fn map(target: Target, program: &Program, launch: Launch<'_>) -> Result<KernelCall> {
    let output = launch.output();
    let inputs = launch.inputs.iter().map(|input| input.layout.broadcast_to(&output.layout.shape));
    let mut views = std::iter::once(Ok(output.layout.clone())).chain(inputs).collect::<Result<Vec<_>>>()?;
    // Work-items follow the order of a texture, if there is one, and otherwise that of the output.
    let mut operands = std::iter::once(output).chain(launch.inputs).enumerate();
    let texture = operands.find_map(|(view, operand)| Some((view, operand.texture?.channels)));
    let leader = texture.map_or(0, |(view, _)| view);
    views.swap(0, leader);
    Layout::sort_axes(&mut views);
    views.swap(0, leader);
    Layout::merge_axes(&mut views, 0);

    let mut call = KernelCall::default();
    let operands = launch.inputs.iter().enumerate().map(|(index, input)| (format!("x{index}"), input));
    for (position, (name, operand)) in operands.chain([("out".into(), output)]).enumerate() {
        match (operand.texture, position == launch.inputs.len()) {
            (Some(_), written) => call.pixels(&name, position, operand, written),
            (None, written) => call.typed_buffer(&name, position, operand.dtype, written),
        }
    }
    let mut compute = String::new();
    for (index, &step) in program.steps.iter().enumerate() {
        let _ = write!(compute, "{} v{index} = {}; ", compute_type(step.dtype), expression(program, step));
    }
    call.define("VIEWS", views.len());
    call.define("COMPUTE", compute);
    call.define("RESULT", format_args!("v{}", program.steps.len() - 1));
    Ok(match (texture, transposed_axis(&views).filter(|_| target.is_discrete())) {
        // Only operands of one shape and order are ever textures here, so they share their channels.
        (Some((_, channels)), _) => by_texel(call, views, channels, launch),
        (None, Some(axis)) => by_square(call, &views, axis, launch),
        (None, None) => by_element(call, views, target, launch),
    })
}

/// Defines how the program reads an input: as `special`, or else from its buffer at its place in `at`.
fn read_as(call: &mut KernelCall, input: usize, special: Option<String>) {
    call.define(format_args!("x{input}_value"), special.unwrap_or_else(|| format!("x{input}_get(at[{}])", input + 1)));
}

fn by_element(mut call: KernelCall, mut views: Vec<Layout>, target: Target, launch: Launch<'_>) -> KernelCall {
    let (length, is_scalar) = (views[0].len(), |view: &Layout| view.strides.iter().all(|&stride| stride == 0));
    // In a large launch a work-item has several elements, whose loads wait for memory together. Bytes need more of them.
    let has_only_bytes =
        launch.inputs.iter().zip(&views[1..]).all(|(input, view)| input.dtype.size() == 1 || is_scalar(view));
    let rounds = match length / target.units {
        _ if !target.is_discrete() => 1,
        512.. if has_only_bytes => 8,
        256.. => 4,
        _ => 1,
    };
    for (input, view) in views[1..].iter().enumerate() {
        // A position that is plainly the same in each round is read once.
        let once = (rounds > 1 && is_scalar(view)).then(|| format!("x{input}_get(p.elements_start{})", input + 1));
        read_as(&mut call, input, once);
    }
    call.body = include_str!("source/map.cl");
    call.space("elements", &mut views);
    call.define("Element", compute_type(launch.output().dtype));
    call.define("ROUNDS", rounds);
    call.int("length", length);
    // Whole warps keep each round's accesses aligned.
    call.items(length.div_ceil(rounds).next_multiple_of(if rounds > 1 { 32 } else { 1 }))
}

fn by_texel(mut call: KernelCall, mut views: Vec<Layout>, channels: usize, launch: Launch<'_>) -> KernelCall {
    let mut texels = String::new();
    for (index, input) in launch.inputs.iter().enumerate() {
        read_as(&mut call, index, input.texture.map(|_| format!("lane_of(texel{index}, lane)")));
        texels.extend(
            input.texture.map(|_| format!("float4 texel{index} = x{index}_load(x{index}_spot(pixel), channel, 4); ")),
        );
    }
    let stores = match launch.output().texture {
        Some(_) => [
            "lanes[lane] = RESULT;",
            "out_store(out_spot(pixel), channel, 4, make_float4(lanes[0], lanes[1], lanes[2], lanes[3]));",
        ],
        None => ["out_set(at[0], RESULT);", ""],
    };
    call.body = include_str!("source/texel_map.cl");
    call.space("elements", &mut views);
    call.defines(["STORE_LANE", "STORE_TEXEL"], stores);
    call.define("LOAD_TEXELS", texels);
    call.int("channels", channels);
    call.items(views[0].len() / channels * channels.div_ceil(4))
}

/// Whether `view` is contiguous along `axis`, and would be read in leaps along its last axis.
fn is_transposed(view: &Layout, axis: usize) -> bool {
    view.strides[axis] == 1 && view.strides[view.rank() - 1].unsigned_abs() > 1
}

/// An axis along which an input is contiguous and the output is not, if it and the last axis are long enough.
fn transposed_axis(views: &[Layout]) -> Option<usize> {
    let (_, others) = views[0].shape.split_last().filter(|&(&last, _)| last >= SHORTEST_SIDE)?;
    (0..others.len())
        .find(|&axis| others[axis] >= SHORTEST_SIDE && views[1..].iter().any(|view| is_transposed(view, axis)))
}

fn by_square(mut call: KernelCall, views: &[Layout], axis: usize, launch: Launch<'_>) -> KernelCall {
    let (last, mut squares, mut loads) = (views[0].rank() - 1, Vec::new(), String::new());
    for (input, (operand, view)) in launch.inputs.iter().zip(&views[1..]).enumerate() {
        let has_square = is_transposed(view, axis) && squares.len() < MOST_SQUARES;
        read_as(&mut call, input, has_square.then(|| format!("square{input}[member][line]")));
        if has_square {
            // An odd length of line spreads a column over the banks of local memory.
            squares.push(format!("LOCAL {} square{input}[SIDE][SIDE + 1];", compute_type(operand.dtype)));
            let _ = write!(loads, "square{input}[line][member] = x{input}_get(at[{}]); ", input + 1);
        }
    }
    for (name, along) in [("downs", axis), ("acrosses", last)] {
        let fields: Vec<_> = (0..views.len()).map(|view| format!("p.{name}{view}")).collect();
        fields.iter().zip(views).for_each(|(field, view)| call.int(&field[2..], view.strides[along]));
        call.define(name.to_uppercase(), fields.join(", "));
    }
    let [rows, columns] = [axis, last].map(|along| views[0].shape[along]);
    let mut outer: Vec<_> =
        views.iter().map(|view| view.select_axes((0..last).filter(|&other| other != axis))).collect();
    call.body = include_str!("source/transposing_map.cl");
    call.space("elements", &mut outer);
    call.ints(["rows", "columns"], [rows, columns]);
    call.defines(["SIDE", "DECLARE_SQUARES", "LOAD_SQUARES"], [SIDE.to_string(), squares.join(" "), loads]);
    call.tiles(outer[0].len() * rows.div_ceil(SIDE) * columns.div_ceil(SIDE), 8 * SIDE)
}

fn expression(program: &Program, Step { op, dtype }: Step) -> String {
    let (name, type_of) = (|step: usize| format!("v{step}"), |step: usize| -> DType { program.steps[step].dtype });
    match op {
        Op::Input(input) => format!("x{input}_value"),
        Op::Constant(value) => constant(dtype, value),
        Op::Select(condition, a, b) => format!("v{condition} ? v{a} : v{b}"),
        Op::Cast(a) => rounded(dtype, cast(type_of(a), dtype, &name(a))),
        Op::Unary(op, a) => rounded(dtype, unary(op, dtype, &name(a))),
        Op::Binary(op, a, b) => rounded(dtype, binary(op, type_of(a), &name(a), &name(b))),
    }
}
