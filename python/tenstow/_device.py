"""Devices, and the limits on their memory."""

import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, NoReturn, TypeVar, cast
from weakref import WeakValueDictionary

from tenstow import _native
from tenstow._errors import InvalidInput
from tenstow._fork import register_at_fork

_Record = TypeVar("_Record")


@dataclass(frozen=True, kw_only=True)
class MemoryStats:
    """What a device holds now, the most that it has held, and its limit."""

    reserved_bytes: int
    peak_bytes: int
    limit_bytes: int | None


@dataclass(frozen=True, kw_only=True)
class Traffic:
    """The bytes that have been moved to and from a device since it was opened."""

    uploaded_bytes: int
    downloaded_bytes: int


class Device:
    """An opened device: `cpu`, `opencl:N` or `cuda:N`. Sessions and tensors that are given one share its memory limit.

    `memory_limit` is in bytes, or text such as `"64MiB"`, or `"auto"` for what is free now less a margin; the default
    limit does not apply. `threads` is by default what the process may use. `textures` says whether OpenCL convolutions
    use them, `tf32` lets cuBLAS round to it, and without `map_weights` the weights of a `.stow` file are read rather
    than mapped. Without `winograd` the CPU convolves more slowly, but a huge value reaches only the outputs whose
    windows hold it. A `precision` of `"bf16"` or `"f16"` halves the weights of matmuls and convolutions, and lets the
    device multiply in that type. Without `cuda_graphs`, each kernel is launched by itself.
    """

    def __init__(
        self,
        name: str = "cpu",
        *,
        memory_limit: int | str | None = None,
        threads: int | None = None,
        textures: bool | None = None,
        tf32: bool = False,
        map_weights: bool = True,
        winograd: bool = True,
        precision: str = "f32",
        cuda_graphs: bool = True,
    ) -> None:
        limit, threads = _limit(memory_limit), _threads(threads)
        self._native = _native.Device(
            name, limit, threads, textures, tf32, map_weights, winograd, precision, cuda_graphs
        )

    @property
    def name(self) -> str:
        """The name that opens this device, such as `cuda:0`."""
        return self._native.name()

    def memory(self) -> MemoryStats:
        """The memory that the device's sessions and tensors hold between them."""
        return record(MemoryStats, self._native.memory())

    def traffic(self) -> Traffic:
        """The bytes that have been copied to and from the device."""
        return record(Traffic, self._native.traffic())

    def trim(self) -> None:
        """Gives back cached memory, and the arenas of idle sessions that have not reserved them."""
        self._native.trim()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Device cannot be pickled or copied, nor can its sessions and tensors; make new ones")

    def __repr__(self) -> str:
        return f"Device({self.name!r})"


def list_devices() -> list[str]:
    """The names of this machine's devices. It starts the GPU drivers, which a forked child then cannot use."""
    return _native.list_devices()


def record(kind: type[_Record], values: tuple[Any, ...]) -> _Record:
    """A dataclass from the values of its fields, in order."""
    return kind(**{field.name: value for field, value in zip(fields(cast(Any, kind)), values, strict=True)})


def count(value: Any, what: str) -> int:
    """`value` as a size that the native module takes."""
    try:
        number = operator.index(value)
    except TypeError:
        number = -1
    if isinstance(value, bool) or not 0 <= number <= sys.maxsize:
        raise InvalidInput(f"{what} must be a whole number from 0 to {sys.maxsize}, but is {value!r}")
    return number


def _limit(given: int | str | None) -> int | str | None:
    """A limit as the native module takes it: bytes, `auto` or none."""
    if isinstance(given, str):
        return _native.parse_limit(given)
    return None if given is None else count(given, "memory_limit")


def _threads(given: int | None) -> int | None:
    return None if given is None else count(given, "threads")


_default_limit: Callable[[], int | str | None] = _native.limit_from_environment


def set_default_memory_limit(limit: int | str | None) -> None:
    """Gives one limit on each device to all that is made from now on with no `memory_limit` and no `Device`.

    `limit` is in bytes, or text such as `"2GiB"` or `"auto"`. `None` turns it off. Either overrides the variable
    `TENSTOW_MEMORY_LIMIT`. Sessions that exist keep the limit that they have.
    """
    global _default_limit
    checked = _limit(limit)
    _default_limit = lambda: checked  # noqa: E731


# The native module shares these devices. This makes each of them one object too, and saves asking a GPU's driver.
_shared: WeakValueDictionary[tuple[object, ...], Device] = WeakValueDictionary()
register_at_fork(after_in_child=_shared.clear)


def resolve(
    device: Device | str, memory_limit: int | str | None = None, threads: int | None = None, tf32: bool = False
) -> Device:
    """The device for a name. Callers that give no limit share the default one, if there is one.

    Even without that, those that name a GPU with no settings share it, so their tensors need no copy.
    """
    if isinstance(device, Device):
        if memory_limit is not None:
            raise InvalidInput("a Device that is open keeps its limit; give memory_limit to Device() instead")
        return device
    if not isinstance(device, str):
        raise InvalidInput(f"expected a Device or the name of one, but got {device!r}")
    default = _default_limit() if memory_limit is None else None
    if default is None and (device == "cpu" or memory_limit is not None or tf32):
        return Device(device, memory_limit=memory_limit, threads=threads, tf32=tf32)
    settings = default, _threads(threads) if device == "cpu" else None, tf32
    found = _shared.get((device if device == "cpu" or ":" in device else f"{device}:0", *settings))
    if found is None:
        found = Device.__new__(Device)
        found._native = _native.Device.shared(device, *settings)
    return _shared.setdefault((found.name, *settings), found)


def resolve_near(name: str, preferred: Device | None) -> Device:
    """`preferred` if it has this name, so that its sessions need no copy, and otherwise the device for the name."""
    return preferred if preferred is not None and preferred.name == name else resolve(name)
