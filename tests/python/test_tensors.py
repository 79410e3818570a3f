"""Tensors that stay on a device, and DLPack."""

import ctypes
import gc
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tenstow
from graphs import build, noise


class Foreign:
    """A tensor of another library, which offers only the unversioned DLPack protocol."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self, stream=None):
        return self.tensor.__dlpack__()

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()


def feed_back(folder, device):
    """Doubles a tensor three times. Returns its bytes and those that were moved."""
    x = noise(100, 30)
    session = tenstow.InferenceSession(build(folder, "y = Add(x, x)", {"x": x}), device=device)
    tensor = tenstow.Tensor(x, session.device)
    for _ in range(3):
        [tensor] = session.run_on_device(None, {"x": tensor})
    assert (tensor.device, tensor.dtype, tensor.shape) == (session.device, "float32", (100, 30))
    np.testing.assert_array_equal(tensor.numpy(), 8 * x, strict=True)
    return x.nbytes, session.device.traffic()


def test_an_output_feeds_the_next_run_without_leaving_opencl(tmp_path):
    size, traffic = feed_back(tmp_path, tenstow.Device("opencl"))
    assert traffic == tenstow.Traffic(uploaded_bytes=size, downloaded_bytes=size)


def test_a_cpu_tensor_leaves_no_copy_on_the_gpu_that_read_it(tmp_path):
    x = noise(512, 512)
    device = tenstow.Device("opencl", memory_limit="4MiB")
    session = tenstow.InferenceSession(build(tmp_path, "y = Neg(x)", {"x": x}), device=device)
    tensors = [tenstow.Tensor(x + offset, tenstow.Device("cpu")) for offset in range(8)]
    for offset, tensor in enumerate(tensors):
        np.testing.assert_array_equal(session.run(None, {"x": tensor})[0], -(x + offset))


def exchange_on_cuda(folder):
    size, traffic = feed_back(folder, "cuda")
    assert traffic == tenstow.Traffic(uploaded_bytes=size, downloaded_bytes=size)
    x = noise(9, 4)
    session = tenstow.InferenceSession(build(folder, "y = Neg(x)", {"x": x}), providers=["CUDAExecutionProvider"])
    other = Foreign(tenstow.Tensor(x, tenstow.Device("cuda")))
    assert other.__dlpack_device__() == (2, 0)
    uploaded = session.device.traffic().uploaded_bytes
    np.testing.assert_array_equal(session.run(None, {"x": other})[0], -x)
    assert session.device.traffic().uploaded_bytes == uploaded

    # A consumer ends its loan as soon as it has queued its last use, on a stream of its own.
    cuda, context, stream, address = ctypes.CDLL("libcuda.so.1"), *(ctypes.c_void_p() for _ in range(3))
    loan = tenstow.Tensor(x, session.device).__dlpack__()
    cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    cuda.cuCtxPushCurrent_v2(context)
    cuda.cuStreamCreate(ctypes.byref(stream), 0)
    cuda.cuMemAllocAsync(ctypes.byref(address), ctypes.c_size_t(4), stream)
    assert cuda.stand_in_queued() > 0
    del loan
    assert cuda.stand_in_queued() == cuda.stand_in_faults() == 0


@pytest.mark.usefixtures("cuda_driver")
def test_tensors_stay_on_cuda_and_pass_through_dlpack_there(tmp_path, monkeypatch):
    # NVRTC is needed, and is only in the interpreter's own environment, which is not activated.
    monkeypatch.setenv("TENSTOW_CACHE_DIR", str(tmp_path / "kernels"))
    monkeypatch.setenv("PATH", os.defpath)
    monkeypatch.delenv("VIRTUAL_ENV")
    code = f"import sys, pathlib; sys.path[:0] = {sys.path}; import {Path(__file__).stem} as module"
    subprocess.run([sys.executable, "-c", f"{code}; module.exchange_on_cuda(pathlib.Path('{tmp_path}'))"], check=True)


@pytest.mark.parametrize("wrap", [Foreign, lambda tensor: tensor], ids=["legacy", "versioned"])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "float32"])
def test_dlpack_lends_the_memory_for_as_long_as_it_is_used(wrap, dtype):
    x, device = np.abs(noise(3, 5) * 3).astype(dtype), tenstow.Device()
    tensor = tenstow.Tensor.from_dlpack(wrap(x), device)
    first, second = np.from_dlpack(wrap(tensor)), np.from_dlpack(tensor)
    assert np.shares_memory(first, second) and not np.shares_memory(first, np.from_dlpack(tensor, copy=True))
    tensor.__dlpack__()
    del tensor, second
    device.trim()
    np.testing.assert_array_equal(first, x, strict=True)
    del first
    gc.collect()
    device.trim()
    assert device.memory().reserved_bytes == 0


def test_a_change_through_dlpack_reaches_the_next_run(tmp_path):
    x = noise(6)
    session = tenstow.InferenceSession(build(tmp_path, "y = Neg(x)", {"x": x}), device="opencl")
    tensor = tenstow.Tensor(x)
    np.testing.assert_array_equal(session.run(None, {"x": tensor})[0], -x)
    np.from_dlpack(tensor)[:] = 2
    for given in (tensor, Foreign(tensor), tensor.to("opencl")):
        assert session.run(None, {"x": given})[0].tolist() == [-2] * 6


def test_what_cannot_be_exchanged_is_refused():
    with pytest.raises(tenstow.InvalidInput, match="not contiguous"):
        tenstow.Tensor.from_dlpack(noise(4, 4).T)
    with pytest.raises(tenstow.InvalidInput, match="complex64"):
        tenstow.Tensor(np.zeros(2, np.complex64))
    remote = tenstow.Tensor(noise(3), "opencl")
    with pytest.raises(BufferError, match="opencl:0"):
        np.from_dlpack(remote, device="cpu", copy=False)
    np.testing.assert_array_equal(np.from_dlpack(remote, device="cpu"), noise(3))
