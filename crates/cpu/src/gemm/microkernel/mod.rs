//! The GEMM microkernels: some rows of the LHS times one panel, a tile of registers at a time.
//!
//! Each is a type that describes one call and implements [`Microkernel`], in a file of its own.
//!
//! | Module | LHS | RHS |
//! |---|---|---|
//! | `float` | `f32` | `f32` |
//! | `bf16` | Rounded to `bfloat16` | `bfloat16` |
//! | `int8` | Bytes | Bytes, summed exactly |
//! | `dequant` | `f32` | Block-quantised weights, which become `f32` in registers |
//! | `block_int8` | Quantised to 8 bits by block | Block-quantised weights |
//!
//! Their loops are written once for every instruction set, over `tile_isa` and `vector_ops`.

#[cfg(target_arch = "x86_64")]
mod avx512f;
mod bf16;
mod block_int8;
mod dequant;
mod float;
mod int8;
mod operands;
mod tile_isa;
mod vector_ops;

use tenstow_core::Packing;

pub use self::bf16::Bf16Microkernel;
pub use self::block_int8::{BlockInt8Microkernel, QuantizedRows};
pub use self::dequant::DequantMicrokernel;
pub use self::float::{FloatMicrokernel, TILE_ROWS};
pub use self::int8::{ByteResidual, ColumnTerms, Int8Microkernel, Int8Output, Int8Panel, MAX_FLIPPED_COLUMNS, QUAD};
pub use self::operands::QuantizedPanel;
pub use self::tile_isa::ByteProducts;
use self::tile_isa::{Registers, TileIsa, on_tile_isa};
use self::vector_ops::VectorOps;
use crate::simd::Isa;
use crate::view::Grid;

/// The largest block of the output that a microkernel keeps in registers.
#[derive(Clone, Copy)]
pub struct Tile {
    /// At most 6.
    pub rows: usize,
    /// At most 4.
    pub vectors: usize,
}

/// A microkernel's tile for each set of registers.
pub struct TileShapes {
    avx512: Tile,
    neon: Tile,
    sixteen: Tile,
}

impl TileShapes {
    const fn of(&self, registers: Registers) -> Tile {
        match registers {
            Registers::Avx512 => self.avx512,
            Registers::Neon => self.neon,
            Registers::Sixteen => self.sixteen,
        }
    }
}

/// One call of a microkernel, whose output is at most one panel wide.
pub trait Microkernel: Sized {
    const TILES: TileShapes;
    /// Whether each lane of its weights holds several rows, as in [`Packing::Panels`].
    const INTERLEAVED: bool;
    /// Whether it multiplies bytes, and so is compiled once more for each extension that does that faster.
    const MULTIPLIES_BYTES: bool;

    /// The shape of the output.
    fn output(&self) -> Grid;

    /// Computes `count` tiles of `R` rows by `V` vectors, from row `first` on. It must be `#[inline(always)]`.
    fn tiles<I: TileIsa, const R: usize, const V: usize>(&self, isa: I, first: usize, count: usize);

    fn tile(isa: Isa) -> Tile {
        on_tile_isa!(isa, |isa| Self::TILES.of(isa.registers()))
    }

    /// The arrangement of weights that have `columns` columns.
    fn packing(isa: Isa, columns: usize, batch_axes: usize) -> Packing {
        let width = (Self::tile(isa).vectors * isa.tile_lanes()).min(columns.next_multiple_of(isa.tile_lanes()));
        Packing::Panels { width, batch_axes, interleaved: Self::INTERLEAVED }
    }

    /// Computes the whole output.
    fn run(&self, isa: Isa) {
        on_tile_isa!(isa, |isa| if Self::MULTIPLIES_BYTES { cover(self, isa) } else { cover(self, isa.vectors()) })
    }
}

/// Cuts the output into tiles, and runs the code for the shape of each.
fn cover<M: Microkernel, I: TileIsa>(microkernel: &M, isa: I) {
    let (Grid { rows, columns, .. }, most) = (microkernel.output(), const { M::TILES.of(I::REGISTERS).rows });
    let (whole, rest) = (rows / most, rows % most);
    // A short tile waits on its own sums, so it shares the rows of the tile before it.
    let runs = if whole > 0 && (1..=most / 2).contains(&rest) {
        [(most, whole - 1), ((most + rest).div_ceil(2), 1), ((most + rest) / 2, 1)]
    } else {
        [(most, whole), (rest, 1), (0, 0)]
    };
    let (vectors, mut first) = (columns.div_ceil(I::Vectors::LANES), 0);
    for (height, count) in runs.into_iter().filter(|&(height, count)| height * count > 0) {
        macro_rules! by_shape {
            ($($rows:literal)*; $vectors:tt) => {
                match height {
                    $($rows => by_shape!(@vectors $rows $vectors),)*
                    _ => unreachable!("a tile has 1 to 6 rows"),
                }
            };
            (@vectors $rows:literal [$($vectors:literal)*]) => {
                match vectors {
                    $($vectors => run_shape::<M, I, $rows, $vectors>(microkernel, isa, first, count),)*
                    _ => unreachable!("a tile has 1 to 4 vectors"),
                }
            };
        }
        by_shape!(1 2 3 4 5 6; [1 2 3 4]);
        first += height * count;
    }
}

/// Runs tiles of one shape. No code is made for a shape that exceeds the microkernel's tile.
#[inline(always)]
fn run_shape<M: Microkernel, I: TileIsa, const R: usize, const V: usize>(
    microkernel: &M,
    isa: I,
    first: usize,
    count: usize,
) {
    if const { R <= M::TILES.of(I::REGISTERS).rows && V <= M::TILES.of(I::REGISTERS).vectors } {
        // Through `inlined!` the closure would be called by a shim, which does not share the instruction set.
        isa.run(
            #[inline(always)]
            || microkernel.tiles::<I, R, V>(isa, first, count),
        );
    } else {
        unreachable!("the output is at most one panel wide");
    }
}
