//! The attributes and the geometry of sliding windows, which convolution, pooling and sampling share.

use tenstow_compiler::{Arithmetic, Formula, Overhang, Padding, Tensor, WindowParams};
use tenstow_core::{DType, Result, bail, ensure};
use tenstow_ir::dim::Dim;

use crate::lower::node::Node;

pub(super) fn kernel_shape(node: &Node<'_, '_>) -> Vec<usize> {
    sizes(node, "kernel_shape").unwrap_or_default()
}

/// The weights of a convolution, which are input `index`. The attribute `kernel_shape` fixes any dynamic size of theirs.
pub(super) fn filters(node: &mut Node<'_, '_>, index: usize) -> Result<Tensor> {
    let weights = node.input(index)?;
    for (size, given) in
        weights.shape().iter().skip(2).zip(kernel_shape(node)).filter(|(size, _)| size.fixed().is_none())
    {
        node.graph.require_equal(size, &given.into(), "its kernel has size {}, but its kernel_shape says {}")?;
    }
    Ok(node.graph.refresh(&weights))
}

fn sizes(node: &Node<'_, '_>, name: &str) -> Option<Vec<usize>> {
    node.ints(name).map(|values| values.iter().map(|&value| value.max(0) as usize).collect())
}

/// The strides, dilations and padding of the window that slides over `x`, from the node's attributes.
pub(super) fn sliding(node: &Node<'_, '_>, x: &Tensor) -> Result<WindowParams> {
    let axes = x.rank().saturating_sub(2);
    let padding = match node.string("auto_pad", "") {
        "" | "NOTSET" => Padding::Explicit(node.ints("pads").map_or(vec![0; 2 * axes], <[i64]>::to_vec)),
        "VALID" => Padding::Explicit(vec![0; 2 * axes]),
        "SAME_UPPER" => Padding::Same { extra_first: false },
        "SAME_LOWER" => Padding::Same { extra_first: true },
        other => bail!(InvalidModel, "its auto_pad is '{other}'"),
    };
    let [strides, dilations] = ["strides", "dilations"].map(|name| sizes(node, name).unwrap_or(vec![1; axes]));
    Ok(WindowParams { strides, dilations, padding, overhang: Overhang::Never })
}

/// The [window](sliding) of a pooling. ONNX Runtime rounds the number of its strides towards zero unless `ceil_mode` is
/// set, and models rely on the one window that this gives a short axis.
pub(super) fn pool_sliding(node: &Node<'_, '_>, x: &Tensor) -> Result<WindowParams> {
    let overhang = if node.flag("ceil_mode") { Overhang::Last } else { Overhang::Only };
    Ok(WindowParams { overhang, ..sliding(node, x)? })
}

/// Reads the attribute `name` as `count` numbers from `least` to a million. Each is `least` by default.
pub(super) fn per_axis(node: &Node<'_, '_>, name: &str, count: usize, least: i64) -> Result<Vec<i64>> {
    let values = node.ints(name).map_or(vec![least; count], <[i64]>::to_vec);
    let valid = values.len() == count && values.iter().all(|value| (least..1 << 20).contains(value));
    ensure!(valid, InvalidModel, "its {name} must be {count} numbers from {least} to a million, not {values:?}");
    Ok(values)
}

/// One spatial axis under a sliding window.
#[derive(Clone)]
pub(super) struct Sweep {
    /// The size of the input along the axis.
    pub size: Dim,
    /// The coordinate at which the first window starts, which is negative in the padding.
    pub start: Dim,
    /// The number of windows, which is the size of the output along the axis.
    pub windows: Dim,
    pub stride: i64,
    /// The number of elements in one window along the axis.
    pub taps: Dim,
    pub dilation: i64,
}

impl Sweep {
    /// Makes a sweep for each spatial axis of `x`.
    pub fn of(node: &mut Node<'_, '_>, x: &Tensor, kernel: &[usize], sliding: &WindowParams) -> Result<Vec<Self>> {
        let sweeps =
            node.graph.window_starts(x, kernel, sliding)?.into_iter().enumerate().map(|(axis, (start, windows))| {
                let (stride, dilation) = (sliding.strides[axis] as i64, sliding.dilations[axis] as i64);
                Self { size: x.shape()[2 + axis].clone(), start, windows, stride, taps: kernel[axis].into(), dilation }
            });
        Ok(sweeps.collect())
    }

    /// For each axis, the coordinate of each tap of each window, which broadcasts to `[windows.., taps..]`.
    pub fn coordinates(node: &mut Node<'_, '_>, sweeps: &[Self]) -> Result<Vec<Formula>> {
        let count = sweeps.len();
        let along = |(axis, sweep): (usize, &Self)| {
            let windows = node.graph.iota(&sweep.windows)?.along(axis, 2 * count);
            let taps = node.graph.iota(&sweep.taps)?.along(count + axis, 2 * count);
            Ok(windows * sweep.stride + &sweep.start + taps * sweep.dilation)
        };
        sweeps.iter().enumerate().map(along).collect()
    }

    /// The row-major position `[windows.., taps..]` of each tap of each window, or -1 in the padding.
    pub fn positions(node: &mut Node<'_, '_>, sweeps: &[Self]) -> Result<Tensor> {
        let (mut position, mut inside) = (Formula::from(0), Formula::from(1).to(DType::Bool));
        for (coordinate, sweep) in Self::coordinates(node, sweeps)?.iter().zip(sweeps) {
            (position, inside) = (position * &sweep.size + coordinate, inside & coordinate.within(0, &sweep.size - 1));
        }
        node.graph.eval(inside.choose(position, -1))
    }
}
