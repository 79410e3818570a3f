//! The kernel for a few rows, whose time goes into reading the weights once.

use tenstow_core::Result;

use super::finish::calls;
use super::product::Product;
use super::weights::{value_bits, weights};
use crate::kernels::call::{KernelCall, has_aligned_rows};
use crate::kernels::target::Target;

/// The most rows for which a GEMM's tiles would be mostly empty.
pub const MOST_GEMV_ROWS: usize = 8;

/// The most quads of activations that a work-group keeps in local memory.
const STAGED_QUADS: usize = 1280;
/// The most local memory through which the mobile family's teams add up their sums.
const MOBILE_SHARE_BYTES: usize = 1152;

pub fn gemv(target: Target, product: &Product<'_>) -> Result<Vec<KernelCall>> {
    // A piece is what one wide load takes from a column.
    let values = 128 / value_bits(product);
    let (pieces, quads) = (product.k_size.div_ceil(values), (values / 4) | 1);
    let staged = match target.is_discrete() {
        true => STAGED_QUADS,
        false => (target.local_bytes.clamp(4 << 10, 8 << 10) - MOBILE_SHARE_BYTES) / 16,
    };
    let most_rows = if target.is_discrete() { 4 } else { 2 };
    let rows = if product.rows > 1 && 8 * most_rows * quads <= staged { most_rows } else { 1 };
    let products = product.batch * product.rows.div_ceil(rows);
    let count =
        |size: usize, team: usize, item_columns: usize| products * product.columns.div_ceil(size / team * item_columns);

    // The more columns a work-group takes, the more of them share each load of the activations.
    let is_full = |groups: usize| groups >= 4 * target.units;
    let team = match pieces {
        ..=8 => 8,
        ..=48 if is_full(count(128, 8, 2)) => 8,
        _ => [32, 16].into_iter().find(|team| team * rows * quads <= staged).unwrap_or(8),
    };
    let size = if target.is_discrete() && is_full(count(128, team, 2)) { 128 } else { 64 };
    let item_columns = if target.is_discrete() && rows == 1 && is_full(count(size, team, 4)) { 4 } else { 2 };
    let groups = count(size, team, item_columns);
    let splits = (target.units / groups).min(pieces / (4 * team)).max(1);

    calls(include_str!("../source/gemv.cl"), product, splits, |mut call| {
        call.defines(["ROWS", "TEAM", "ITEM_COLUMNS"], [rows, team, item_columns]);
        // Less local memory lets more work-groups run at once.
        let most = staged / (rows * quads) / team * team;
        call.define("STAGE", if pieces <= most / 4 { (most / 4).next_multiple_of(team) } else { most });
        // Left to itself, NVRTC spills a few registers so that yet more work-groups fit.
        call.resident_items(if rows == 1 { 512 } else { 256 });
        call.int("split_size", pieces.div_ceil(splits));
        call.buffer("lhs", 0, "float", false);
        call.int("lhs_step", product.lhs.strides[product.lhs.rank() - 1]);
        call.wide("lhs", 0, has_aligned_rows(&product.lhs, 4));
        weights(&mut call, product)?;
        Ok(call.tiles(groups * splits, size))
    })
}
