"""Running a Python program as the interpreter does, with Tenstow in the place of ONNX Runtime.

`runpy.run_path` and `run_module` take the program's `__main__` away when its top level returns, while its threads and
exit handlers still need it. Starting another interpreter would lose the swap under `-E` and `-I`.
"""

import builtins
import os
import pkgutil
import runpy
import sys
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from types import ModuleType
from typing import Any

from tenstow._swap import swap


def run_module(name: str, arguments: list[str]) -> None:
    """Does what `python -m name` does."""
    _prepare(["-m", *arguments], os.getcwd())
    _run_as_main(name, sets_argv=True)


def run_script(script: str, arguments: list[str]) -> None:
    """Does what `python script` does, for source, bytecode, or a folder or an archive that has a `__main__.py`."""
    path = os.path.abspath(script)
    if pkgutil.get_importer(path):
        _prepare([script, *arguments], path, is_folder_needed=True)
        _run_as_main("__main__", sets_argv=False)
        return
    names = _prepare([script, *arguments], os.path.dirname(os.path.realpath(script)))
    loader = (SourcelessFileLoader if path.endswith(".pyc") else SourceFileLoader)("__main__", path)
    names.update(__file__=path, __cached__=None, __loader__=loader)
    # For source, `get_code` would write a cache beside the script.
    code = loader.get_code("__main__") if path.endswith(".pyc") else compile(loader.get_data(path), path, "exec")
    assert code
    exec(code, names)


def _prepare(argv: list[str], folder: str, is_folder_needed: bool = False) -> dict[str, Any]:
    """Swaps, and sets the arguments and the first folder of the path. Returns the globals of a new `__main__`."""
    sys.argv = argv
    if not sys.flags.safe_path:
        sys.path[0] = folder
    elif is_folder_needed:
        sys.path.insert(0, folder)
    swap()
    sys.modules["__main__"] = main = ModuleType("__main__")
    vars(main).update(__builtins__=builtins)
    return vars(main)


def _run_as_main(name: str, sets_argv: bool) -> None:
    # The interpreter itself calls this for `-m`, folders and archives.
    runpy._run_module_as_main(name, sets_argv)  # type: ignore[attr-defined]
