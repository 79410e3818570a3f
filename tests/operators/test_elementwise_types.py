"""Elementwise work, casts and reductions in each element type, on enough elements to fill vectors and leave a rest."""

import numpy as np
import onnx
import pytest
from conftest import CPUS
from graphs import build, ints, noise

INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]
FLOATS = [np.float16, np.float32, np.float64]


def anywhere(dtype, *shape, seed=0):
    """Integers of every magnitude, among them the least and the greatest."""
    limits, random = np.iinfo(dtype), np.random.default_rng(seed)
    values = random.integers(limits.min, limits.max, shape, dtype) >> random.integers(0, limits.bits, shape, dtype)
    values.flat[seed : seed + 2] = limits.min, limits.max
    return values


def outputs_of(nodes):
    """A body with an output for each node."""
    body = " ".join(f"y{index} = {node}" for index, node in enumerate(nodes))
    return body, ", ".join(f"y{index}" for index in range(len(nodes)))


def expect(tenstow, expected, inputs, weights=None, ulps=0):
    """Compares each node with its NumPy result, which serves for the types that ONNX Runtime lacks."""
    body, outputs = outputs_of(list(expected))
    model = build(tenstow.folder, body, inputs, weights, outputs=outputs)
    for flags, isa in CPUS:
        results = tenstow.run(model, inputs, *flags, isa=isa)[1].values()
        for got, (node, want) in zip(results, expected.items(), strict=True):
            tolerance = ulps and ulps * np.finfo(want.dtype).eps
            if tolerance:
                np.testing.assert_allclose(got, want, tolerance, err_msg=f"{node} on {isa}", strict=True)
            else:
                np.testing.assert_array_equal(got, want, f"{node} on {isa}", strict=True)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_wrap_in_their_own_width(tenstow, dtype):
    a, b, bits = anywhere(dtype, 3, 3001), anywhere(dtype, 3, 3001, seed=1), np.iinfo(dtype).bits
    b[2, :100], b[0, 0] = a[2, :100], ~dtype(0)
    shifts = (np.arange(3001) % (bits + 3)).astype(dtype)
    with np.errstate(all="ignore"):
        expected = {
            "Add(a, b)": a + b,
            "Sub(a, b)": a - b,
            "Mul(a, b)": a * b,
            "Div(a, b)": (a - np.fmod(a, b)) // b,
            "Mod(a, b)": a % b,
            "Mod<fmod=1>(a, b)": np.fmod(a, b),
            "Min(a, b)": np.minimum(a, b),
            "Max(a, b)": np.maximum(a, b),
            "Equal(a, b)": a == b,
            "Less(a, b)": a < b,
            "LessOrEqual(a, b)": a <= b,
            "BitwiseAnd(a, b)": a & b,
            "BitwiseOr(a, b)": a | b,
            "BitwiseXor(a, b)": a ^ b,
            "BitwiseNot(a)": ~a,
            "Neg(a)": -a,
            "Abs(a)": np.abs(a),
            "Sign(a)": np.sign(a),
            'BitShift<direction="LEFT">(a, shifts)': a << shifts,
            'BitShift<direction="RIGHT">(a, shifts)': a >> shifts,
            "Pow(a, shifts)": a**shifts,
            "Where(c, a, b)": np.where(a % 3 == 0, a, b),
        }
    expect(tenstow, expected, {"a": a, "b": b, "c": a % 3 == 0, "shifts": shifts})


