"""The plan of an input admits every smaller one, although kernels change their methods with their shapes."""

import numpy as np
import pytest
import tenstow
from graphs import build, noise

BYTES = (40 * noise(384, 384)).astype(np.int8)
# Each has its nodes, its input with 0 for the axis that grows, and its weights.
CASES = {
    "bytes": ("y = MatMulInteger(x, w)", np.zeros((0, 384), np.uint8), {"w": BYTES}),
    "line": ("y = Conv<pads=[2,2]>(x, w)", noise(1, 24, 0), {"w": noise(24, 24, 5)}),
    "image": ("a = Conv<pads=[1,1,1,1]>(x, w) y = Conv(a, w)", noise(1, 32, 0, 9), {"w": noise(32, 32, 3, 3)}),
    "attention": ("y = Attention(x, x, x)", noise(1, 4, 0, 32), {}),
    "squares": ("t = Transpose(x) s = MatMul(x, t) p = Softmax(s) y = MatMul(p, x)", noise(0, 16).astype(float), {}),
}


@pytest.mark.parametrize("threads", [1, 16])
@pytest.mark.parametrize("case", CASES)
def test_no_smaller_input_needs_more_than_the_peak_of_a_larger(tmp_path, case, threads):
    body, x, weights = CASES[case]
    model = build(tmp_path, body, {"x": x}, weights, opset=23)
    session, needed = tenstow.InferenceSession(model, device=tenstow.Device(threads=threads)), 0
    for length in [*range(3, 40), *range(40, 570, 23), *range(574, 580)]:
        plan = session.plan({"x": tuple(size or length for size in x.shape)})
        needed = max(needed, plan.minimum_limit_bytes)
        assert needed <= plan.peak_bytes, length


def test_the_least_limit_does_not_grow_with_the_threads(tmp_path):
    inputs, weights = {"x": noise(1, 64, 40, 40), "w": noise(64, 64, 3, 3)}, {"v": noise(2048, 64, 3, 3) / 600}
    model = build(tmp_path, "a = Conv<pads=[1,1,1,1]>(x, w) y = Conv<strides=[8,8]>(a, v)", inputs, weights, fixed=True)
    few, many = (tenstow.plan(model, device=tenstow.Device(threads=count)) for count in (1, 32))
    assert many.devices[0].arena_bytes > 2 * few.devices[0].arena_bytes
    assert many.minimum_limit_bytes <= few.minimum_limit_bytes
    session = tenstow.InferenceSession(model, device=tenstow.Device(threads=32, memory_limit=many.minimum_limit_bytes))
    np.testing.assert_allclose(session.run(None, inputs), tenstow.InferenceSession(model).run(None, inputs), atol=5e-3)
