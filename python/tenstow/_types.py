"""Element types, by NumPy's names for them and by ONNX's."""

from typing import Any

from tenstow._errors import InvalidInput

# The values of ONNX's `TensorProto.DataType`.
ONNX_NUMBERS = {
    "float32": 1,
    "uint8": 2,
    "int8": 3,
    "uint16": 4,
    "int16": 5,
    "int32": 6,
    "int64": 7,
    "bool": 9,
    "float16": 10,
    "float64": 11,
    "uint32": 12,
    "uint64": 13,
    "bfloat16": 16,
}
# ONNX's other types, which a refusal names.
_REFUSED = {
    "string": 8,
    "complex64": 14,
    "complex128": 15,
    "float8e4m3fn": 17,
    "float8e4m3fnuz": 18,
    "float8e5m2": 19,
    "float8e5m2fnuz": 20,
    "uint4": 21,
    "int4": 22,
    "float4e2m1": 23,
    "float8e8m0": 24,
    "uint2": 25,
    "int2": 26,
    "float6e2m3": 27,
    "float6e3m2": 28,
}
_BY_NUMBER = {number: name for name, number in (ONNX_NUMBERS | _REFUSED).items()}
_ONNX_NAMES = {"float32": "float", "float64": "double"}


def tensor_type(dtype: str) -> str:
    """ONNX's name for a tensor of this type, such as `tensor(float)`."""
    return f"tensor({_ONNX_NAMES.get(dtype, dtype)})"


def dtype_name(element_type: Any) -> str:
    """The name of a type that is given as NumPy takes one, or as ONNX's number."""
    import numpy as np

    if isinstance(element_type, int | np.integer):
        name = _BY_NUMBER.get(int(element_type))
    elif element_type is None or isinstance(element_type, str) and element_type in ONNX_NUMBERS:
        name = element_type
    else:
        try:
            name = dtype.name if (dtype := np.dtype(element_type)).isnative else None
        except TypeError:
            name = None
    if name is None or name not in ONNX_NUMBERS:
        known = ", ".join(f"{name} ({number})" for name, number in ONNX_NUMBERS.items())
        raise InvalidInput(f"a tensor cannot hold the element type {name or repr(element_type)}, but only {known}")
    return name
