"""The ONNX Runtime that is installed, if Tenstow has taken its name. Its tools stay in reach."""

from __future__ import annotations

import importlib
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

NAME = "onnxruntime"
NATIVE = "capi.onnxruntime_pybind11_state"
# The folder whose `onnxruntime` module gives child processes Tenstow.
STAND_IN = os.path.join(os.path.dirname(__file__), "_stand_in")

# The installed modules whose names Tenstow's own have taken.
hidden: dict[str, ModuleType] = {}


def is_swapped() -> bool:
    return sys.modules.get(NAME) is sys.modules["tenstow"]


def folder() -> str | None:
    """The folder of the installed package."""
    spec = PathFinder.find_spec(NAME, [entry for entry in sys.path if entry != STAND_IN]) if is_swapped() else None
    return os.path.dirname(spec.origin) if spec and spec.origin else None


def find_in(root: str | None, path: str, name: str) -> ModuleSpec | None:
    """Finds the module at the dotted `path` below `root`, to be loaded as `name`."""
    return PathFinder.find_spec(name, [os.path.join(root, *path.split(".")[:-1])]) if root else None


def find(path: str) -> ModuleSpec | None:
    """Finds an installed module, to be loaded under its own name."""
    return find_in(folder(), path, f"{NAME}.{path}")


def tool(package: str, name: str) -> ModuleType:
    """The installed module `name` as an attribute of one of Tenstow's packages, which `from ... import` asks for."""
    path = f"{package}.{name}".removeprefix("tenstow.")
    if name.startswith("_") or not find(path):
        raise _no_attribute(package, name)
    return importlib.import_module(f"{NAME}.{path}")


def load_hidden(path: str) -> ModuleType | None:
    """Loads an installed module whose name is taken. Its last part stays, since a native module is known by that."""
    from importlib.util import module_from_spec

    # A native module loads only once, and a plain assignment leaves one that was imported before.
    earlier = sys.modules.get(f"{NAME}.{path}")
    if earlier and is_swapped() and earlier.__name__.startswith(NAME):
        return earlier
    if path not in hidden and (spec := find_in(folder(), path, f"{__name__}.{path}")) and spec.loader:
        module = module_from_spec(spec)
        spec.loader.exec_module(module)
        hidden[path] = module
    return hidden.get(path)


def hidden_item(path: str, name: str, is_wanted: bool) -> Any:
    """What the installed module at `path` has and Tenstow's lacks."""
    if not is_wanted or not (module := load_hidden(path)):
        raise _no_attribute(f"tenstow.{path}", name)
    return getattr(module, name)


def _no_attribute(module: str, name: str) -> AttributeError:
    return AttributeError(f"module {module!r} has no attribute {name!r}")
