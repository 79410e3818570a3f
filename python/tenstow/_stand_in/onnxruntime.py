"""Stands in for ONNX Runtime in the children of a process that has called `tenstow.swap`, on whose path it is."""

import importlib
import importlib.util
import os
import sys

if importlib.util.find_spec("tenstow"):
    sys.modules[__name__] = importlib.import_module("tenstow")
else:
    # The child is another Python, which keeps what it has.
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    del sys.modules[__name__]
    importlib.import_module(__name__)
