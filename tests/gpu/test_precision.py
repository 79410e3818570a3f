"""`--precision f16`: weights of half the size everywhere, and half arithmetic in the mobile family."""

import numpy as np
import pytest
from conftest import assert_identical
from graphs import build, ints, noise

BODY = "a = Conv<pads=[1,1,1,1]>(x, w) b = Relu(a) c = Conv(b, v) d = Reshape(c, rows) y = Gemm<transB=1>(d, u)"
WEIGHTS = {"w": noise(70, 37, 3, 3) / 18, "v": noise(50, 70, 1, 1) / 6, "u": noise(300, 150) / 12}
INPUTS = {"x": noise(1, 37, 6, 5)}
HALF = ("--precision", "f16")


def error(got, want):
    return np.linalg.norm(got["y"] - want["y"]) / np.linalg.norm(want["y"])


@pytest.fixture
def rounded(tenstow):
    """The outputs with weights that are rounded beforehand."""
    weights = {name: weight.astype("f2").astype("f") for name, weight in WEIGHTS.items()}
    return tenstow.run(build(tenstow.folder, BODY, INPUTS, {**weights, "rows": ints(-1, 150)}), INPUTS)[1]


@pytest.fixture
def model(tenstow, rounded):
    return build(tenstow.folder, BODY, INPUTS, {**WEIGHTS, "rows": ints(-1, 150)})


@pytest.mark.usefixtures("cuda_driver")
@pytest.mark.parametrize("device", ["cpu", "opencl", "cuda"])
def test_weights_are_rounded_and_the_plan_and_the_file_follow(tenstow, model, rounded, device):
    place, compiled = ("--device", device), tenstow.folder / "model.stow"
    report, outputs = tenstow.run(model, INPUTS, *place, *HALF)
    assert error(outputs, rounded) < 1e-5 < error(outputs, tenstow.run(model, INPUTS)[1])
    whole, half = (
        tenstow.report("plan", model, "--inputs", tenstow.save(INPUTS), *place, *flags)["devices"][0]
        for flags in [(), HALF]
    )
    assert half["peak_bytes"] == report["devices"][0]["peak_bytes"]
    assert half["weight_bytes"] < 0.6 * whole["weight_bytes"]
    tenstow.report("compile", model, "-o", compiled, *place, *HALF)
    assert_identical(tenstow.run(compiled, INPUTS, *place)[1], outputs)


@pytest.mark.parametrize("textures", ["on", "off"])
def test_the_mobile_family_multiplies_half_floats_only_when_it_may(tenstow, monkeypatch, model, rounded, textures):
    monkeypatch.setenv("TENSTOW_OPENCL_QUIRKS", "emulated-halves")
    place = ("--device", "opencl", "--textures", textures)
    assert 2e-4 < error(tenstow.run(model, INPUTS, *place, *HALF)[1], rounded) < 3e-3
    assert error(tenstow.run(model, INPUTS, *place)[1], tenstow.run(model, INPUTS)[1]) < 1e-5


def test_a_long_sum_of_half_floats_keeps_growing(tenstow, monkeypatch):
    monkeypatch.setenv("TENSTOW_OPENCL_QUIRKS", "emulated-halves")
    inputs = {"x": np.ones((2, 70_001), "f")}
    model = build(tenstow.folder, "y = MatMul(x, w)", inputs, {"w": np.ones((70_001, 3), "f")})
    assert (tenstow.run(model, inputs, "--device", "opencl", *HALF)[1]["y"] == 70_001).all()


def test_a_weight_with_another_reader_keeps_its_type(tenstow):
    inputs = {"ids": ints(3, 1)}
    model = build(tenstow.folder, "a = Gather(w, ids) y = Gemm<transB=1>(a, w)", inputs, {"w": noise(9, 40)})
    assert_identical(tenstow.run(model, inputs, *HALF)[1], tenstow.run(model, inputs)[1])
