"""Runs the Ray example on two nodes, with workers that also say what they hold. `test_ray.py` starts it on the head."""

import os
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow.parquet
import ray
import tenstow
from batch_inference import INTERPRETER_BYTES, Worker, infer


class Witness(Worker):
    def __init__(self, *arguments):
        with mock.patch("tenstow.compile", wraps=tenstow.compile) as compiler:
            super().__init__(*arguments)
        self.compilations = compiler.call_count

    def __call__(self, batch):
        results = super().__call__(batch)
        maps = Path("/proc/self/maps").read_text().splitlines()
        facts = {
            "node": ray.util.get_node_ip_address(),
            "process": os.getpid(),
            "compilations": self.compilations,
            "mapped": " ".join({line.split(None, 4)[4] for line in maps if ".stow" in line}),
            "peak": self.session.device.memory().peak_bytes,
            "reserved": int(ray.get_runtime_context().get_assigned_resources()["memory"]) - INTERPRETER_BYTES,
        }
        return results | {name: np.full(len(batch["x"]), value) for name, value in facts.items()}


def start_node(name, address, folder, *role):
    """Starts a node that has the processors for three workers, but the memory for only two."""
    size = ["--num-cpus=3", f"--memory={INTERPRETER_BYTES * 5 // 2}", f"--object-store-memory={100 << 20}"]
    start = [Path(sys.executable).with_name("ray"), "start", f"--node-ip-address={address}", *size, *role]
    environment = os.environ | {"XDG_CACHE_HOME": str(folder / name)}
    subprocess.run(["nsenter", f"--net=/run/netns/{name}", *start], env=environment, check=True)


if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex()] == ["lo", "wire"]
    folder, head, other = Path(sys.argv[1]), *sys.argv[2:]
    start_node("head", head, folder, "--head", "--port=6379", "--include-dashboard=false")
    start_node("other", other, folder, f"--address={head}:6379")
    ray.init(address=f"{head}:6379")
    # Or the first workers to start could take all the rows.
    ray.data.DataContext.get_current().wait_for_min_actors_s = 200
    # Ray's own reader would start a dozen more processes.
    rows = pyarrow.parquet.read_table(folder / "rows.parquet")
    data = ray.data.from_arrow([rows.slice(start, 20) for start in range(0, len(rows), 20)])
    results = infer(data, folder / "model.onnx", batch_size=16, workers=4, worker=Witness)
    np.savez(folder / "results.npz", **{name: np.stack(column) for name, column in results.take_batch(1000).items()})
