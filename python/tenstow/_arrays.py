"""Host memory as NumPy arrays. This is imported on first use, since the command does without NumPy."""

from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tenstow._errors import InvalidInput

_SIZED = ("float16", "float32", "float64", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
_DTYPES = {name: np.dtype(name) for name in (*_SIZED, "bool")}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def flatten(value: Any, wanted: str | None = None) -> tuple[str, tuple[int, ...], NDArray[Any]]:
    """The type, the shape and the elements in row-major order, which are copied only if they don't lie so."""
    array = np.asarray(value) if isinstance(value, np.ndarray) else _as_array(value, wanted)
    flags, name = array.flags, _NAMES.get(array.dtype)
    if name is None or not (flags.c_contiguous and flags.aligned):
        array = np.require(array, array.dtype.newbyteorder("="), ["C", "A"])
        name = array.dtype.name
    if name == "float32" and wanted == "bfloat16":
        return wanted, array.shape, _to_bfloat16(array.ravel())
    if name == "bfloat16":
        return name, array.shape, array.ravel().view(np.uint16)
    if name not in _DTYPES:
        raise InvalidInput(f"expected {wanted or 'numbers'}, but got an array of {array.dtype}")
    return name, array.shape, array.ravel()


def storage_type(dtype: str) -> np.dtype[Any]:
    """The type of an array that holds such elements. NumPy has no `bfloat16`, so it holds their bits."""
    return _DTYPES["uint16" if dtype == "bfloat16" else dtype]


def at_address(address: int, dtype: str, shape: tuple[int, ...], lender: object, is_read_only: bool) -> NDArray[Any]:
    """An array over memory that `lender` keeps alive."""
    if 0 in shape:
        return np.empty(shape, storage_type(dtype))
    interface = {"version": 3, "typestr": storage_type(dtype).str, "shape": shape, "data": (address, is_read_only)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, lender=lender))


def from_bfloat16(bits: NDArray[Any]) -> NDArray[Any]:
    wide = bits.astype(np.uint32)
    wide <<= 16
    return wide.view(np.float32)


def _as_array(value: Any, wanted: str | None) -> NDArray[Any]:
    if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        return np.from_dlpack(value)
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as cause:
        raise InvalidInput(f"cannot make an array of this {type(value).__name__}: {cause}") from None
    # Python's own numbers have no width, so they take the model's.
    if wanted is None or type(value) not in (list, tuple, int, float, bool) or array.dtype.kind not in "biuf":
        return array
    if wanted == "uint64" and array.dtype.kind == "f" and np.all((array >= 0) & (array <= 2.0**64) & (array % 1 == 0)):
        # NumPy made floats of these, since no signed type holds them all.
        with suppress(OverflowError):
            return np.array(value, np.uint64)
    with np.errstate(all="ignore"):
        cast = array.astype(_DTYPES.get(wanted, np.float32))
    is_kept = np.isfinite(cast) == np.isfinite(array) if cast.dtype.kind == "f" else cast == array
    if not np.all(is_kept):
        raise InvalidInput(f"{wanted} cannot hold {array[~is_kept].flat[0]}")
    return cast


def _to_bfloat16(values: NDArray[Any]) -> NDArray[Any]:
    bits = values.view(np.uint32)
    nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(values), 0x7FC0, nearest_even).astype(np.uint16)
