"""`--precision bf16` on the CPU: with its products of bfloat16, with their emulation, and without either."""

import ml_dtypes
import numpy as np
import pytest
from conftest import BF16_SETS, assert_identical
from graphs import build, ints, noise

BF16 = ("--precision", "bf16", "--threads", 3)
pytestmark = pytest.mark.parametrize("isa", [*BF16_SETS, "portable"])


def rounded(*shape):
    """Floats that lose nothing as bfloat16, so that only the order of sums can differ."""
    return noise(*shape).astype(ml_dtypes.bfloat16).astype(np.float32)


def error(tenstow, model, inputs, isa):
    got, want = tenstow.run(model, inputs, *BF16, isa=isa)[1], tenstow.run(model, inputs, "--no-winograd")[1]
    tenstow.check_compiled(model, inputs, got, BF16, isa)
    return np.linalg.norm(got["y"] - want["y"]) / np.linalg.norm(want["y"])


@pytest.mark.parametrize("shape", [(1, 77, 90), (1, 1700, 3), (2, 1, 5), (13, 64, 16), (70, 3101, 70), (700, 33, 40)])
@pytest.mark.parametrize("transposes", [(0, 0), (1, 1)])
def test_matmul(tenstow, isa, shape, transposes):
    (rows, k, columns), (of_x, of_w) = shape, transposes
    inputs = {"x": rounded(*((k, rows) if of_x else (rows, k))), "r": noise(rows, columns)}
    weights = {"w": rounded(*((columns, k) if of_w else (k, columns))), "b": noise(columns)}
    body = f"p = Gemm<transA={of_x}, transB={of_w}>(x, w, b) y = Add(p, r)"
    assert error(tenstow, build(tenstow.folder, body, inputs, weights), inputs, isa) < 2e-6


@pytest.mark.parametrize(
    ("image", "filters", "attributes"),
    [
        ((2, 3, 19, 23), (20, 3, 7, 7), "strides=[2,2], pads=[3,3,3,3]"),
        ((1, 1, 300), (9, 1, 11), "pads=[5,4]"),
        ((1, 25, 31, 29), (70, 25, 1, 1), "group=1"),
        ((1, 201, 6, 7), (17, 201, 3, 3), "pads=[1,1,1,1], dilations=[1,2]"),
        ((1, 70, 7, 6), (48, 35, 3, 1), "group=2, pads=[1,0,1,0]"),
        ((1, 40, 3, 3), (70, 40, 3, 3), "group=1"),
    ],
)
def test_conv(tenstow, isa, image, filters, attributes):
    inputs, weights = {"x": rounded(*image)}, {"w": rounded(*filters), "b": noise(filters[0])}
    model = build(tenstow.folder, f"y = Conv<{attributes}>(x, w, b)", inputs, weights)
    assert error(tenstow, model, inputs, isa) < 1e-5


def test_the_lhs_is_rounded_to_nearest_and_nan_stays_in_its_row(tenstow, isa):
    inputs, weights = {"x": noise(9, 45)}, {"w": rounded(45, 20)}
    inputs["x"][4, 44] = np.uint32(0xFFFF_FFFF).view(np.float32)
    got = tenstow.run(build(tenstow.folder, "y = MatMul(x, w)", inputs, weights), inputs, *BF16, isa=isa)[1]["y"]
    with np.errstate(invalid="ignore"):
        lhs = inputs["x"] if isa == "portable" else inputs["x"].astype(ml_dtypes.bfloat16).astype(np.float32)
    np.testing.assert_allclose(got, lhs @ weights["w"], atol=1e-5)


