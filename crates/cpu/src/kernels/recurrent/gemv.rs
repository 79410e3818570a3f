//! The product of one hidden state and one panel. Unlike other weights, these are read again at the next step, so they
//! come from a cache, where prefetching and a call for each panel would only slow them down.

use fearless_simd::prelude::*;

use crate::cells::{Floats, load, store};
use crate::simd::lanes::splat;
use crate::simd::{Native, inlined};

/// Sets `sums`, which is whole vectors, to `row` times the first columns of `panel`, whose rows are `width` long.
#[inline(always)]
pub fn multiply<S: Native>(simd: S, row: Floats<'_>, panel: Floats<'_>, width: usize, sums: Floats<'_>) {
    macro_rules! by_vectors {
        ($($count:literal)*) => {
            match width / S::f32s::LEN {
                $($count if $count <= S::MAX_VECTORS => multiply_on::<S, $count>(simd, row, panel, sums),)*
                _ => unreachable!("a panel has 1 to 4, 6 or 8 vectors"),
            }
        };
    }
    by_vectors!(1 2 3 4 6 8)
}

/// Reads the two halves of the rows side by side, two rows of each at a time, so that no sum waits for itself.
#[inline(always)]
fn multiply_on<S: Native, const V: usize>(simd: S, row: Floats<'_>, panel: Floats<'_>, out: Floats<'_>) {
    let (lanes, width, half) = (S::f32s::LEN, V * S::f32s::LEN, row.len() / 4 * 2);
    // As many rows of sums as stay in registers.
    let kept = if V > S::PANEL_VECTORS { S::MAX_VECTORS / V } else { 4 };
    let mut sums = [[splat(simd, 0.0); V]; 4];
    let mut add = inlined!(|to: usize, scalar: f32, weights: Floats<'_>| {
        for (vector, sum) in sums[to % kept].iter_mut().enumerate() {
            *sum = splat(simd, scalar).mul_add(load(simd, &weights[vector * lanes..]), *sum);
        }
    });
    let pairs = inlined!(|first: usize| {
        row[first..][..half].chunks_exact(2).zip(panel[first * width..][..half * width].chunks_exact(2 * width))
    });
    for ((early, early_weights), (late, late_weights)) in pairs(0).zip(pairs(half)) {
        for index in 0..2 {
            add(index, early[index].get(), &early_weights[index * width..]);
            add(2 + index, late[index].get(), &late_weights[index * width..]);
        }
    }
    for (scalar, weights) in row[2 * half..].iter().zip(panel[2 * half * width..].chunks_exact(width)) {
        add(0, scalar.get(), weights);
    }
    for (vector, &first) in sums[0].iter().enumerate() {
        if let Some(to) = out.get(vector * lanes..(vector + 1) * lanes) {
            store::<S>((first + sums[1][vector]) + (sums[2][vector] + sums[3][vector]), to);
        }
    }
}
