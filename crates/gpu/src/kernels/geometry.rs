//! Where the windows of convolution and pooling lie in their input.

use tenstow_core::primitive::{Window, WindowAxis};
use tenstow_core::{Launch, Layout, Operand};

use super::call::KernelCall;

/// Where an operand's pixels are, in the positions that [`KernelCall::pixels`] takes.
pub fn pixel_layout(operand: &Operand) -> Layout {
    let pixels = operand.layout.select_axes(0..operand.layout.rank() - 1);
    if operand.texture.is_some() { Layout::dense(&pixels.shape) } else { pixels }
}

/// Adds `window.cl`, and the fields that it reads for the spatial axes x, y and z. An axis that is missing has one pixel.
pub fn geometry(call: &mut KernelCall, window: &Window, launch: Launch<'_>) {
    let (spatial, input) = (window.axes.len(), pixel_layout(&launch.inputs[0]));
    call.ints(["x_offset", "image_step"], [input.offset, input.strides[0] as usize]);
    for (name, from_end) in [("x", 1), ("y", 2), ("z", 3)] {
        let axis = spatial.checked_sub(from_end);
        let WindowAxis { size: taps, stride, dilation } =
            axis.map_or(WindowAxis { size: 1, stride: 1, dilation: 1 }, |axis| window.axes[axis]);
        call.divisor(format_args!("taps_{name}"), taps);
        call.int(format_args!("stride_{name}"), stride);
        call.int(format_args!("dilation_{name}"), dilation);
        call.int(format_args!("size_{name}"), axis.map_or(1, |axis| input.shape[axis + 1]));
        call.divisor(format_args!("outputs_{name}"), axis.map_or(1, |axis| launch.output().layout.shape[axis + 1]));
        call.int(format_args!("step_{name}"), axis.map_or(0, |axis| input.strides[axis + 1]));
        call.int(format_args!("before_{name}"), axis.map_or(0, |axis| launch.dims[axis]));
        call.int(format_args!("after_{name}"), axis.map_or(0, |axis| launch.dims[spatial + axis]));
    }
    call.define("IS_VOLUME", u8::from(spatial == 3));
    call.include(include_str!("source/window.cl"));
}
