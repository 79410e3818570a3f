"""Answers at the edges: rounding that can be observed, integers that overflow, empty axes and NaN."""

import itertools

import numpy as np
import pytest
from conftest import CPUS, OPENCL
from graphs import build, floats, ints, noise

HIGHEST, LOWEST = 2**63 - 1, -(2**63)


@pytest.fixture
def results(tenstow):
    """The outputs of a model by name, on each back end."""

    def results(body, inputs, weights=None, **options):
        model = build(tenstow.folder, body, inputs, weights, **options)
        return [tenstow.run(model, inputs, *flags, isa=isa)[1] for flags, isa in (CPUS[0], *OPENCL)]

    return results


@pytest.fixture
def expect(results):
    def expect(want, *model, rtol=0, **options):
        for outputs in results(*model, **options):
            if want.dtype.kind == "f":
                np.testing.assert_allclose(outputs["y"], want, rtol, strict=True)
            else:
                np.testing.assert_array_equal(outputs["y"], want, strict=True)

    return expect


@pytest.mark.parametrize(
    "observer",
    [
        "seen = Identity(a)",
        "seen = Cast<to=1>(a)",
        "wide = Cast<to=1>(a) seen = Exp(wide)",
        "seen = Floor(a)",
        "seen = IsInf(a)",
        "seen = Less(a, x)",
        "seen = ArgMax(a)",
        "seen, at = TopK(a, first)",
        "seen = Gather(a, first)",
        "seen = Concat<axis=0>(a, x)",
        "seen = ReduceMax(a)",
        "masked = Add(a, x) seen = Less(masked, x)",
        "masked = Mul(a, x) seen = ReduceMax(masked)",
        "n = Neg(a) m = Max(n, x) seen = Cast<to=6>(m)",
        "seen = If(yes)<then_branch = t () => (r) { r = Abs(a) }, else_branch = e () => (r) { r = Neg(x) }>",
    ],
)
def test_a_half_float_that_is_observed_has_one_value(expect, observer):
    x, factor = noise(40, 9, dtype=np.float16), np.float16(0.7)
    inputs = {"x": x, "rounded": x * factor, "yes": np.array(True)}
    body = f"a = Mul(x, factor) {observer} y = Sub(a, rounded)"
    expect(np.zeros_like(x), body, inputs, {"factor": factor, "first": ints(1)}, outputs="y, seen")


def test_a_half_float_that_has_overflowed_is_infinite_for_every_reader(expect):
    body = "a = Mul(x, x) flags = IsInf(a) y = Div(a, x)"
    expect(np.float16([2, np.inf]), body, {"x": np.float16([2, 300])}, outputs="y, flags")


@pytest.mark.parametrize("constant", [2**0.5, 0.5**0.5, (2 / np.pi) ** 0.5, 0.044715])
def test_a_constant_of_gelu_keeps_its_value_elsewhere(expect, constant):
    x = np.float16([constant])
    expect(np.float16([0]), "y = Sub(x, c)", {"x": x}, {"c": x[0]})


def test_gelu_with_a_constant_of_half_precision_in_float32_is_not_gelu(check):
    body = "d = Div(x, root) e = Erf(d) o = Add(e, one) m = Mul(x, o) y = Mul(m, half)"
    weights = {"root": np.float32(np.float16(2**0.5)), "one": np.float32(1), "half": np.float32(0.5)}
    check(body, {"x": np.linspace(-2, 2, 50, dtype="f")}, weights, tolerance=1e-6)


