"""Runs each case on ONNX Runtime and then on Tenstow, and compares the answers. See `scripts/packages`."""

import importlib.metadata
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import cases
import numpy as np


def answers(name: str, cache: Path, is_swapped: bool) -> dict[str, Any]:
    case = cases.CASES[name]
    swap = ["-m", "tenstow", "swap"] if is_swapped and not case.library else []
    library = {case.library: os.environ["TENSTOW_C"]} if is_swapped and case.library else {}
    with tempfile.NamedTemporaryFile() as file:
        command = [sys.executable, *swap, cases.__file__, name, file.name]
        environment = os.environ | case.environment | library | {"TENSTOW_LOG": "info"}
        done = subprocess.run(command, cwd=cache, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, f"{'after' if is_swapped else 'before'} the swap:\n{done.stderr[-3000:]}"
        # Only Tenstow logs so, as it loads a model.
        assert ("INFO load" in done.stderr) == is_swapped, "it ran on the other runtime"
        return pickle.load(file)


def compare(name: str, cache: Path) -> float:
    """The largest difference of floats, as a part of their largest size. All else must be equal."""
    theirs, ours = (answers(name, cache, is_swapped) for is_swapped in (False, True))
    worst = 0.0
    for key in theirs:
        want, got = np.asarray(theirs[key]), np.asarray(ours[key])
        assert want.size and want.tolist() != "", f"{key} is empty, which shows nothing"
        assert got.shape == want.shape, f"{key} has shape {got.shape}, not {want.shape}"
        if want.dtype.kind != "f":
            assert np.array_equal(got, want), f"{key} is {got}, not {want}"
            continue
        difference = float(np.abs(got - want).max() / np.abs(want).max())
        assert difference <= cases.CASES[name].tolerance, f"{key} differs by {difference:.1e}"
        worst = max(worst, difference)
    return worst


def main(cache: str, *names: str) -> int:
    if unknown := set(names) - cases.CASES.keys():
        sys.exit(f"there is no case {unknown.pop()}, but only {', '.join(cases.CASES)}")
    failures = 0
    for name in names or cases.CASES:
        package = cases.CASES[name].package
        subject = f"{name} ({package} {importlib.metadata.version(package)})"
        try:
            print(f"ok    {subject}: differs by {compare(name, Path(cache)):.0e}", flush=True)
        except AssertionError as failure:
            print(f"FAIL  {subject}: {failure}", flush=True)
            failures += 1
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
