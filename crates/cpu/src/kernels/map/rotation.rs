//! The program of a rotary embedding, which multiplies each pair of elements by a matrix of 2 × 2. Its rows are short
//! and its operands all strided, so the interpreter would spend most of its time on copying them.

use std::ops::Range;

use fearless_simd::prelude::*;
use tenstow_core::primitive::{Binary, Op, Step};
use tenstow_core::{DType, Layout};

use crate::cells::Floats;
use crate::context::Context;
use crate::simd::lanes::map;
use crate::simd::{inlined, vectorized};
use crate::view::{Matrix, Tiles};

/// `a * p + b * q`, where `p` and `q` vary along an axis of size 2 along which `a` and `b` do not.
pub struct Rotation {
    /// The tiles of the output, `a`, `b`, `p` and `q`, at the start of that axis.
    pub tiles: Tiles,
    /// The inputs that are `a`, `b`, `p` and `q`.
    inputs: [usize; 4],
    /// The strides along that axis of the output, `p` and `q`, unless every pair is adjacent, `a` and `b` too.
    halves: Option<[usize; 3]>,
}

impl Rotation {
    /// Recognises the program. `views` are the output and then the inputs, all of one shape.
    pub fn new(steps: &[Step], views: &[Layout]) -> Option<Self> {
        let input = |step: usize| if let Op::Input(input) = steps[step].op { Some(input) } else { None };
        let factors = |step: usize| {
            if let Op::Binary(Binary::Mul, a, p) = steps[step].op { input(a).zip(input(p)) } else { None }
        };
        let &Step { op: Op::Binary(Binary::Add, left, right), dtype: DType::F32 } = steps.last()? else { return None };
        let (((a, p), (b, q)), rank) = (factors(left).zip(factors(right))?, views[0].rank());
        let operands = [0, a + 1, b + 1, p + 1, q + 1].map(|view| &views[view]);
        let is_pair = |&axis: &usize| operands.map(|view| view.strides[axis] > 0) == [true, false, false, true, true];
        let axis = (0..rank).filter(|&axis| views[0].shape[axis] == 2).rfind(is_pair)?;
        let mut starts = operands.map(|view| view.select_axes((0..rank).filter(|&other| other != axis)));
        let (strides, tiles) =
            ([0, 3, 4].map(|view| operands[view].strides[axis] as usize), Tiles::new(&mut starts, 4096));
        let are_adjacent =
            strides == [1; 3] && starts[2] == Layout { offset: starts[1].offset + 1, ..starts[1].clone() };
        let has_rows = (0..5).all(|view| tiles.get(0).of(view).grid.column_stride == 1 + isize::from(are_adjacent));
        has_rows.then(|| Self { tiles, inputs: [a, b, p, q], halves: (!are_adjacent).then_some(strides) })
    }

    /// Whether pairs that seem adjacent are in one storage, which layouts cannot show.
    pub fn applies(&self, context: &Context<'_>) -> bool {
        self.halves.is_some() || std::ptr::eq(context.floats(self.inputs[0]), context.floats(self.inputs[1]))
    }

    pub fn run(&self, context: &Context<'_>, tiles: Range<usize>) {
        for tile in tiles.map(|index| self.tiles.get(index)) {
            let out = tile.of(0).within(context.output()).of();
            let inputs = [0, 1, 2, 3].map(|at| tile.of(at + 1).within(context.inputs[self.inputs[at]]).of());
            match self.halves {
                Some(strides) => vectorized!(context.isa, |simd| rotate_halves(simd, inputs, out, strides)),
                None => vectorized!(context.isa, |simd| rotate_neighbours(simd, inputs, out)),
            }
        }
    }
}

#[inline(always)]
fn rotate_halves<S: Simd>(simd: S, [a, b, p, q]: [Matrix<'_>; 4], out: Matrix<'_>, strides: [usize; 3]) {
    let pairs = out.grid.columns;
    for row in 0..out.grid.rows {
        let (a, b) = (&a.row(row)[..pairs], &b.row(row)[..pairs]);
        for half in 0..2 {
            let to = &out.cells[out.position(row, 0) + half * strides[0]..][..pairs];
            let p = &p.cells[p.position(row, 0) + half * strides[1]..][..pairs];
            let q = &q.cells[q.position(row, 0) + half * strides[2]..][..pairs];
            map(simd, [a, b, p, q], to, inlined!(|[a, b, p, q]: [S::f32s; 4]| a * p + b * q));
        }
    }
}

#[inline(always)]
fn rotate_neighbours<S: Simd>(simd: S, [a, _, p, q]: [Matrix<'_>; 4], out: Matrix<'_>) {
    let rotate = inlined!(|[pairs, p, q]: [S::f32s; 3]| {
        let (a, b) = pairs.deinterleave(pairs);
        a.zip_low(a) * p + b.zip_low(b) * q
    });
    for row in 0..out.grid.rows {
        map(simd, [whole_row(a, row), whole_row(p, row), whole_row(q, row)], whole_row(out, row), rotate);
    }
}

/// Both elements of each pair in a row of first elements.
#[inline(always)]
fn whole_row(firsts: Matrix<'_>, row: usize) -> Floats<'_> {
    &firsts.cells[firsts.position(row, 0)..][..2 * firsts.grid.columns]
}
