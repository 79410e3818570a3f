//! Fourier transforms, windows and mel filters.

use std::f64::consts::TAU;

use tenstow_compiler::{Arithmetic, Formula, Tensor};
use tenstow_core::primitive::{Binary, Unary};
use tenstow_core::{DType, Result, bail, ensure};
use tenstow_ir::dim::Dim;

use super::padding::to_size;
use crate::lower::dynamic_axes::along_axis;
use crate::lower::node::Node;
use crate::lower::operator::{Operator, one};

pub(super) const OPERATORS: &[Operator] = &[
    one("BlackmanWindow", |node| window(node, &[0.42, -0.5, 0.08])).since(17),
    one("DFT", fourier).since(17).on_host().limits("Up to 2^26 samples in a signal"),
    one("HammingWindow", hamming_window).since(17),
    one("HannWindow", |node| window(node, &[0.5, -0.5])).since(17),
    one("MelWeightMatrix", mel_filters).since(17),
    one("STFT", short_time_fourier).since(17).on_host(),
];

fn hamming_window(node: &mut Node<'_, '_>) -> Result<Tensor> {
    match node.opset {
        ..29 => window(node, &[25.0 / 46.0, -21.0 / 46.0]),
        _ => window(node, &[node.float("alpha", 0.54), -node.float("beta", 0.46)]),
    }
}

/// Makes a cosine-sum window, with one of `weights` for each harmonic.
fn window(node: &mut Node<'_, '_>, weights: &[f64]) -> Result<Tensor> {
    let size = node.dim(0)?;
    node.graph.require_at_least(&size, &Dim::ZERO, "its size is {}, which is less than {}")?;
    let period = &size - i64::from(node.int("periodic", 1) == 0);
    let angles = node.graph.iota(&size)?.to(DType::F64) * TAU / period;
    let terms =
        weights.iter().zip(0..).skip(1).map(|(&weight, harmonic)| (&angles * harmonic).apply(Unary::Cos) * weight);
    let sum = terms.fold(Formula::from(weights[0]), |sum, term| sum + term);
    node.graph.eval(sum.to(node.dtype("output_datatype", DType::F32)?))
}

fn mel_filters(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let (bands, length) = (node.dim(0)?, node.dim(1)?);
    node.graph.require_at_least(&bands.at_most(&length), &Dim::ZERO, "a size is {}, which is less than {}")?;
    let [rate, low, high] = [2, 3, 4].map(|input| node.scalar(input).map(|scalar| scalar.to(DType::F64)));
    // The mel scale's constant factor cancels.
    let [low, high] = [low?, high?].map(|hertz| (hertz / 700).apply(Unary::Log1p));
    let mels = node.graph.iota(&(&bands + 2))?.to(DType::F64) * ((high - &low) / (&bands + 2)) + low;
    let edges = node.graph.eval((mels.apply(Unary::Expm1) * 700 * (&length + 1) / rate?).apply(Unary::Floor))?;
    // The edges are whole numbers, so single precision rounds the slopes as well as double does.
    let dtype = node.dtype("output_datatype", DType::F32)?;
    let edges = node.graph.cast(&edges, if dtype == DType::F64 { dtype } else { DType::F32 })?;
    let [left, centre, right] = [0, 1, 2].map(|start| edges.narrow(0, &Dim::of(start), &bands));
    let bins = node.graph.iota(&(length.floor_div(&Dim::of(2)) + 1))?.insert_axis(1).to(edges.dtype());
    let slopes = bins.below(&centre).choose((&bins - &left) / (&centre - &left), (&right - &bins) / (&right - &centre));
    let filters = bins.equals(&centre).choose(1, slopes.at_least(0));
    node.graph.eval(filters.to(dtype))
}

/// Requires a last axis that holds real numbers, or real and imaginary parts.
fn require_parts(x: &Tensor) -> Result<()> {
    let is_valid =
        x.rank() >= 2 && x.dtype().is_float() && matches!(x.shape()[x.rank() - 1].fixed(), Some(1 | 2) | None);
    ensure!(is_valid, InvalidModel, "its input must be floats of rank 2 or more, with a last axis of size 1 or 2");
    Ok(())
}

