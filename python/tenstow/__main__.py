"""The `tenstow` command. Nothing that it imports may import NumPy, which would add to its start and its memory."""

import os
import signal
import sys

from tenstow import _native
from tenstow._swap import swap

_SWAP_USAGE = """Run a Python program with Tenstow in the place of onnxruntime

Usage: python -m tenstow swap <SCRIPT> [ARGUMENTS]...
       python -m tenstow swap -m <MODULE> [ARGUMENTS]..."""


def main() -> int:
    if sys.argv[1:2] == ["swap"]:
        return _run_swapped(sys.argv[2:])
    # Python's own handler only sets a flag, which nothing would read until the command had finished.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.main(["tenstow", *sys.argv[1:]])


def _run_swapped(arguments: list[str]) -> int:
    import runpy

    match arguments:
        case ["-h" | "--help"]:
            print(_SWAP_USAGE)
        case ["-m", module, *_]:
            _prepare(arguments[1:], os.getcwd())
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *_] if os.path.exists(script):
            _prepare(arguments, os.path.dirname(os.path.realpath(script)))
            runpy.run_path(os.path.abspath(script), run_name="__main__")
        case [script, *_] if not script.startswith("-"):
            print(f"error: there is no script {script!r}", file=sys.stderr)
            return 1
        case _:
            print(_SWAP_USAGE, file=sys.stderr)
            return 2
    return 0


def _prepare(arguments: list[str], folder: str) -> None:
    """Swaps, and gives the program the arguments and the first folder of the path that Python would."""
    sys.argv = arguments
    if not sys.flags.safe_path:
        sys.path[0] = folder
    swap()


if __name__ == "__main__":
    sys.exit(main())
