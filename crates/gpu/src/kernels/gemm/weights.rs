//! Reading an RHS as words of 32 bits down each column, and turning those into numbers.

use tenstow_core::primitive::{BlockQuant, Primitive};
use tenstow_core::{DType, Result};

use super::product::{Product, as_stored};
use crate::kernels::call::{KernelCall, has_aligned_rows};
use crate::kernels::expressions::{Stored, bits, compute_type, stored};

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

/// Adds, for `scales` and for `zeros`: `name_column(column)`, where a column's elements start; `name_at(column, block)`, the
/// element that has a block's value; and `name_of(element, block)`, that value. `SPAN` values in a row share a block, and
/// `block_of(span, size)` is that of one of a column's spans of `size` values, which is no more than `SPAN`.
fn block_parameters(call: &mut KernelCall, blocks: BlockQuant, product: &Product<'_>) -> Result<()> {
    let count = product.k_size.div_ceil(blocks.rows);
    for (position, name) in (product.epilogue.next_input()..).zip(["scales", "zeros"]) {
        let operand = &product.launch.inputs[position];
        let per_element = blocks.zeros_per_element(operand);
        let view = as_stored(operand, operand.layout.broadcast_to(&[count.div_ceil(per_element), product.columns])?);
        let Stored { element, decode, .. } = stored(operand.dtype);
        call.buffer(name, position, element, false);
        call.int(format_args!("{name}_offset"), view.offset);
        call.ints([&format!("{name}_stride"), &format!("{name}_step")], [view.strides[0], view.strides[1]]);
        // What a column or the whole matrix shares is loaded once.
        let row = match view.strides[0] {
            0 => "0".into(),
            1 => format!("(u32)(block) / {per_element}"),
            _ => format!("(int)((u32)(block) / {per_element}) * p.{name}_stride"),
        };
        let column = if view.strides[1] == 0 { String::new() } else { format!(" + (column) * p.{name}_step") };
        let value = match operand.dtype {
            DType::I8 => "(float)((element) + 128)".into(),
            DType::U8 => {
                let (bits, mask) = (blocks.bits, (1 << blocks.bits) - 1);
                format!("(float)((element) >> (u32)(block) % {per_element} * {bits} & {mask})")
            }
            _ if name == "zeros" && product.launch.inputs[1].dtype == DType::I8 => {
                format!("({decode}(element) + 128.0f)")
            }
            _ => format!("{decode}(element)"),
        };
        call.define(format_args!("{name}_Element"), if operand.dtype.is_float() { element } else { "int" });
        call.define(format_args!("{name}_column(column)"), format_args!("(p.{name}_offset{column})"));
        call.define(format_args!("{name}_at(column, block)"), format_args!("{name}[(column) + {row}]"));
        call.define(format_args!("{name}_of(element, block)"), value);
        if name == "zeros" {
            call.define("HAS_WHOLE_ZEROS", u8::from(!operand.dtype.is_float()));
            call.define("ZEROS_VARY", u8::from(count > 1 && (view.strides[0] != 0 || per_element > 1)));
        }
    }
    call.int("last_block", count.saturating_sub(1));
    call.int("one", 1f32.to_bits());
    let block = format!("((u32)(span) / ({}u / (size)))", blocks.rows);
    call.define("block_of(span, size)", if count == 1 { "0" } else { &block });
    call.define("SPAN", if count == 1 { LONGEST_RUN } else { LONGEST_RUN.min(1 << blocks.rows.trailing_zeros()) });
    Ok(())
}
