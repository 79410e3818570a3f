"""How the command finds NVIDIA's libraries, and what it says without them. The driver is the stand-in."""

import re
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT, STAND_IN
from graphs import build, noise

pytestmark = pytest.mark.usefixtures("cuda_driver")
RUN = ("run", ROOT / "examples/digits/model.onnx", "-i", ROOT / "examples/digits/seven.npy", "--device", "cuda")


def test_a_driver_that_is_too_old_is_named(tenstow, monkeypatch, cuda_driver):
    monkeypatch.setenv("STAND_IN_VERSION", "11010")
    assert "has CUDA 11.1, but 11.2 is needed; install NVIDIA's driver" in tenstow.refusal(*RUN)
    cuda_driver.unlink()
    cuda_driver.symlink_to(re.search(r"/\S*/libm\.so\S*", Path("/proc/self/maps").read_text())[0])
    assert re.search(r"too old: it has no cu\w+; install NVIDIA's driver", tenstow.refusal(*RUN))


@pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="this machine has the driver")
def test_a_missing_driver_is_named(tenstow, cuda_driver):
    cuda_driver.unlink()
    assert "install NVIDIA's driver" in tenstow.refusal(*RUN)


@pytest.mark.parametrize(
    ("setting", "cause", "package"),
    [
        (("STAND_IN_VERSION", "11080"), "none for CUDA 11.8 or earlier was found", "nvidia-cuda-nvrtc-cu11"),
        (("STAND_IN_ARCHITECTURE", "250"), "does not know sm_250", "nvidia-cuda-nvrtc-cu12"),
    ],
)
def test_an_nvrtc_that_does_not_suit_says_what_to_install(tenstow, monkeypatch, tmp_path, setting, cause, package):
    monkeypatch.setenv("TENSTOW_CACHE_DIR", str(tmp_path / "empty"))
    monkeypatch.setenv(*setting)
    refusal = tenstow.refusal(*RUN)
    assert cause in refusal and f"pip install --upgrade {package}`" in refusal
    assert tenstow.report("plan", *RUN[1:])["devices"][0]["peak_bytes"] > 0


def test_cublas_from_pip_is_found_and_the_flags_reach_it(tenstow, monkeypatch, tmp_path):
    (tmp_path / "nvidia/cublas/lib").mkdir(parents=True)
    (tmp_path / "nvidia/cublas/lib/libcublasLt.so.12").symlink_to(STAND_IN)
    inputs, weights = {"x": noise(5, 40)}, {"w": noise(40, 7)}
    model = build(tmp_path, "y = MatMul(x, w)", inputs, weights)

    def arena_and_error(*flags):
        plan = tenstow.report("plan", model, "--shape", "x=5x40", "--device", "cuda", *flags)["devices"][0]
        report, outputs = tenstow.run(model, inputs, "--device", "cuda", *flags)
        assert report["devices"][0]["peak_bytes"] == plan["peak_bytes"]
        return plan["arena_bytes"], np.abs(outputs["y"] - inputs["x"] @ weights["w"]).max()

    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    (kernel_arena, kernel_error), (workspace, error), (_, rounded) = (
        arena_and_error(*flags) for flags in (["--no-cublas"], [], ["--tf32"])
    )
    assert kernel_arena == 0 < workspace and max(kernel_error, error) < 1e-5 < rounded < 1e-1
