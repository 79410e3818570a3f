"""What more threads cost a plan."""

import numpy as np
import pytest
from graphs import build, ints, noise

SERIAL = {
    "sort": ("values, y = TopK(x, k)", noise(1, 20_000), {"k": ints(20_000)}),
    "determinant": ("y = Det(x)", np.eye(100, dtype=np.float32) + noise(100, 100) / 100, {}),
    "transform": ("y = DFT(x)", noise(1, 4096, 1), {}),
    "integer sum": ("y = ReduceSum(x)", np.arange(50_000), {}),
}


@pytest.mark.parametrize("name", SERIAL)
def test_idle_threads_get_no_scratch(tenstow, tmp_path, name):
    body, x, weights = SERIAL[name]
    model = build(tmp_path, body, {"x": x}, weights)
    tenstow.check(model, {"x": x}, 1e-3, [(["--threads", 64], "")])
    plans = [tenstow.report("plan", model, "--inputs", tenstow.save({"x": x}), "--threads", count) for count in (1, 64)]
    assert plans[0]["devices"][0]["arena_bytes"] == plans[1]["devices"][0]["arena_bytes"]
