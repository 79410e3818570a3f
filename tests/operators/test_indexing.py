"""Operators that select, sort and update elements, against ONNX Runtime."""

import numpy as np
import pytest
from graphs import build, floats, ints, noise


@pytest.mark.parametrize("reduction", ["add", "mul", "max", "min"])
def test_scatter_with_repeated_indices(check, reduction):
    body = f"""s = Shape(u) wide = Expand(column, s) rows = ScatterElements<reduction="{reduction}">(x, wide, u)
               each = ScatterElements<axis=1, reduction="{reduction}">(x, few, v)
               slices = ScatterND<reduction="{reduction}">(x, column, u)"""
    inputs = {"x": noise(4, 9), "u": noise(6, 9), "column": ints(3, 0, -1, 0, 2, 0).reshape(6, 1)}
    inputs |= {"few": ints(8, -1, 0, 2, 2, 5).reshape(2, 3), "v": noise(2, 3)}
    check(body, inputs, outputs="rows, each, slices")


def test_a_scatter_outside_its_table_names_the_input_and_the_index(tenstow):
    inputs = {"x": noise(4), "where": ints(1, 4), "u": noise(2)}
    model = build(tenstow.folder, "y = ScatterElements(x, where, u)", inputs)
    message = tenstow.refusal("run", model, "--inputs", tenstow.save(inputs))
    assert "input 'where'" in message and "index 4 is out of range for an axis of size 4" in message


def test_filters_and_what_follows_them(check):
    body = """big = Greater(x, half) where = NonZero(big) rows = Transpose(where) picked = GatherND(x, rows)
              twice = Add(picked, picked) y = ScatterND(x, rows, twice) kept = Compress<axis=1>(x, flags)"""
    for half in (0.5, 99):
        inputs = {"x": noise(3, 4, 50), "flags": np.array([True, False, True]), "half": floats(half)}
        check(body, inputs, outputs="where, y, kept")


@pytest.mark.parametrize("attributes", ["sorted=1", "sorted=0", "axis=0", "axis=1, sorted=0"])
def test_unique(check, attributes):
    x = np.tile((noise(40, 3) > 0).astype(np.int64), (1, 2))
    check(
        f"y, first, inverse, counts = Unique<{attributes}>(x)",
        {"x": x},
        outputs="y, first, inverse, counts",
        fixed=True,
    )


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_prefers_the_earlier_of_equals(check, largest):
    inputs = {"x": noise(2, 900, 3).round(1), "k": ints(40)}
    check(f"y, at = TopK<axis=1, largest={largest}>(x, k)", inputs, outputs="y, at", fixed=True)


@pytest.mark.parametrize("centred", [0, 1])
def test_non_max_suppression(check, centred):
    weights = {"most": ints(25), "overlap": floats(0.3), "least": floats(0.1)}
    body = f"y = NonMaxSuppression<center_point_box={centred}>(boxes, scores, most, overlap, least)"
    check(body, {"boxes": abs(noise(2, 150, 4)), "scores": noise(2, 3, 150)}, weights)


@pytest.mark.parametrize("axes", [(0, 2), (-1, 1), (3, 0)])
def test_axes_may_be_data(check, axes):
    body = """sum = ReduceSum<keepdims=0>(x, axes) most = ReduceMax(x, axes) thin = Squeeze(most, axes)
              wide = Unsqueeze(sum, axes) cut = Slice(x, starts, ends, axes, steps) padded = Pad(x, pads, , axes)
              axis = Gather(axes, zero) running = CumSum(x, axis) shaped = Reshape(x, shape)"""
    inputs = {"x": noise(3, 4, 5, 6), "axes": ints(*axes), "steps": ints(-2, 1), "pads": ints(1, -1, 0, 2)}
    inputs["shape"] = ints(0, -1, 5) if axes[0] else ints(-1, 0, 2)
    weights = {"starts": ints(9, 1), "ends": ints(-9, 3), "zero": np.int64(0)}
    check(body, inputs, weights, outputs="sum, thin, wide, cut, padded, running, shaped", fixed=True)


@pytest.mark.parametrize(("axes", "message"), [((0, 2), "has no axis 2"), ((1, -1), "axis 1 is given twice")])
def test_axes_that_are_data_are_checked(tenstow, axes, message):
    inputs = {"x": noise(3, 4), "axes": ints(*axes)}
    model = build(tenstow.folder, "y = ReduceSum(x, axes)", inputs, fixed=True)
    assert message in tenstow.refusal("run", model, "--inputs", tenstow.save(inputs))


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
def test_padding_may_be_wider_than_its_axis(tenstow, mode):
    inputs = {"x": noise(2, 3)}
    model = build(tenstow.folder, f'y = Pad<mode="{mode}">(x, pads)', inputs, {"pads": ints(0, 7, 1, 4)}, fixed=True)
    np.testing.assert_array_equal(tenstow.run(model, inputs)[1]["y"], np.pad(inputs["x"], [(0, 1), (7, 4)], mode))


def test_reflection_needs_room_in_a_dynamic_axis(tenstow):
    inputs = {"x": noise(3)}
    model = build(tenstow.folder, 'y = Pad<mode="reflect">(x, pads)', inputs, {"pads": ints(0, 3)})
    assert "size 3 is too short for this padding" in tenstow.refusal("run", model, "--inputs", tenstow.save(inputs))


def test_wrapping_may_be_wider_than_a_dynamic_axis(check):
    check('y = Pad<mode="wrap">(x, pads)', {"x": noise(2, 3)}, {"pads": ints(1, 7, 3, 4)})


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize(
    ("axis", "empty", "full"),
    [(0, (0, 0), (3, 2)), (1, (5, 0), (3, 2)), (0, (0, 7, 1), (1, 2, 3)), (0, (0, 4), (0, 2))]
    + [(1, (0, 0, 0), (1, 2, 3)), (2, (1, 1, 0, 1), (1, 2, 3, 4)), (1, (2, 0, 3), (4, 0, 1))],
)
def test_concat_skips_an_empty_operand_of_another_shape(tenstow, axis, empty, full, fixed):
    inputs = {"e": noise(*empty), "x": noise(*full)}
    model = build(tenstow.folder, f"y = Concat<axis={axis}>(e, x, e, x)", inputs, fixed=fixed)
    want = np.concatenate([inputs["x"]] * 2, axis) if inputs["x"].size else inputs["e"]
    np.testing.assert_array_equal(tenstow.run(model, inputs)[1]["y"], want, strict=True)


def test_concat_refuses_a_full_operand_of_another_shape(tenstow):
    inputs = {"a": noise(1, 3), "b": noise(2, 4)}
    model = build(tenstow.folder, "y = Concat<axis=0>(a, b)", inputs)
    assert "axis 1 has sizes 3 and 4" in tenstow.refusal("run", model, "--inputs", tenstow.save(inputs))


def test_unique_slices_of_a_dynamic_size(tenstow):
    inputs = {"x": ints([2, 1], [0, 5], [2, 1])}
    model = build(tenstow.folder, "y = Unique<axis=0>(x)", inputs)
    np.testing.assert_array_equal(tenstow.run(model, inputs)[1]["y"], [[0, 5], [2, 1]])