@pytest.mark.parametrize(
    ("operator", "heads", "queries", "keys", "sizes"),
    [
        ("Attention", (2, 2), 37, 205, (16, 9)),
        ("Attention<is_causal=1>", (4, 2), 131, 131, (32, 32)),
        ("Attention<is_causal=1, left_window_size=20>", (1, 1), 150, 150, (8, 8)),
        ("Attention<softcap=2.0>", (1, 1), 20, 7, (7, 4)),
    ],
)
def test_attention(tenstow, isa, operator, heads, queries, keys, sizes):
    shapes = {"q": (heads[0], queries, sizes[0]), "k": (heads[1], keys, sizes[0]), "v": (heads[1], keys, sizes[1])}
    inputs = {name: noise(2, *shape, 1 + index)[..., 0] for index, (name, shape) in enumerate(shapes.items())}
    apart = error(tenstow, build(tenstow.folder, f"y = {operator}(q, k, v)", inputs, opset=25), inputs, isa)
    assert apart < (6e-3 if isa in BF16_SETS else 1e-6)
    assert (apart > 5e-4) == (isa in BF16_SETS and sizes[0] % 2 == 0)


@pytest.mark.parametrize("width", [128, 131])
def test_an_embedding_is_halved_and_may_be_tied(tenstow, isa, width):
    inputs = {"ids": ints(3, 4099, -1, 70)}
    for body in ("y = Gather(w, ids)", "a = Gather(w, ids) y = Gemm<transB=1>(a, w)"):
        model = build(tenstow.folder, body, inputs, {"w": rounded(4100, width)})
        assert error(tenstow, model, inputs, isa) < 1e-6
        plan = tenstow.report("plan", model, "--inputs", tenstow.save(inputs), *BF16, isa=isa)
        # Only rows of whole pairs can be gathered from the panels of the product.
        assert plan["devices"][0]["weight_bytes"] < 2.2 * 4100 * width * (1 + width % 2)


@pytest.mark.parametrize("width", [129, 130])
def test_a_tied_embedding_is_streamed_from_the_file_of_another_instruction_set(tenstow, isa, width):
    inputs, table, compiled = {"ids": ints(3, 4099, 70)}, rounded(4100, width), tenstow.folder / "m.stow"
    model = build(tenstow.folder, "y = Gather(w, ids) z = Gemm<transB=1>(y, w)", inputs, {"w": table}, outputs="y, z")
    tenstow.report("compile", model, "-o", compiled, *BF16, isa=isa)
    for other in (*BF16_SETS, "portable"):
        outputs = tenstow.run(compiled, inputs, "--memory-limit", "1900KiB", "--threads", 1, isa=other)[1]
        assert np.array_equal(outputs["y"], table[inputs["ids"]])


def test_a_file_is_repacked_for_each_instruction_set(tenstow, isa):
    inputs, weights = {"x": rounded(1, 5, 9, 9)}, {"w": rounded(70, 5, 3, 3)}
    model, compiled = build(tenstow.folder, "y = Conv(x, w)", inputs, weights), tenstow.folder / "m.stow"
    tenstow.report("compile", model, "-o", compiled, *BF16, isa=isa)
    for other in (*BF16_SETS, "portable"):
        assert_identical(tenstow.run(compiled, inputs, isa=other)[1], tenstow.run(model, inputs, *BF16, isa=other)[1])


def test_a_table_of_positions_keeps_its_type(tenstow, isa):
    inputs = {"ids": ints(3, 1)}
    model = build(tenstow.folder, "y = Gather(w, ids)", inputs, {"w": noise(512, 128)})
    assert error(tenstow, model, inputs, isa) == 0


@pytest.mark.parametrize("batch", [1, 9])
def test_a_recurrent_layer_is_halved(tenstow, isa, batch):
    inputs, weights = {"x": rounded(5, batch, 7)}, {"w": rounded(1, 256, 7) / 4, "r": rounded(1, 256, 64) / 8}
    model = build(tenstow.folder, "y = LSTM<hidden_size=64>(x, w, r)", inputs, weights)
    assert error(tenstow, model, inputs, isa) < 1e-5
    plan = tenstow.report("plan", model, "--inputs", tenstow.save(inputs), *BF16, isa=isa)
    assert plan["devices"][0]["weight_bytes"] < 0.7 * weights["r"].nbytes
