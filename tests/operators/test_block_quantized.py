"""Products by block-quantised weights that quantise their activations, and tables that share those weights."""

import numpy as np
import pytest
from conftest import CPUS, assert_identical
from graphs import build, noise
from test_quantized import EVERYWHERE, U8, launches, octets, scales, weight_bytes


def quantized(columns, depth, bits=4, block=32, zeros=None, dtype=np.float32):
    """The constants of a `MatMulNBits`, and a function that writes the node."""
    count = -(-depth // block)
    weights = {"w": octets(U8, columns, count, block * bits // 8), "s": scales(columns, count).astype(dtype)}
    if zeros == "float":
        weights["z"] = (noise(columns, count) + 8).astype(dtype)
    elif zeros:
        weights["z"] = octets(U8, columns, -(-count * bits // 8))

    def product(x, level=4):
        attributes = f"K={depth}, N={columns}, bits={bits}, block_size={block}, accuracy_level={level}"
        return f"com.microsoft.MatMulNBits<{attributes}>({x}, w, s{', z' if zeros else ''})"

    return weights, product


def tied(columns, depth, bits=4, level=4, **options):
    """A look-up and a product that read the same constants."""
    weights, product = quantized(columns, depth, bits, **options)
    parameters = "s, z" if "z" in weights else "s"
    body = f"""table = Reshape(w, shape)
               e = com.microsoft.GatherBlockQuantized<bits={bits}, block_size=32>(table, ids, {parameters})
               y = {product("x", level)}"""
    inputs = {"ids": np.array([[0, columns - 1, 33, 34, -2]]), "x": noise(2, depth).astype(weights["s"].dtype)}
    return body, inputs, {**weights, "shape": np.array([columns, -1])}


@pytest.mark.parametrize("rows", [1, 3, 50])
@pytest.mark.parametrize(
    ("bits", "block", "depth", "zeros"),
    [(4, 32, 1000, None), (4, 16, 77, "packed"), (4, 256, 600, "packed"), (8, 64, 192, "packed"), (8, 32, 96, None)],
)
def test_activations_are_rounded_as_onnx_runtime_rounds_them(tenstow, rows, bits, block, depth, zeros):
    weights, product = quantized(125, depth, bits, block, zeros)
    inputs = {"x": noise(1, rows, depth), "r": noise(1, rows, 125)}
    body = f"p = {product('x')} b = Add(p, bias) t = Add(b, r) y = Tanh(t)"
    weights["s"] /= 1 << (bits - 3)
    model = build(tenstow.folder, body, inputs, {**weights, "bias": noise(125)}, fixed=True)
    tenstow.check(model, inputs, targets=CPUS)
    assert launches(tenstow, model, inputs) == ["blocked_matmul+bias+residual+tanh"]


@pytest.mark.parametrize("level", [0, 1, 2, 3, 4])
def test_only_level_4_rounds_activations(tenstow, level):
    weights, product = quantized(40, 64)
    # Beside the first value of its block, the second is below half a step.
    x = np.zeros((2, 64), np.float32)
    x[:, 0], x[1, 1] = 1, 0.003
    y = tenstow.run(build(tenstow.folder, f"y = {product('x', level)}", {"x": x}, weights), {"x": x})[1]["y"]
    assert np.array_equal(y[0], y[1]) == (level == 4)


@pytest.mark.parametrize("level", [0, 4])
def test_activations_of_any_layout(tenstow, level):
    weights, product = quantized(70, 80, zeros="packed")
    inputs = {"x": noise(3, 80, 2)}
    model = build(tenstow.folder, f"t = Transpose<perm=[0,2,1]>(x) y = {product('t', level)}", inputs, weights)
    tenstow.check(model, inputs, targets=CPUS)


@pytest.mark.parametrize(
    "options", [{}, {"zeros": "packed", "level": 0}, {"bits": 8, "zeros": "packed"}, {"dtype": np.float16}], ids=str
)
def test_a_tied_table_is_held_once_by_any_device_from_any_file(tenstow, options):
    body, inputs, weights = tied(1000, 256, **options)
    model = build(tenstow.folder, body, inputs, weights, outputs="e, y")
    # Only the CPU rounds activations.
    tenstow.check(model, inputs, 1e-2, EVERYWHERE)
    files, targets = [model], [EVERYWHERE[0], CPUS[-1], EVERYWHERE[-1]]
    for flags, isa in (targets[0], targets[-1]):
        files.append(tenstow.folder / f"{len(files)}.stow")
        tenstow.report("compile", model, "-o", files[-1], *flags, isa=isa)
    for flags, isa in targets:
        results = [tenstow.run(file, inputs, *flags, isa=isa)[1] for file in files]
        for file, result in zip(files, results, strict=True):
            assert_identical(result, results[0])
            assert weight_bytes(tenstow, file, inputs, *flags) < 1.06 * sum(each.nbytes for each in weights.values())


@pytest.mark.parametrize("room", [0, 3 << 20])
def test_a_tied_table_is_streamed_in_slices_and_rows(tenstow, room):
    """With more room the scales are resident, and only the weights are streamed."""
    body, inputs, weights = tied(20001, 768, zeros="packed")
    model, compiled = build(tenstow.folder, body, inputs, weights, outputs="e, y"), tenstow.folder / "model.stow"
    tenstow.report("compile", model, "-o", compiled, isa=CPUS[0][1])
    for (flags, isa), file in zip([CPUS[0], CPUS[0], CPUS[-1]], [model, compiled, compiled], strict=True):
        job = (file, "--inputs", tenstow.save(inputs), *flags)
        limit = tenstow.report("plan", *job, isa=isa)["devices"][0]["minimum_limit_bytes"] + room
        assert tenstow.report("plan", *job, "--memory-limit", limit, isa=isa)["devices"][0]["streamed_bytes"] > 7 << 20
        expected = tenstow.run(model, inputs, *flags, isa=isa)[1]
        assert_identical(tenstow.run(file, inputs, *flags, "--memory-limit", limit, isa=isa)[1], expected)