/// The number of frequency bins in the one-sided spectrum of a signal of `length`.
fn one_side(length: &Dim) -> Dim {
    (length.floor_div(&Dim::of(2)) + 1).at_most(length)
}

fn fourier(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let x = node.input(0)?;
    require_parts(&x)?;
    let default = node.int("axis", if node.opset < 20 { 1 } else { -2 });
    let axis = if node.has_input(2) { node.dim(2)? } else { Dim::of(default) };
    // A negative axis counts from the very end, past the axis of real and imaginary parts.
    let axis = &axis + axis.less_than(&Dim::ZERO) * x.rank() as i64;
    along_axis(node, &x, x.rank() - 1, vec![axis], |node, x, axis| {
        let (inverse, one_sided, last) = (node.flag("inverse"), node.flag("onesided"), x.rank() - 2);
        let given = &x.shape()[axis];
        let usual = if inverse && one_sided { (given - 1) * 2 } else { given.clone() };
        let length = if node.has_input(1) { node.dim(1)? } else { usual };
        let signals = to_size(node, &x.move_axis(axis, last), last, &length, 0.0)?;
        let result = match inverse {
            true => inverse_fourier(node, &signals, one_sided)?,
            false => node.graph.fourier(&signals, &if one_sided { one_side(&length) } else { length })?,
        };
        Ok(result.move_axis(last, axis))
    })
}

/// Computes the inverse DFT with the forward one: it conjugates the spectra, transforms them, conjugates the result and
/// divides by the length.
fn inverse_fourier(node: &mut Node<'_, '_>, spectra: &Tensor, one_sided: bool) -> Result<Tensor> {
    let [length, parts] = spectra.shape().last_chunk().expect("the rank was checked");
    let conjugating = node.graph.literal(spectra.dtype(), &[2], [1.into(), (-1).into()])?;
    let mut conjugates = spectra * conjugating.narrow(0, &Dim::ZERO, &parts.at_most(&Dim::of(2)));
    if one_sided {
        // The missing half would double the real part of each term that has a mirror image.
        let twice = node.graph.iota(length)?.insert_axis(1) * 2;
        let is_self_conjugate = twice.equals(0) | twice.equals(length);
        conjugates = twice.above(length).choose(0, is_self_conjugate.choose(&conjugates, &conjugates * 2));
    }
    let result = node.graph.eval(conjugates).and_then(|conjugates| node.graph.fourier(&conjugates, length))?;
    let result = node.graph.eval(result * conjugating / length)?;
    Ok(if one_sided { result.narrow(result.rank() - 1, &Dim::ZERO, &Dim::ONE) } else { result })
}

fn short_time_fourier(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let (signal, step, window) = (node.input(0)?, node.dim(1)?, node.optional(2)?);
    let signal = if signal.rank() == 2 { signal.insert_axis(2) } else { signal };
    let [_, samples, _] = signal.shape() else {
        bail!(InvalidModel, "its signal must have rank 3, not {}", signal.rank())
    };
    require_parts(&signal)?;
    let length = match window.as_ref().and_then(|window| window.shape().first()) {
        _ if node.has_input(3) => node.dim(3)?,
        size => size.unwrap_or(samples).clone(),
    };
    node.graph.require_at_least(
        &step.at_most(&length),
        &Dim::ONE,
        "a frame's step or length is {}, but must be {} or more",
    )?;
    node.graph.require_at_least(samples, &length, "a signal of {} samples is shorter than a frame of {}")?;
    let step = step.at_least(&Dim::ONE);
    let mut frames = signal.windows(1, &((samples - &length).floor_div(&step) + 1), &step, &length, &Dim::ONE);
    if let Some(window) = window {
        node.graph.require_shape("the window", &window, std::slice::from_ref(&length))?;
        frames = node.graph.binary(Binary::Mul, &frames, &window.insert_axis(1))?;
    }
    node.graph.fourier(&frames, &if node.int("onesided", 1) == 0 { length } else { one_side(&length) })
}
