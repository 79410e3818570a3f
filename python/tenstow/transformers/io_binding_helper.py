"""`TypeHelper`, which optimum imports."""

from typing import Any

import numpy as np

from tenstow import _installed
from tenstow._errors import InvalidInput
from tenstow._model import NodeArg
from tenstow._session import InferenceSession
from tenstow._types import ONNX_NUMBERS, dtype_name, tensor_type

_DTYPES = {tensor_type(name): name for name in ONNX_NUMBERS}


class TypeHelper:
    """Converts between the names of element types. Only the methods that concern PyTorch import it."""

    @staticmethod
    def get_input_type(ort_session: InferenceSession, name: str) -> str:
        """The type of an input, such as `tensor(float)`."""
        return _type_of(ort_session.get_inputs(), "input", name)

    @staticmethod
    def get_output_type(ort_session: InferenceSession, name: str) -> str:
        """The type of an output, such as `tensor(float)`."""
        return _type_of(ort_session.get_outputs(), "output", name)

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        """`numpy.float32` for `tensor(float)`, and so on."""
        return _numpy_type(_dtype(ort_type))

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        """`torch.float32` for `tensor(float)`, and so on."""
        return _torch_type(_dtype(ort_type))

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        """`onnx.TensorProto.FLOAT` for `tensor(float)`, and so on."""
        return ONNX_NUMBERS[_dtype(ort_type)]

    @staticmethod
    def numpy_type_to_torch_type(numpy_type: Any) -> Any:
        """`torch.float32` for `numpy.float32`, and so on."""
        return _torch_type(dtype_name(numpy_type))

    @staticmethod
    def torch_type_to_numpy_type(torch_type: Any) -> Any:
        """`numpy.float32` for `torch.float32`, and so on."""
        return _numpy_type(dtype_name(str(torch_type).removeprefix("torch.")))

    @staticmethod
    def get_io_numpy_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        """NumPy's type for each input and output."""
        return {name: _numpy_type(dtype) for name, dtype in _dtypes(ort_session).items()}

    @staticmethod
    def get_io_torch_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        """PyTorch's type for each input and output."""
        return {name: _torch_type(dtype) for name, dtype in _dtypes(ort_session).items()}

    @staticmethod
    def get_io_onnx_type_map(ort_session: InferenceSession) -> dict[str, int]:
        """ONNX's number for the type of each input and output."""
        return {name: ONNX_NUMBERS[dtype] for name, dtype in _dtypes(ort_session).items()}


def _type_of(args: list[NodeArg], role: str, name: str) -> str:
    for arg in args:
        if arg.name == name:
            return arg.type
    raise InvalidInput(f"there is no {role} {name!r}")


def _dtype(ort_type: str) -> str:
    if ort_type not in _DTYPES:
        raise InvalidInput(f"expected one of {', '.join(_DTYPES)}, but got {ort_type!r}")
    return _DTYPES[ort_type]


def _dtypes(session: InferenceSession) -> dict[str, str]:
    return {arg.name: _dtype(arg.type) for arg in session.get_inputs() + session.get_outputs()}


def _numpy_type(dtype: str) -> Any:
    if dtype == "bfloat16":
        raise InvalidInput("NumPy has no bfloat16")
    return bool if dtype == "bool" else np.dtype(dtype).type


def _torch_type(dtype: str) -> Any:
    import torch

    return getattr(torch, dtype)


def __getattr__(name: str) -> object:
    """The installed module's other classes, which need PyTorch."""
    return _installed.hidden_item("transformers.io_binding_helper", name, name[:1].isupper())
