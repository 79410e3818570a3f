"""Taking ONNX Runtime's name, so that libraries which import it get Tenstow."""

from __future__ import annotations

import importlib
import os
import sys
import warnings
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from tenstow import _installed, _native
from tenstow._installed import NAME, STAND_IN

# The release of ONNX Runtime whose interface the package follows. `METADATA` in `_stand_in` has it too.
RELEASE = "1.32.0"
_METADATA = os.path.join(STAND_IN, "metadata")


def swap() -> None:
    """Makes `import onnxruntime` give Tenstow, here and in child processes. Call it before importing what uses that.

    The tools of an installed ONNX Runtime, such as `onnxruntime.quantization`, stay in reach. Children get the swap
    through a folder that is added to `sys.path` and to the variable `PYTHONPATH`.
    """
    if NAME in sys.modules and not _installed.is_swapped():
        warnings.warn("onnxruntime was imported before the swap, and the modules that have it keep it", stacklevel=2)
        for name in [name for name in sys.modules if name.startswith(f"{NAME}.")]:
            path = name.removeprefix(f"{NAME}.")
            if _is_own(path):
                _installed.hidden[path] = sys.modules.pop(name)
    sys.modules[NAME] = sys.modules["tenstow"]
    folders = [STAND_IN] if _installed.folder() else [STAND_IN, _METADATA]
    # Scripts expect their own folder first.
    sys.path[1:1] = [folder for folder in folders if folder not in sys.path]
    inherited = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    os.environ["PYTHONPATH"] = os.pathsep.join([folder for folder in folders if folder not in inherited] + inherited)


def get_version_string() -> str:
    """The release of ONNX Runtime whose interface Tenstow follows."""
    return RELEASE


def get_build_info() -> str:
    """Tenstow's version, which `__version__` hides after the swap, and the release of ONNX Runtime that it follows."""
    return f"Tenstow {_native.VERSION}, with the interface of ONNX Runtime {RELEASE}"


def _is_own(path: str) -> bool:
    return _installed.find_in(os.path.dirname(__file__), path, f"tenstow.{path}") is not None


class Finder:
    """Finds what lies below `onnxruntime`, for as long as that is Tenstow: its own modules, or else the installed."""

    def find_spec(self, name: str, folders: object = None, target: object = None) -> ModuleSpec | None:
        package, _, path = name.partition(".")
        if package != NAME or not path or not _installed.is_swapped():
            return None
        if _is_own(path):
            return ModuleSpec(name, _Alias(f"tenstow.{path}"))  # type: ignore[arg-type]
        spec = _installed.find(path)
        # These tools import each other by their bare names, and the `__init__` that allows it has been replaced.
        if spec and path.startswith("transformers."):
            folder = os.path.join(_installed.folder() or "", "transformers")
            sys.path += [folder] if folder not in sys.path else []
        return spec

    def find_distributions(self, context: Any) -> Iterator[Any]:
        """Answers libraries that ask `importlib.metadata` whether ONNX Runtime is there."""
        if context.name == NAME and _installed.is_swapped() and not _installed.folder():
            from importlib.metadata import Distribution

            yield Distribution.at(os.path.join(_METADATA, f"{NAME}.dist-info"))


class _Alias:
    """Loads a module by giving it a second name, so that its classes stay the same."""

    def __init__(self, original: str) -> None:
        self._original = original

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(self._original)
