"""ONNX Runtime's execution providers, as names for devices."""

import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from tenstow import _native
from tenstow._device import Device, resolve
from tenstow._errors import DeviceError, InvalidInput

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[str, Any]]]

CPU = "CPUExecutionProvider"
# Programs pass the whole list and get the first. OpenCL may be only an emulation on the CPU, so it must be asked for.
_KINDS = {"CUDAExecutionProvider": "cuda", CPU: "cpu", "OpenCLExecutionProvider": "opencl"}


def get_all_providers() -> list[str]:
    """The providers that Tenstow has."""
    return list(_KINDS)


def get_available_providers() -> list[str]:
    """The providers whose driver is installed. No driver is started, so a forked child can still use one."""
    return [name for name, kind in _KINDS.items() if _native.has_driver(kind)]


def get_device() -> str:
    """`GPU` if CUDA's driver is installed, or else `CPU`."""
    return "GPU" if _native.has_driver("cuda") else "CPU"


def in_use(device: Device) -> dict[str, dict[str, str]]:
    """The providers that stand for `device`, with their options."""
    kind, _, number = device.name.partition(":")
    return {name: {"device_id": number} for name, served in _KINDS.items() if served == kind != "cpu"} | {CPU: {}}


def open_first(
    providers: Providers | None,
    provider_options: Sequence[Mapping[str, Any]] | None,
    memory_limit: int | str | None,
    threads: int | None,
) -> Device:
    """The device of the first provider that works, or else the CPU. Each that is passed over gets a warning."""
    for name, options in _pair(providers or [], provider_options):
        if name == CPU:
            break
        try:
            if name not in _KINDS:
                raise DeviceError(f"Tenstow has only {', '.join(_KINDS)}")
            return _open_gpu(_KINDS[name], options, memory_limit)
        except DeviceError as cause:
            warnings.warn(f"{name} is not used: {cause}", stacklevel=3)
    return resolve("cpu", memory_limit, threads)


def _open_gpu(kind: str, options: Mapping[str, Any], memory_limit: int | str | None) -> Device:
    name = f"{kind}:{options.get('device_id', 0)}"
    limit = _provider_limit(options.get("gpu_mem_limit")) if memory_limit is None else memory_limit
    return resolve(name, limit, tf32=str(options.get("use_tf32")) in ("1", "True"))


def _provider_limit(given: Any) -> int | str | None:
    """The limit that `gpu_mem_limit` sets. ONNX Runtime takes a float or digits too, and `SIZE_MAX` means none."""
    if isinstance(given, float) and given.is_integer() or isinstance(given, str) and given.isdecimal():
        given = int(given)
    return None if isinstance(given, int) and given > sys.maxsize else given


def _pair(providers: Providers, options: Sequence[Mapping[str, Any]] | None) -> list[tuple[str, Mapping[str, Any]]]:
    if isinstance(providers, str):
        providers = [providers]
    if not all(isinstance(entry, Mapping | None) for entry in options or ()):
        raise InvalidInput(f"provider_options must be a list with a mapping for each provider, but is {options!r}")
    if options and len(options) != len(providers):
        raise InvalidInput(f"there are {len(providers)} providers, but {len(options)} provider_options")
    pairs = []
    for provider, entry in zip(providers, options or [{}] * len(providers), strict=True):
        match provider:
            case str():
                pairs.append((provider, entry or {}))
            case (str(name), Mapping() as given):
                pairs.append((name, given))
            case _:
                raise InvalidInput(f"a provider is a name, or a name and its options, but got {provider!r}")
    return pairs
