//! `GatherBlockQuantized`, which looks up rows of a block-quantised table.

use tenstow_compiler::{Arithmetic, Quantized, Tensor};
use tenstow_core::{DType, Result, bail, ensure};
use tenstow_ir::dim::Dim;

use crate::file::tensors::SmallType;
use crate::lower::node::{Node, resolve_axis};
use crate::ops::quantized::lined_up;

/// Looks up the stored bytes, scales and zero points, so that a table which is also a product's weights is held once.
pub(super) fn lower(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let [table, indices, scales] = node.first()?;
    let (rank, block) = (table.rank(), node.int("block_size", 128));
    let along = resolve_axis(node.int("gather_axis", 0), rank)?;
    let axis = resolve_axis(node.int("quantize_axis", 1), rank)?;
    ensure!((1..1 << 40).contains(&block), InvalidModel, "its block_size is {block}");
    ensure!(scales.dtype().is_float(), InvalidModel, "its scales must be floats, not {}", scales.dtype());
    // A table of bytes has several values in each, along its last axis. The compiler unpacks the other types.
    let (bits, usual_zero) = match (node.small.first_input, node.int("bits", 4)) {
        (Some(SmallType::Integer(_)), _) => (8, 0),
        (Some(floats), _) => bail!(Unsupported, "its table cannot be {floats}"),
        (None, bits) => {
            ensure!([2, 4, 8].contains(&bits), Unsupported, "its table has {bits} bits, but must have 2, 4 or 8");
            ensure!(table.dtype() == DType::U8, InvalidModel, "its table cannot be {}", table.dtype());
            ensure!(bits == 8 || along < rank - 1, InvalidModel, "it cannot gather along the axis that is packed");
            (bits, 1 << (bits - 1))
        }
    };
    let (per_byte, mut shape) = (8 / bits, table.shape().to_vec());
    shape[rank - 1] = &shape[rank - 1] * per_byte;
    let size = shape[along].clone();
    shape[axis] = shape[axis].ceil_div(block);
    node.graph.require_shape("scales", &scales, &shape)?;

    // An index that is out of range gives zeros.
    ensure!(
        matches!(indices.dtype(), DType::I32 | DType::I64),
        InvalidModel,
        "its indices cannot be {}",
        indices.dtype()
    );
    let is_inside = node.graph.eval(indices.within(Dim::ZERO - &size, &size - 1))?;
    let rows = node.graph.eval(is_inside.choose(&indices, 0))?;
    let blocks = match axis == along {
        true => node.graph.eval(rows.below(0).choose(&rows + &size, &rows) / block)?,
        false => rows.clone(),
    };
    let unpacked = |node: &mut Node<'_, '_>, bytes: &Tensor, indices: &Tensor| {
        let bytes = node.graph.gather(bytes, indices, along)?;
        let mut shape = bytes.shape().to_vec();
        shape.last_mut().into_iter().for_each(|size| *size = &*size * per_byte);
        node.graph.unpack(&bytes, bits as usize).and_then(|values| node.graph.reshape(&values, &shape))
    };
    let (values, scales) = (unpacked(node, &table, &rows)?, node.graph.gather(&scales, &blocks, along)?);
    let zeros = match node.optional(3)? {
        Some(zeros) => {
            ensure!(zeros.dtype() == table.dtype(), InvalidModel, "its zero points cannot be {}", zeros.dtype());
            shape[rank - 1] = shape[rank - 1].ceil_div(per_byte);
            node.graph.require_shape("zero_points", &zeros, &shape)?;
            let zeros = unpacked(node, &zeros, &blocks)?;
            scales.shape().last().map_or(zeros.clone(), |count| zeros.narrow(zeros.rank() - 1, &Dim::ZERO, count))
        }
        None => node.graph.scalar(table.dtype(), usual_zero)?,
    };

    let is_inside = (along + 1..rank).fold(is_inside, |flags, _| flags.insert_axis(flags.rank()));
    let (dtype, moved_axis) = (scales.dtype(), if axis > along { axis + indices.rank() - 1 } else { axis });
    let dequantize = |node: &mut Node<'_, '_>, operands: [Tensor; 3]| {
        let mut is_inside = node.graph.broadcast_to(&is_inside, values.shape())?;
        if operands[0].rank() > values.rank() {
            is_inside = is_inside.narrow(moved_axis, &Dim::ZERO, &Dim::ONE).insert_axis(moved_axis);
        }
        let [values, scale, zero] = &operands;
        let result = node.graph.dequantize(Quantized { values, zero }, scale)?;
        node.graph.eval(is_inside.choose(result, 0.0).to(dtype))
    };
    match axis == along {
        true => dequantize(node, [values.clone(), scales, zeros]),
        false => lined_up(node, &values, [scales, zeros], (moved_axis as i64, block), dequantize),
    }
}
