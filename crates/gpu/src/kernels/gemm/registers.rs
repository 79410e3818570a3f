//! GEMM that is tiled in registers alone, and the parts that such a convolution shares with it: the RHS and the epilogue.

use tenstow_core::primitive::{Epilogue, Lhs, Primitive, matmul_views};
use tenstow_core::{DType, Launch, Operand, Packing, Result};

use super::finish::activate;
use crate::kernels::call::KernelCall;
use crate::kernels::target::Target;

/// The rows of a register tile. A GEMV has tiles of one row instead.
const ROWS: usize = 4;

/// The text of `rhs_load` for an RHS whose elements are decoded one by one, by `rhs_lane`.
const FOUR_LANES: &str = "make_float4(rhs_lane(start, k, column, 0), rhs_lane(start, k, column, 1), \
    rhs_lane(start, k, column, 2), rhs_lane(start, k, column, 3))";

/// Adds input 1 as the RHS, with `rhs_load(start, k, column)`. That reads four columns of row `k`, in a matrix that has
/// `p.rhs_columns`. `start` is a row of the image for a texture, and otherwise a position. `strides` apply unless the
/// RHS is packed.
pub fn dense_rhs(call: &mut KernelCall, rhs: &Operand, [k_size, columns]: [usize; 2], strides: [isize; 2]) {
    call.ints(["rhs_rows", "rhs_columns"], [k_size, columns]);
    call.ints(["rhs_stride", "rhs_step"], strides);
    let load = match (rhs.texture, rhs.packing) {
        (Some(_), _) => "read_texel(rhs, k, (start) + (column) / 4)",
        (None, Packing::Panels { width: 1, .. }) => {
            let at = "(start) + min((column) + lane, p.rhs_columns - 1) * p.rhs_rows + (k)";
            call.define("rhs_lane(start, k, column, lane)", format_args!("rhs_get({at})"));
            FOUR_LANES
        }
        (None, Packing::Panels { .. }) if rhs.dtype != DType::F32 => {
            call.define(
                "rhs_lane(start, k, column, lane)",
                "rhs_get((start) + (column) * p.rhs_rows + (k) * 4 + lane)",
            );
            FOUR_LANES
        }
        (None, Packing::Panels { .. }) => "load_float4(rhs + (start) + (column) * p.rhs_rows + (k) * 4)",
        (None, Packing::Strided) => {
            "load_lanes(rhs + (start) + (k) * p.rhs_stride + (column) * p.rhs_step, p.rhs_step, p.rhs_columns - (column))"
        }
    };
    match rhs.texture {
        Some(_) => call.image("rhs", 1, false),
        None => call.typed_buffer("rhs", 1, rhs.dtype, false),
    }
    call.define("rhs_load(start, k, column)", load);
}

/// Adds the output and the epilogue's inputs, with `EPILOGUE(value, position, residual_position, channel, count)`.
pub fn epilogue(call: &mut KernelCall, epilogue: Epilogue, launch: Launch<'_>) {
    let mut text = String::from("{ float4 done = value; ");
    if let Some(bias) = epilogue.bias_input() {
        call.buffer("bias", bias, "float", false);
        call.int("bias_offset", launch.inputs[bias].layout.offset);
        text += "done = add4(done, load_lanes(bias + p.bias_offset + (channel), 1, count)); ";
    }
    if let Some(residual) = epilogue.residual_input() {
        call.pixels("residual", residual, &launch.inputs[residual], false);
        text += "done = add4(done, residual_load(residual_spot(residual_position), channel, count)); ";
    }
    if let Some(activation) = epilogue.activation {
        activate(call, activation);
        text += "done = make_float4(activate(done.x), activate(done.y), activate(done.z), activate(done.w)); ";
    }
    // A quantised output is added with its input.
    if launch.primitive.output_quantization().is_none() {
        call.pixels("out", launch.inputs.len(), launch.output(), true);
    }
    call.define(
        "EPILOGUE(value, position, residual_position, channel, count)",
        text + "out_store(out_spot(position), channel, count, done); }",
    );
}

/// Adds `partial_sums.cl`, in half precision if the target, the primitive and the weights allow that.
pub fn partial_sums(call: &mut KernelCall, target: Target, launch: Launch<'_>) {
    // That many fit a compute unit of NVIDIA's when each has 64 registers, which is all that Mali has.
    call.resident_items(1024);
    let may_round = matches!(launch.primitive, Primitive::MatMul(_, Lhs::Half) | Primitive::Conv(_, _, Lhs::Half));
    call.define(
        "MULTIPLIES_HALVES",
        u8::from(target.multiplies_halves && may_round && launch.inputs[1].dtype == DType::F16),
    );
    call.include(include_str!("../source/partial_sums.cl"));
}

pub fn matmul(target: Target, fused: Epilogue, launch: Launch<'_>) -> Result<KernelCall> {
    let (views, dtype) = (matmul_views(launch)?, launch.output().dtype);
    let (batch, &[rows, columns]) = launch.output().layout.shape.split_last_chunk().expect("a product has two axes");
    let (k_size, row_axis) = (views[0].shape[batch.len() + 1], batch.len());
    let [lhs, rhs, out, residual] = views.each_ref().map(|view| [view.strides[row_axis], view.strides[row_axis + 1]]);
    let mut call = KernelCall::new(if dtype == DType::F32 {
        include_str!("../source/matmul.cl")
    } else {
        include_str!("../source/plain_matmul.cl")
    });
    call.ints(["rows", "k_size", "columns"], [rows, k_size, columns]);
    call.ints(["lhs_stride", "lhs_step", "out_stride", "residual_stride"], [lhs[0], lhs[1], out[0], residual[0]]);
    call.space("batch", &mut views.map(|view| view.select_axes(0..row_axis)));
    let count: usize = batch.iter().product();

    if dtype != DType::F32 {
        // Unsigned sums wrap to the same bits as signed ones.
        let element = if dtype == DType::F64 { "double" } else { "u64" };
        ["lhs", "rhs", "out"]
            .into_iter()
            .enumerate()
            .for_each(|(position, name)| call.buffer(name, position, element, position == 2));
        call.ints(["rhs_stride", "rhs_step"], rhs);
        call.define("Total", element);
        return Ok(call.items(count * rows * columns));
    }
    let tile_rows = if rows == 1 { 1 } else { ROWS };
    call.define("ROWS", tile_rows);
    partial_sums(&mut call, target, launch);
    call.buffer("lhs", 0, "float", false);
    dense_rhs(&mut call, &launch.inputs[1], [k_size, columns], rhs);
    epilogue(&mut call, fused, launch);
    Ok(call.items(count * rows.div_ceil(tile_rows) * columns.div_ceil(8)))
}