@pytest.mark.parametrize(
    ("body", "x", "want"),
    [
        ("y = LeakyRelu<alpha=1e-8>(x)", np.float16([-60000]), np.float16([-6e-4])),
        ("y = ThresholdedRelu<alpha=1.9999>(x)", np.float16([2]), np.float16([2])),
        ("y = com.microsoft.FusedMatMul<alpha=0.001>(x, x)", np.float16([[1000]]), np.float16([[1000]])),
        ("y = Mean(x, x)", floats(3e38), floats(3e38)),
        ("y = ReduceL2<keepdims=0>(x)", floats(3e30, 4e30), np.float32(5e30)),
        ("y = ReduceL2<keepdims=0>(x)", floats(3e-30, -4e-30), np.float32(5e-30)),
        ("y = ReduceL2<keepdims=0>(x)", np.int32([300_000, 400_000]), np.int32(500_000)),
        ("y = ReduceLogSum<keepdims=0>(x)", np.int32([2**30] * 4), np.int32(22)),
        ("y = ReduceMean<keepdims=0>(x)", ints(HIGHEST, HIGHEST - 3), np.int64(HIGHEST - 2)),
        ("y = ReduceMean<keepdims=0>(x)", ints(LOWEST, LOWEST + 3), np.int64(LOWEST + 2)),
        ("y = ReduceMean<keepdims=0>(x)", ints(-9, 4, 3), np.int64(0)),
        ("y = ReduceMean<keepdims=0>(x)", np.uint64([2**64 - 1, 2**64 - 4]), np.uint64(2**64 - 3)),
        ("y = ReduceMean<keepdims=0>(x)", ints(LOWEST, LOWEST, LOWEST), np.int64(LOWEST)),
        ("y = Shrink(x)", ints(HIGHEST - 1), ints(HIGHEST - 1)),
        ("y = Gemm<alpha=2.0>(x, x)", np.int64([[2**30 + 1]]), np.int64([[2 * (2**30 + 1) ** 2]])),
        ("y = ReduceProd<keepdims=0>(x)", floats(2**100, 2**-100, 2**100, 2**-100), np.float32(1)),
        ("y = LogSoftmax(x)", floats(1, np.inf), floats(np.nan, np.nan)),
        ("y = Acosh(x)", floats(-60000), floats(np.nan)),
    ],
)
@pytest.mark.parametrize("constant", [False, True])
def test_a_result_that_fits_is_neither_narrowed_nor_lost(expect, body, x, want, constant):
    expect(np.asarray(want), body, *(({}, {"x": x}) if constant else ({"x": x}, {})), rtol=1e-6)


@pytest.mark.parametrize(
    ("base", "exponent", "want"),
    [
        (np.float16([-1, 1000]), floats(2049, 1.5004), [-1, 31712]),
        (np.float16([-1]), np.int16([2049]), [-1]),
        (floats(-1), ints(2**24 + 1), [-1]),
        (floats(-1), np.float64([2**24 + 1]), [-1]),
        (np.int32([2, 3]), ints(2**32, 4), [0, 81]),
    ],
)
@pytest.mark.parametrize("constant", [False, True])
def test_a_power_keeps_its_exponent(expect, base, exponent, want, constant):
    operands = ({"x": base}, {"k": exponent}) if constant else ({"x": base, "k": exponent}, {})
    expect(np.array(want, base.dtype), "y = Pow(x, k)", *operands)


@pytest.mark.parametrize("step", [1, -1, 3, HIGHEST, LOWEST])
def test_a_slice_takes_extreme_bounds_and_axes_that_are_data(tenstow, step):
    bounds = list(itertools.product([LOWEST, -1, 1, HIGHEST], [LOWEST, -2, 2**31 - 1, HIGHEST]))
    inputs = {"x": noise(5, 40), "axis": ints(0), "step": ints(step)}
    inputs |= {
        f"{side}{n}": ints(bound) for n, pair in enumerate(bounds) for side, bound in zip("se", pair, strict=True)
    }
    body = " ".join(f"y{n} = Slice(x, s{n}, e{n}, axis, step)" for n in range(len(bounds)))
    outputs = ", ".join(f"y{n}" for n in range(len(bounds)))
    for given in ([*inputs], ["x", "axis"], ["x"]):
        feed, weights = ({name: inputs[name] for name in inputs if (name in given) == side} for side in (True, False))
        tenstow.check(build(tenstow.folder, body, feed, weights, outputs=outputs, fixed=True), feed, targets=CPUS[:1])


