//! A merge sort, with one call for each doubling of the sorted runs. A run keeps no more elements than are wanted, so
//! the first `K` of `N` take time in `N log K`.

use tenstow_core::Launch;

use super::call::KernelCall;
use super::expressions::compute_type;

pub fn sort(descending: bool, launch: Launch<'_>) -> Vec<KernelCall> {
    let (input, out) = (&launch.inputs[0], &launch.output().layout);
    let (last, total) = (out.rank() - 1, input.layout.len());
    let length = input.layout.shape[last];
    let merge_step = |number: u32| {
        let mut call = KernelCall::new(include_str!("source/sort.cl"));
        call.typed_buffer("x", 0, input.dtype, false);
        call.buffer("out", 1, "i64", true);
        // The merge steps go back and forth between the two halves of the scratch.
        call.scratch("order", "int", 2 * total * size_of::<i32>());
        let from = number as usize % 2 * total;
        call.define("Element", compute_type(input.dtype));
        call.ints(["from", "to", "width", "descending"], [from, total - from, 1 << number, descending.into()]);
        let kept = out.shape[last].min(1 << number);
        let per_row = (length.div_ceil(1 << number) * kept).min(length);
        call.ints(["length", "wanted", "kept", "per_row"], [length, out.shape[last], kept, per_row]);
        call.ints(["x_step", "out_step"], [input.layout.strides[last], out.strides[last]]);
        call.space("rows", &mut [&input.layout, out].map(|view| view.select_axes(0..last)));
        call.items(total / length * per_row)
    };
    (0..length.next_power_of_two().ilog2().max(1)).map(merge_step).collect()
}
