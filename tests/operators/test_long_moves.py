"""Look-ups, sorts, scans, copies and transforms at the sizes and layouts that choose their faster paths."""

import numpy as np
import pytest
from graphs import build, ints, noise

SIZES = [np.uint8, np.float16, np.float32, np.int64]


def values(shape, dtype, spread=100):
    return (np.abs(noise(*shape)) * spread / 4).astype(dtype)


def picks(size, *shape, dtype=np.int64):
    return np.random.default_rng(shape).integers(-size, size, shape).astype(dtype)


@pytest.mark.parametrize("dtype", SIZES)
def test_gathers_along_every_axis(check, dtype):
    body = """a = Gather<axis=0>(x, few) b = Gather<axis=1>(x, many) c = Gather<axis=2>(x, few)
              t = Transpose<perm=[2,0,1]>(x) d = Gather<axis=2>(t, many) e = Gather<axis=0>(t, few)
              f = GatherElements<axis=0>(x, each) g = GatherElements<axis=1>(x, each)
              h = GatherElements<axis=2>(x, each)
              i = GatherND(x, pairs) j = GatherND<batch_dims=1>(x, batched) k = Gather(wide, few)"""
    inputs = {"x": values((5, 301, 7), dtype), "few": picks(5, 2, 3), "many": picks(301, 600, dtype=np.int32)}
    inputs |= {"each": picks(5, 4, 290, 6), "pairs": picks(5, 700, 2), "batched": picks(7, 5, 300, 2)}
    check(body, inputs | {"wide": values((5, 40_000), dtype)}, outputs="a, b, c, d, e, f, g, h, i, j, k", fixed=True)


def test_gathered_rows_of_every_short_length(check):
    widths = [2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 64, 65]
    tables = {f"x{width}": values((9, width), np.uint8) for width in widths}
    body = " ".join(f"y{width} = Gather(x{width}, at)" for width in widths)
    check(body, tables | {"at": picks(9, 300)}, outputs=", ".join(f"y{width}" for width in widths))


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.float32, np.float64])
@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
def test_scatters_keep_the_order_of_their_updates(check, dtype, reduction):
    how = f'reduction="{reduction}"'
    body = f"""a = ScatterElements<axis=0, {how}>(x, at, u) b = ScatterElements<axis=1, {how}>(x, at, u)
               turned = Transpose(lines) c = ScatterElements<axis=1, {how}>(x, at, turned)"""
    updates = (noise(290, 300) / 2 + 1.5).astype(dtype)
    inputs = {"x": values((290, 300), dtype), "at": picks(290, 290, 300), "u": updates, "lines": updates.T.copy()}
    check(body, inputs, outputs="a, b, c")


@pytest.mark.parametrize("reduction", ["add", "max"])
def test_scattered_rows_from_a_transposed_view(check, reduction):
    body = f'u = Transpose<perm=[1,0,2]>(v) y = ScatterND<reduction="{reduction}">(x, at, u)'
    check(body, {"x": noise(9, 37), "at": picks(9, 70, 3, 1), "v": noise(3, 70, 37)})


def test_the_first_bad_index_is_reported_on_any_number_of_threads(tenstow):
    inputs = {"x": noise(300, 400), "at": picks(300, 300, 400)}
    inputs["at"][17, 5], inputs["at"][250, 5] = 1234, -5678
    for body in ("y = GatherElements<axis=1>(x, at)", "y = ScatterElements<axis=1>(x, at, x)"):
        arguments = ("run", build(tenstow.folder, body, inputs), "--inputs", tenstow.save(inputs), "--threads")
        assert all("index 1234 is out of range" in tenstow.refusal(*arguments, threads) for threads in (1, 4))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64])
def test_sorts_by_each_method(check, dtype):
    counts = {"one": ints(1), "few": ints(16), "some": ints(40), "most": ints(900)}
    body = " ".join(f"{name}_of, {name}_at = TopK<largest={at % 2}>(x, {name})" for at, name in enumerate(counts))
    body += " down_of, down_at = TopK<axis=0>(x, one) e = NonZero(flags)"
    body += f" known = Cast<to={7 if dtype == np.int32 else 1}>(x) a, b, c, d = Unique<sorted=0>(known)"
    outputs = ", ".join(f"{name}_of, {name}_at" for name in [*counts, "down"]) + ", a, b, c, d, e"
    x = (noise(5, 1100) * 90).round().astype(dtype) + dtype(0)
    check(body, {"x": x, "flags": noise(3, 20, 50) > 0}, counts, outputs=outputs)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64])
@pytest.mark.parametrize("attributes", ["exclusive=0", "exclusive=1", "reverse=1", "exclusive=1, reverse=1"])
def test_scans_along_every_axis(check, dtype, attributes):
    scans = {"a": "x, first", "b": "x, middle", "c": "x, last", "d": "t, first", "e": "t, last"}
    body = "t = Transpose(x) " + " ".join(f"{name} = CumSum<{attributes}>({of})" for name, of in scans.items())
    axes = {name: np.int64(axis) for axis, name in enumerate(["first", "middle", "last"])}
    check(body, {"x": values((1100, 19, 3), dtype)}, axes, outputs=", ".join(scans))


