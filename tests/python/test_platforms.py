"""The package on a system that lacks what Linux has, and its list of providers."""

import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT

AS_ON_WINDOWS = """
import os, signal, sys

# The standard library chooses its own calls by the real system.
import concurrent.futures.thread, importlib.metadata, numpy, queue

for name in ("fork", "forkpty", "register_at_fork", "getuid", "sched_getaffinity", "sysconf", "uname", "pread"):
    delattr(os, name)
for name in ("SIGPIPE", "SIGHUP", "SIGKILL", "pthread_sigmask"):
    delattr(signal, name)
sys.modules.update(dict.fromkeys(("fcntl", "resource", "pwd", "grp", "termios")))

import pkgutil, tenstow

for module in pkgutil.iter_modules(tenstow.__path__):
    __import__(f"tenstow.{module.name}")
tenstow.swap()
import onnxruntime

session, inputs = onnxruntime.InferenceSession("model.onnx"), {"image": numpy.load("seven.npy")}
answers = queue.Queue()
session.run_async(["digit"], inputs, lambda outputs, *_: answers.put(outputs), None)
print(session.run(["digit"], inputs)[0], answers.get(timeout=60)[0])
"""


def printed(program: str) -> str:
    return subprocess.check_output([sys.executable, "-c", program], text=True, cwd=ROOT / "examples/digits").strip()


def test_it_imports_and_runs_where_there_is_no_fork():
    assert printed(AS_ON_WINDOWS) == "[7] [7]"


@pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="this machine has the driver")
def test_a_provider_is_listed_once_its_driver_is_installed(cuda_driver):
    program = "import tenstow; print(tenstow.get_device(), tenstow.get_available_providers()[0])"
    assert printed(program) == "GPU CUDAExecutionProvider"
    cuda_driver.unlink()
    assert printed(program) == "CPU CPUExecutionProvider"
