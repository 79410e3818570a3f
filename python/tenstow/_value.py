"""ONNX Runtime's `OrtValue`: memory with a type and a shape, which runs read and write where it lies."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tenstow import _dlpack, _native
from tenstow._device import Device, count, resolve
from tenstow._errors import InvalidInput
from tenstow._place import OrtDevice, OrtMemoryInfo
from tenstow._tensor import Tensor
from tenstow._types import ONNX_NUMBERS, dtype_name, tensor_type

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

_ONNX_STRING = 8


@functools.cache
def array_module() -> Any:
    """Imports `_arrays` once. An import statement in each run would slow a small model noticeably."""
    from tenstow import _arrays

    return _arrays


class OrtValue:
    """An array, a `Tensor` or anything with DLPack, as a value that shares its memory and keeps that alive.

    Only an array that is not contiguous, or has another byte order, is copied.
    """

    _dtype: str
    # On the host this is a contiguous array of the value's shape.
    _data: NDArray[Any] | Tensor

    def __init__(self, data: Any) -> None:
        value = self._of(data)
        self._dtype, self._data = value._dtype, value._data

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: NDArray[Any], /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """A value that shares the array's memory, or on a GPU has a copy of it."""
        return cls._of_array(numpy_obj)._moved(OrtDevice.make(device_type, device_id)._open())

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: NDArray[Any], /, onnx_element_type: int) -> OrtValue:
        """A value that takes the array's bits as elements of another type of the same size, such as `bfloat16`."""
        dtype, given = dtype_name(onnx_element_type), cls._of_array(data)
        stored, array = array_module().storage_type(dtype), given._on_host()
        if stored.itemsize != array.itemsize:
            raise InvalidInput(f"an array of {given._dtype} cannot be taken as {dtype}, which has another size")
        return cls._holding(dtype, array.view(stored))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: OrtMemoryInfo | None = None,
    ) -> OrtValue:
        """A value of zeros. The type is NumPy's, or ONNX's number for one. `memory_info` overrides the device."""
        device = OrtDevice.make(device_type, device_id) if memory_info is None else memory_info._device()
        return cls._zeros(shape, element_type)._moved(device._open())

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        """A value that shares the memory of another library's contiguous tensor, or of a capsule."""
        return cls._of(data) if isinstance(data, OrtValue | Tensor) else cls._of_loan(_dlpack.borrow(data))

    def shape(self) -> list[int]:
        """The size of each axis."""
        return list(self._data.shape)

    def data_type(self) -> str:
        """The value's type, such as `tensor(float)`."""
        return tensor_type(self._dtype)

    def element_type(self) -> int:
        """ONNX's number for the elements' type."""
        return _ONNX_STRING if self._dtype == "string" else ONNX_NUMBERS[self._dtype]

    def tensor_size_in_bytes(self) -> int:
        """The size of the data."""
        return self._data.nbytes

    def device_name(self) -> str:
        """`cpu`, `cuda` or `opencl`."""
        return self._place.partition(":")[0]

    def data_ptr(self) -> int:
        """The address of the data, or on OpenCL its `cl_mem`. It never changes, and is 0 for an empty value."""
        return self._address

    def has_value(self) -> bool:
        """True, but for a bound output that no run has made yet."""
        return True

    def is_tensor(self) -> bool:
        """True, but for an output that is a sequence or has no value yet."""
        return True

    def is_sparse_tensor(self) -> bool:
        """Always false."""
        return False

    def is_tensor_sequence(self) -> bool:
        """Whether the value is an output that is a sequence of tensors."""
        return False

    def numpy(self) -> NDArray[Any]:
        """The value's own memory on the host, and otherwise a copy. `bfloat16` is copied as `float32`."""
        if isinstance(self._data, Tensor):
            return self._data.numpy()
        array: NDArray[Any] = array_module().from_bfloat16(self._data) if self._dtype == "bfloat16" else self._data
        return array.view()

    def update_inplace(self, data: Any) -> None:
        """Overwrites the value with an array or another value, of the same type and as many elements."""
        source = self._of(data, self._gpu, self._dtype)
        if (source._dtype, source._data.nbytes) != (self._dtype, self._data.nbytes):
            raise InvalidInput(f"{self!r} cannot be updated with {source._dtype} {source.shape()}")
        if not isinstance(self._data, Tensor):
            if not self._data.flags.writeable:
                raise InvalidInput("the value's array is read-only")
            self._data[...] = source._on_host().reshape(self._data.shape)
        elif isinstance(source._data, Tensor) and source.shape() == self.shape() and not overlapping([self], [source]):
            self._data._native.write(source._tensor_for(self._data.device)._native)
        else:
            self._data._native.write(source._elements())

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False and (self._gpu or self._dtype == "bfloat16"):
            raise InvalidInput(f"{self!r} becomes an array only by a copy")
        array = self.numpy()
        return array.astype(dtype or array.dtype, copy=bool(copy))

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._data.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        if self._dtype == "bfloat16" and not self._gpu:
            lent = Tensor._borrowing(self._address, self._dtype, self._data.shape, resolve("cpu"), self)
            return lent.__dlpack__(**options)
        return self._data.__dlpack__(**options)

    def __repr__(self) -> str:
        return f"OrtValue({self._dtype}, {self.shape()}, on {self._place})"

    @classmethod
    def _holding(cls, dtype: str, data: NDArray[Any] | Tensor) -> OrtValue:
        value = cls.__new__(cls)
        value._dtype, value._data = dtype, data
        return value

    @classmethod
    def _of(cls, data: Any, preferred: Device | None = None, wanted: str | None = None) -> OrtValue:
        """Any value as one of these. `wanted` is the type that Python's own numbers take."""
        if isinstance(data, OrtValue):
            return data
        if isinstance(data, Tensor):
            if data.device.name != "cpu":
                return cls._holding(data.dtype, data)
            return cls._at(data._native.address(), data.dtype, data.shape, None, data)
        if hasattr(data, "__dlpack__") and not isinstance(data, array_module().np.ndarray):
            return cls._of_loan(_dlpack.borrow(data, preferred))
        return cls._of_array(data, wanted)

    @classmethod
    def _of_array(cls, array: Any, wanted: str | None = None) -> OrtValue:
        dtype, shape, elements = array_module().flatten(array, wanted)
        return cls._holding(dtype, elements.reshape(shape))

    @classmethod
    def _of_loan(cls, loan: _dlpack.Loan) -> OrtValue:
        return cls._at(loan.address, loan.dtype, loan.shape, loan.card, loan, loan.is_read_only)

    @classmethod
    def _zeros(cls, shape: Sequence[int], element_type: Any) -> OrtValue:
        arrays, dtype = array_module(), dtype_name(element_type)
        return cls._holding(dtype, arrays.np.zeros(_sizes(shape, dtype), arrays.storage_type(dtype)))

    @classmethod
    def _at(
        cls,
        address: int,
        dtype: str,
        shape: Sequence[int],
        gpu: Device | None,
        lender: object = None,
        is_read_only: bool = False,
    ) -> OrtValue:
        """A value over the memory at `address`, on the host or on a CUDA card."""
        arrays, address, sizes = array_module(), count(address, "an address"), _sizes(shape, dtype)
        if address == 0 and 0 not in sizes:
            raise InvalidInput(f"the address is null, but the shape {list(sizes)} is not empty")
        if gpu is None:
            return cls._holding(dtype, arrays.at_address(address, dtype, sizes, lender, is_read_only))
        if not gpu.name.startswith("cuda"):
            raise InvalidInput(f"{gpu.name} has no addresses; bind an OrtValue or a Tensor instead")
        if address % (size := arrays.storage_type(dtype).itemsize) and 0 not in sizes:
            raise InvalidInput(f"{dtype} on a GPU must be aligned to {size} bytes")
        return cls._holding(dtype, Tensor._borrowing(address, dtype, sizes, gpu, lender))

    @property
    def _gpu(self) -> Device | None:
        return self._data.device if isinstance(self._data, Tensor) else None

    @property
    def _place(self) -> str:
        return gpu.name if (gpu := self._gpu) else "cpu"

    @functools.cached_property
    def _address(self) -> int:
        if self._data.nbytes == 0:
            return 0
        return self._data._native.address() if isinstance(self._data, Tensor) else int(self._data.ctypes.data)

    def _copy_to_host(self) -> Any:
        return self.numpy() if self._gpu else self.numpy().copy()

    def _on_host(self) -> NDArray[Any]:
        """The elements as an array holds them, which is a copy only from a GPU."""
        return self._of_array(self.numpy(), self._dtype)._on_host() if isinstance(self._data, Tensor) else self._data

    def _elements(self) -> NDArray[Any]:
        """The elements as a GPU takes them. On the host any byte but zero is true."""
        flat = self._on_host().ravel()
        return flat.view("uint8") != 0 if self._dtype == "bool" else flat

    def _tensor_for(self, device: Device) -> Tensor:
        """The memory on a GPU as a tensor of `device`, if that is another opening of the same CUDA card."""
        tensor = self._data
        assert isinstance(tensor, Tensor)
        if tensor.device is device or tensor.device.name != device.name or not device.name.startswith("cuda"):
            return tensor
        return Tensor._borrowing(self._address, self._dtype, tensor.shape, device, tensor)

    def _moved(self, gpu: Device | None) -> OrtValue:
        """A copy of the value on `gpu`, unless it is there or there is none."""
        if gpu is None or gpu is self._gpu:
            return self
        native = _native.Tensor.from_array(self._elements(), self._dtype, self._data.shape, gpu._native)
        return self._holding(self._dtype, Tensor._wrap(native, gpu))


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: None = None) -> None:
    """Overwrites each value of `dst` with the one of `src`, on any devices, and waits for that."""
    if len(src) != len(dst):
        raise InvalidInput(f"there are {len(src)} sources, but {len(dst)} destinations")
    for source, target in zip(src, dst, strict=True):
        target.update_inplace(source)


def overlapping(values: Sequence[OrtValue], others: Sequence[OrtValue]) -> set[int]:
    """The positions of the `values` that share memory with one another or with any of `others`."""
    # OpenCL's handles are no addresses, and no two tensors share one.
    spans = sorted(
        (place, value._address, value._address + (1 if place.startswith("opencl") else value._data.nbytes), position)
        for position, value in enumerate([*values, *others])
        if value._address and (place := value._place)
    )
    found: set[int] = set()
    furthest = "", 0, 0
    for place, start, end, position in spans:
        if place == furthest[0] and start < furthest[1]:
            found |= {position, furthest[2]}
        furthest = max(furthest, (place, end, position))
    return {position for position in found if position < len(values)}


def _sizes(shape: Sequence[int], dtype: str) -> tuple[int, ...]:
    try:
        sizes = tuple(count(size, "a size") for size in shape)
    except TypeError:
        raise InvalidInput(f"a shape is a sequence of sizes, but got {shape!r}") from None
    if math.prod(size or 1 for size in sizes) * array_module().storage_type(dtype).itemsize > sys.maxsize:
        raise InvalidInput(f"the shape {list(sizes)} is too large")
    return sizes
