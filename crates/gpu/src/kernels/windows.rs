//! Pooling, depthwise convolution and register-tiled convolution, on buffers or textures.

use tenstow_core::primitive::{Epilogue, Pooling, Primitive, Window};
use tenstow_core::{Launch, Layout, Packing};

use super::call::KernelCall;
use super::gemm::{dense_rhs, epilogue, partial_sums};
use super::geometry::{geometry, pixel_layout};
use super::quantized;
use super::target::Target;

/// The pixels in a convolution's register tile.
const PIXELS: usize = 4;

/// The part of a call that convolution and pooling share.
struct Windowed {
    call: KernelCall,
    /// The number of output pixels in the whole batch.
    pixels: usize,
    /// The number of taps in a window.
    taps: usize,
}

/// Starts a call of `body` with the input, the geometry, the output and the epilogue.
fn windowed(body: &'static str, window: &Window, fused: Epilogue, launch: Launch<'_>) -> Windowed {
    let mut call = KernelCall::new(body);
    geometry(&mut call, window, launch);
    let (pixels, taps) = (pixel_layout(launch.output()).len(), window.axes.iter().map(|axis| axis.size).product());
    call.ints(["pixels", "taps"], [pixels, taps]);
    if let Primitive::DepthwiseConv(.., Some(bytes)) | Primitive::Pool(.., Some(bytes)) = launch.primitive {
        let ends = [(launch.inputs[0].dtype, bytes.input), (launch.output().dtype, bytes.output)];
        quantized::pixels(&mut call, launch.inputs.len(), ends);
    } else {
        call.pixels("x", 0, &launch.inputs[0], false);
    }

    let residual = fused.residual_input().map_or(launch.output(), |input| &launch.inputs[input]);
    for (name, operand) in [("out", launch.output()), ("residual", residual)] {
        let mut rows = [pixel_layout(operand)];
        Layout::merge_axes(&mut rows, 1);
        call.int(format_args!("{name}_offset"), rows[0].offset);
        call.int(format_args!("{name}_stride"), rows[0].strides[0]);
    }
    epilogue(&mut call, fused, launch);
    Windowed { call, pixels, taps }
}

pub fn conv(target: Target, window: &Window, fused: Epilogue, launch: Launch<'_>) -> KernelCall {
    let Windowed { mut call, pixels, taps } = windowed(include_str!("source/conv.cl"), window, fused, launch);
    let weights = &launch.inputs[1];
    let [groups, .., channels, features] = weights.layout.shape[..] else {
        unreachable!("weights have three axes or more")
    };
    let group_step = match (weights.texture, weights.packing) {
        (Some(_), _) => features.div_ceil(4),
        (None, Packing::Panels { width, .. }) => taps * channels * features.next_multiple_of(width),
        (None, Packing::Strided) => taps * channels * features,
    };
    call.ints(
        ["channels", "features", "group_step", "rhs_offset"],
        [channels, features, group_step, weights.layout.offset],
    );
    call.define("PIXELS", PIXELS);
    partial_sums(&mut call, target, launch);
    dense_rhs(&mut call, weights, [taps * channels, features], [features as isize, 1]);
    call.items(groups * pixels.div_ceil(PIXELS) * features.div_ceil(4))
}

/// The call of `sliding.cl`. `more` adds what depthwise convolution or pooling needs, given the numbers of taps and of
/// channels.
fn sliding(
    window: &Window,
    fused: Epilogue,
    launch: Launch<'_>,
    more: impl FnOnce(&mut KernelCall, usize, usize),
) -> KernelCall {
    let Windowed { mut call, pixels, taps } = windowed(include_str!("source/sliding.cl"), window, fused, launch);
    let channels = launch.output().layout.len() / pixels;
    call.int("features", channels);
    more(&mut call, taps, channels);
    call.items(pixels * channels.div_ceil(4))
}

pub fn depthwise(window: &Window, fused: Epilogue, launch: Launch<'_>) -> KernelCall {
    sliding(window, fused, launch, |call, taps, channels| {
        call.int("rhs_offset", launch.inputs[1].layout.offset);
        dense_rhs(call, &launch.inputs[1], [taps, channels], [channels as isize, 1]);
    })
}

pub fn pool(window: &Window, pooling: Pooling, launch: Launch<'_>) -> KernelCall {
    sliding(window, Epilogue::default(), launch, |call, _, _| {
        call.define(if pooling == Pooling::Max { "LARGEST" } else { "MEAN" }, "");
        call.int("counts_padding", pooling == Pooling::MeanWithPadding);
    })
}
