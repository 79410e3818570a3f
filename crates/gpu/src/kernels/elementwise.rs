//! Elementwise programs and copies, whose bodies are generated.

use std::fmt::Write;

use tenstow_core::primitive::{Op, Program, Step};
use tenstow_core::{DType, Launch, Layout, Operand, Result};

use super::call::KernelCall;
use super::expressions::{binary, bits, cast, compute_type, constant, rounded, unary};
use super::target::Target;

/// The elements of a work-item in a launch that has plenty, whose loads then wait for memory together.
const ROUNDS: usize = 4;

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
    let (mut call, output, count) =
        (KernelCall::new(include_str!("source/map.cl")), launch.output(), launch.inputs.len());
    let inputs = launch.inputs.iter().map(|input| input.layout.broadcast_to(&output.layout.shape));
    let mut views = std::iter::once(Ok(output.layout.clone())).chain(inputs).collect::<Result<Vec<_>>>()?;
    // Work-items follow the order of a texture, if there is one, and otherwise that of the output.
    let leader =
        std::iter::once(output).chain(launch.inputs).position(|operand| operand.texture.is_some()).unwrap_or(0);
    views.swap(0, leader);
    Layout::sort_axes(&mut views);
    views.swap(0, leader);
    call.define("VIEWS", views.len());
    call.space("elements", &mut views);

    let (mut texels, mut compute) = (String::new(), String::new());
    for (index, input) in launch.inputs.iter().enumerate() {
        let name = format!("x{index}");
        if input.texture.is_some() {
            call.pixels(&name, index, input, false);
            let _ = write!(texels, "float4 texel{index} = {name}_load({name}_spot(pixel), channel, 4); ");
            call.define(format_args!("{name}_get(at)"), format_args!("lane_of(texel{index}, lane)"));
        } else {
            call.typed_buffer(&name, index, input.dtype, false);
        }
    }
    for (index, &step) in program.steps.iter().enumerate() {
        let _ = write!(compute, "{} v{index} = {}; ", compute_type(step.dtype), expression(program, step));
    }
    let result = program.steps.len() - 1;
    let (texture, length) =
        (launch.inputs.iter().chain([output]).find_map(|operand| operand.texture), output.layout.len());
    if output.texture.is_some() {
        call.pixels("out", count, output, true);
        call.define("COMPUTE", format_args!("{compute}lanes[lane] = v{result};"));
        call.define(
            "STORE_TEXEL",
            "out_store(out_spot(pixel), channel, 4, make_float4(lanes[0], lanes[1], lanes[2], lanes[3]));",
        );
    } else {
        call.typed_buffer("out", count, output.dtype, true);
        let keep = if texture.is_some() { "out_set(at[0], value)" } else { "results[turn] = value" };
        call.define("KEEP(value)", keep);
        call.define("COMPUTE", format_args!("{compute}KEEP(v{result});"));
        call.define("STORE_TEXEL", "");
    }

    // Only operands of one shape and order are ever textures here, so they share their channels.
    let Some(texture) = texture else {
        let rounds = if target.is_discrete() && length >= 4096 * target.units { ROUNDS } else { 1 };
        call.define("Element", compute_type(output.dtype));
        call.define("ROUNDS", rounds);
        call.int("length", length);
        // Whole warps keep each round's accesses aligned.
        return Ok(call.items(length.div_ceil(rounds).next_multiple_of(if rounds > 1 { 32 } else { 1 })));
    };
    call.define("BY_TEXEL", "");
    call.define("LOAD_TEXELS", texels);
    call.int("channels", texture.channels);
    Ok(call.items(length / texture.channels * texture.channels.div_ceil(4)))
}

fn expression(program: &Program, Step { op, dtype }: Step) -> String {
    let (name, type_of) = (|step: usize| format!("v{step}"), |step: usize| -> DType { program.steps[step].dtype });
    match op {
        Op::Input(input) => format!("x{input}_get(at[{}])", input + 1),
        Op::Constant(value) => constant(dtype, value),
        Op::Select(condition, a, b) => format!("v{condition} ? v{a} : v{b}"),
        Op::Cast(a) => rounded(dtype, cast(type_of(a), dtype, &name(a))),
        Op::Unary(op, a) => rounded(dtype, unary(op, dtype, &name(a))),
        Op::Binary(op, a, b) => rounded(dtype, binary(op, type_of(a), &name(a), &name(b))),
    }
}
