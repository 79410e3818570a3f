"""Limits, plans and copies, from Python."""

import gc
import tracemalloc

import numpy as np
import pytest
import tenstow
from graphs import build, noise

MIB = 1 << 20


@pytest.fixture
def layers(tmp_path):
    """A model of three matmuls, each with 4 MiB of weights."""
    weights = {name: noise(1024, 1024) / scale for name, scale in (("a", 30), ("b", 31), ("c", 32))}
    body = "p = MatMul(x, a) q = MatMul(p, b) y = MatMul(q, c)"
    return build(tmp_path, body, {"x": noise(1, 1024)}, weights)


def test_a_contiguous_input_is_not_copied(tmp_path):
    inputs = {"x": noise(1024, 1024)}
    session = tenstow.InferenceSession(build(tmp_path, "y = ReduceMax(x)", inputs), memory_limit="1MiB")
    tracemalloc.start()
    [y] = session.run(None, inputs)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert y == inputs["x"].max() and peak < MIB


def test_a_model_runs_under_a_limit_below_its_weights(layers):
    inputs = {"x": noise(8, 1024)}
    session = tenstow.InferenceSession(layers, memory_limit="6MiB")
    np.testing.assert_allclose(
        *(each.run(None, inputs)[0] for each in (session, tenstow.InferenceSession(layers))), 0, 1e-4
    )
    memory = session.device.memory()
    assert memory.peak_bytes <= memory.limit_bytes == 6 * MIB
    assert session.plan(inputs).devices[0].streamed_bytes >= 6 * MIB


def test_the_plan_is_the_peak(layers):
    plan, session = tenstow.plan(layers, {"x": (64, 1024)}), tenstow.InferenceSession(layers)
    assert plan.exact and plan == session.plan({"x": (64, 1024)}) == session.plan({"x": noise(64, 1024)})
    session.run(None, {"x": noise(64, 1024)})
    assert session.device.memory().peak_bytes == plan.peak_bytes - plan.devices[0].input_bytes


def test_what_cannot_fit_is_refused_and_the_session_goes_on(layers):
    session = tenstow.InferenceSession(layers, tenstow.SessionOptions(memory_limit=8 * MIB))
    with pytest.raises(MemoryError, match=r"'x' \[4000, 1024\]"):
        session.reserve({"x": (4000, 1024)})
    with pytest.raises(tenstow.OutOfMemory):
        session.run(None, {"x": noise(4000, 1024)})
    # Results that the caller keeps are outside the limit.
    kept = [session.run(None, {"x": noise(256, 1024)})[0] for _ in range(9)]
    np.testing.assert_array_equal(kept[0], kept[-1])


def test_memory_comes_back_on_trim_and_on_drop(layers):
    device = tenstow.Device()
    session = tenstow.InferenceSession(layers, device=device)
    assert session.reserve({"x": (512, 1024)}).exact
    assert device.memory().reserved_bytes >= 16 * MIB
    session.trim()
    assert device.memory().reserved_bytes < 13 * MIB
    [kept] = session.run(None, {"x": noise(512, 1024)})
    expected = kept.copy()
    session.run(None, {"x": -noise(512, 1024)})
    del session
    gc.collect()
    device.trim()
    assert device.memory().reserved_bytes == kept.nbytes
    np.testing.assert_array_equal(kept, expected)


@pytest.mark.parametrize("limit", ["lots", "-1", -1, 1.5, True, 1 << 70])
def test_a_bad_limit_is_named(layers, limit):
    with pytest.raises(tenstow.InvalidInput, match=str(limit)):
        tenstow.InferenceSession(layers, memory_limit=limit)
