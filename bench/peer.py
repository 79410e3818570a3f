"""Times ONNX Runtime or OpenVINO in a process of its own: peer.py NAME MODEL INPUTS RUNS THREADS PRECISION."""

import importlib
import json
import re
import statistics
import sys
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np


def resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def prepare(library: Any, model: str, inputs: dict[str, Any], threads: int, precision: str) -> Callable[[], object]:
    if library.__name__ == "openvino":
        settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
        # Its default is bfloat16 on a processor that has it.
        settings |= {"INFERENCE_PRECISION_HINT": "f32"} if precision == "f32" else {}
        compiled = library.Core().compile_model(model, "CPU", settings)
        return lambda: compiled(inputs, share_outputs=True)
    options = library.SessionOptions()
    options.intra_op_num_threads = threads
    session = library.InferenceSession(model, options)
    return lambda: session.run(None, inputs)


if __name__ == "__main__":
    name, model, inputs, runs, threads, precision = sys.argv[1:]
    library = importlib.import_module(name)
    before = resident_bytes("VmRSS")
    run = prepare(library, model, dict(np.load(inputs)), int(threads), precision)
    seconds = timeit.repeat(run, number=1, repeat=int(runs) + 2)[2:]
    print(json.dumps({"median_ms": 1000 * statistics.median(seconds), "resident": resident_bytes("VmHWM") - before}))
