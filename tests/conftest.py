"""The shared fixtures, which drive the `tenstow` command with ONNX Runtime as the oracle.

| Folder | Holds |
|---|---|
| `operators` | Tests of what operators compute, and ONNX's conformance tests |
| `models` | Tests of whole models: a published one, streamed weights and random graphs |
| `files` | Tests of reading `.onnx` files, and of writing and reading `.stow` files |
| `cli` | Tests of the command's flags, inputs and reports |
| `gpu` | Tests of what is particular to GPUs: their drivers' ways, half precision, and the audit of kernels |
| `python` | Tests of the Python package |
| `c` | Tests of the C library, from Python, C and C++ |
| `random_graphs` | The generator of random graphs |
| `stow` | `.stow` files from each version of the format, which are never made again |

The folders of tests are not packages, so no two test files may have the same name.
"""

import functools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from graphs import build

ROOT = Path(__file__).resolve().parent.parent
BINARY = os.environ.get("TENSTOW_BIN", ROOT / "target" / "debug" / "tenstow")
STAND_IN = Path(BINARY).parent / "deps/libtenstow_cuda_stand_in.so"

# A script that runs in the background inherits an ignored SIGINT, which the tests of Ctrl-C would then send in vain.
signal.signal(signal.SIGINT, signal.default_int_handler)


def command(*arguments, isa="", cwd=None):
    environment = {**os.environ, "TENSTOW_POISON": "1", "TENSTOW_ISA": isa}
    return subprocess.run([BINARY, *map(str, arguments)], capture_output=True, text=True, env=environment, cwd=cwd)


def available(*names):
    return [isa for isa in names if f"({isa})" in command("devices", isa=isa).stdout]


INSTRUCTION_SETS = available("avx512", "avx512vnni", "avx512f", "avxvnni", "avx2", "neondot", "neon", "portable")
# These differ from the others only in their products of bfloat16.
BF16_SETS = available("avx512bf16", "neonbf16", "emulatedbf16")


# Each place to run, as flags and an instruction set.
CPUS = [(["--threads", 3], isa) for isa in INSTRUCTION_SETS]
OPENCL = [(["--device", "opencl", "--textures", "on"], "")]
TARGETS = OPENCL if os.environ.get("TENSTOW_TEST_DEVICE") == "opencl" else CPUS


def open_oracle(model, optimised=False):
    """ONNX Runtime's session. It has one thread, as its idle ones spin and would take a core from other tests."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options)


def assert_identical(got, want):
    assert list(got) == list(want)
    for name, array in want.items():
        np.testing.assert_array_equal(got[name], array, name, strict=True)


class Tenstow:
    def __init__(self, folder):
        self.folder = folder

    def report(self, *arguments, **options):
        done = command(*arguments, "--json", **options)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def refusal(self, *arguments):
        """The one message of a command that must fail cleanly."""
        done = command(*arguments)
        assert (done.returncode, done.stdout, done.stderr.count("error:")) == (1, "", 1), done.stderr
        return done.stderr

    def save(self, inputs):
        np.savez(self.folder / "inputs.npz", **inputs)
        return self.folder / "inputs.npz"

    def run(self, model, inputs, *flags, **options):
        out = self.folder / "outputs.npz"
        report = self.report("run", model, "--inputs", self.save(inputs), "-o", out, *flags, **options)
        return report, dict(np.load(out))

    def check(self, model, inputs, tolerance=2e-5, targets=TARGETS):
        """Compares with ONNX Runtime on each target, and the plan with the run. Returns the last report."""
        oracle = open_oracle(model)
        expected = dict(zip((output.name for output in oracle.get_outputs()), oracle.run(None, inputs), strict=True))
        for flags, isa in targets:
            report, outputs = self.run(model, inputs, *flags, isa=isa)
            assert list(outputs) == list(expected)
            for name, want in expected.items():
                scale = np.abs(want[np.isfinite(want)]).max(initial=1) if want.dtype.kind == "f" else 0
                message = f"{name} with {flags} {isa}"
                np.testing.assert_allclose(outputs[name], want, 0, tolerance * scale, err_msg=message, strict=True)
            plan = self.report("plan", model, "--inputs", self.save(inputs), *flags, isa=isa)
            for planned, real in zip(plan["devices"], report["devices"], strict=True):
                assert planned["peak_bytes"] == real["peak_bytes"] or not plan["exact"]
                assert planned["peak_bytes"] <= real["peak_bytes"]
            report["exact"] = plan["exact"]
        self.check_compiled(model, inputs, outputs, flags, isa)
        return report

    def check_compiled(self, model, inputs, expected, flags, isa):
        """Checks that the .stow file gives the very same outputs as the model, also when both stream their weights."""
        compiled = self.folder / "model.stow"
        self.report("compile", model, "-o", compiled, *flags, isa=isa)
        assert_identical(self.run(compiled, inputs, *flags, isa=isa)[1], expected)
        plan = self.report("plan", compiled, "--inputs", self.save(inputs), *flags, isa=isa)
        if plan["exact"] and plan["devices"][0]["weight_bytes"] > 1 << 20:
            limit = ("--memory-limit", max(device["minimum_limit_bytes"] for device in plan["devices"]) + (1 << 20))
            assert_identical(*(self.run(file, inputs, *flags, *limit, isa=isa)[1] for file in (compiled, model)))


@pytest.fixture
def tenstow(tmp_path):
    return Tenstow(tmp_path)


@pytest.fixture
def check(tenstow):
    """Builds a model as `graphs.build` does, and compares it with ONNX Runtime."""

    def check(body, inputs, weights=None, tolerance=2e-5, targets=TARGETS, **options):
        return tenstow.check(build(tenstow.folder, body, inputs, weights, **options), inputs, tolerance, targets)

    return check


@pytest.fixture
def check_once(check):
    """`check` on one target, for a lowering to kernels that other tests run on all."""
    return functools.partial(check, targets=TARGETS[:1])


@pytest.fixture
def unoptimised_kernels(monkeypatch):
    """For tests of many large OpenCL kernels, each seconds to optimise. Other tests run their kinds optimised."""
    monkeypatch.setenv("POCL_EXTRA_BUILD_FLAGS", "-cl-opt-disable")


@pytest.fixture
def cuda_driver(monkeypatch, tmp_path):
    """Makes the stand-in the CUDA driver, and gives the link to it."""
    (tmp_path / "libcuda.so.1").symlink_to(STAND_IN)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setenv("VIRTUAL_ENV", sys.prefix)
    return tmp_path / "libcuda.so.1"
