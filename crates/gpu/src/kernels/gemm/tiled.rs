//! The GEMM that shares tiles through local memory, and the choice of its tile and of how K is split.

use tenstow_core::{DType, Result};

use super::finish::{calls, per_column};
use super::product::Product;
use super::weights::{value_bits, weights};
use crate::kernels::call::KernelCall;
use crate::kernels::expressions::{bits, compute_type};
use crate::kernels::geometry::geometry;
use crate::kernels::target::Target;

/// The part of the result that a work-group makes, and that each of its work-items keeps in registers.
#[derive(Clone, Copy)]
struct Tile {
    rows: usize,
    columns: usize,
    item_rows: usize,
    item_columns: usize,
    /// The words of K in one step. A word is a float, or four bytes of an integer product.
    depth: usize,
    /// The percentage of a compute unit's multiply-adds that the tile reaches when the unit is full.
    efficiency: usize,
}

const MOBILE: Tile = Tile { rows: 32, columns: 32, item_rows: 4, item_columns: 4, depth: 16, efficiency: 40 };
/// For a device with less than 8 KiB of local memory.
const CRAMPED: Tile = Tile { rows: 16, columns: 16, item_rows: 2, item_columns: 2, ..MOBILE };
const DISCRETE: [Tile; 4] = [
    Tile { rows: 128, columns: 64, item_rows: 8, item_columns: 8, depth: 16, efficiency: 70 },
    Tile { rows: 64, columns: 64, item_rows: 8, item_columns: 4, depth: 32, efficiency: 62 },
    Tile { rows: 128, columns: 32, item_rows: 8, item_columns: 4, depth: 16, efficiency: 52 },
    Tile { rows: 32, columns: 32, item_rows: 4, item_columns: 4, depth: 32, efficiency: 42 },
];

/// For weights of fewer than 8 bits, of which a step loads less than a sector from each column, and which each row of
/// tiles decodes again. The first is for few rows.
const TALL: [Tile; 4] = [DISCRETE[3], Tile { rows: 64, efficiency: 44, ..DISCRETE[3] }, DISCRETE[2], DISCRETE[0]];

/// The most bytes of scratch that split K may take.
const MOST_SCRATCH: usize = 4 << 20;

impl Tile {
    fn work_group_size(self) -> usize {
        self.rows / self.item_rows * (self.columns / self.item_columns)
    }

    fn count(self, product: &Product<'_>) -> usize {
        product.batch * product.rows.div_ceil(self.rows) * product.columns.div_ceil(self.columns)
    }

    /// Roughly the cycles that the product takes with K, which has `steps`, in `splits` parts.
    fn cycles(self, target: Target, product: &Product<'_>, steps: usize, splits: usize) -> usize {
        /// A compute unit's multiply-adds in a cycle, and the work-items that it needs to come near that.
        const LANES: usize = 128;
        const FULL: usize = 256;
        const SECOND_LAUNCH: usize = 4000;
        let groups = self.count(product) * splits;
        let in_turn = groups.div_ceil(target.units) * self.work_group_size();
        // Starting and finishing a tile costs about as much as this many more words of K.
        let words = steps.div_ceil(splits) * self.depth + 32;
        let busy = (in_turn + FULL / 3).max(FULL) * self.item_rows * self.item_columns * words / LANES;
        // An element of the LHS that is loaded by itself takes a dozen instructions.
        let loading = if product.has_wide_lhs() { 0 } else { busy * 12 * product.per_word() / self.columns };
        let parts = if splits > 1 { SECOND_LAUNCH + groups * self.rows * self.columns / (2 * target.units) } else { 0 };
        (busy * 100 / self.efficiency + loading + parts) * if 2 * groups < target.units { 3 } else { 2 }
    }
}

pub fn tiled(target: Target, product: &Product<'_>) -> Result<Vec<KernelCall>> {
    let (launch, per_word) = (product.launch, product.per_word());
    let deepened = |tile: Tile| match value_bits(product) {
        // A step takes at least 16 bytes from each column.
        ..=8 if target.is_discrete() && !product.is_integer() => Tile { depth: 32, ..tile },
        _ => tile,
    };
    let steps = |tile: Tile| product.k_size.div_ceil(tile.depth * per_word);
    let most_splits = (MOST_SCRATCH / (4 * product.batch * product.rows * product.columns)).clamp(1, 64);
    let tiles = match target.is_discrete() {
        true if value_bits(product) < 8 => &TALL[usize::from(product.rows > TALL[0].rows)..],
        // The smallest tile would spend as long on loading such an LHS as on multiplying it.
        true if !product.has_wide_lhs() => &DISCRETE[..3],
        true => &DISCRETE,
        false if target.local_bytes < 8 << 10 => &[CRAMPED],
        false => &[MOBILE],
    };
    let tiles = tiles.iter().copied().map(deepened);
    let choices = tiles.flat_map(|tile| (1..=most_splits.min(steps(tile).max(1))).map(move |splits| (tile, splits)));
    let (tile, splits) = choices
        .min_by_key(|&(tile, splits)| tile.cycles(target, product, steps(tile), splits))
        .expect("there is a tile");

    calls(include_str!("../source/gemm.cl"), product, splits, |mut call| {
        let Tile { rows, columns, item_rows, item_columns, depth, .. } = tile;
        call.defines(["ROWS", "COLUMNS", "ITEM_ROWS", "ITEM_COLUMNS"], [rows, columns, item_rows, item_columns]);
        call.define("DEPTH", depth);
        call.int("split_size", steps(tile).div_ceil(splits) * depth * per_word);
        weights(&mut call, product)?;
        call.define("RHS_RUNS_DOWN", u8::from(product.has_contiguous_columns()));

        let (dtype, last) = (launch.inputs[0].dtype, product.lhs.rank() - 1);
        call.buffer("lhs", 0, compute_type(bits(dtype)), false);
        call.int("lhs_step", product.lhs.strides[last]);
        call.define("LHS_RUNS_ACROSS", u8::from(product.lhs.strides[last] == 1 || product.lhs.strides[last - 1] != 1));
        if let Some(window) = product.window {
            call.define("IS_CONV", "");
            call.divisor("channels", product.lhs.shape[last]);
            geometry(&mut call, window, launch);
        }
        call.wide("lhs", 0, product.has_wide_lhs());
        if product.is_integer() {
            let position = product.epilogue.next_input();
            call.define("IS_INTEGER", "");
            call.define("LHS_FLIP", if dtype == DType::U8 { "0x80808080u" } else { "0u" });
            call.buffer("lhs_zero", position, "u8", false);
            call.int("lhs_zero_offset", launch.inputs[position].layout.offset);
            per_column(&mut call, "rhs_zero", position + 1, product)?;
        }
        call.include(include_str!("../source/gemm_tiles.cl"));
        Ok(call.tiles(tile.count(product) * splits, tile.work_group_size()))
    })
}
