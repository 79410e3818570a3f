"""Devices, each with its own budget of memory."""

import operator
import os
import sys
from dataclasses import dataclass, fields
from typing import Any, NoReturn, TypeVar, cast
from weakref import WeakValueDictionary

from tenstow import _native
from tenstow._errors import InvalidInput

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

    `memory_limit` is in bytes, or text such as `"64MiB"`. `threads` is by default what the process may use. `textures`
    says whether OpenCL convolutions use them, `tf32` lets cuBLAS round to it, and without `map_weights` the weights of
    a `.stow` file are read rather than mapped. Without `winograd` the CPU convolves more slowly, but a huge value
    reaches only the outputs whose windows hold it. A `precision` of `"bf16"` or `"f16"` halves the weights of
    matmuls and convolutions, and lets the device multiply in that type. Without `cuda_graphs`, each kernel is launched
    by itself.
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
        if isinstance(memory_limit, str):
            memory_limit = _native.parse_size(memory_limit)
        limit = None if memory_limit is None else count(memory_limit, "memory_limit")
        threads = None if threads is None else count(threads, "threads")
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


_defaults: WeakValueDictionary[str, Device] = WeakValueDictionary()
os.register_at_fork(after_in_child=_defaults.clear)


def resolve(device: Device | str, memory_limit: int | str | None = None, threads: int | None = None) -> Device:
    """The device for a name. Callers that name a GPU with no settings share it, so their tensors need no copy."""
    if isinstance(device, Device):
        if memory_limit is not None:
            raise InvalidInput("a Device that is open keeps its limit; give memory_limit to Device() instead")
        return device
    if not isinstance(device, str):
        raise InvalidInput(f"expected a Device or the name of one, but got {device!r}")
    if device == "cpu" or memory_limit is not None:
        return Device(device, memory_limit=memory_limit, threads=threads)
    found = _defaults.get(device if ":" in device else f"{device}:0") or Device(device)
    return _defaults.setdefault(found.name, found)
