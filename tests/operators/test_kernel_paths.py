"""The kernels that only some shapes reach, against ONNX Runtime."""

import numpy as np
import pytest
from graphs import ints, noise


@pytest.mark.parametrize(
    ("image", "filters", "attributes", "activation"),
    [
        ((2, 21, 19, 23), (35, 21, 3, 3), "pads=[1,1,1,1]", "Relu"),
        ((1, 150, 13, 14), (70, 150, 3, 3), "pads=[0,2,1,0]", "Tanh"),
        ((1, 150, 21, 22), (70, 150, 3, 3), "pads=[0,2,1,0]", "Tanh"),
        ((1, 32, 30, 33), (34, 16, 3, 3), "group=2, dilations=[2,3], pads=[2,3,2,3]", "Softplus"),
        ((2, 19, 1000), (17, 19, 3), "pads=[1,1]", "Relu"),
        ((2, 70, 1000), (17, 70, 3), "pads=[1,1]", "Relu"),
        ((1, 70, 301), (33, 70, 5), "pads=[12,12], dilations=[6]", "Tanh"),
        ((1, 32, 500), (32, 32, 7), "pads=[36,36], dilations=[12]", "Identity"),
        ((1, 16, 3, 200), (40, 16, 1, 11), "pads=[1,5,0,5]", "Identity"),
    ],
)
@pytest.mark.parametrize("constant", [True, False])
def test_winograd_with_its_epilogue(check, image, filters, attributes, activation, constant):
    x, w = (
        {"x": noise(*image)},
        {"w": noise(*filters) / np.float32(np.prod(filters[1:]) ** 0.5), "b": noise(filters[0])},
    )
    body = f"r = Conv<{attributes}>(x, w) c = Conv<{attributes}>(x, w, b) s = Add(c, r) y = {activation}(s)"
    check(body, *((x, w) if constant else ({**x, **w}, {})), fixed=not constant)


@pytest.mark.parametrize("channels", [3, 21, 72])
def test_depthwise_over_its_own_residual(check, channels):
    window = f"group={channels}, pads=[2,2,2,2]"
    body = f"r = Conv<{window}>(x, w) c = Conv<{window}>(x, w, b) s = Add(c, r) y = HardSwish(s)"
    check(body, {"x": noise(2, channels, 6, 19)}, {"w": noise(channels, 1, 5, 5), "b": noise(channels)})


@pytest.mark.parametrize("lowest", [-np.inf, np.finfo(np.float32).min])
def test_causal_attention_over_many_blocks(check, lowest):
    mask = np.triu(np.full((300, 300), lowest, np.float32), 1)
    # A query that sees no key weighs them all alike, and one that sees only late keys must still reach them.
    mask[5], mask[6, :250], mask[6, 250:] = np.finfo(np.float32).min, lowest, 0
    body = "s = MatMul(q, k) m = Add(s, mask) p = Softmax(m) y = MatMul(p, v)"
    check(body, {"q": noise(5, 300, 20), "k": noise(5, 20, 300), "v": noise(5, 300, 23), "mask": mask})


@pytest.mark.parametrize("operator", ["ReduceMean", "ReduceMax", "ReduceMin"])
@pytest.mark.parametrize(("shape", "axes"), [((70, 3001), (0, 1)), ((2, 4001, 21), (1,)), ((300, 700), (0,))])
def test_long_reductions_are_shared_out(check, operator, shape, axes):
    check(f"y = {operator}(x, axes)", {"x": noise(*shape)}, {"axes": ints(*axes)})


def test_bounds_keep_nan_and_a_value_that_is_read_twice(check):
    body = "a = Max(x, low) b = Min(a, high) c = Min(b, low) s = Add(a, b) y = Add(s, c)"
    x = np.append(noise(40), np.float32([np.nan, np.inf, -np.inf]))
    check(body, {"x": x}, {"low": np.float32(-0.5), "high": np.float32(0.7)})


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("count", [1, 40])
def test_a_group_of_heads_reads_its_cache(check, dtype, count):
    shapes = {"x": (1, count, 10 * 24), "past_keys": (1, 2, 70, 24), "past_values": (1, 2, 70, 24)}
    inputs = {name: noise(*shape, dtype=dtype) for name, shape in shapes.items()}
    lengths = {"last": np.array([69 + count], np.int32), "total": np.int32(70 + count)}
    body = """y, keys, values = com.microsoft.GroupQueryAttention<num_heads=6, kv_num_heads=2, local_window_size=50>
        (x, "", "", past_keys, past_values, last, total)"""
    check(body, inputs, lengths, 2e-5 if dtype == np.float32 else 2e-3, outputs="y, keys, values", fixed=True)
