"""The kernels for few channels, short rows and wide elements, against ONNX Runtime."""

import numpy as np
import pytest
from conftest import CPUS, command
from graphs import build, ints, noise

CONVOLUTIONS = [
    ((2, 20, 23, 37), (40, 1, 3, 3), "group=20, pads=[1,1,1,1]"),
    ((1, 20, 40, 31), (60, 1, 3, 4), "group=20, strides=[2,3], pads=[2,0,1,3]"),
    ((1, 36, 30, 30), (36, 2, 3, 3), "group=18, dilations=[2,3], pads=[2,3,2,3]"),
    ((1, 40, 9, 11), (25, 8, 1, 1), "group=5"),
    ((1, 70, 41, 90), (3, 70, 3, 3), "pads=[1,1,1,1]"),
    ((2, 1, 70, 300), (70, 1, 3, 3), "strides=[2,2], dilations=[3,2], pads=[4,4,4,4]"),
    ((1, 1, 5000), (1, 1, 101), "pads=[50,50]"),
    ((1, 3, 4000), (7, 3, 5), "strides=[7], pads=[3,4]"),
    ((1, 2, 50, 60), (2, 1, 5, 5), "group=2, pads=[2,2,2,2]"),
    ((2, 4, 5, 12, 13), (6, 2, 3, 2, 3), "group=2, strides=[2,1,1], pads=[1,1,1,1,0,1]"),
]


@pytest.mark.parametrize(("image", "filters", "attributes"), CONVOLUTIONS)
@pytest.mark.parametrize("constant", [True, False])
def test_narrow_convolutions_over_their_own_residual(check, image, filters, attributes, constant):
    x = {"x": noise(*image)}
    w = {"w": noise(*filters) / np.float32(np.prod(filters[1:]) ** 0.5), "b": noise(filters[0])}
    body = f"r = Conv<{attributes}>(x, w) c = Conv<{attributes}>(x, w, b) s = Add(c, r) y = Tanh(s)"
    check(body, *((x, w) if constant else ({**x, **w}, {})), fixed=not constant)


def test_narrow_groups_of_half_floats(check):
    x, w = noise(1, 64, 12, 12, dtype=np.float16), noise(512, 4, 3, 3, dtype=np.float16)
    check("y = Conv<group=16>(x, w)", {"x": x}, {"w": w}, tolerance=2e-3)


def test_nan_stays_in_its_own_group_and_windows(check):
    x = noise(1, 8, 20, 20)
    x[0, 3, 7, 0], x[0, 4, 9, 19] = np.nan, np.inf
    check("y = Conv<group=4, pads=[1,1,1,1]>(x, w)", {"x": x}, {"w": noise(8, 2, 3, 3)})


WINDOWS = [
    ((2, 3, 50, 101), "kernel_shape=[2,2], strides=[2,2]"),
    ((1, 5, 37, 60), "kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1"),
    ((1, 20, 20, 20), "kernel_shape=[13,13], pads=[6,6,6,6]"),
    ((1, 72, 9, 70), "kernel_shape=[5,5], pads=[2,1,2,3]"),
    ((1, 2, 40, 41), "kernel_shape=[3,4], strides=[1,3], dilations=[2,3], pads=[2,3,0,1]"),
    ((1, 2, 9001), "kernel_shape=[3], strides=[2], pads=[1,1]"),
    ((2, 3, 7, 9, 20), "kernel_shape=[3,2,3], strides=[2,1,1], pads=[1,0,1,1,1,1]"),
]


@pytest.mark.parametrize(("image", "attributes"), WINDOWS)
@pytest.mark.parametrize("channels_last", [False, True])
def test_pooling_of_planes_and_of_few_channels(check, image, attributes, channels_last):
    x, order = noise(*image), [*range(len(image))]
    if channels_last:
        x, order = np.moveaxis(x, 1, -1).copy(), [0, order[-1], *order[1:-1]]
    body = f"""t = Transpose<perm={order}>(x) a = MaxPool<{attributes}>(t) b = AveragePool<{attributes}>(t)
               c = AveragePool<{attributes}, count_include_pad=1>(t) y = Concat<axis=1>(a, b, c)"""
    check(body, {"x": x})


