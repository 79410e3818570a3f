"""Tenstow under ONNX Runtime's name. Each program runs in a Python of its own."""

import os
import py_compile
import subprocess
import sys
import venv
from pathlib import Path

import numpy as np
import onnx
import pytest
import tenstow
from graphs import build, noise

SWAPS = {"call": "tenstow.swap()", "assignment": "sys.modules['onnxruntime'] = tenstow"}


def python(*arguments, program=sys.executable, cwd=None, **environment):
    done = subprocess.run([program, *arguments], capture_output=True, text=True, cwd=cwd, env=os.environ | environment)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.fixture
def bare_python(tmp_path):
    """A Python that has no packages."""
    venv.create(tmp_path / "bare", symlinks=True)
    return tmp_path / "bare/bin/python"


@pytest.fixture
def without_onnx_runtime(tmp_path, bare_python):
    """How to start a Python that has only NumPy and Tenstow."""
    (folder := tmp_path / "packages").mkdir()
    for package in [*Path(np.__path__[0]).parent.glob("numpy*"), Path(tenstow.__path__[0])]:
        (folder / package.name).symlink_to(package)
    return {"program": bare_python, "PYTHONPATH": str(folder)}


@pytest.mark.parametrize("swap", SWAPS.values(), ids=SWAPS)
@pytest.mark.parametrize("is_installed", [True, False])
def test_libraries_find_one_package_under_both_names(swap, is_installed, without_onnx_runtime):
    program = f"""
import sys, tenstow
own_version = tenstow.__version__
{swap}
assert "numpy" not in sys.modules
import importlib.metadata, importlib.util, numpy, onnxruntime
import onnxruntime.capi._pybind_state as state
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from onnxruntime.transformers.io_binding_helper import TypeHelper
from tenstow.transformers import io_binding_helper
assert onnxruntime is tenstow and state is tenstow.capi._pybind_state and InferenceSession is tenstow.InferenceSession
assert InvalidArgument is state.InvalidArgument is tenstow.InvalidInput and TypeHelper is io_binding_helper.TypeHelper
assert TypeHelper.ort_type_to_numpy_type("tensor(double)") is numpy.float64
assert importlib.util.find_spec("onnxruntime") and not importlib.util.find_spec("onnxruntime.training")
assert onnxruntime.__version__ == tenstow.get_version_string() != own_version
assert {is_installed} or importlib.metadata.version("onnxruntime") == onnxruntime.__version__
assert "libonnxruntime" not in (mapped := open("/proc/self/maps").read()) and "pybind11_state" not in mapped
print(hasattr(onnxruntime, "datasets"), hasattr(state, "quantize_matmul_4bits"), hasattr(onnxruntime, "SparseTensor"))
"""
    found = python("-c", program, **({} if is_installed else without_onnx_runtime))
    assert found == [str(is_installed), str(is_installed), "False"]


def test_a_late_swap_warns_and_replaces_what_was_imported():
    program = """
import warnings, onnxruntime as real, tenstow
with warnings.catch_warnings(record=True) as caught:
    tenstow.swap(), tenstow.swap()
from onnxruntime.capi._pybind_state import Fail, quantize_matmul_bnb4
print(len(caught), Fail is tenstow.Error, quantize_matmul_bnb4 is real.capi._pybind_state.quantize_matmul_bnb4)
"""
    assert python("-c", program) == ["1", "True", "True"]


SCRIPT = """
import importlib.metadata, multiprocessing, subprocess, sys

def runtime():
    assert importlib.metadata.version("onnxruntime")
    import onnxruntime.capi
    return onnxruntime.__name__

if __name__ == "__main__":
    import neighbour
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(runtime(), pool.apply(runtime), *sys.argv[1:], flush=True)
    subprocess.run([sys.executable, "-c", "import onnxruntime; print(onnxruntime.__name__)"], check=True)
"""


@pytest.mark.parametrize("is_module", [False, True])
def test_the_command_swaps_for_a_program_and_its_children(tmp_path, is_module, without_onnx_runtime):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "neighbour.py").touch()
    program = ["-m", "script"] if is_module else [tmp_path / "script.py"]
    options = {"cwd": tmp_path, **without_onnx_runtime} if is_module else {}
    printed = python("-m", "tenstow", "swap", *program, "--help", **options)
    assert printed == ["tenstow", "tenstow", "--help", "tenstow"]


def test_the_command_passes_on_the_exit_status(tmp_path):
    (tmp_path / "script.py").write_text("raise SystemExit(7)")
    for arguments, status in (["script.py"], 7), (["absent.py"], 1), (["-m", "absent"], 1), (["-m"], 2):
        command = [sys.executable, "-m", "tenstow", "swap", *arguments]
        assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == status


