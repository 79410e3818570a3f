//! Blends along an axis whose rows are too short, or too scattered, for vectors. A few columns share each tap.

use std::array::from_fn;
use std::cell::Cell;

use super::taps::Taps;
use crate::cells::Floats;
use crate::view::Matrix;

/// The most columns that are blended together.
pub const TOGETHER: usize = 4;

/// Blends the rows of `table`, whose columns are `step` apart, into those of `to`. The taps of the first row of `to`
/// start at `starts`, and those of each other `advance` further on.
pub fn blend_columns(
    taps: Taps<'_>,
    starts: [usize; 2],
    advance: [usize; 2],
    table: Floats<'_>,
    step: usize,
    to: Matrix<'_>,
) {
    for first in (0..to.grid.columns).step_by(TOGETHER) {
        let table = table.get(first * step..).unwrap_or_default();
        let to = to.block(0..to.grid.rows, first..to.grid.columns.min(first + TOGETHER));
        match to.grid.columns {
            1 => blend_some::<1>(taps, [starts, advance], table, step, to),
            2 => blend_some::<2>(taps, [starts, advance], table, step, to),
            3 => blend_some::<3>(taps, [starts, advance], table, step, to),
            _ => blend_some::<TOGETHER>(taps, [starts, advance], table, step, to),
        }
    }
}

fn blend_some<const N: usize>(
    taps: Taps<'_>,
    [starts, advance]: [[usize; 2]; 2],
    table: Floats<'_>,
    step: usize,
    to: Matrix<'_>,
) {
    // Slices of one length share their bounds checks.
    fn columns<const N: usize>(cells: Floats<'_>, step: usize) -> [&[Cell<f32>]; N] {
        let len = cells.len().saturating_sub((N - 1) * step);
        from_fn(|column| &cells[cells.len().min(column * step)..][..len])
    }
    let (from, out) = (columns::<N>(table, step), columns::<N>(&to.cells[to.offset..], to.grid.column_stride as usize));
    macro_rules! with_taps {
        ($count:expr) => {
            for row in 0..to.grid.rows {
                let (mut sums, starts) = ([0.0; N], [0, 1].map(|view| starts[view] + row * advance[view]));
                for tap in 0..$count {
                    if let Some(term) = taps.get(starts, tap) {
                        sums = from_fn(|column| sums[column] + term.weight * from[column][term.at].get());
                    }
                }
                (0..N).for_each(|column| out[column][row * to.grid.row_stride as usize].set(sums[column]));
            }
        };
    }
    match taps.axis.taps {
        1 => with_taps!(1),
        2 => with_taps!(2),
        4 => with_taps!(4),
        count => with_taps!(count),
    }
}