@pytest.mark.parametrize("dtype", SIZES)
def test_transposes_of_every_width_in_both_directions(check, dtype):
    widths, body = [2, 3, 4, 5, 8, 17, 70], ""
    for n in widths:
        body += f""" a{n} = Transpose(x{n}) b{n} = Transpose(z{n}) r{n} = Slice(x{n}, last, before, columns, last)
                     c{n} = Transpose(r{n}) t{n} = Transpose(x{n}) d{n} = Slice(t{n}, last, before, columns, last)
                     row{n} = Gather(x{n}, last) e{n} = Expand(row{n}, tall)"""
    inputs = {f"x{n}": values((301, n), dtype) for n in widths} | {f"z{n}": values((n, 301), dtype) for n in widths}
    weights = {"last": ints(-1), "before": ints(-999), "columns": ints(1), "tall": ints(37, 1)}
    check(body, inputs, weights, outputs=", ".join(f"{name}{n}" for name in "abcde" for n in widths))


@pytest.mark.parametrize("mode", ["edge", "reflect", "wrap"])
def test_padding_along_three_axes(check, mode):
    check(f'y = Pad<mode="{mode}">(x, pads)', {"x": noise(2, 4, 5, 6)}, {"pads": ints(0, 1, 0, 3, 0, 2, 4, 1)})


@pytest.mark.parametrize("length", [1, 2, 9, 400, 1009, 2 * 1013])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_transforms_of_any_length(tenstow, length, dtype):
    """NumPy is the oracle, since ONNX Runtime loses digits on most lengths."""
    inputs = {"real": noise(3, length, 1, dtype=dtype), "both": noise(length, 3, 2, dtype=dtype)}
    body = "a = DFT(real) b = DFT<onesided=1>(real) c = DFT(both, , first)"
    model = build(tenstow.folder, body, inputs, {"first": np.int64(0)}, outputs="a, b, c")
    outputs = tenstow.run(model, inputs, "--threads", 3)[1]
    real, both = np.float64(inputs["real"][..., 0]), np.float64(inputs["both"]) @ [1, 1j]
    for name, want in {"a": np.fft.fft(real), "b": np.fft.rfft(real), "c": np.fft.fft(both, axis=0)}.items():
        np.testing.assert_allclose(outputs[name] @ [1, 1j], want, atol=50 * np.finfo(dtype).eps * abs(want).max())


def test_a_transform_that_is_too_long_is_refused(tenstow):
    inputs = {"x": noise(1, 4, 1)}
    model = build(tenstow.folder, "y = DFT(x, length)", inputs, {"length": np.int64(1 << 34)})
    assert "a transform takes at most" in tenstow.refusal("plan", model, "--inputs", tenstow.save(inputs))


def test_many_dynamic_inputs_are_joined_split_and_added(check):
    inputs = {f"x{index}": noise(index % 3, 2) + np.float32(index) for index in range(300)}
    terms = {f"t{index}": noise(*[(1, 3), (2, 1), (2, 3)][index % 3]) for index in range(150)}
    sizes = " ".join(f"n{name} = Shape<end=1>({name})" for name in inputs)
    parts = ", ".join(f"p{name}" for name in inputs)
    body = f"""y = Concat<axis=0>({", ".join(inputs)}) {sizes} s = Concat<axis=0>({", ".join(f"n{x}" for x in inputs)})
               {parts} = Split(y, s) z = Concat<axis=0>(px299, px17, px274) total = Sum({", ".join(terms)})"""
    check(body, inputs | terms, outputs="y, z, total")


def test_a_product_of_constants_is_made_as_the_model_loads(tenstow):
    inputs, weights = {"x": noise(2, 700)}, {"table": noise(1, 700, 96), "w": noise(130, 96), "b": noise(130)}
    body = "t = Transpose(w) p = MatMul(table, t) s = Add(p, b) m = Where(never, b, s) y = MatMul(x, m)"
    model = build(tenstow.folder, body, inputs, weights | {"never": np.array([False])})
    tenstow.check(model, inputs)
    assert tenstow.report("inspect", model, "--bytecode")["bytecode"].count("launch ") == 1


@pytest.mark.parametrize("classes", [1, 8, 9, 100, 40_000])
@pytest.mark.parametrize("fixed", [False, True])
def test_samples_are_found_among_any_number_of_classes(tenstow, classes, fixed):
    likely = sorted({0, classes // 3, classes - 1})
    logits = np.full((2, classes), -np.inf, np.float32)
    logits[0, likely], logits[1, classes // 2] = 0, 5
    model = build(tenstow.folder, "y = Multinomial<sample_size=900, seed=1.0>(x)", {"x": logits}, fixed=fixed)
    samples = tenstow.run(model, {"x": logits})[1]["y"]
    found, counts = np.unique(samples[0], return_counts=True)
    assert list(found) == likely and counts.min() > 700 / len(likely) and set(samples[1]) == {classes // 2}


@pytest.mark.parametrize("k", [0, 3, -4, 2**40, -(2**40)])
def test_triangles_and_diagonals(check, k):
    body = f"a = Trilu(x, k) b = Trilu<upper=0>(x, k) c = EyeLike<k={max(min(k, 99), -99)}>(x)"
    check(body, {"x": noise(21, 37)}, {"k": np.int64(k)}, outputs="a, b, c")


def test_suppression_that_needs_several_batches_of_candidates(check):
    corners = np.abs(noise(1, 900, 2)) * 4
    inputs = {"boxes": np.concatenate([corners, corners + 5], 2), "scores": noise(1, 2, 900)}
    limits = {"most": ints(40), "overlap": np.float32([0.5])}
    check("y = NonMaxSuppression(boxes, scores, most, overlap)", inputs, limits)


def test_determinants_of_several_blocks(check):
    check("y = Det(x)", {"x": noise(3, 19, 19)}, tolerance=1e-4)
