"""Runs an ONNX model over Parquet files on Ray Data. Each input is the column of its name, with a row for each item."""

import argparse
import fcntl
import hashlib
import os
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import ray
import tenstow
from numpy.typing import NDArray

Batch: TypeAlias = dict[str, NDArray[Any]]
Shapes: TypeAlias = Mapping[str, tuple[int, ...]]

# What a worker takes before it has a model: Python, Ray, Arrow and NumPy.
INTERPRETER_BYTES = 200 << 20


def compile_once(model: Path) -> Path:
    """This node's `.stow` of `model`. Made here, it suits this processor, so workers map it rather than repack it."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tenstow-ray"
    folder.mkdir(parents=True, exist_ok=True)
    compiled = folder / f"{hashlib.sha256(f'{socket.gethostname()} {model}'.encode()).hexdigest()[:16]}.stow"
    # Once for each job, since the model or its external data may have changed. Other jobs keep what they have mapped.
    context = ray.get_runtime_context()
    job = f"{context.get_node_id()} {context.get_job_id()}"
    with open(compiled.with_suffix(".job"), "a+") as record:
        fcntl.flock(record, fcntl.LOCK_EX)
        record.seek(0)
        if record.read() != job or not compiled.exists():
            tenstow.compile(model, compiled)
            record.truncate(0)
            record.write(job)
    return compiled


class Worker:
    """Adds the model's outputs to each batch."""

    def __init__(self, model: Path, largest: Shapes, options: tenstow.SessionOptions) -> None:
        self.session = tenstow.InferenceSession(compile_once(model), options)
        self.session.reserve(largest)
        self.outputs = [output.name for output in self.session.get_outputs()]
        self.inputs = list(largest)

    def __call__(self, batch: Batch) -> Batch:
        results = self.session.run(None, {name: dense(batch[name]) for name in self.inputs})
        return batch | dict(zip(self.outputs, results, strict=True))


def dense(column: NDArray[Any]) -> NDArray[Any]:
    """Ray gives a column of Parquet lists as an array of arrays."""
    return np.stack([dense(row) for row in column]) if column.dtype == object else column


def infer(
    data: ray.data.Dataset,
    model: Path,
    *,
    batch_size: int,
    workers: int,
    threads: int = 1,
    worker: type[Worker] = Worker,
) -> ray.data.Dataset:
    """`data` with the model's outputs as further columns. `model` must be at the same path on every node."""
    options = tenstow.SessionOptions(intra_op_num_threads=threads)
    sample: Any = data.take_batch(1)
    names = [own.name for own in tenstow.InferenceSession(model, options, memory_limit=0).get_inputs()]
    if missing := [name for name in names if name not in sample]:
        raise tenstow.InvalidInput(f"the model needs the columns {missing}, but the data has {list(sample)}")
    largest = {name: (batch_size, *dense(sample[name]).shape[1:]) for name in names}
    [needs] = tenstow.plan(model, largest, device=tenstow.Device(threads=threads)).devices
    return data.map_batches(
        worker,
        fn_constructor_args=(model.resolve(), largest, options),
        batch_size=batch_size,
        compute=ray.data.ActorPoolStrategy(size=workers),
        num_cpus=threads,
        # The weights are the node's page cache, which no worker owns.
        memory=needs.peak_bytes - needs.weight_bytes + INTERPRETER_BYTES,
    )


def location(given: str) -> str:
    """A URL, or an absolute path: the cluster's nodes have working directories of their own."""
    return given if "://" in given else os.path.abspath(given)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("source", type=location, help="a Parquet file, or a folder of them")
    parser.add_argument("destination", type=location, help="a folder for the results")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--threads", type=int, default=1, help="of each worker")
    given = parser.parse_args()
    data = ray.data.read_parquet(given.source)
    try:
        results = infer(data, given.model, batch_size=given.batch_size, workers=given.workers, threads=given.threads)
    except tenstow.Error as cause:
        raise SystemExit(f"error: {cause}") from None
    results.write_parquet(given.destination)


if __name__ == "__main__":
    main()