@pytest.mark.parametrize("source", [np.bool, *INTEGERS, *FLOATS])
def test_casts_between_every_pair_of_types(check, source):
    targets = [np.bool, *INTEGERS, *FLOATS]
    # A float that its target cannot hold has no certain result.
    x = anywhere(source, 5, 1001) if source in INTEGERS else (noise(5, 1001).clip(0, 4) * 30).astype(source)
    body, outputs = outputs_of([f"Cast<to={onnx.helper.np_dtype_to_tensor_dtype(np.dtype(to))}>(x)" for to in targets])
    check(body, {"x": x}, tolerance=0, outputs=outputs)


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.int32, np.float64])
@pytest.mark.parametrize("columns", [1, 3, 49, 2100])
def test_broadcast_and_transposed_operands(check, dtype, columns):
    shapes = {"x": (37, columns), "column": (37, 1), "row": (columns,), "turned": (columns, 37)}
    inputs = {name: np.abs(noise(*shape) * 9).round().astype(dtype) for name, shape in shapes.items()}
    body = "t = Transpose(turned) a = Add(x, column) b = Add(row, t) y = Max(a, b) z = Concat<axis=1>(y, a)"
    check(body, inputs, tolerance=0, outputs="z")


@pytest.mark.parametrize(("dtype", "ulps"), [(np.float32, 1), (np.float64, 4)])
def test_rarer_functions_are_precise_everywhere(tenstow, dtype, ulps):
    sizes = np.concatenate([np.linspace(0, 1, 999), np.geomspace(1e-30, 1e30, 999), [88, 89.4, np.inf, np.nan]])
    x = np.concatenate([sizes, -sizes]).astype(dtype)
    functions = {"Tan": np.tan, "Sinh": np.sinh, "Cosh": np.cosh, "Sign": np.sign}
    functions |= {f"A{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")}
    with np.errstate(all="ignore"):
        expected = {f"{name}(x)": function(x.astype(np.longdouble)) for name, function in functions.items()}
        expected |= {f"Pow(x, {name})": x.astype(np.longdouble) ** power for name, power in [("p", 1.25), ("q", -3)]}
        expected = {node: want.astype(dtype) for node, want in expected.items()}
    expect(tenstow, expected, {"x": x}, {"p": dtype(1.25), "q": dtype(-3)}, ulps)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_functions_agree_with_onnx_runtime(check, dtype):
    names = "Exp Log Tanh Sigmoid Sin Cos Floor Round Sqrt" + " Tan Asin Acos Atan Sinh Cosh" * (dtype == np.float32)
    body, outputs = outputs_of([f"{name}(x)" for name in names.split()])
    check(body, {"x": noise(7, 301, dtype=dtype)}, tolerance=np.finfo(dtype).eps * 20, outputs=outputs)


LAYOUTS = [((37, 2100), 1), ((2100, 37), 0), ((2100, 3), 0), ((2100, 3), 1), ((21, 49), 1), ((3, 21, 1100), 1)]


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.int64, *FLOATS])
@pytest.mark.parametrize(("shape", "axis"), LAYOUTS)
def test_reductions_along_and_across(tenstow, dtype, shape, axis):
    # Small whole numbers have exact sums, and many ties.
    x = np.abs(noise(*shape) * 2).round().astype(dtype)
    if dtype in FLOATS:
        x.flat[[5, 900, 901]] = np.nan
    total = x.sum(axis, np.float64 if dtype in FLOATS else np.int64, keepdims=True)
    expected = {
        "ReduceSum(x, axes)": total.astype(dtype),
        "ReduceMax(x, axes)": x.max(axis, keepdims=True),
        "ReduceMin(x, axes)": x.min(axis, keepdims=True),
        f"ArgMax<axis={axis}>(x)": x.argmax(axis, keepdims=True),
        f"ArgMin<axis={axis}>(x)": x.argmin(axis, keepdims=True),
    }
    if dtype not in FLOATS:
        expected["ReduceMean(x, axes)"] = (total // shape[axis]).astype(dtype)
    expect(tenstow, expected, {"x": x}, {"axes": ints(axis)})


@pytest.mark.parametrize("dtype", [np.int32, np.float32, np.float64])
@pytest.mark.parametrize("axes", [(1, 3), (0, 2)])
def test_reductions_of_axes_that_lie_apart(check, dtype, axes):
    body, outputs = outputs_of(["ReduceSum(x, axes)", "ReduceMax(x, axes)", "ReduceMean(x, axes)"])
    check(body, {"x": (noise(3, 5, 17, 45) * 50).astype(dtype)}, {"axes": ints(*axes)}, outputs=outputs)
