"""Where the command's limit comes from, and that its input files stay within it."""

import io
import json
import subprocess
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import pytest
from conftest import BINARY, Tenstow, command
from graphs import build, noise

MIB = 1 << 20
VARIABLE = "TENSTOW_MEMORY_LIMIT"
# A child's high-water mark starts at its parent's, so the command is started from a small process.
MEASURE = """import resource, subprocess, sys
status = subprocess.run(["bash", "-c", *sys.argv[1:]], stdout=subprocess.DEVNULL).returncode
print(status, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10)"""


def resident(*arguments: object, feed: Path | str = "/dev/null") -> tuple[int, int]:
    """The command's status and the most MiB that it had resident, with `feed` piped into it."""
    words = ['cat "$0" | "$@"', feed, BINARY, *arguments, "--threads", 1]
    status, mib = subprocess.check_output([sys.executable, "-c", MEASURE, *map(str, words)]).split()
    return int(status), int(mib)


def safetensors(x: np.ndarray) -> bytes:
    header = json.dumps({"x": {"dtype": "F64", "shape": x.shape, "data_offsets": [0, x.nbytes]}}).encode()
    return len(header).to_bytes(8, "little") + header + x.tobytes()


def listed(x: np.ndarray) -> bytes:
    return onnx.TensorProto(dims=x.shape, data_type=onnx.TensorProto.DOUBLE, double_data=x.flat).SerializeToString()


WRITERS: dict[str, Callable[[Path, np.ndarray], object]] = {
    "plain.npy": np.save,
    "turned.npy": lambda path, x: np.save(path, x.astype(">f8", order="F")),
    "narrow.npy": lambda path, x: np.save(path, x.astype("f4")),
    "stored.npz": lambda path, x: np.savez(path, x=x, unused=x, text=np.array(["no number"])),
    "deflated.npz": lambda path, x: np.savez_compressed(path, x=x),
    "x.safetensors": lambda path, x: path.write_bytes(safetensors(x)),
    "raw.pb": lambda path, x: onnx.save_tensor(onnx.numpy_helper.from_array(x), path),
    "listed.pb": lambda path, x: path.write_bytes(listed(x)),
}


@pytest.mark.parametrize("name", [*WRITERS, "piped/plain.npy", "piped/stored.npz"])
def test_an_input_is_held_once_and_only_if_it_fits(tmp_path: Path, name: str) -> None:
    x = (np.arange(2 * MIB) % 251.0).reshape(64, 128, 256)
    model, path = build(tmp_path, "y = ReduceSum<keepdims=0>(x, a)", {"x": x}, {"a": [1]}), tmp_path / Path(name).name
    np.save(tmp_path / "tiny.npy", x[:1, :1, :1])
    _, program = resident("run", model, "-i", tmp_path / "tiny.npy")
    WRITERS[path.name](path, x)
    given, feed = ("/dev/stdin", path) if name.startswith("piped") else (path, "/dev/null")

    status, mib = resident("run", model, "-i", given, "--memory-limit", "18MiB", "-o", tmp_path / "y.npz", feed=feed)
    assert status == 0 and mib < program + 16 + 8
    np.testing.assert_array_equal(np.load(tmp_path / "y.npz")["y"], x.sum(1))
    for action, wanted in ("run", 1), ("plan", 0):
        status, mib = resident(action, model, "-i", given, "--memory-limit", "4MiB", feed=feed)
        assert status == wanted and mib < program + 8


def test_made_up_inputs_and_widened_outputs_are_held_once(tmp_path: Path) -> None:
    model = build(tmp_path, "y = ReduceMax(x)", {"x": noise(1)})
    runs = [("x=1", "1MiB"), (f"x={4 * MIB}", "18MiB"), (f"x={4 * MIB}", "4MiB")]
    (_, program), fits, refused = (
        resident("bench", model, "--runs", 1, "--shape", shape, "--memory-limit", limit) for shape, limit in runs
    )
    assert fits[0] == 0 and fits[1] < program + 16 + 8 and refused[0] == 1 and refused[1] < program + 8

    model = build(tmp_path, "h = Cast<to=16>(x) y = Expand(h, n)", {"x": noise(1, 1)}, {"n": [4096, 1024]})
    np.save(tmp_path / "x.npy", np.float32([[1.5]]))
    runs = [resident("run", model, "-i", tmp_path / "x.npy", *more) for more in ([], ["-o", tmp_path / "y.npz"])]
    assert runs[1][1] < runs[0][1] + 8 and (np.load(tmp_path / "y.npz")["y"] == 1.5).all()


@pytest.mark.parametrize("form", ["file", "pipe", "stored", "deflated", "forged"])
def test_a_header_that_claims_too_much_is_no_lack_of_memory(tmp_path: Path, form: str) -> None:
    model, array = build(tmp_path, "y = Neg(x)", {"x": noise(1)}), io.BytesIO()
    np.lib.format.write_array_header_1_0(array, {"descr": "<f4", "fortran_order": False, "shape": (1 << 38,)})
    (path := tmp_path / "x").write_bytes(contents := array.getvalue() + bytes(12))
    if form not in ("file", "pipe"):
        with zipfile.ZipFile(path, "w", zipfile.ZIP_STORED if form == "stored" else zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("x.npy", contents)
            archive.filelist[0].file_size += (form == "forged") << 41
    arguments = [BINARY, "run", model, "-i", "/dev/stdin" if form == "pipe" else path, "--memory-limit", "1MiB"]
    done = subprocess.run(arguments, input=contents, capture_output=True)
    assert b"truncated: float32 [274877906944] takes 1099511627776 bytes, but it has 12" in done.stderr


def test_the_order_of_the_files_does_not_change_the_peak(tenstow: Tenstow, tmp_path: Path) -> None:
    inputs = {"a": noise(70_001), "b": noise(9_000), "c": noise(130_003)}
    model = build(tmp_path, "y = Concat<axis=0>(a, b, c)", inputs)
    flags = [model, "--inputs", tenstow.save(dict(reversed(inputs.items())))]
    flags += ["--memory-limit", tenstow.report("plan", *flags)["devices"][0]["minimum_limit_bytes"]]
    planned, peak = (tenstow.report(action, *flags)["devices"][0]["peak_bytes"] for action in ("plan", "run"))
    assert planned == peak


def test_the_variable_is_the_default_limit(tenstow: Tenstow, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    model = build(tmp_path, "y = Neg(x)", {"x": noise(1)})
    bench = ["bench", model, "--runs", 1, "--shape", f"x={MIB}"]
    monkeypatch.setenv(VARIABLE, "1MiB")
    assert "1.0 MiB" in tenstow.refusal(*bench)
    tenstow.report(*bench, "--memory-limit", "auto")
    tenstow.report(*bench, "--memory-limit", "auto", "--device", "opencl")
    for value in "", "auto":
        monkeypatch.setenv(VARIABLE, value)
        tenstow.report(*bench)
    monkeypatch.setenv(VARIABLE, "1 meg")
    assert f"{VARIABLE}: expected" in (refusal := tenstow.refusal(*bench)) and "'1 meg'" in refusal
    assert command(*bench, "--memory-limit", "atuo").returncode == 2
