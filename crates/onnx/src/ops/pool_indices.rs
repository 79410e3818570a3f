//! The second output of `MaxPool`: where each maximum came from.

use tenstow_compiler::{Arithmetic, Tensor};
use tenstow_core::Result;
use tenstow_core::primitive::{Binary, Reduction};
use tenstow_ir::dim::Dim;

use super::window::Sweep;
use crate::lower::node::Node;

/// For each window, the row-major position in its plane of the first element that is its `largest` or NaN.
pub(super) fn first_largest(node: &mut Node<'_, '_>, x: &Tensor, largest: &Tensor, sweeps: &[Sweep]) -> Result<Tensor> {
    match sweeps.iter().any(|sweep| sweep.taps.fixed().is_none_or(|taps| taps > sweep.stride)) {
        true => axis_by_axis(node, x, sweeps),
        false => among_all_taps(node, x, largest, sweeps),
    }
}

/// Gathers every tap of every window. That is quickest, unless windows overlap and so hold the input many times over.
fn among_all_taps(node: &mut Node<'_, '_>, x: &Tensor, largest: &Tensor, sweeps: &[Sweep]) -> Result<Tensor> {
    // The taps go before the windows, so that every row is long.
    let positions = Sweep::positions(node, sweeps).and_then(|all| node.graph.flatten_from(&all, sweeps.len()))?;
    let positions = row_major(node, &positions.move_axis(sweeps.len(), 0))?;
    let (planes, area) = (node.graph.flatten_from(x, 2)?, Dim::product(&x.shape()[2..]));
    let taps = node.graph.gather(&planes, &positions, 2)?;
    // The index is that of the first tap inside the input that holds the maximum or a NaN.
    let holds = positions.above(-1) & (taps.equals(largest.insert_axis(2)) | !taps.equals(&taps));
    let candidates = node.graph.eval(holds.choose(&positions, &area))?;
    Ok(node.graph.reduce(Reduction::Min, &candidates, &[2])?.remove_axis(2))
}

/// `x` with its elements in row-major order in memory.
pub(super) fn row_major(node: &mut Node<'_, '_>, x: &Tensor) -> Result<Tensor> {
    node.graph.flatten_from(x, 0).and_then(|flat| node.graph.reshape(&flat, x.shape()))
}

/// Searches one axis at a time, from the last, through views of its windows.
fn axis_by_axis(node: &mut Node<'_, '_>, x: &Tensor, sweeps: &[Sweep]) -> Result<Tensor> {
    let graph = &mut *node.graph;
    let lowest = graph.scalar(x.dtype(), Reduction::Max.combiner(x.dtype()).1)?;
    let (mut largest, mut found, mut pitch) = (x.clone(), None, Dim::ONE);
    for (axis, sweep) in (2..x.rank()).zip(sweeps).rev() {
        let Sweep { size, start, windows, stride, taps, dilation } = sweep;
        let mut margins = vec![[Dim::ZERO, Dim::ZERO]; x.rank()];
        let end = start + (windows - 1) * *stride + (taps - 1) * *dilation + 1;
        margins[axis] = [-start, (end - size).at_least(&Dim::ZERO)];
        let padded = graph.pad(&largest, &margins, &lowest)?;
        let all = padded.windows(axis, windows, &Dim::of(*stride), taps, &Dim::of(*dilation));
        let tap = graph.reduce(Reduction::ArgMax, &all, &[axis + 1])?.remove_axis(axis + 1);
        largest = graph.reduce(Reduction::Max, &all, &[axis + 1])?.remove_axis(axis + 1);

        // Padding wins only where nothing is larger, and then the first tap inside the input is as large.
        let first = graph.iota(windows)?.along(axis, x.rank()) * *stride + start;
        let inside = graph.eval(first.at_least(first.combine(Binary::Mod, *dilation)))?;
        let coordinate = graph.eval((tap * *dilation + first).at_least(inside).at_most(size - 1))?;
        found = Some(match found {
            Some(later) => graph
                .gather_elements(&later, &coordinate, axis)
                .and_then(|later| graph.eval(coordinate * &pitch + later))?,
            None => coordinate,
        });
        pitch = pitch * size;
    }
    Ok(found.expect("a window has an axis"))
}
