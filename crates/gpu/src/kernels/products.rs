//! Matrix products, and what convolution shares with them: the right factor and the epilogue.

use tenstow_core::primitive::{Activation, Binary, BlockQuant, Epilogue, Primitive, matmul_views};
use tenstow_core::{DType, Launch, Operand, Packing, Result};

use super::call::Call;
use super::expressions::{binary, constant, unary};

/// The rows of a tile, unless the product has only one.
const ROWS: usize = 8;

const FOUR_LANES: &str = "make_float4(right_lane(start, k, column, 0), right_lane(start, k, column, 1), \
    right_lane(start, k, column, 2), right_lane(start, k, column, 3))";

/// Adds input 1 with `right_load(start, k, column)`: four columns of row `k` of a matrix, of which `p.right_columns`
/// exist. `start` is a row of the image for a texture, and else a position. `strides` apply unless it is packed.
pub fn right_factor(call: &mut Call, right: &Operand, [depth, columns]: [usize; 2], strides: [isize; 2]) {
    call.ints(["right_depth", "right_columns"], [depth, columns]);
    call.ints(["right_stride", "right_step"], strides);
    let load = match (right.texture, right.packing) {
        (Some(_), _) => "read_texel(right, k, (start) + (column) / 4)",
        (None, Packing::Panels { .. }) if right.dtype != DType::F32 => {
            call.define(
                "right_lane(start, k, column, lane)",
                "right_get((start) + (column) * p.right_depth + (k) * 4 + lane)",
            );
            FOUR_LANES
        }
        (None, Packing::Panels { .. }) => "load_float4(right + (start) + (column) * p.right_depth + (k) * 4)",
        (None, Packing::Strided) => {
            "load_lanes(right + (start) + (k) * p.right_stride + (column) * p.right_step, p.right_step, p.right_columns - (column))"
        }
    };
    match right.texture {
        Some(_) => call.image("right", 1, false),
        None => call.typed_buffer("right", 1, right.dtype, false),
    }
    call.define("right_load(start, k, column)", load);
}

/// As [`right_factor`], for weights that are quantised in blocks.
fn blocked_factor(call: &mut Call, blocks: BlockQuant, launch: Launch<'_>, [depth, columns]: [usize; 2]) -> Result<()> {
    let ([_, right, .., scales, zeros], per_byte) = (launch.inputs, blocks.per_byte()) else {
        unreachable!("blocked weights come with scales and zero points")
    };
    call.ints(["right_depth", "block_rows"], [depth.div_ceil(per_byte), blocks.rows]);
    call.typed_buffer("right", 1, right.dtype, false);
    // Value `index` of those that `byte` holds.
    let unpacked = |byte: &str, index: &str| match blocks.bits {
        8 => format!("(float){byte}"),
        bits => format!("(float)({byte} >> ({index}) % {per_byte} * {bits} & {})", (1 << bits) - 1),
    };
    let parameters = [("scales", scales, 1), ("zeros", zeros, blocks.zeros_per_element(zeros))];
    for (position, (name, operand, per_element)) in (launch.inputs.len() - 2..).zip(parameters) {
        let view = operand.layout.broadcast_to(&[depth.div_ceil(blocks.rows * per_element), columns])?;
        call.typed_buffer(name, position, operand.dtype, false);
        call.int(format_args!("{name}_offset"), view.offset);
        call.ints([&format!("{name}_stride"), &format!("{name}_step")], [view.strides[0], view.strides[1]]);
        let row = format!("(block) / {per_element} * p.{name}_stride");
        let element = format!("{name}_get(p.{name}_offset + {row} + min(column, p.columns - 1) * p.{name}_step)");
        let value = if operand.dtype.is_float() { element } else { unpacked(&element, "block") };
        call.define(format_args!("{name}_of(block, column)"), value);
    }
    let value = unpacked(&format!("right_get((column) * p.right_depth + (k) / {per_byte} * 4 + lane)"), "k");
    let at = "((k) / p.block_rows, (column) + lane)";
    call.define("right_lane(start, k, column, lane)", format_args!("(({value} - zeros_of{at}) * scales_of{at})"));
    call.define("right_load(start, k, column)", FOUR_LANES);
    Ok(())
}

