"""What the drivers of real GPUs do and PoCL does not, which `TENSTOW_OPENCL_QUIRKS` forces on it."""

import numpy as np
import pytest
from conftest import OPENCL, command
from graphs import build, ints, noise

DEVICE = OPENCL[0][0]
CNN = """a = Conv<pads=[1,1,1,1]>(x, w) b = Relu(a) c = MaxPool<kernel_shape=[2,2], strides=[2,2]>(b)
    d = Conv(c, v) e = GlobalAveragePool(d) f = Flatten(e) y = Softmax(f)"""


@pytest.fixture
def force(monkeypatch):
    return lambda quirk: monkeypatch.setenv("TENSTOW_OPENCL_QUIRKS", quirk)


@pytest.fixture
def cnn(tmp_path):
    inputs = {"x": noise(1, 3, 12, 10)}
    return build(tmp_path, CNN, inputs, {"w": noise(8, 3, 3, 3), "v": noise(70, 8, 1, 1) / 20}), inputs


@pytest.mark.parametrize("quirk", ["", "rough-division"])
def test_division_rounds_as_on_the_cpu(tenstow, force, quirk):
    force(quirk)
    whole = np.arange(1, 300, dtype="f")
    edges = np.float32([0, -0.0, np.inf, -np.inf, np.nan, 1e-30, 1e30, -3])
    a = np.concatenate([noise(5000) * 100, np.outer(whole, whole).ravel(), np.repeat(edges, len(edges))])
    b = np.concatenate([noise(1, 5000)[0], np.tile(whole, len(whole)), np.tile(edges, len(edges))])
    inputs = {"a": a, "b": b}
    model = build(tenstow.folder, "y = Div(a, b) low = Floor(y) root = Sqrt(a)", inputs, outputs="y, low, root")
    outputs = tenstow.run(model, inputs, *DEVICE)[1]
    with np.errstate(all="ignore"):
        assert (a * (1 / b) != a / b).mean() > 0.1, "these quotients would show a reciprocal"
        for name, want in [("y", a / b), ("low", np.floor(a / b)), ("root", np.sqrt(a))]:
            np.testing.assert_array_equal(outputs[name], want, name)


def test_a_nearest_resize_takes_the_pixels_that_the_cpu_does(tenstow, force):
    force("rough-division")
    for before, after in [([14, 21], [46, 69]), ([26, 39], [22, 33]), ([6, 30], [74, 82])]:
        inputs, weights = {"x": noise(1, 1, *before)}, {"sizes": ints(1, 1, *after)}
        attributes = 'coordinate_transformation_mode="asymmetric", nearest_mode="floor"'
        model = build(tenstow.folder, f'y = Resize<{attributes}>(x, "", "", sizes)', inputs, weights)
        np.testing.assert_array_equal(tenstow.run(model, inputs, *DEVICE)[1]["y"], tenstow.run(model, inputs)[1]["y"])


def test_textures_need_no_images_over_buffers(tenstow, force, cnn):
    force("no-images-over-buffers")
    assert tenstow.check(*cnn, targets=OPENCL)["devices"][0]["texture_bytes"] > 0


def test_a_kernel_takes_a_smaller_work_group_or_says_that_it_cannot(tenstow, force, cnn):
    force("small-work-groups")
    tenstow.check(*cnn, targets=OPENCL)
    inputs = {"x": noise(1, 2, 5, 8)}
    model = build(tenstow.folder, "y = Attention(x, x, x)", inputs, opset=23)
    refusal = tenstow.refusal("run", model, "--inputs", tenstow.save(inputs), *DEVICE)
    assert "needs work-groups of 64, but the device gives it no more than 32" in refusal


@pytest.mark.parametrize(("quirk", "flushes"), [("", 0), ("waits-for-flush", 3)])
def test_a_long_run_is_flushed_where_kernels_wait_for_that(tenstow, monkeypatch, force, quirk, flushes):
    force(quirk)
    monkeypatch.setenv("TENSTOW_LOG", "trace")
    inputs = {"x0": noise(2, 5)}
    body = " ".join(f"x{layer + 1} = Softmax(x{layer})" for layer in range(60))
    model = build(tenstow.folder, body, inputs, outputs="x60")
    done = command("run", model, "--inputs", tenstow.save(inputs), *DEVICE)
    assert (done.returncode, sum(line.endswith(" flush") for line in done.stderr.splitlines())) == (0, flushes)


def test_a_device_without_64_bit_integers_leaves_only_those_to_the_cpu(tenstow, force, cnn):
    force("no-int64")
    assert tenstow.check(*cnn, targets=OPENCL)["devices"][1]["launches"] == 0
    inputs = {"x": noise(4, 6)}
    model = build(tenstow.folder, "a = Softmax(x) y = ArgMax(a)", inputs)
    assert [device["launches"] for device in tenstow.check(model, inputs, targets=OPENCL)["devices"]] == [1, 1]
    assert "no 64-bit integers" in command("plan", model, "--shape", "x=4x6", *DEVICE).stdout


@pytest.mark.parametrize(("quirks", "is_copied"), [("", True), ("unified-memory", False)])
def test_unified_memory_copies_only_the_input(tenstow, force, quirks, is_copied):
    force(quirks)
    # The CPU takes the 13 axes, and would write its result over its operand.
    inputs, weights = {"x": noise(4, 6)}, {"wide": ints(*[1] * 11, 4, 6)}
    model = build(
        tenstow.folder, "a = Softmax(x) b = Reshape(a, wide) c = Sin(b) d = Flatten(c) y = Softmax(d)", inputs, weights
    )
    gpu, host = tenstow.check(model, inputs, targets=OPENCL)["devices"]
    assert (host["launches"], gpu["uploaded_bytes"], gpu["downloaded_bytes"]) == (
        1,
        96 + 96 * is_copied,
        192 * is_copied,
    )


@pytest.mark.parametrize("variable", ["TENSTOW_OPENCL_QUIRKS", "TENSTOW_GPU_KERNELS"])
def test_a_setting_that_is_misspelt_is_named(tenstow, monkeypatch, cnn, variable):
    monkeypatch.setenv(variable, "phone")
    assert f"{variable} " in tenstow.refusal("inspect", cnn[0], *DEVICE)
