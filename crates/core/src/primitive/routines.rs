//! Rare operations that the other primitives cannot express, and that only the host runs.

use super::{GgufFormat, Reduction};

/// What [`Primitive::Host`](super::Primitive::Host) computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Routine {
    /// Copies the bits of each element to an output of another type of the same size, which is not `bool`.
    Reinterpret,
    /// The determinants `[..]` of `float64` matrices `[.., N, N]`.
    Determinant,
    /// The first `K` terms `[.., K, 2]` of the discrete Fourier transforms of `float32` or `float64` signals
    /// `[.., N, P]`. The last axes hold real parts and then, unless `P` is 1, imaginary ones.
    Fourier,
    /// Greedy non-maximum suppression. The `float32` inputs are boxes `[.., N, 4]` as two opposite corners, scores
    /// `[.., N]`, and a vector of the score that a box must exceed and the overlap (intersection over union) that it
    /// may have with a better one. The `int64` output `[.., K]` lists the boxes kept, best first, and then -1.
    SuppressOverlaps,
    /// The recurrence of linear attention. The `float32` inputs are queries `[.., T, G, D]`, keys `[.., T, D]`, values
    /// `[.., T, E]`, a state `[.., D, E]`, decays `[.., T, D]` and optional rates `[.., T]`. At each of the `T` steps the
    /// state's rows are scaled by the decays, and it gains the outer product of the key and the value; given rates,
    /// `rate * (value - key * state)` stands for the value. The outputs are each query times its step's state,
    /// `[.., T, G, E]`, and the last state `[.., D, E]`.
    ///
    /// Older programs have one output `[.., T * G + D, E]` instead, with the rows of the former and then those of the
    /// latter.
    LinearAttention,
    /// The `float32` values `[.., V]` of quantisation blocks `[.., B]` of `uint8`.
    Dequantize(GgufFormat),
    /// An ensemble of decision trees. The inputs are `float32` or `float64` features `[N, F]`, which are adjacent in a row,
    /// scores `[N, W]` of that type, and [three dense tables](super::TreeTables). The output is those scores, combined in
    /// the order of the trees with the weights of the leaves that each row reaches: by `Sum`, or by a `Min` or `Max` that
    /// passes over NaN. A table that points outside another, or outside a row, is an error.
    Trees(Reduction),
    /// The `float32` probabilities `[N, K]` of two or more classes, from those `[N, K * (K - 1) / 2]` that the first class
    /// of each pair has against the second. The pairs are in lexicographic order.
    CouplePairs,
}
