"""Weights and models' bytes that are held only once."""

import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tenstow
from graphs import build

MIB = 1 << 20
INPUTS = {"x": np.ones((1, 512), np.float32)}


def write(folder: Path, value: float, **saving: object) -> Path:
    """A model with 1 MiB of weights, whose outputs are all `value`."""
    return build(folder, "y = MatMul(x, w)", INPUTS, {"w": np.full((512, 512), value / 512, np.float32)}, **saving)


def result(session: tenstow.InferenceSession) -> float:
    return session.run(None, INPUTS)[0][0, 0]


@pytest.fixture(params=["onnx", "stow"])
def model(request: pytest.FixtureRequest, tmp_path: Path) -> Path:
    tenstow.compile(write(tmp_path, 1), tmp_path / "model.stow")
    return tmp_path / f"model.{request.param}"


def test_threads_that_load_one_file_hold_it_once(model: Path) -> None:
    device, link = tenstow.Device(), model.with_name("link")
    link.symlink_to(model)
    with ThreadPoolExecutor(8) as pool:
        sessions = list(pool.map(lambda path: tenstow.InferenceSession(path, device=device), [model, link] * 4))
    assert [result(session) for session in sessions] == [1] * 8
    assert MIB <= device.memory().reserved_bytes < 2 * MIB
    del sessions
    gc.collect()
    device.trim()
    assert device.memory().reserved_bytes == 0


def test_a_file_that_has_changed_is_loaded_anew(model: Path) -> None:
    device, sessions, before = tenstow.Device(), [], model.stat()
    for value in range(1, 6):
        tenstow.compile(write(model.parent, value), model.with_suffix(".stow"))
        os.utime(model, ns=(before.st_atime_ns, before.st_mtime_ns))
        sessions.append(tenstow.InferenceSession(model, device=device))
    assert [result(session) for session in sessions] == [1, 2, 3, 4, 5]


def test_external_data_that_has_changed_is_loaded_anew(tmp_path: Path) -> None:
    device, model = tenstow.Device(), write(tmp_path, 1, save_as_external_data=True, location="data")
    sessions = [tenstow.InferenceSession(model, device=device) for _ in range(2)]
    assert device.memory().reserved_bytes < 2 * MIB
    (other := tmp_path / "other").mkdir()
    (other / "model.onnx").symlink_to(model)
    for folder, value in (other, 2), (tmp_path, 3), (tmp_path, 4):
        np.full((512, 512), value / 512, np.float32).tofile(folder / "data")
        sessions.append(tenstow.InferenceSession(folder / "model.onnx", device=device))
    assert [result(session) for session in sessions] == [1, 1, 2, 3, 4]


def test_each_session_starts_a_seeded_stream_anew(tmp_path: Path) -> None:
    device, model = tenstow.Device(), build(tmp_path, "y = RandomUniformLike<seed=3.0>(x)", INPUTS)
    sessions = [tenstow.InferenceSession(model, device=device) for _ in range(2)]
    first, second = ([result(session) for _ in range(2)] for session in sessions)
    assert first == second and first[0] != first[1]


@pytest.mark.parametrize("view", [bytes, memoryview])
def test_bytes_are_borrowed_until_the_session_goes(model: Path, view: type) -> None:
    data = model.read_bytes()
    references = sys.getrefcount(data)
    session = tenstow.InferenceSession(view(data), memory_limit="4MiB")
    assert result(session) == 1 and sys.getrefcount(data) == references + 1
    del session
    gc.collect()
    assert sys.getrefcount(data) == references


def test_a_buffer_that_can_change_is_copied(tmp_path: Path) -> None:
    model = build(tmp_path, "y = MatMul(x, w)", INPUTS, {"w": np.ones((512, 2048), np.float32)})
    for view in lambda data: data, memoryview, lambda data: memoryview(data).toreadonly():
        data = bytearray(model.read_bytes())
        # Under this limit, each run reads the weights.
        session = tenstow.InferenceSession(view(data), memory_limit="3MiB")
        data[:] = bytes(len(data))
        assert result(session) == 512