/// Adds the output and the epilogue's inputs, with `FINISH(value, position, residual_position, channel, count)`.
pub fn epilogue(call: &mut Call, epilogue: Epilogue, launch: Launch<'_>) {
    let mut finish = String::from("{ float4 done = value; ");
    if let Some(bias) = epilogue.bias_input() {
        call.buffer("bias", bias, "float", false);
        call.int("bias_offset", launch.inputs[bias].layout.offset);
        finish += "done = add4(done, load_lanes(bias + p.bias_offset + (channel), 1, count)); ";
    }
    if let Some(residual) = epilogue.residual_input() {
        call.pixels("residual", residual, &launch.inputs[residual], false);
        finish += "done = add4(done, residual_load(residual_spot(residual_position), channel, count)); ";
    }
    if let Some(activation) = epilogue.activation {
        let number = |value: f32| constant(DType::F32, f64::from(value).into());
        let body = match activation {
            Activation::Unary(op) => format!("return {};", unary(op, DType::F32, "x")),
            Activation::Clamp(low, high) => {
                let [raised, lowered] = [(Binary::Max, low), (Binary::Min, high)]
                    .map(|(op, bound)| binary(op, DType::F32, "x", &number(bound)));
                format!("x = {raised}; return {lowered};")
            }
        };
        call.include(&format!("FUNCTION float activate(float x) {{ {body} }}\n"));
        finish += "done = make_float4(activate(done.x), activate(done.y), activate(done.z), activate(done.w)); ";
    }
    call.pixels("out", launch.inputs.len(), launch.output(), true);
    call.define(
        "FINISH(value, position, residual_position, channel, count)",
        finish + "out_store(out_spot(position), channel, count, done); }",
    );
}

pub fn matmul(steps: Epilogue, launch: Launch<'_>) -> Result<Call> {
    let (views, dtype) = (matmul_views(launch)?, launch.output().dtype);
    let (batch, &[rows, columns]) = launch.output().layout.shape.split_last_chunk().expect("a product has two axes");
    let (depth, row_axis) = (views[0].shape[batch.len() + 1], batch.len());
    let [left, right, out, residual] =
        views.each_ref().map(|view| [view.strides[row_axis], view.strides[row_axis + 1]]);
    let mut call = Call::new(if dtype == DType::F32 {
        include_str!("source/matmul.cl")
    } else {
        include_str!("source/plain_matmul.cl")
    });
    call.ints(["rows", "depth", "columns"], [rows, depth, columns]);
    call.ints(["left_stride", "left_step", "out_stride", "residual_stride"], [left[0], left[1], out[0], residual[0]]);
    call.space("batch", &mut views.map(|view| view.select_axes(0..row_axis)));
    let count: usize = batch.iter().product();

    if dtype != DType::F32 {
        // Unsigned sums wrap to the same bits as signed ones.
        let element = if dtype == DType::F64 { "double" } else { "u64" };
        ["left", "right", "out"]
            .into_iter()
            .enumerate()
            .for_each(|(position, name)| call.buffer(name, position, element, position == 2));
        call.ints(["right_stride", "right_step"], right);
        call.define("Total", element);
        return Ok(call.items(count * rows * columns));
    }
    let tile_rows = if rows == 1 { 1 } else { ROWS };
    call.define("ROWS", tile_rows);
    call.buffer("left", 0, "float", false);
    match *launch.primitive {
        Primitive::BlockQuantMatMul(blocks, _) => blocked_factor(&mut call, blocks, launch, [depth, columns])?,
        _ => right_factor(&mut call, &launch.inputs[1], [depth, columns], right),
    }
    epilogue(&mut call, steps, launch);
    Ok(call.items(count * rows.div_ceil(tile_rows) * columns.div_ceil(8)))
}
