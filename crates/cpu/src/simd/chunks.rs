//! Loops of scalar code that the compiler vectorises, for any element types. A result may overwrite an argument.
//!
//! A plain loop would fall back to single elements when it does, so these read a whole chunk before they write it.

#![allow(clippy::needless_range_loop)]

use std::cell::Cell;
use std::sync::atomic::{Ordering, compiler_fence};

use bytemuck::Zeroable;

use super::{Isa, vectorized};

#[inline(always)]
pub fn each<A: Copy, R: Copy + Zeroable>(isa: Isa, from: &[Cell<A>], to: &[Cell<R>], function: impl Fn(A) -> R) {
    each_triple(isa, (from, from, from), to, |x, _, _| function(x));
}

#[inline(always)]
pub fn each_pair<A: Copy, R: Copy + Zeroable>(
    isa: Isa,
    [left, right]: [&[Cell<A>]; 2],
    to: &[Cell<R>],
    function: impl Fn(A, A) -> R,
) {
    each_triple(isa, (left, right, right), to, |a, b, _| function(a, b));
}

/// Three arguments of an elementwise function.
type Triple<'a, A, B, C> = (&'a [Cell<A>], &'a [Cell<B>], &'a [Cell<C>]);

#[inline(always)]
pub fn each_triple<A: Copy, B: Copy, C: Copy, R: Copy + Zeroable>(
    isa: Isa,
    from: Triple<'_, A, B, C>,
    to: &[Cell<R>],
    function: impl Fn(A, B, C) -> R,
) {
    // A chunk fills the widest vector, and is no longer than it must be, since its loops are unrolled.
    if const { size_of::<(A, B, C, R)>() == 4 } {
        in_chunks::<64, _, _, _, _>(isa, from, to, function)
    } else {
        in_chunks::<32, _, _, _, _>(isa, from, to, function)
    }
}

#[inline(always)]
fn in_chunks<const CHUNK: usize, A: Copy, B: Copy, C: Copy, R: Copy + Zeroable>(
    isa: Isa,
    from: Triple<'_, A, B, C>,
    to: &[Cell<R>],
    function: impl Fn(A, B, C) -> R,
) {
    vectorized!(isa, |_simd| {
        // Locals, since any store to a cell could change what lies behind a reference.
        let (to, len) = (to, to.len());
        let (a, b, c) = (&from.0[..len], &from.1[..len], &from.2[..len]);
        let chunks = a.as_chunks::<CHUNK>().0.iter().zip(b.as_chunks::<CHUNK>().0).zip(c.as_chunks::<CHUNK>().0);
        for (((a, b), c), to) in chunks.zip(to.as_chunks::<CHUNK>().0) {
            // The fences keep the compiler from vectorising across chunks, and from making many copies of the last loop.
            compiler_fence(Ordering::SeqCst);
            let mut results = [R::zeroed(); CHUNK];
            for index in 0..CHUNK {
                results[index] = function(a[index].get(), b[index].get(), c[index].get());
            }
            for index in 0..CHUNK {
                to[index].set(results[index]);
            }
        }
        for index in len - len % CHUNK..len {
            compiler_fence(Ordering::SeqCst);
            to[index].set(function(a[index].get(), b[index].get(), c[index].get()));
        }
    })
}
