"""Runs the Ray example on a local cluster, with workers that also say what they hold. `test_ray.py` starts it."""

import os
import socket
import sys
from pathlib import Path

import numpy as np
import ray
from batch_inference import INTERPRETER_BYTES, Worker, infer


class Witness(Worker):
    def __call__(self, batch):
        results = super().__call__(batch)
        maps = Path("/proc/self/maps").read_text().splitlines()
        facts = {
            "process": os.getpid(),
            "mapped": " ".join({line.split(None, 4)[4] for line in maps if ".stow" in line}),
            "peak": self.session.device.memory().peak_bytes,
            "reserved": int(ray.get_runtime_context().get_assigned_resources()["memory"]) - INTERPRETER_BYTES,
        }
        return results | {name: np.full(len(batch["x"]), value) for name, value in facts.items()}


if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    folder = Path(sys.argv[1])
    ray.init(address="local", num_cpus=3, include_dashboard=False, object_store_memory=200 << 20)
    data = ray.data.read_parquet(str(folder / "rows.parquet")).repartition(12)
    results = infer(data, folder / "model.onnx", batch_size=16, workers=2, worker=Witness)
    np.savez(folder / "results.npz", **{name: np.stack(column) for name, column in results.take_batch(1000).items()})
