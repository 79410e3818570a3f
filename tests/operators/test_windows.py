"""Convolution and pooling off the usual path: short axes, weights of dynamic shape, `float64` and regions."""

import numpy as np
import pytest
from conftest import open_oracle
from graphs import build, floats, ints, noise


@pytest.mark.parametrize("shape", [(2, 3, 1, 2), (1, 17, 2, 9), (1, 2, 7, 3)])
def test_a_pool_may_be_wider_than_its_input(check, shape):
    window = "kernel_shape=[2,4], strides=[2,3]"
    body = f"""a, b = MaxPool<{window}>(x) c = AveragePool<{window}>(x) d = LpPool<{window}, p=3>(x)
               e = AveragePool<kernel_shape=[5,3], strides=[3,2], pads=[1,0,1,0], count_include_pad=1>(x)
               f = MaxPool<kernel_shape=[2,3]>(x) bytes = QuantizeLinear(x, step) g = MaxPool<{window}>(bytes)"""
    check(body, {"x": noise(*shape)}, {"step": np.float32(0.1)}, outputs=", ".join("abcdefg"))


def test_a_pool_that_is_far_too_wide_is_refused(tenstow):
    inputs = {"x": noise(1, 1, 1)}
    model = build(tenstow.folder, "y = MaxPool<kernel_shape=[5], strides=[2]>(x)", inputs)
    assert "axis of size 1 is too short" in tenstow.refusal("run", model, "--inputs", tenstow.save(inputs))


def test_a_dilated_mean_with_padding_is_refused_only_if_it_hangs_over(check_once, tenstow):
    window = "kernel_shape=[3,3], strides=[3,3], dilations=[2,2], pads=[1,1,1,1], ceil_mode=1, count_include_pad=1"
    check_once(f"y = AveragePool<{window}>(x)", {"x": noise(1, 2, 6, 9)})
    longer = tenstow.save({"x": noise(1, 2, 6, 10)})
    assert "disagree on its divisor" in tenstow.refusal("run", tenstow.folder / "model.onnx", "--inputs", longer)


CONVOLUTIONS = [
    ("group=1", (2, 3, 9), (4, 3, 2)),
    ("group=2, strides=[2,1], dilations=[1,2], pads=[1,0,2,1]", (2, 4, 7, 8), (4, 2, 3, 2)),
    ("group=2, strides=[2,3], kernel_shape=[3,2]", (1, 4, 5, 6), (4, 2, 3, 2)),
    ('group=4, strides=[2,2], auto_pad="SAME_LOWER"', (1, 4, 5, 6), (4, 1, 3, 3)),
    ("strides=[1,2,1]", (1, 2, 3, 4, 5), (2, 2, 2, 3, 1)),
    ("pads=[1,0,0,0,0,0,0,1]", (1, 2, 3, 2, 4, 3), (2, 2, 2, 1, 3, 2)),
]


@pytest.mark.parametrize(("attributes", "image", "weights"), CONVOLUTIONS)
def test_weights_of_dynamic_shape(check_once, attributes, image, weights):
    body = f"""y = Conv<{attributes}>(x, w) p, s, xz = DynamicQuantizeLinear(x) q, t, wz = DynamicQuantizeLinear(w)
               sums = ConvInteger<{attributes}>(p, q, xz, wz) back = ConvTranspose<{attributes}>(y, w, b)"""
    check_once(body, {"x": noise(*image), "w": noise(*weights), "b": noise(image[1])}, outputs="y, sums, back")


def test_a_transposed_convolution_with_dynamic_padding(check_once):
    body = "y = com.microsoft.ConvTransposeWithDynamicPads<strides=[2,3], output_padding=[1,0]>(x, w, pads, b)"
    inputs = {"x": noise(1, 3, 4, 5), "pads": ints(1, 0, 2, 1)}
    check_once(body, inputs, {"w": noise(3, 2, 3, 3), "b": noise(2)}, fixed=True)


@pytest.mark.parametrize(
    "body",
    [
        "y = MaxPool<kernel_shape=[3,2], strides=[2,2], pads=[1,0,1,1], dilations=[1,2], ceil_mode=1>(x)",
        "a, y = MaxPool<kernel_shape=[3,8], strides=[1,3]>(x)",
        "y = AveragePool<kernel_shape=[3,2], strides=[2,3], pads=[1,0,2,1]>(x)",
        "y = AveragePool<kernel_shape=[3,3], strides=[2,3], pads=[1,0,1,0], count_include_pad=1, ceil_mode=1>(x)",
        'y = LpPool<kernel_shape=[2,3], auto_pad="SAME_UPPER">(x)',
        "y = LRN<size=3>(x)",
        "y = Conv<group=2, pads=[1,1,0,1]>(x, w)",
        "y = ConvTranspose<group=2, strides=[2,1]>(x, w)",
    ],
)
def test_windows_of_float64(tenstow, body):
    """ONNX Runtime has few of these in `float64`, so it computes them in `float32`."""
    x, w = noise(2, 4, 6, 7), noise(4, 2, 3, 2)
    want = open_oracle(build(tenstow.folder, body, {"x": x}, {"w": w}), optimised=True).run(None, {"x": x})[0]
    inputs = {"x": x.astype(np.float64)}
    got = tenstow.run(build(tenstow.folder, body, inputs, {"w": w.astype(np.float64)}), inputs)[1]["y"]
    assert got.dtype == (np.int64 if want.dtype == np.int64 else np.float64)
    np.testing.assert_allclose(got.astype(want.dtype), want, 1e-5, 1e-5, strict=True)


def test_max_roi_pool(check_once):
    rois = floats([0, 0, 0, 15, 13], [1, 3, 5, 8, 9], [1, -7, -3, 4, 40], [0, 30, 30, 50, 50], [1, 9, 9, 2, 2])
    check_once("y = MaxRoiPool<pooled_shape=[2,3], spatial_scale=0.5>(x, rois)", {"x": noise(2, 5, 7, 8), "rois": rois})
