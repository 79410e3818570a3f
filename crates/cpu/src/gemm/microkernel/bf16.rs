//! The microkernel for `bfloat16`, which is that for `f32` with a *pair* of neighbours along K in place of each factor.

use super::tile_isa::on_bf16_isa;
use super::{FloatMicrokernel, Microkernel, TileIsa, TileShapes, cover};
use crate::cells::as_cells;
use crate::simd::Isa;
use crate::view::{Grid, Matrix};

/// The side of the squares in which an LHS is transposed before it is rounded.
const SQUARE: usize = 32;

/// A call whose LHS and RHS are cells that hold pairs. Its instruction set must [multiply those](Isa::multiplies_bf16).
#[derive(Clone, Copy)]
pub struct Bf16Microkernel<'a>(pub FloatMicrokernel<'a>);

impl Bf16Microkernel<'_> {
    /// Rounds `from` into `to`, which has the same shape. The columns of `to` are adjacent.
    pub fn round(isa: Isa, from: Matrix<'_>, to: Matrix<'_, u16>) {
        let Grid { rows, columns, column_stride, .. } = from.grid;
        if column_stride == 1 {
            return on_bf16_isa!(isa, |isa| isa.run(
                #[inline(always)]
                || for row in 0..rows {
                    isa.round_to_bf16(from.row(row), to.row(row));
                }
            ));
        }
        let mut floats = [0.0; SQUARE * SQUARE];
        let parts = |size: usize| (0..size).step_by(SQUARE).map(move |start| start..size.min(start + SQUARE));
        for (rows, columns) in parts(rows).flat_map(|rows| parts(columns).map(move |columns| (rows.clone(), columns))) {
            let square = Grid::rows(rows.len(), columns.len(), SQUARE).over(as_cells(&mut floats), 0);
            from.block(rows.clone(), columns.clone()).copy_to(isa, square);
            Self::round(isa, square, to.block(rows, columns));
        }
    }
}

impl Microkernel for Bf16Microkernel<'_> {
    const TILES: TileShapes = FloatMicrokernel::TILES;
    const INTERLEAVED: bool = true;
    const MULTIPLIES_BYTES: bool = false;

    fn output(&self) -> Grid {
        self.0.output()
    }

    #[inline(always)]
    fn tiles<I: TileIsa, const R: usize, const V: usize>(&self, isa: I, first: usize, count: usize) {
        self.0.tiles_of::<I, R, V, true>(isa, first, count);
    }

    fn run(&self, isa: Isa) {
        on_bf16_isa!(isa, |isa| cover(self, isa));
    }
}
