"""Runs ONNX models within a memory limit, and stands in for `onnxruntime`.

import tenstow as ort

session = ort.InferenceSession("model.onnx", memory_limit="64MiB")
outputs = session.run(None, {"image": image})

After `tenstow.swap()`, libraries that import `onnxruntime` get this package.
"""

import sys as _sys
from typing import TYPE_CHECKING as _TYPE_CHECKING

from tenstow import _fork, _installed, _native, _swap
from tenstow import capi as capi
from tenstow._binding import IOBinding
from tenstow._decoder import Decoder
from tenstow._device import Device, MemoryStats, Traffic, list_devices, set_default_memory_limit
from tenstow._errors import (
    Cancelled,
    DeviceError,
    Error,
    FileError,
    InvalidInput,
    InvalidModel,
    NoSuchFile,
    OutOfMemory,
    Unsupported,
)
from tenstow._model import ModelMetadata, NodeArg, compile
from tenstow._options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    disable_telemetry_events,
    enable_telemetry_events,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
)
from tenstow._place import OrtAllocatorType, OrtDevice, OrtMemoryInfo, OrtMemType
from tenstow._plan import DataSize, DevicePlan, Plan, plan
from tenstow._providers import get_all_providers, get_available_providers, get_device
from tenstow._session import InferenceSession
from tenstow._swap import get_build_info, get_version_string, swap
from tenstow._tensor import Tensor
from tenstow._value import OrtValue, copy_tensors

__version__: str
__all__ = [
    "Cancelled",
    "DataSize",
    "Decoder",
    "Device",
    "DeviceError",
    "DevicePlan",
    "Error",
    "ExecutionMode",
    "ExecutionOrder",
    "FileError",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "InvalidInput",
    "InvalidModel",
    "MemoryStats",
    "ModelMetadata",
    "NoSuchFile",
    "NodeArg",
    "OrtAllocatorType",
    "OrtDevice",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtValue",
    "OutOfMemory",
    "Plan",
    "RunOptions",
    "SessionOptions",
    "Tensor",
    "Traffic",
    "Unsupported",
    "compile",
    "copy_tensors",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "list_devices",
    "plan",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_default_memory_limit",
    "swap",
]

# Tracebacks and pickles then name a class as users do.
for _item in map(globals().get, __all__):
    if isinstance(_item, type) and issubclass(_item, Error):
        _item.__module__ = __name__

_fork.register_at_fork(
    before=_native.before_fork,
    after_in_parent=_native.after_fork_in_parent,
    after_in_child=_native.after_fork_in_child,
)

# It does nothing until `onnxruntime` names this package, which a plain assignment to `sys.modules` can bring about.
_sys.meta_path.insert(0, _swap.Finder())

if not _TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # Libraries compare this with ONNX Runtime's releases, to choose how they call it.
        if name == "__version__":
            return _swap.RELEASE if _installed.is_swapped() else _native.VERSION
        return _installed.tool(__name__, name)
