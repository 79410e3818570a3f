//! Convolution and pooling, on buffers or textures.

use tenstow_core::primitive::{Epilogue, Pooling, Window, WindowAxis};
use tenstow_core::{Launch, Layout, Operand, Packing};

use super::call::Call;
use super::products::{epilogue, right_factor};

/// The pixels of a convolution's tile.
const PIXELS: usize = 4;

/// Where an operand's pixels are, in the positions that [`Call::pixels`] takes.
fn pixel_layout(operand: &Operand) -> Layout {
    let pixels = operand.layout.select_axes(0..operand.layout.rank() - 1);
    if operand.texture.is_some() { Layout::dense(&pixels.shape) } else { pixels }
}

/// Adds the input, the geometry, the output and the epilogue. Returns the numbers of output pixels and of taps.
fn windowed(body: &'static str, window: &Window, steps: Epilogue, launch: Launch<'_>) -> (Call, usize, usize) {
    let (mut call, input, spatial) = (Call::new(body), pixel_layout(&launch.inputs[0]), window.axes.len());
    for (name, from_end) in [("x", 1), ("y", 2), ("z", 3)] {
        let values = spatial.checked_sub(from_end).map_or([1, 1, 1, 1, 1, 0, 0, 0], |axis| {
            let WindowAxis { size, stride, dilation } = window.axes[axis];
            let sizes = [size, stride, dilation, input.shape[axis + 1], launch.output().layout.shape[axis + 1]]
                .map(|size| size as i64);
            let [taps, stride, dilation, size, outputs] = sizes;
            [
                taps,
                stride,
                dilation,
                size,
                outputs,
                input.strides[axis + 1] as i64,
                launch.dims[axis],
                launch.dims[spatial + axis],
            ]
        });
        let fields = ["taps", "stride", "dilation", "size", "outputs", "step", "before", "after"];
        fields.into_iter().zip(values).for_each(|(field, value)| call.int(format_args!("{field}_{name}"), value));
    }
    let (pixels, taps) = (pixel_layout(launch.output()).len(), window.axes.iter().map(|axis| axis.size).product());
    call.ints(["x_offset", "image_step", "pixels", "taps"], [input.offset, input.strides[0] as usize, pixels, taps]);
    call.pixels("x", 0, &launch.inputs[0], false);
    call.include(include_str!("source/window.cl"));

    let residual = steps.residual_input().map_or(launch.output(), |input| &launch.inputs[input]);
    for (name, operand) in [("out", launch.output()), ("residual", residual)] {
        let mut rows = [pixel_layout(operand)];
        Layout::merge_axes(&mut rows, 1);
        call.int(format_args!("{name}_offset"), rows[0].offset);
        call.int(format_args!("{name}_stride"), rows[0].strides[0]);
    }
    epilogue(&mut call, steps, launch);
    (call, pixels, taps)
}

pub fn conv(window: &Window, steps: Epilogue, launch: Launch<'_>) -> Call {
    let ((mut call, pixels, taps), weights) =
        (windowed(include_str!("source/conv.cl"), window, steps, launch), &launch.inputs[1]);
    let [groups, .., channels, features] = weights.layout.shape[..] else {
        unreachable!("weights have three axes or more")
    };
    let group_step = match (weights.texture, weights.packing) {
        (Some(_), _) => features.div_ceil(4),
        (None, Packing::Panels { .. }) => taps * channels * features.next_multiple_of(4),
        (None, Packing::Strided) => taps * channels * features,
    };
    call.ints(
        ["channels", "features", "group_step", "right_offset"],
        [channels, features, group_step, weights.layout.offset],
    );
    call.define("PIXELS", PIXELS);
    right_factor(&mut call, weights, [taps * channels, features], [features as isize, 1]);
    call.items(groups * pixels.div_ceil(PIXELS) * features.div_ceil(8))
}

/// Adds what `sliding.cl` needs, then `more` with the numbers of taps and of channels.
fn sliding(window: &Window, steps: Epilogue, launch: Launch<'_>, more: impl FnOnce(&mut Call, [usize; 2])) -> Call {
    let (mut call, pixels, taps) = windowed(include_str!("source/sliding.cl"), window, steps, launch);
    let channels = launch.output().layout.len() / pixels;
    call.int("features", channels);
    more(&mut call, [taps, channels]);
    call.items(pixels * channels.div_ceil(4))
}

pub fn depthwise(window: &Window, steps: Epilogue, launch: Launch<'_>) -> Call {
    sliding(window, steps, launch, |call, shape| {
        call.int("right_offset", launch.inputs[1].layout.offset);
        right_factor(call, &launch.inputs[1], shape, [shape[1] as isize, 1]);
    })
}

pub fn pool(window: &Window, pooling: Pooling, launch: Launch<'_>) -> Call {
    sliding(window, Epilogue::default(), launch, |call, _| {
        call.define(if pooling == Pooling::Max { "LARGEST" } else { "MEAN" }, "");
        call.int("counts_padding", pooling == Pooling::MeanWithPadding);
    })
}
