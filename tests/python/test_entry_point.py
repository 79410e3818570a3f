"""The `tenstow` command that the package holds."""

import json
import subprocess
import sys

from conftest import ROOT


def command(*arguments):
    python = [sys.executable, "-X", "importtime", "-m", "tenstow"]
    return subprocess.run([*python, *arguments], capture_output=True, text=True, cwd=ROOT / "examples/digits")


def test_it_runs_a_model_without_importing_numpy():
    done = command("run", "model.onnx", "-i", "seven.npy", "--json")
    assert json.loads(done.stdout)["outputs"][0]["first_values"] == [7]
    assert "numpy" not in done.stderr


def test_it_can_generate_text():
    assert "tokenizer.json" in command("generate", ".", "--prompt", "Hi").stderr


def test_it_passes_on_the_exit_status():
    assert [command(*arguments).returncode for arguments in (["inspect", "absent.onnx"], ["--bogus"])] == [1, 2]
