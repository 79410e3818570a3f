"""One limit for the sessions that name none, and limits that are taken from what is free."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tenstow
from graphs import build, noise

MIB = 1 << 20
VARIABLE = "TENSTOW_MEMORY_LIMIT"
INPUTS = {"x": noise(1, 1024)}


@pytest.fixture
def model(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    """A model with 4 MiB of weights. The default that a test sets ends with it."""
    monkeypatch.setattr(tenstow._device, "_default_limit", tenstow._device._default_limit)
    return build(tmp_path, "y = MatMul(x, w)", INPUTS, {"w": noise(1024, 1024)})


def session(model: Path, threads: int = 0, **keywords: object) -> tenstow.InferenceSession:
    options = tenstow.SessionOptions()
    options.intra_op_num_threads = threads
    return tenstow.InferenceSession(model, options, **keywords)


def limit(model: Path, **keywords: object) -> int | None:
    return session(model, **keywords).device.memory().limit_bytes


def test_sessions_with_any_threads_share_the_limit(model: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    [expected] = session(model).run(None, INPUTS)
    monkeypatch.setenv(VARIABLE, "7MiB")
    with ThreadPoolExecutor(6) as pool:
        sessions = list(pool.map(lambda threads: session(model, threads), [1, 2, 3] * 2))
        for [y] in pool.map(lambda each: each.run(None, INPUTS), sessions * 4):
            np.testing.assert_allclose(y, expected, atol=1e-3)
    [memory] = {each.device.memory() for each in sessions}
    assert 4 * MIB <= memory.peak_bytes <= memory.limit_bytes == 7 * MIB
    assert sessions[0].device is sessions[3].device is not sessions[1].device


def test_the_call_overrides_the_variable_for_later_sessions(model: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv(VARIABLE, "")
    assert limit(model) is None
    monkeypatch.setenv(VARIABLE, "3MiB")
    earlier = session(model)
    assert tenstow.plan(model, INPUTS).devices[0].streamed_bytes == 4 * MIB
    assert (limit(model, memory_limit="9MiB"), limit(model, device=tenstow.Device())) == (9 * MIB, None)
    tenstow.set_default_memory_limit("8MiB")
    assert limit(model) == limit(model, device="cpu") == 8 * MIB
    tenstow.set_default_memory_limit(None)
    assert (limit(model), earlier.device.memory().limit_bytes) == (None, 3 * MIB)


def test_a_misspelt_limit_is_an_error(model: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv(VARIABLE, "12 megs")
    with pytest.raises(tenstow.InvalidInput, match=f"{VARIABLE}: .* or auto, but got '12 megs'"):
        session(model)
    for wrong in "atuo", -1, 1.5:
        with pytest.raises(tenstow.InvalidInput, match=str(wrong)):
            tenstow.set_default_memory_limit(wrong)


def test_an_automatic_limit_is_measured_once(model: Path) -> None:
    assert 0 < limit(model, memory_limit="auto") <= 0.9 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    tenstow.set_default_memory_limit("auto")
    sessions = [session(model, threads) for threads in (1, 2)]
    assert sessions[0].device.memory() == sessions[1].device.memory()
    assert sessions[0].device.memory().reserved_bytes >= 8 * MIB


ON_CARDS = """
import os, sys, warnings, numpy as np, tenstow
def session(**options):
    return tenstow.InferenceSession(sys.argv[1], providers=[("CUDAExecutionProvider", options)])
taken = tenstow.Tensor(np.zeros(14 << 20, "f4"), tenstow.Device("cuda"))
plain, rounding, other = session(), session(use_tf32=1), session(device_id=1)
on_cpu = tenstow.InferenceSession(sys.argv[1])
assert plain.device.memory() == rounding.device.memory() != other.device.memory()
assert tenstow.Tensor(np.zeros(1), "cuda").device is plain.device
print(*(each.device.memory().limit_bytes >> 20 for each in (plain, other, session(gpu_mem_limit=9 << 20))), flush=True)
warnings.simplefilter("ignore")
if os.fork() == 0:
    child = session()
    os._exit(child.device.name != "cpu" or child.device.memory() != on_cpu.device.memory())
assert os.wait()[1] == 0
"""


def test_each_card_has_one_limit_which_a_child_does_not_inherit(model: Path, cuda_driver: Path) -> None:
    """The stand-in's cards have 256 MiB, and 56 MiB of the first are taken. The margin is 64 MiB."""
    done = subprocess.run(
        [sys.executable, "-c", ON_CARDS, model], env=os.environ | {VARIABLE: "auto"}, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, "136 192 9\n"), done.stderr
