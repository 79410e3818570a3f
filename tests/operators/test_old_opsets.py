"""Opsets 1 to 6, and the experimental operators. ONNX Runtime runs few of the former, so it gets a newer model."""

import numpy as np
import pytest
from conftest import open_oracle
from graphs import build, floats, ints, noise

INPUTS = {"x": noise(2, 3, 4, 3), "c": noise(3), "plane": noise(3, 4), "m": noise(2, 3)}
WEIGHTS = {"two": floats(2).reshape(()), "parts": floats(1, 2), "v": noise(3) + 1, "spread": floats(1, 2, 3)}
WEIGHTS |= {"last": ints(2), "ends": ints(1, 2), "times": ints(1, 1, 2, 1), "to": ints(0, -1), "up": floats(1, 1, 2, 3)}
NORM = "BatchNormalization<{}>(x, v, v, c, spread)"

# An opset, a model in it, and the same model in opset 14.
OLD_AND_NEW = [
    (6, "y = Sub<broadcast=1, axis=1>(x, c)", "b = Unsqueeze(c, ends) y = Sub(x, b)"),
    (1, "y = Div<broadcast=1, axis=1, consumed_inputs=[0,0]>(x, plane)", "b = Unsqueeze(plane, last) y = Div(x, b)"),
    (6, "y = Mul<broadcast=1>(x, c)", "y = Mul(x, c)"),
    (1, "y = Greater<broadcast=1, axis=0>(x, m)", "a = Unsqueeze(m, last) b = Unsqueeze(a, last) y = Greater(x, b)"),
    (6, "y = Gemm<broadcast=1, transA=1>(m, m, c)", "y = Gemm<transA=1>(m, m, c)"),
    (1, 'y = Cast<to="INT32">(x)', "y = Cast<to=6>(x)"),
    (3, "y = Concat(x, x)", "y = Concat<axis=1>(x, x)"),
    (4, "y = Reshape<shape=[0,-1]>(x)", "y = Reshape(x, to)"),
    (5, "y = Tile(x, two, two)", "y = Tile(x, times)"),
    (6, "y = Tile(x, times)", "y = Tile(x, times)"),
    (1, "a, y = Split<axis=1>(x, parts)", "a, y = Split<axis=1>(x, ends)"),
    (1, "y = Pad<paddings=[1,2], value=2.0>(c)", "y = Pad(c, ends, two)"),
    (1, "y = LpPool<kernel_shape=[2,2], p=3.0>(x)", "y = LpPool<kernel_shape=[2,2], p=3>(x)"),
    (6, "s = Shape(m) y = ConstantFill<input_as_shape=1, value=2.0>(s)", "s = Shape(m) y = Expand(two, s)"),
    (1, "y = Selu(x)", "y = Selu<alpha=1.6732, gamma=1.0507>(x)"),
    (6, "y = PRelu(x, c)", "b = Unsqueeze(c, ends) y = PRelu(x, b)"),
    (6, "y = Dropout<is_test=1, ratio=0.9>(x)", "y = Identity(x)"),
    (6, "y = " + NORM.format("is_test=1"), "y = " + NORM.format("epsilon=1e-5")),
    (6, "y, a, b, d, e = " + NORM.format("is_test=0"), "y, a, b = " + NORM.format("training_mode=1")),
    (
        6,
        'y = Upsample<mode="bilinear", height_scale=2.0, width_scale=3.0>(x)',
        'y = Resize<mode="linear", coordinate_transformation_mode="asymmetric">(x, , up)',
    ),
    (
        6,
        """yes = Cast<to=9>(two) y = If(yes)<then_branch = a () => (p) { p = Add<broadcast=1, axis=1>(x, c) },
                                             else_branch = b () => (q) { q = Neg(x) }>""",
        "b = Unsqueeze(c, ends) y = Add(x, b)",
    ),
]


@pytest.mark.parametrize(("opset", "old", "new"), OLD_AND_NEW)
def test_an_old_opset_means_what_a_new_one_says(tenstow, opset, old, new):
    oracle = open_oracle(build(tenstow.folder, new, INPUTS, WEIGHTS, opset=14), optimised=True)
    got = tenstow.run(build(tenstow.folder, old, INPUTS, WEIGHTS, opset=opset), INPUTS)[1]["y"]
    np.testing.assert_allclose(got, oracle.run(None, INPUTS)[0], 1e-5, 1e-5, strict=True)


def test_an_old_dropout_drops_in_training(tenstow):
    inputs = {"x": np.ones(4000, np.float32)}
    y = tenstow.run(build(tenstow.folder, "y = Dropout<is_test=0, ratio=0.75>(x)", inputs, opset=6), inputs)[1]["y"]
    assert set(y) == {0, 4} and 0.85 < y.mean() < 1.15


def test_experimental_operators(check_once):
    body = """a = Affine<alpha=2.0, beta=-1.0>(x) b = ImageScaler<scale=0.5, bias=[1.0,2.0,3.0]>(x)
              c = Scale<scale=3.0>(x) d = Crop<border=[1,2,0,1]>(x) e = Crop<border=[2,1,0,0], scale=[3,2]>(x)
              f = DynamicSlice(x, from, to, axes) g = ParametricSoftplus<alpha=2.0, beta=0.5>(x)
              h = ScaledTanh<alpha=2.0, beta=0.5>(x) i = ThresholdedRelu<alpha=0.3>(x)
              j = MeanVarianceNormalization<across_channels=1>(x) k = MeanVarianceNormalization<normalize_variance=0>(x)
              l = BatchNormalization<spatial=0>(x, v, v, v, v)"""
    inputs = {"x": noise(2, 3, 5, 6), "from": ints(1, -4), "to": ints(3, 99), "axes": ints(1, 3)}
    check_once(body, inputs, {"v": np.abs(noise(3, 5, 6))}, outputs=", ".join("abcdefghijkl"), opset=8, fixed=True)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('y = Cast<to="REAL">(x)', "there is no element type 'REAL'"),
        ("y = Add<broadcast=1, axis=99999999999>(x, x)", "no tensor has an axis 99999999999"),
        ("y = LpPool<kernel_shape=[2,2], p=1.5>(x)", "its p must be a whole number, not 1.5"),
        ("y = Crop<border=[2,0,2,0]>(x)", "an axis has size 3, but its crop needs 4"),
    ],
)
def test_bad_old_nodes_are_refused(tenstow, body, message):
    model = build(tenstow.folder, body, INPUTS, opset=1)
    assert message in tenstow.refusal("run", model, "--inputs", tenstow.save(INPUTS))
