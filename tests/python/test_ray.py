"""The Ray Data example, on a cluster that can reach nothing but itself."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tenstow
from conftest import ROOT
from graphs import build, noise

# The cluster's processes end with the first of their namespace.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
ISOLATED += ["sh", "-c", 'ip link set lo up && "$@"', "sh"]


def test_workers_share_one_file_and_reserve_what_was_planned(tmp_path):
    if (probe := subprocess.run([*ISOLATED, "true"], capture_output=True, text=True)).returncode != 0:
        pytest.skip(f"this machine gives no network namespace: {probe.stderr}")
    x, w = noise(300, 512), noise(512, 256)
    model = build(tmp_path, "p = MatMul(x, w) y = Relu(p)", {"x": x}, {"w": w})
    rows = pyarrow.table({"row": range(300), "x": pyarrow.array(list(x))})
    pyarrow.parquet.write_table(rows, tmp_path / "rows.parquet")
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory() as sockets:
        environment = os.environ | {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_TMPDIR": sockets,
            "XDG_CACHE_HOME": str(tmp_path),
            "PYTHONPATH": os.pathsep.join([str(ROOT / "examples/ray"), str(Path(tenstow.__file__).parent.parent)]),
        }
        job = [sys.executable, Path(__file__).with_name("ray_job.py"), tmp_path]
        subprocess.run([*ISOLATED, *job], env=environment, check=True, timeout=300)

    results = np.load(tmp_path / "results.npz")
    np.testing.assert_allclose(results["y"][results["row"].argsort()], np.maximum(x @ w, 0), 0, 1e-3)
    [compiled] = (tmp_path / "tenstow-ray").glob("*.stow")
    assert len(set(results["process"])) == 2
    assert {tuple(mapped.split()) for mapped in results["mapped"]} == {(str(compiled.stat().st_ino), str(compiled))}
    [plan] = tenstow.plan(model, {"x": (16, 512)}, device=tenstow.Device(threads=1)).devices
    assert set(results["reserved"]) == {plan.peak_bytes - plan.weight_bytes}
    assert results["peak"].max() <= plan.peak_bytes