@pytest.mark.parametrize("dtype", [np.float64, np.int32, np.int64, np.uint64])
@pytest.mark.parametrize(
    ("left", "right"),
    [((200, 131), (131, 277)), ((5, 300), (300, 75)), ((1, 70), (70, 9)), ((50, 3, 4), (50, 4, 3)), ((7, 1), (1, 20))],
)
def test_products_of_wide_elements(check, dtype, left, right):
    a, b = (np.abs(noise(*shape) * 9).astype(dtype) for shape in (left, right))
    order = [*range(len(left) - 2), len(left) - 1, len(left) - 2]
    body = f"y = MatMul(a, b) p = Transpose<perm={order}>(c) q = Transpose<perm={order}>(d) z = MatMul(p, q)"
    inputs = {"a": a, "b": b, "c": a.swapaxes(-1, -2).copy(), "d": b.swapaxes(-1, -2).copy()}
    check(body, inputs, tolerance=1e-14, outputs="y, z")


@pytest.mark.parametrize("length", [1, 2, 4, 10, 24, 25])
def test_softmax_of_short_rows(check, length):
    x = noise(3, 67, length) * 5
    x[0, 0], x[0, 1, 1:], x[0, 2, 1:] = 7, -np.inf, -20
    check("y = Softmax(x) z = LogSoftmax(x)", {"x": x}, tolerance=1e-6, outputs="y, z")


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(("shape", "pairs"), [((2, 3, 5, 64), 32), ((2, 5, 3 * 44), 22), ((1, 3, 1, 64), 5)])
def test_rotary_embedding_of_any_number_of_pairs(check, interleaved, shape, pairs):
    inputs = {"x": noise(*shape), "c": noise(shape[0], shape[-2], pairs), "s": 1 - noise(shape[0], shape[-2], pairs)}
    body = f"y = RotaryEmbedding<interleaved={interleaved}, num_heads=3, rotary_embedding_dim={2 * pairs}>(x, c, s)"
    check(body, inputs, opset=23)


@pytest.mark.parametrize(("left", "right"), [((1, 131), (131, 4500)), ((3, 1, 6), (3, 6, 70)), ((1, 0), (0, 64))])
def test_one_row_times_a_matrix_that_is_no_weight(check, left, right):
    body = "r = MatMul(a, b) p = MatMul(a, b) q = Add(p, bias) s = Add(q, r) y = Relu(s)"
    check(body, {"a": noise(*left), "b": noise(*right)}, {"bias": noise(right[-1])})


@pytest.mark.parametrize("fixed", [True, False])
@pytest.mark.parametrize(("first", "copies"), [("Relu(x)", 0), ("Slice(x, one, three, one)", 2)])
def test_planes_are_pooled_where_they_lie(tenstow, fixed, first, copies):
    # The images and channels of a slice do not merge into one axis, so it is transposed there and back.
    inputs, body = {"x": noise(2, 4, 9, 40)}, f"a = {first} y = MaxPool<kernel_shape=[2,3], strides=[2,2]>(a)"
    model = build(tenstow.folder, body, inputs, {"one": ints(1), "three": ints(3)}, fixed=fixed)
    tenstow.check(model, inputs)
    assert command("inspect", model, "--bytecode").stdout.count("launch copy") == copies


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32])
@pytest.mark.parametrize("short", [5, 7, 15])
def test_transposes_with_a_side_shorter_than_a_vector(check, dtype, short):
    inputs = {
        "a": np.abs(noise(2, 1100, short) * 50).astype(dtype),
        "b": np.abs(noise(2, short, 37) * 50).astype(dtype),
    }
    check("y = Transpose<perm=[0,2,1]>(a) z = Transpose<perm=[0,2,1]>(b)", inputs, tolerance=0, outputs="y, z")


@pytest.mark.parametrize("precision", ["f16", "bf16"])
@pytest.mark.parametrize(("filters", "groups"), [((600, 3, 3, 3), 100), ((2100, 1, 3, 3), 1)])
def test_narrow_convolutions_read_weights_of_half_the_size(tenstow, precision, filters, groups):
    inputs = {"x": noise(1, filters[1] * groups, 10, 11)}
    model = build(tenstow.folder, f"y = Conv<group={groups}>(x, w)", inputs, {"w": noise(*filters)})
    want = tenstow.run(model, inputs)[1]["y"]
    for flags, isa in CPUS:
        got = tenstow.run(model, inputs, *flags, "--precision", precision, isa=isa)[1]["y"]
        np.testing.assert_allclose(got, want, atol=0.1)
