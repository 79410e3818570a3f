"""ONNX Runtime's names for where a value lies."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

from tenstow._device import Device, count, resolve_near
from tenstow._errors import InvalidInput

_NVIDIA = 0x10DE
_KINDS = {"Cpu": "cpu", "Cuda": "cuda"}


@dataclass(init=False, unsafe_hash=True)
class OrtDevice:
    """Where a value lies. `OrtDevice.make("cuda", 0)` makes one; the kinds are `cpu`, `cuda` and `opencl`."""

    _kind: str
    _number: int

    def __init__(self, device_type: int, memory_type: int, device_id: int, /) -> None:
        """ONNX Runtime's native form: `OrtDevice(OrtDevice.cuda(), OrtDevice.default_memory(), 0)`."""
        if device_type not in (self.cpu(), self.cuda()):
            raise InvalidInput(f"a device type is OrtDevice.cpu() or OrtDevice.cuda(), but got {device_type!r}")
        if memory_type != self.default_memory():
            raise InvalidInput(f"the only memory type is OrtDevice.default_memory(), but got {memory_type!r}")
        self._kind, self._number = ("cuda", count(device_id, "device_id")) if device_type else ("cpu", 0)

    @staticmethod
    def cpu() -> int:
        """The CPU's device type."""
        return 0

    @staticmethod
    def cuda() -> int:
        """A CUDA card's device type."""
        return 1

    @staticmethod
    def default_memory() -> int:
        """The memory type that stands for the device's own memory."""
        return 0

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        """The device of this kind and number. `gpu` means `cuda`, and the vendor is ignored."""
        if ort_device_name not in ("cpu", "cuda", "gpu", "opencl"):
            raise InvalidInput(f"a device type is 'cpu', 'cuda' or 'opencl', but got {ort_device_name!r}")
        device = OrtDevice(int(ort_device_name != "cpu"), OrtDevice.default_memory(), device_id)
        if ort_device_name == "opencl":
            device._kind = "opencl"
        return device

    def device_id(self) -> int:
        """The device's number."""
        return self._number

    def device_type(self) -> int:
        """0 for the CPU, and 1 for a GPU."""
        return int(self._kind != "cpu")

    def device_vendor_id(self) -> int:
        """NVIDIA's PCI number for CUDA, and otherwise 0."""
        return _NVIDIA if self._kind == "cuda" else 0

    def device_mem_type(self) -> int:
        """0, which stands for the device's own memory."""
        return 0

    def _open(self, preferred: Device | None = None) -> Device | None:
        """The GPU, or `None` for the host, where values are NumPy's arrays."""
        return None if self._kind == "cpu" else resolve_near(f"{self._kind}:{self._number}", preferred)


class OrtAllocatorType(IntEnum):
    """ONNX Runtime's kinds of allocator. They have no effect: each device has one."""

    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(IntEnum):
    """ONNX Runtime's uses of memory. They have no effect: the name of an `OrtMemoryInfo` says where it lies."""

    CPU_INPUT = -2
    CPU_OUTPUT = -1
    CPU = -1
    DEFAULT = 0


@dataclass(frozen=True)
class OrtMemoryInfo:
    """The memory of `Cpu` or of a `Cuda` card, which `OrtValue.ortvalue_from_shape_and_type` takes as a place."""

    name: str
    allocator_type: OrtAllocatorType
    device_id: int
    mem_type: OrtMemType

    def __post_init__(self) -> None:
        if self.name not in _KINDS:
            raise InvalidInput(f"the name of a memory is 'Cpu' or 'Cuda', but got {self.name!r}")

    def _device(self) -> OrtDevice:
        return OrtDevice.make(_KINDS[self.name], self.device_id)
