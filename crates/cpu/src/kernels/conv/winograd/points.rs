//! Toom-Cook's three transforms along one axis, over `N` points: zero, pairs of opposite numbers, and infinity.
//!
//! Positions in a transformed array are in that order. With `Q(y)` as the product of `y - a * a` over the pairs, the
//! data is multiplied by the coefficients of `x * Q(x * x)` with one root left out, and the weights are a polynomial's
//! values, divided by that product's slope.

use fearless_simd::prelude::*;

use crate::simd::lanes::splat;

const MAX_PAIRS: usize = 3;
/// The most taps of a filter.
pub const MAX_TAPS: usize = 5;
/// The most outputs of a tile along one axis.
pub const MAX_OUTPUTS: usize = 6;

pub struct Points<const N: usize>;

#[allow(clippy::needless_range_loop)]
impl<const N: usize> Points<N> {
    const PAIRS: usize = N.saturating_sub(2) / 2;
    /// The positive point of each pair. They are near 1 and near each other's reciprocals, for the least rounding
    /// error.
    const ROOTS: [f32; MAX_PAIRS] = if N == 6 { [0.625, 1.5, 0.0] } else { [0.5, 1.0, 2.0] };
    /// The coefficients of `Q`, lowest first: at each pair's position without that pair's root, and in the last
    /// position whole.
    const PRODUCTS: [[f32; MAX_PAIRS + 1]; MAX_PAIRS + 1] = {
        let (mut products, mut index) = ([[1.0, 0.0, 0.0, 0.0]; MAX_PAIRS + 1], 0);
        while index < (MAX_PAIRS + 1) * Self::PAIRS {
            let (skipped, pair) = (index / Self::PAIRS, index % Self::PAIRS);
            let ([a, b, c, d], root) = (products[skipped], Self::ROOTS[pair] * Self::ROOTS[pair]);
            if pair != skipped {
                products[skipped] = [-a * root, a - b * root, b - c * root, c - d * root];
            }
            index += 1;
        }
        products
    };

    /// Transforms the inputs of a tile.
    #[inline(always)]
    pub fn of_data<S: Simd>(data: [S::f32s; N]) -> [S::f32s; N] {
        let mut result = data;
        if N > 1 {
            result[0] = Self::every_other::<S>(&data, 0, MAX_PAIRS);
            result[N - 1] = Self::every_other::<S>(&data, 1, MAX_PAIRS);
        }
        for pair in 0..Self::PAIRS {
            let (odd, even) = (Self::every_other::<S>(&data, 1, pair), Self::every_other::<S>(&data, 2, pair));
            result[1 + 2 * pair] = odd.mul_add(Self::ROOTS[pair], even);
            result[2 + 2 * pair] = odd.mul_add(-Self::ROOTS[pair], even);
        }
        result
    }

    /// Sums every other element from `first` on, weighted by one of [`Points::PRODUCTS`].
    #[inline(always)]
    fn every_other<S: Simd>(data: &[S::f32s; N], first: usize, product: usize) -> S::f32s {
        let degree = Self::PAIRS - usize::from(product < MAX_PAIRS);
        let mut sum = data[first + 2 * degree];
        for power in 0..degree {
            sum = data[first + 2 * power].mul_add(Self::PRODUCTS[product][power], sum);
        }
        sum
    }

    /// What tap `tap` of `taps` adds to the transformed weight at `point`.
    #[inline(always)]
    pub fn weight(point: usize, tap: usize, taps: usize) -> f32 {
        if point == N - 1 {
            return f32::from(tap == taps - 1);
        } else if point == 0 {
            return f32::from(tap == 0) / Self::PRODUCTS[MAX_PAIRS][0];
        }
        let pair = (point - 1) / 2;
        let root = if point % 2 == 1 { Self::ROOTS[pair] } else { -Self::ROOTS[pair] };
        let others = Self::PRODUCTS[pair].iter().rev().fold(0.0, |sum, coefficient| sum * root * root + coefficient);
        (0..tap).fold(1.0, |power, _| power * root) / (2.0 * root * root * others)
    }

    /// Transforms the taps of a filter.
    #[inline(always)]
    pub fn of_weights<S: Simd, const TAPS: usize>(taps: [S::f32s; TAPS]) -> [S::f32s; N] {
        let mut result = [taps[TAPS - 1]; N];
        result[0] = taps[0] * Self::weight(0, 0, TAPS);
        for point in (0..Self::PAIRS).map(|pair| 1 + 2 * pair) {
            let mut halves = [taps[0] * Self::weight(point, 0, TAPS), taps[1] * Self::weight(point, 1, TAPS)];
            for tap in 2..TAPS {
                halves[tap % 2] = taps[tap].mul_add(Self::weight(point, tap, TAPS), halves[tap % 2]);
            }
            (result[point], result[point + 1]) = (halves[0] + halves[1], halves[0] - halves[1]);
        }
        result
    }

    /// Transforms the products at the points back. The first `outputs` results are the tile's outputs.
    #[inline(always)]
    pub fn to_outputs<S: Simd>(simd: S, products: [S::f32s; N], outputs: usize) -> [S::f32s; MAX_OUTPUTS] {
        let mut result = [splat(simd, -0.0); MAX_OUTPUTS];
        result[outputs - 1] = products[N - 1];
        if N > 1 {
            result[0] = products[0];
        }
        for pair in 0..Self::PAIRS {
            let (plus, minus) = (products[1 + 2 * pair], products[2 + 2 * pair]);
            let (halves, mut power) = ([plus + minus, plus - minus], 1.0);
            for output in 0..outputs {
                result[output] = halves[output % 2].mul_add(power, result[output]);
                power *= Self::ROOTS[pair];
            }
        }
        result
    }
}