def test_a_child_without_tenstow_keeps_its_own_runtime(tmp_path, bare_python):
    (tmp_path / "onnxruntime.py").write_text("OWNER = 'other'")
    path = os.pathsep.join([f"{tenstow.__path__[0]}/_stand_in", str(tmp_path)])
    program = "from onnxruntime import OWNER; print(OWNER)"
    assert python("-c", program, program=bare_python, PYTHONPATH=path) == ["other"]


TOOLS = """
import sys, numpy as np, onnx, onnxruntime
from onnxruntime import quantization
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
from onnxruntime.quantization.shape_inference import quant_pre_process
from onnxruntime.tools.onnx_model_utils import optimize_model
from onnxruntime.transformers.onnx_model import OnnxModel
from pathlib import Path

class Reader(quantization.CalibrationDataReader):
    batches = ({"x": np.random.default_rng(seed).normal(size=(3, 32)).astype("f")} for seed in range(4))
    def get_next(self):
        return next(self.batches, None)

out = Path(sys.argv[1])
quantization.quantize_dynamic("model.onnx", out / "dynamic.onnx")
quantization.quantize_static("model.onnx", out / "static.onnx", Reader())
(blocks := MatMulBnb4Quantizer(onnx.load("model.onnx"), 1, 16)).process()
OnnxModel(blocks.model.model).save_model_to_file(str(out / "blocks.onnx"))
quant_pre_process(onnx.load("model.onnx"), out / "prepared.onnx", skip_symbolic_shape=True)
optimize_model(Path("refused.onnx"), out / "optimized.onnx")
"""


def test_the_installed_tools_write_what_they_do_without_the_swap(tmp_path):
    refused = '<ir_version: 9, opset_import: ["" : 20]> g (string[2] x) => (string[2] y) { y = StringConcat(x, x) }'
    onnx.save(onnx.parser.parse_model(refused), tmp_path / "refused.onnx")
    weights = {"w": noise(32, 16), "a": noise(16), "b": noise(1, 16)}
    body = "c = Add(a, b) p = MatMul(x, w) q = Add(p, c) y = Relu(q)"
    build(tmp_path, body, {"x": noise(3, 32)}, weights, outputs="float[?, 16] y")
    (tmp_path / "tools.py").write_text(TOOLS)
    for folder, swap in ("theirs", []), ("ours", ["-m", "tenstow", "swap"]):
        (tmp_path / folder).mkdir()
        python(*swap, "tools.py", folder, cwd=tmp_path)
    for name in "dynamic", "static", "blocks", "prepared", "optimized":
        ours, theirs = (onnx.load(tmp_path / folder / f"{name}.onnx").graph for folder in ("ours", "theirs"))
        assert ours.node == theirs.node, name
        for got, want in zip(ours.initializer, theirs.initializer, strict=True):
            np.testing.assert_allclose(*map(onnx.numpy_helper.to_array, (got, want)), rtol=1e-5, err_msg=name)


def test_external_initializers_are_refused_by_name(tmp_path):
    options = tenstow.SessionOptions()
    options.add_external_initializers(["w"], [tenstow.OrtValue(noise(2))])
    with pytest.raises(tenstow.Unsupported, match="external initializers"):
        tenstow.InferenceSession(build(tmp_path, "y = Neg(x)", {"x": noise(2)}), options)


OUTLIVING = """
import atexit, pickle, sys, threading

class Own: pass

def report():
    assert vars(sys.modules["__main__"]) is globals()
    print(type(pickle.loads(pickle.dumps(Own()))).__name__, sys.argv)

print(__file__, __package__, __spec__ and __spec__.name, type(__loader__).__name__, sys.path[0], sys.flags.safe_path)
print([name for name in globals() if not name.startswith("__")], type(__builtins__))
atexit.register(report)
threading.Thread(target=lambda: (threading.main_thread().join(), report())).start()
"""


@pytest.mark.parametrize(
    ("flags", "program"),
    [([], ["app/__main__.py"]), ([], ["app.pyc"]), ([], ["-m", "app"]), ([], ["app"]), (["-P"], ["app"])],
)
def test_a_program_is_main_to_its_end_as_under_plain_python(tmp_path, flags, program):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/__main__.py").write_text(OUTLIVING)
    py_compile.compile(tmp_path / "app/__main__.py", tmp_path / "app.pyc")
    plain, swapped = (python(*flags, *swap, *program, "-x", cwd=tmp_path) for swap in ([], ["-m", "tenstow", "swap"]))
    assert swapped == plain and plain.count("Own") == 2
