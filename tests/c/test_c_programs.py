"""C and C++ programs under AddressSanitizer, which also looks for leaks."""

import os
import subprocess

import onnx
import pytest
from c_api import OURS, THEIRS, headers
from classical import model, node
from conftest import ROOT
from graphs import noise

DIGITS = ROOT / "examples/digits/model.onnx"


def compile_program(compiler, source, folder, library):
    flags = ["-Wall", "-Wextra", "-Werror", "-fsanitize=address", "-isystem", headers()]
    subprocess.run([compiler, *flags, ROOT / source, library, "-o", folder / "program"], check=True)
    return folder / "program"


def run(*command, **environment):
    command = list(map(str, command))
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=os.environ | environment)


@pytest.fixture(scope="module")
def digit(tmp_path_factory):
    return compile_program("cc", "examples/c/digit.c", tmp_path_factory.mktemp("digit"), OURS)


def test_the_example_classifies_the_digit_and_each_mistake_gets_a_status(digit):
    done = run(digit)
    assert (done.returncode, done.stderr) == (0, "")
    first, *mistakes = done.stdout.splitlines()
    assert first == "digit 7, with probability 1.0000"
    assert [line.partition("status ")[2][0] for line in mistakes] == list("3722222222")


def test_the_log_and_the_default_limit_come_from_the_environment(digit):
    assert "INFO load{" in run(digit, TENSTOW_LOG="debug").stderr
    # The example's own limit wins, so it is its sessions without options that meet this one.
    assert "TENSTOW_MEMORY_LIMIT" in run(digit, TENSTOW_MEMORY_LIMIT="lots").stdout


def test_a_program_that_was_linked_to_onnx_runtime_switches_unchanged(tmp_path, cuda_driver):
    labels = {"classlabels_strings": ["zebra", "ant"]}
    scores = node("LinearClassifier", "x", "label scores", coefficients=[1.0, 2, 3, -4], intercepts=[0.0, 1], **labels)
    source = onnx.load_from_string(
        model([scores, node("ZipMap", "scores", "maps", **labels)], {"x": noise(2, 2)}, "label maps")
    )
    onnx.helper.set_model_props(source, {"author": "a test"})
    onnx.save(source, tmp_path / "labels.onnx")
    tour = [compile_program("c++", "tests/c/tour.cpp", tmp_path, THEIRS), DIGITS, tmp_path / "labels.onnx"]

    def under(library, *arguments, **environment):
        link = cuda_driver.with_name("libonnxruntime.so.1")
        link.unlink(missing_ok=True)
        link.symlink_to(library)
        done = run(*tour, *arguments, **environment)
        assert done.returncode == 0, done.stderr
        return done

    want = under(THEIRS, ASAN_OPTIONS="detect_leaks=0").stdout
    assert want.count("digit ") == 7 and "stopped with 1" in want
    for environment in [{}, {"TENSTOW_MEMORY_LIMIT": "1MiB"}]:
        done = under(OURS, **environment)
        assert done.stdout == want and "Tenstow" in done.stderr
    # The stand-in for the driver, and NVRTC, keep memory of their own until the end.
    done = under(OURS, 0, TENSTOW_LOG="debug", ASAN_OPTIONS="detect_leaks=0")
    assert done.stdout == want and "CUDAExecutionProvider" in done.stderr and "cuda:0" in done.stderr
