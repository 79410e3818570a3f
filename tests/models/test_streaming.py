"""Runs whose weights are streamed, against the same runs with no limit."""

import numpy as np
import pytest
from graphs import build, ints, noise

CASES = {
    "convolution": (
        "c = Conv<pads=[1,1,1,1]>(x, w, b) r = Add(c, x) y = Relu(r)",
        {"x": noise(1, 300, 5, 4)},
        {"w": noise(300, 300, 3, 3), "b": noise(300)},
    ),
    "transposed and half": (
        "y = Gemm<transB=1>(x, w, b)",
        {"x": noise(3, 1500, dtype="f2")},
        {"w": noise(1001, 1500, dtype="f2"), "b": noise(1001, dtype="f2")},
    ),
    "integer": (
        "q, s, z = DynamicQuantizeLinear(x) y = MatMulInteger(q, w, z, zeros)",
        {"x": noise(7, 2000)},
        {"w": (noise(2000, 1501) * 30).astype("i1"), "zeros": (noise(1501) * 5).astype("i1")},
    ),
    "columns of a table": (
        "y = Gather<axis=1>(w, i)",
        {"i": ints(5, -1, 70).reshape(3, 1)},
        {"w": noise(3, 3000, 100)},
    ),
    "runs of rows in a small table": (
        "y = Gather(w, i)",
        {"i": ints(7, 8, 9, 9, 3, 2, -2, -1, 0, 1)},
        {"w": noise(4000, 32)},
    ),
    "part of a constant": (
        "part = Slice(w, start, end) y = Add(x, part)",
        {"x": noise(2, 100)},
        {"w": noise(9000, 100), "start": ints(4000), "end": ints(4002)},
    ),
    "loop after a large region": (
        "p = MatMul(x, u) q = Tanh(p) s = MatMul(q, v) "
        'y = GRU<hidden_size=100, activations=["Sigmoid", "Softsign"]>(s, w, r)',
        {"x": noise(500, 2, 8)},
        {"u": noise(8, 600), "v": noise(600, 1) / 9, "w": noise(1, 300, 1), "r": noise(1, 300, 100) / 20},
    ),
    "half weights before a loop": (
        "wide = Cast<to=1>(half) h = RNN<hidden_size=1500>(x, w, r) y = MatMul(h, wide)",
        {"x": noise(2, 1, 8)},
        {"half": noise(1500, 1500, dtype="f2"), "w": noise(1, 1500, 8), "r": noise(1, 1500, 1500) / 99},
    ),
    "loop": (
        'y = LSTM<hidden_size=400, activations=["Sigmoid", "Tanh", "Softsign"]>(x, w, r)',
        {"x": noise(3, 1, 8)},
        {"w": noise(1, 1600, 8), "r": noise(1, 1600, 400) / 20},
    ),
    "recurrent layer": (
        "y = LSTM<hidden_size=400>(x, w, r)",
        {"x": noise(3, 1, 8)},
        {"w": noise(1, 1600, 8), "r": noise(1, 1600, 400) / 20},
    ),
}


@pytest.mark.parametrize("device", ["cpu", "opencl"])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.usefixtures("unoptimised_kernels")
def test_the_least_limit_works_and_is_tight(tenstow, tmp_path, case, device):
    body, inputs, weights = CASES[case]
    model, flags = build(tmp_path, body, inputs, weights), ("--device", device, "--threads", 2)
    expected = tenstow.run(model, inputs, *flags)[1]["y"]
    job = (model, "--inputs", tenstow.save(inputs), *flags)
    plan = tenstow.report("plan", *job)["devices"][0]
    least = plan["minimum_limit_bytes"]
    assert least < 4 << 20

    report, outputs = tenstow.run(model, inputs, *flags, "--memory-limit", least)
    np.testing.assert_allclose(outputs["y"], expected, atol=1e-5 * abs(expected).max(), strict=True)
    assert report["devices"][0]["peak_bytes"] == least
    tenstow.report("bench", *job, "--memory-limit", least, "--runs", 1)
    if least:
        assert f"needs {least} bytes" in tenstow.refusal("run", *job, "--memory-limit", least - 1)


def test_only_the_rows_of_a_small_table_are_read(tenstow, tmp_path):
    body, inputs, weights = CASES["runs of rows in a small table"]
    plan = tenstow.report("plan", build(tmp_path, body, inputs, weights), "--inputs", tenstow.save(inputs))
    assert plan["devices"][0]["minimum_limit_bytes"] < weights["w"].nbytes / 2


@pytest.mark.parametrize("limit", [0, 1])
def test_a_hopeless_limit_is_refused_with_the_need(tenstow, tmp_path, limit):
    job = (build(tmp_path, "y = Neg(x)", {"x": noise(3)}), "--inputs", tenstow.save({"x": noise(3)}))
    least = tenstow.report("plan", *job, "--memory-limit", limit)["devices"][0]["minimum_limit_bytes"]
    assert f"needs {least} bytes" in tenstow.refusal("run", *job, "--memory-limit", limit)
