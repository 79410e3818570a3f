"""The Ray Data example, on a cluster of two nodes that can reach nothing but each other."""

import os
import secrets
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

# Each node's name is that of its network namespace and of its cache folder.
NODES = {"head": "10.0.0.1", "other": "10.0.0.2"}
NETWORK = f"""
mount -t tmpfs none /run
ip netns add head
ip netns add other
ip link add wire netns head type veth peer name wire netns other
ip -n head address add {NODES["head"]}/24 dev wire
ip -n other address add {NODES["other"]}/24 dev wire
for node in head other; do
  ip -n $node link set lo up
  ip -n $node link set wire up
done
exec nsenter --net=/run/netns/head "$@"
"""
# Runs a command on the head. The cluster's processes end with it, since it is the first of their namespace.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc", "sh", "-ec", NETWORK, "sh"]


def test_each_node_compiles_one_file_that_its_workers_share(tmp_path):
    if (probe := subprocess.run([*ISOLATED, "true"], capture_output=True, text=True)).returncode != 0:
        pytest.skip(f"this machine gives no network namespaces: {probe.stderr}")
    x, w = noise(300, 512), noise(512, 256)
    model = build(tmp_path, "p = MatMul(x, w) y = Relu(p)", {"x": x}, {"w": w})
    rows = pyarrow.table({"row": range(300), "x": pyarrow.array(list(x))})
    pyarrow.parquet.write_table(rows, tmp_path / "rows.parquet")
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory() as sockets:
        environment = os.environ | {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_TMPDIR": sockets,
            "PYTHONPATH": os.pathsep.join([str(ROOT / "examples/ray"), str(Path(tenstow.__file__).parent.parent)]),
        }
        job = [sys.executable, Path(__file__).with_name("ray_job.py"), tmp_path, *NODES.values()]
        subprocess.run([*ISOLATED, *job], env=environment, check=True, timeout=300)

    results = np.load(tmp_path / "results.npz")
    np.testing.assert_allclose(results["y"][results["row"].argsort()], np.maximum(x @ w, 0), 0, 1e-3)
    for node, address in NODES.items():
        here = results["node"] == address
        # Two workers are all that the node has memory for, and only one of them compiled.
        compilations = dict(zip(results["process"][here], results["compilations"][here], strict=True))
        assert sorted(compilations.values()) == [0, 1]
        [compiled] = (tmp_path / node / "tenstow-ray").glob("*.stow")
        mapped = {tuple(files.split()) for files in results["mapped"][here]}
        assert mapped == {(str(compiled.stat().st_ino), str(compiled))}
    [plan] = tenstow.plan(model, {"x": (16, 512)}, device=tenstow.Device(threads=1)).devices
    assert set(results["reserved"]) == {plan.peak_bytes - plan.weight_bytes}
    assert results["peak"].max() <= plan.peak_bytes
