//! Reading an RHS as words of 32 bits down each column, and turning those into numbers.

use tenstow_core::primitive::{BlockQuant, Primitive};
use tenstow_core::{DType, Result};

use super::product::{Product, as_stored};
use crate::kernels::call::{KernelCall, has_aligned_rows};
use crate::kernels::expressions::{bits, compute_type, stored};

/// The most values that one load of a kernel takes from a column.
const LONGEST_RUN: usize = 64;

/// The bits of one value of the RHS.
pub fn value_bits(product: &Product<'_>) -> usize {
    match product.launch.primitive {
        Primitive::BlockQuantMatMul(blocks, _) => blocks.bits,
        _ => 8 * product.launch.inputs[1].dtype.size(),
    }
}

/// Adds the RHS, and `weights.cl` with what that needs.
pub fn weights(call: &mut KernelCall, product: &Product<'_>) -> Result<()> {
    let (dtype, by_columns) = (product.launch.inputs[1].dtype, product.rhs_by_columns());
    let last = by_columns.rank() - 1;
    call.buffer("rhs", 1, compute_type(bits(dtype)), false);
    call.wide("rhs", 1, has_aligned_rows(&by_columns, 16 / dtype.size()));
    call.int("rhs_rows", by_columns.shape[last]);
    call.ints(["rhs_stride", "rhs_step"], [by_columns.strides[last], by_columns.strides[last - 1]]);
    call.defines(["BITS", "ELEMENT_BITS"], [value_bits(product), 8 * dtype.size()]);
    // Integer products take signed bytes, and block-quantised ones unsigned.
    let is_flipped = dtype == if product.is_integer() { DType::U8 } else { DType::I8 };
    call.define("RHS_FLIP", if is_flipped { "0x80808080u" } else { "0u" });
    match *product.launch.primitive {
        Primitive::BlockQuantMatMul(blocks, _) => block_parameters(call, blocks, product)?,
        _ if dtype.is_half() => call.define("decode_half", stored(dtype).decode),
        _ => {}
    }
    call.include(include_str!("../source/weights.cl"));
    Ok(())
}

/// Adds `scales_of(block, column)`, `zeros_of(block, column)` and `block_of(k)`. `SPAN` values in a row share a block.
fn block_parameters(call: &mut KernelCall, blocks: BlockQuant, product: &Product<'_>) -> Result<()> {
    let count = product.k_size.div_ceil(blocks.rows);
    for (position, name) in (product.first_parameter()..).zip(["scales", "zeros"]) {
        let operand = &product.launch.inputs[position];
        let per_element = blocks.zeros_per_element(operand);
        let view = as_stored(operand, operand.layout.broadcast_to(&[count.div_ceil(per_element), product.columns])?);
        call.typed_buffer(name, position, operand.dtype, false);
        call.int(format_args!("{name}_offset"), view.offset);
        call.ints([&format!("{name}_stride"), &format!("{name}_step")], [view.strides[0], view.strides[1]]);
        // What a whole column shares is loaded once.
        let row =
            if view.strides[0] == 0 { "0".into() } else { format!("(u32)(block) / {per_element} * p.{name}_stride") };
        let element = format!("{name}_get(p.{name}_offset + (int)({row}) + (column) * p.{name}_step)");
        let value = match operand.dtype {
            DType::I8 => format!("(float)({element} + 128)"),
            DType::U8 => {
                let (bits, mask) = (blocks.bits, (1 << blocks.bits) - 1);
                format!("(float)({element} >> (u32)(block) % {per_element} * {bits} & {mask})")
            }
            _ if name == "zeros" && product.launch.inputs[1].dtype == DType::I8 => format!("({element} + 128.0f)"),
            _ => element,
        };
        call.define(format_args!("{name}_of(block, column)"), value);
        if name == "zeros" {
            call.define("HAS_WHOLE_ZEROS", u8::from(!operand.dtype.is_float()));
        }
    }
    call.divisor("block_rows", blocks.rows);
    call.int("last_block", count.saturating_sub(1));
    call.int("one", 1f32.to_bits());
    call.define("block_of(k)", if count == 1 { "0" } else { "min(DIVIDE(k, p.block_rows), p.last_block)" });
    call.define("SPAN", if count == 1 { LONGEST_RUN } else { LONGEST_RUN.min(1 << blocks.rows.trailing_zeros()) });
    Ok(())
}
