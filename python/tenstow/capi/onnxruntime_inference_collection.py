"""The classes that ONNX Runtime defines in Python."""

from tenstow._binding import IOBinding
from tenstow._place import OrtDevice
from tenstow._session import InferenceSession
from tenstow._value import OrtValue, copy_tensors

Session = InferenceSession
__all__ = ["IOBinding", "InferenceSession", "OrtDevice", "OrtValue", "Session", "copy_tensors"]
