"""Runs whose activations do not fit their limit, and so go in tiles."""

import numpy as np
import pytest
import tenstow as runtime
from chains import Chain
from conftest import OPENCL, open_oracle
from graphs import build, ints, noise

MIB = 1 << 20


def assert_close(got, want):
    for ours, theirs in zip(got, want, strict=True):
        np.testing.assert_allclose(ours, theirs, 0, 3e-4 * max(1, abs(theirs).max()), strict=True)


def check_limits(tenstow, model, inputs, *flags):
    """Runs the model at its least limit and a little above, and returns how much of the arena the least leaves."""
    job, want = ("plan", model, "--inputs", tenstow.save(inputs), *flags), tenstow.run(model, inputs, *flags)[1]
    whole = tenstow.report(*job)["devices"][0]
    for limit in ((3 * whole["minimum_limit_bytes"] + whole["peak_bytes"]) // 4, whole["minimum_limit_bytes"]):
        report, got = tenstow.run(model, inputs, *flags, "--memory-limit", limit)
        plan = tenstow.report(*job, "--memory-limit", limit)["devices"][0]
        assert plan["peak_bytes"] == report["devices"][0]["peak_bytes"] <= limit
        assert_close(got.values(), want.values())
    return plan["arena_bytes"] / max(1, whole["arena_bytes"] + whole["texture_bytes"])


def check_chain(tenstow, seed, *flags):
    chain = Chain(seed)
    model = build(tenstow.folder, chain.body, chain.inputs, chain.weights, outputs=chain.outputs, fixed=seed % 2 == 0)
    return check_limits(tenstow, model, chain.inputs, *flags)


@pytest.mark.parametrize("first", range(0, 48, 12))
def test_random_chains_give_the_same_results_in_less_memory(tenstow, monkeypatch, first):
    monkeypatch.setenv("TENSTOW_SMALLEST_TILE", "1024")
    shares = [check_chain(tenstow, seed, "--threads", 1 + seed % 3) for seed in range(first, first + 12)]
    assert np.median(shares) < 0.5


def test_the_least_limit_holds_where_larger_tiles_happen_to_need_less(tenstow, monkeypatch):
    monkeypatch.setenv("TENSTOW_SMALLEST_TILE", "1024")
    chain = Chain(427)
    model = build(tenstow.folder, chain.body, chain.inputs, chain.weights, outputs=chain.outputs)
    job = (model, "--inputs", tenstow.save(chain.inputs), "--threads", 2)
    least = tenstow.report("plan", *job)["devices"][0]["minimum_limit_bytes"]
    for limit in (least, least * 9 // 8, least * 5 // 4):
        assert tenstow.report("run", *job, "--memory-limit", limit)["devices"][0]["peak_bytes"] <= limit


def test_tiles_run_on_a_gpu(tenstow, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSTOW_SMALLEST_TILE", "1024")
    weights = {"u": noise(32, 3, 3, 3), "v": noise(3, 32, 3, 3)}
    body = "a = Conv<pads=[1,1,1,1]>(x, u) b = Relu(a) y = Conv<pads=[1,1,1,1]>(b, v)"
    inputs = {"x": noise(1, 3, 256, 64)}
    assert check_limits(tenstow, build(tmp_path, body, inputs, weights), inputs, *OPENCL[0][0]) < 0.25


# Each has its nodes, the shape of its input, and its weights. The arena of each is over 24 MiB.
NETWORKS = {
    "sound": (
        "a = Conv<strides=[2]>(x, u) b = Relu(a) c = Conv<strides=[4]>(b, v) d = Relu(c) y = Conv<strides=[4]>(d, w)",
        (1, 1, 160_000),
        {"u": noise(64, 1, 9), "v": noise(64, 64, 5) / 9, "w": noise(16, 64, 5) / 9},
    ),
    "spectrogram": (
        "s = STFT(x, hop, window) p = ReduceSumSquare<keepdims=0>(s, last) m = MatMul(p, mel) y = Log(m)",
        (1, 400_000, 1),
        {"hop": np.int64(40), "window": noise(400), "last": ints(-1), "mel": abs(noise(201, 8))},
    ),
    "image": (
        """a = Conv<pads=[1,1,1,1]>(x, u) b = Relu(a) c = Conv<pads=[1,1,1,1]>(b, v) d = Add(c, b)
        e = MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(d) f = Conv(e, w)
        y = DepthToSpace<blocksize=2>(f)""",
        (1, 1, 700, 160),
        {"u": noise(32, 1, 3, 3), "v": noise(32, 32, 3, 3) / 17, "w": noise(4, 32, 1, 1)},
    ),
    "classifier": (
        "a = Conv<pads=[1,1,1,1]>(x, u) b = Relu(a) c = GlobalAveragePool(b) d = Flatten(c) y = MatMul(d, v)",
        (1, 1, 400, 300),
        {"u": noise(64, 1, 3, 3), "v": noise(64, 10)},
    ),
    "batch of rows": (
        "a = MatMul(x, u) b = Gelu(a) c = LayerNormalization(b, g) d = MatMul(c, v) y = Softmax(d)",
        (16_000, 8),
        {"u": noise(8, 512), "g": noise(512), "v": noise(512, 4) / 22},
    ),
    "columns": (
        "a = MatMul(u, x) b = Tanh(a) y = MatMul(v, b)",
        (4, 30_000),
        {"u": noise(256, 4), "v": noise(2, 256)},
    ),
    "similarities": ("t = Transpose(x) s = MatMul(x, t) y = ArgMax<axis=1>(s)", (3000, 8), {}),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_needs_little_more_than_its_input_and_output(tmp_path, name):
    body, shape, weights = NETWORKS[name]
    model = build(tmp_path, body, inputs := {"x": noise(*shape)}, weights)
    whole = runtime.plan(model, inputs, device=runtime.Device(threads=2)).devices[0]
    limit = whole.input_bytes + whole.output_bytes + 2 * MIB
    session = runtime.InferenceSession(model, device=runtime.Device(threads=2, memory_limit=limit))
    assert whole.arena_bytes > 24 * MIB
    assert_close(session.run(None, inputs), open_oracle(model, optimised=True).run(None, inputs))


def test_an_arena_larger_than_the_machine_is_planned_in_tiles(tmp_path):
    body, _, weights = NETWORKS["sound"]
    model = build(tmp_path, body, {"x": noise(1, 1, 99)}, weights | {"u": noise(8192, 1, 9), "v": noise(64, 8192, 5)})
    plan = runtime.plan(model, {"x": (1, 1, 10 * 60 * 16_000)}).devices[0]
    assert plan.minimum_limit_bytes < plan.input_bytes + plan.output_bytes + 32 * MIB


def test_smaller_inputs_stay_in_an_arena_that_was_reserved_for_tiles(tmp_path):
    body, shape, weights = NETWORKS["sound"]
    session = runtime.InferenceSession(build(tmp_path, body, {"x": noise(*shape)}, weights), memory_limit=8 * MIB)
    session.reserve({"x": shape})
    reserved = session.device.memory().peak_bytes
    for length in (160_000, 100, 30_000, 45_000, 159_999):
        session.run(None, {"x": noise(1, 1, length)})
    assert session.device.memory().peak_bytes == reserved


def test_a_refusal_names_what_tiles_cannot_cut_and_the_limit_that_would_do(tenstow, tmp_path):
    body = "t = Transpose(x) s = MatMul(x, t) p = Softmax<axis=0>(s) q = Softmax(p) y = MatMul(q, x)"
    model = build(tmp_path, body, inputs := {"x": noise(1000, 8)})
    message = tenstow.refusal("run", model, "--inputs", tenstow.save(inputs), "--memory-limit", MIB)
    assert "3.8 MiB for float32" in message and "Softmax node" in message
    tenstow.run(model, inputs, "--memory-limit", message.split("raise the limit to ")[1].split()[0])
    with pytest.raises(runtime.OutOfMemory, match=r"(?s)3.8 MiB for float32.*raise the limit") as refusal:
        runtime.InferenceSession(model, memory_limit=MIB).run(None, inputs)
    enough = int(str(refusal.value).split("raise the limit to ")[1].split()[0])
    runtime.InferenceSession(model, memory_limit=enough).run(None, inputs)
