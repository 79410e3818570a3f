//! The taps of a blend, and the weighted sums of whole rows that they call for.

use std::cell::Cell;

use bytemuck::Pod;
use fearless_simd::prelude::*;
use tenstow_core::primitive::BlendAxis;

use crate::cells::{ByteCells, Floats, load, store};
use crate::context::Context;
use crate::simd::Native;
use crate::simd::lanes::{max_or_nan, splat};

/// A type that a table may have.
pub trait Element: Pod + Into<f32> {
    fn load<S: Native>(simd: S, from: &[Cell<Self>]) -> S::f32s;
}

impl Element for f32 {
    #[inline(always)]
    fn load<S: Native>(simd: S, from: Floats<'_>) -> S::f32s {
        load(simd, from)
    }
}

impl Element for u8 {
    #[inline(always)]
    fn load<S: Native>(simd: S, from: &[Cell<Self>]) -> S::f32s {
        simd.load_bytes(from).to_float()
    }
}

/// A tap that lies inside the table: how far along its axis it is, in elements, and its weight.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, packed(4))]
pub struct Term {
    pub at: usize,
    pub weight: f32,
}

pub type Terms<'a> = &'a [Cell<Term>];

impl Term {
    /// The one term of an axis that is not blended.
    pub const WHOLE: Self = Self { at: 0, weight: 1.0 };

    /// Room for the terms of each of two axes, and the scratch that is left.
    pub fn rooms(scratch: ByteCells<'_>, taps: [usize; 2]) -> ([Terms<'_>; 2], ByteCells<'_>) {
        let [outer, inner] = taps.map(|taps| taps * size_of::<Self>());
        let [outer, inner, rest] = scratch.split([outer, inner, scratch.len() - outer - inner]);
        ([outer.of(), inner.of()], rest)
    }
}

/// The indices and weights along one axis.
#[derive(Clone, Copy)]
pub struct Taps<'a> {
    pub axis: BlendAxis,
    indices: &'a [Cell<i32>],
    weights: Floats<'a>,
}

impl<'a> Taps<'a> {
    #[inline(always)]
    pub fn new(context: &Context<'a>, axis: BlendAxis) -> Self {
        Self { axis, indices: context.inputs[axis.input].of(), weights: context.floats(axis.input + 1) }
    }

    /// One tap of the result whose indices and weights start at `starts`, unless it lies outside the table.
    #[inline(always)]
    pub fn get(&self, starts: [usize; 2], tap: usize) -> Option<Term> {
        let BlendAxis { size, stride, steps, .. } = self.axis;
        let index = self.indices[starts[0] + tap * steps[0]].get() as usize;
        (index < size).then(|| Term { at: index * stride, weight: self.weights[starts[1] + tap * steps[1]].get() })
    }

    /// Lists the terms of one result in `room`.
    #[inline(always)]
    pub fn list<'r>(&self, starts: [usize; 2], room: Terms<'r>) -> Terms<'r> {
        let mut count = 0;
        for tap in 0..self.axis.taps {
            if let Some(term) = self.get(starts, tap) {
                room[count].set(term);
                count += 1;
            }
        }
        &room[..count]
    }
}

/// Sets `to`, which is at least a vector long, to the sum or the `LARGEST` of the weighted rows that each pair of terms
/// addresses.
#[inline(always)]
pub fn blend_rows<S: Native, T: Element, const LARGEST: bool>(
    simd: S,
    table: &[Cell<T>],
    terms: [Terms<'_>; 2],
    to: Floats<'_>,
) {
    let (lanes, mut column) = (S::f32s::LEN, 0);
    while column + 4 * lanes <= to.len() {
        blend_vectors::<S, T, LARGEST, 4>(simd, table, column, terms, to);
        column += 4 * lanes;
    }
    while column < to.len() {
        // The last vector overlaps the one before it.
        blend_vectors::<S, T, LARGEST, 1>(simd, table, column.min(to.len() - lanes), terms, to);
        column += lanes;
    }
}

#[inline(always)]
fn blend_vectors<S: Native, T: Element, const LARGEST: bool, const V: usize>(
    simd: S,
    table: &[Cell<T>],
    column: usize,
    [outer, inner]: [Terms<'_>; 2],
    to: Floats<'_>,
) {
    let lanes = S::f32s::LEN;
    let mut totals = [splat(simd, if LARGEST { f32::NEG_INFINITY } else { 0.0 }); V];
    for outer in outer.iter().map(Cell::get) {
        for inner in inner.iter().map(Cell::get) {
            let (row, weight) = (&table[outer.at + inner.at + column..][..V * lanes], outer.weight * inner.weight);
            for (index, total) in totals.iter_mut().enumerate() {
                let values = T::load(simd, &row[index * lanes..]);
                *total =
                    if LARGEST { max_or_nan::<S>(values * weight, *total) } else { values.mul_add(weight, *total) };
            }
        }
    }
    let to = &to[column..][..V * lanes];
    for (index, &total) in totals.iter().enumerate() {
        store::<S>(total, &to[index * lanes..]);
    }
}
