"""`SessionOptions.optimized_model_filepath`, through which ONNX Runtime's tools reach its graph optimiser."""

import os
import warnings
from types import SimpleNamespace
from typing import Any

from tenstow import _installed
from tenstow._model import Source
from tenstow._options import GraphOptimizationLevel, SessionOptions


def write_optimized(source: Source, options: SessionOptions, providers: list[str], disabled: Any) -> bool:
    """Has the ONNX Runtime that was swapped out write the file. Returns whether it has, and warns if not."""
    reason = "; `tenstow.compile` makes one"
    if native := _installed.load_hidden(_installed.NATIVE):
        try:
            _write(native, source, options, providers, disabled)
            return True
        except Exception as cause:  # Its exceptions have no base of their own.
            reason = f": {cause}"
    warnings.warn(f"no optimised model is written{reason}", stacklevel=4)
    return False


def _write(native: Any, source: Source, options: SessionOptions, providers: list[str], disabled: Any) -> None:
    theirs = native.SessionOptions()
    theirs.optimized_model_filepath = os.fspath(options.optimized_model_filepath)
    # The levels above this write layouts that only ONNX Runtime runs, and only on this processor.
    level = min(int(options.graph_optimization_level), GraphOptimizationLevel.ORT_ENABLE_EXTENDED.value)
    theirs.graph_optimization_level = native.GraphOptimizationLevel(level)
    for key, value in options._entries.items():
        theirs.add_session_config_entry(key, value)
    # The native module takes the values of the Python class, which holds its own in this attribute.
    wrap = native.OrtValue.ortvalue_from_numpy_with_onnx_type
    values = [
        SimpleNamespace(_ortvalue=wrap(value._on_host(), value.element_type()))
        for value in options._initializers.values()
    ]
    if values:
        theirs.add_external_initializers(list(options._initializers), values)
    is_path = isinstance(source, str | os.PathLike)
    model = os.fsdecode(source) if isinstance(source, str | os.PathLike) else bytes(source)
    usable = [name for name in providers if name in native.get_available_providers()]
    session = native.InferenceSession(theirs, model, is_path, False)
    session.initialize_session(usable, [{}] * len(usable), set(disabled or ()))