@pytest.mark.parametrize(
    ("dtype", "factor"), [(np.int32, 1103515245), (np.int32, 70_000), (np.int64, 6364136223846793005), (np.int64, 7)]
)
def test_arithmetic_on_a_shape_wraps(expect, dtype, factor):
    shape = np.array([70_001, 0, 3], dtype)
    body = f"""s = Shape(x) n = Cast<to={6 if dtype == np.int32 else 7}>(s) a = Mul(n, k) b = Mul(a, a) c = Mul(b, b)
               q = Div(c, d) r = Mod(a, d) m = Max(b, r) y = Add(q, m)"""
    once = shape * dtype(factor)
    fourth = (once**4).astype(object)
    quotient = (np.sign(fourth) * (abs(fourth) // 1000)).astype(dtype)
    inputs, weights = {"x": np.zeros(shape, "f")}, {"k": dtype(factor), "d": dtype(1000)}
    expect(quotient + np.maximum(once * once, once % 1000), body, inputs, weights)


def test_a_size_whose_plain_arithmetic_overflows_is_refused(tenstow):
    body = "s = Shape<end=1>(x) n = Cast<to=6>(s) a = Mul(n, n) b = Cast<to=7>(a) y = Slice(x, zero, b)"
    model = build(tenstow.folder, body, inputs := {"x": np.zeros((70_000, 0), "f")}, {"zero": ints(0)})
    assert "overflows" in tenstow.refusal("run", model, "--inputs", tenstow.save(inputs))


@pytest.mark.parametrize(("a", "b"), [(HIGHEST, HIGHEST - 1), (HIGHEST - 1, HIGHEST), (LOWEST, HIGHEST), (HIGHEST, -2)])
def test_a_condition_compares_whole_integers(tenstow, a, b):
    body = (
        "c = Less(a, b) y = If(c)<then_branch = t () => (r) { r = Neg(x) }, else_branch = e () => (r) { r = Abs(x) }>"
    )
    inputs = {"a": np.array(a), "b": np.array(b), "x": floats(1)}
    assert tenstow.check(build(tenstow.folder, body, inputs), inputs)["exact"]


@pytest.mark.parametrize("bounds", [(2**62, 2**62 + 3, 1), (0, HIGHEST, 2**62), (5, 0, LOWEST), (HIGHEST, 0, 1)])
def test_a_range_takes_extreme_bounds(expect, bounds):
    inputs = dict(zip("abc", map(np.int64, bounds), strict=True))
    expect(ints(*range(*bounds)), "y = Range(a, b, c)", inputs)


@pytest.mark.parametrize(("rows", "last"), [(2, "four"), (3, "four"), (3, "minus"), (4, "minus")])
def test_a_computed_zero_or_minus_one_in_a_reshape_has_its_meaning(check, rows, last):
    body = f"s = Shape<end=1>(x) n = Sub(s, three) shape = Concat<axis=0>(n, {last}) y = Reshape(x, shape)"
    check(body, {"x": noise(rows, 4)}, {"three": ints(3), "four": ints(4), "minus": ints(-1)})


@pytest.mark.parametrize(("first", "k"), [("Add(k, one)", -1), ("Sub(rows, k)", 3), ("Sub(rows, k)", 1)])
def test_a_zero_from_data_copies(check, first, k):
    body = f"rows = Shape<end=1>(x) n = {first} shape = Concat<axis=0>(n, minus) y = Reshape(x, shape)"
    inputs = {"x": noise(3, 4), "given": ints(k)}
    check("k = Reshape(given, one) " + body, inputs, {"one": ints(1), "minus": ints(-1)})


def test_a_reversed_slice_of_a_short_axis_is_not_read_backwards_by_a_map(check):
    body = "a = Slice(x, last, two, two, step) b = Slice(a, last, lowest, one, last) y = Mul(b, b)"
    weights = {"last": ints(-1), "one": ints(1), "two": ints(2), "lowest": ints(LOWEST)}
    check("step = Reshape(given, one) " + body, {"x": noise(2, 3, 6), "given": ints(-1)}, weights)


@pytest.mark.parametrize("operator", ["MatMul", "Conv"])
def test_every_instruction_set_keeps_a_sum_whose_last_product_alone_overflows(tenstow, operator):
    x, w = np.zeros((9, 16), "f"), np.zeros((16, 5), "f")
    x[:, :2], w[:2] = 2e38, [[-1], [2]]
    if operator == "Conv":
        x, w = x.T[None].copy(), np.stack([w.T, 0 * w.T], -1)
    model = build(tenstow.folder, f"y = {operator}(x, w)", {"x": x}, {"w": w})
    for flags, isa in CPUS:
        assert (tenstow.run(model, {"x": x}, *flags, isa=isa)[1]["y"] == np.float32(2e38)).all(), isa


def test_a_size_beyond_the_limit_is_refused(tenstow):
    model = build(tenstow.folder, "y = Expand(x, shape)", {"x": noise(0, 1)}, {"shape": ints(1, 2**62)})
    assert "no size may pass 2^61" in tenstow.refusal("inspect", model)


def test_scattered_half_floats_are_summed_before_they_are_rounded(expect):
    inputs = {"x": np.float16([0]), "at": np.zeros(3000, "i8"), "ones": np.ones(3000, "f2")}
    expect(np.float16([3000]), 'y = ScatterElements<reduction="add">(x, at, ones)', inputs)


def test_a_zero_from_the_shape_of_another_tensor_copies(check):
    check("s = Shape(z) y = Reshape(x, s)", {"x": noise(3, 4), "z": noise(0, 4)})


def test_a_merge_of_empty_axes_is_refused_only_where_a_zero_would_copy(tenstow, expect):
    body = """b = Shape<end=1>(x) s = Shape<start=1, end=2>(x) n = Mul(b, s) shape = Concat<axis=0>(n, last)
              y = Reshape(x, shape)"""
    expect(noise(0, 4), body, {"x": noise(0, 3, 4)}, {"last": ints(4)})
    model = build(tenstow.folder, body, inputs := {"x": noise(2, 0, 4)}, {"last": ints(-1)})
    assert "computed 0" in tenstow.refusal("run", model, "--inputs", tenstow.save(inputs))


@pytest.mark.parametrize("operator", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("fixed", [False, True])
def test_an_empty_axis_has_an_empty_softmax(expect, operator, dtype, fixed):
    x = np.zeros((2, 0, 3), dtype)
    expect(x, f"y = {operator}<axis=1>(x)", {"x": x}, fixed=fixed)


def test_the_mean_of_nothing_is_zero(expect):
    expect(np.zeros((1, 3), "f"), "y = ReduceMean(x, axes)", {"x": noise(0, 3)}, {"axes": ints(0)})


@pytest.mark.parametrize("stop", ["Less(i, two)", "Less(sum, five)"])
def test_a_loop_without_a_condition_stops_when_its_body_says(check, stop):
    body = f"""none = SequenceEmpty() y, items = Loop(n, , x, none)<body = b (int64 i, bool c, float v, seq(float) s) =>
               (more, sum, t) {{ sum = Add(v, v) t = SequenceInsert(s, sum) more = {stop} }}>
               z = ConcatFromSequence<axis=0, new_axis=1>(items)"""
    weights = {"n": np.int64(9), "two": np.int64(2), "five": np.float32(5)}
    check(body, {"x": np.array(1, "f")}, weights, outputs="y, z")


def test_a_loop_that_reads_its_sequence_may_stop_early(tenstow):
    body = """start = SequenceConstruct(x) items = Loop(n, , start)<body = b (int64 i, bool c, seq(float) s) =>
              (more, t) { v = SequenceAt(s, i) w = Add(v, v) t = SequenceInsert(s, w) more = Less(w, limit) }>
              y = ConcatFromSequence<axis=0, new_axis=1>(items)"""
    inputs = {"x": np.array(1, "f")}
    model = build(tenstow.folder, body, inputs, {"n": np.int64(3), "limit": np.float32(5)})
    tenstow.check(model, inputs)
    tenstow.check(model, {"x": np.array(9, "f")})


@pytest.mark.parametrize(
    ("rounding", "offset"), [("floor", 0), ("ceil", 1), ("round_prefer_floor", 0.5), ("round_prefer_ceil", 0.5)]
)
@pytest.mark.parametrize(("old", "new"), [(20, 6), (20, 26), (14, 46), (3_000_001, 999_983)])
def test_nearest_resize_is_exact(expect, rounding, offset, old, new):
    numerators, denominator = (2 * np.arange(new) + 1) * old - new, 2 * new
    nudge = int(offset * denominator) - (rounding in ("ceil", "round_prefer_floor"))
    want = np.clip((numerators + nudge) // denominator, 0, old - 1).astype("i4")
    body = f'y = Resize<nearest_mode="{rounding}">(x, , , sizes)'
    expect(want, body, {"x": np.arange(old, dtype="i4")}, {"sizes": ints(new)})


def test_linear_resize_keeps_its_fractions_on_a_long_axis(results):
    count = 1_000_000
    body = 'y = Resize<mode="linear", coordinate_transformation_mode="asymmetric">(x, , , sizes)'
    for outputs in results(body, {"x": np.arange(count, dtype="f") % 2}, {"sizes": ints(3 * count)}):
        np.testing.assert_allclose(outputs["y"][-12:-6], np.array([0, 1, 2, 3, 2, 1]) / 3, atol=1e-6)


@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize("coordinates", ["asymmetric", "half_pixel"])
def test_a_scale_that_was_rounded_picks_what_onnx_runtime_does(tenstow, rounding, coordinates):
    scales = {f"s{tenths}": floats(tenths / 10) for tenths in range(1, 30)}
    resize = f'Resize<nearest_mode="{rounding}", coordinate_transformation_mode="{coordinates}">'
    body = " ".join(f"y{name} = {resize}(x, , {name})" for name in scales)
    inputs, outputs = {"x": np.arange(100, dtype="f")}, ", ".join(f"y{name}" for name in scales)
    tenstow.check(build(tenstow.folder, body, inputs, scales, outputs=outputs), inputs, targets=CPUS[:1])


@pytest.mark.parametrize("queries", [2, 40])
def test_attention_zeroes_only_the_rows_that_its_mask_hides(results, queries):
    q, mask = np.ones((1, 1, queries, 8), "f"), np.ones((queries, 5), bool)
    q[0, 0, :2, 0], mask[1] = np.nan, False
    inputs = {"q": q, "k": np.ones((1, 1, 5, 8), "f"), "mask": mask}
    for outputs in results("y = Attention(q, k, k, mask)", inputs, opset=23):
        rows = outputs["y"][0, 0]
        assert np.isnan(rows[0]).all() and not rows[1].any() and np.allclose(rows[2:], 1)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_grid_sample_takes_far_coordinates_to_the_border_and_keeps_nan(expect, mode):
    grid = np.float32([[[[np.nan, 0], [1e30, 0], [-np.inf, 0]]]])
    body = f'y = GridSample<mode="{mode}", padding_mode="border">(x, grid)'
    expect(np.float32([[[[np.nan, 7, 3]]]]), body, {"x": np.float32([[[[3, 5, 7]]]]), "grid": grid}, rtol=1e-6)


def test_without_winograd_a_huge_value_reaches_only_its_windows(tenstow):
    x, weights = noise(1, 32, 24, 24), {"w": noise(32, 32, 3, 3)}
    model = build(tenstow.folder, "y = Conv<pads=[1,1,1,1]>(x, w)", {"x": x}, weights)
    clean = tenstow.run(model, {"x": x})[1]["y"]
    x[0, 0, 9, 9] = 1e30
    spoilt = [
        ~np.isclose(tenstow.run(model, {"x": x}, *flags)[1]["y"], clean, atol=1e-2) for flags in ([], ["--no-winograd"])
    ]
    assert spoilt[0].any((0, 1)).sum() > 9 == spoilt[1].any((0, 1)).sum()
