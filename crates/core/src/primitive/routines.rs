//! Rare operations that the other primitives cannot express, and that only the host runs.

use super::GgufFormat;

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
}
