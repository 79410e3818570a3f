"""ONNX Runtime's inner modules, for programs that import from them."""

from tenstow import _installed

from . import _pybind_state as _pybind_state
from . import onnxruntime_inference_collection as onnxruntime_inference_collection
from . import onnxruntime_pybind11_state as onnxruntime_pybind11_state


def __getattr__(name: str) -> object:
    return _installed.tool(__name__, name)
