"""The `tenstow` command. Nothing that it imports may import NumPy, which would add to its start and its memory."""

import os
import signal
import sys

from tenstow import _native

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
    from tenstow import _program

    match arguments:
        case ["-h" | "--help"]:
            print(_SWAP_USAGE)
        case ["-m", module, *rest]:
            _program.run_module(module, rest)
        case [script, *rest] if os.path.exists(script):
            _program.run_script(script, rest)
        case [script, *_] if not script.startswith("-"):
            print(f"error: there is no script {script!r}", file=sys.stderr)
            return 1
        case _:
            print(_SWAP_USAGE, file=sys.stderr)
            return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
