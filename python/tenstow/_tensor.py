"""Tensors that stay on a device."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tenstow import _dlpack, _native
from tenstow._device import Device, resolve
from tenstow._errors import InvalidInput

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike, NDArray


class Tensor:
    """A copy of `array` on `device`. Any run takes it as an input, and one on the same device moves nothing.

    `numpy.from_dlpack` and `torch.from_dlpack` use its memory where it lies.
    """

    def __init__(self, array: ArrayLike, device: Device | str = "cpu") -> None:
        from tenstow import _arrays

        dtype, shape, elements = _arrays.flatten(array)
        if dtype == "bool":  # Any byte but zero is true.
            elements = elements.view("uint8") != 0
        self._device = resolve(device)
        self._native = _native.Tensor.from_array(elements, dtype, shape, self._device._native)

    @classmethod
    def _wrap(cls, native: _native.Tensor, device: Device) -> Tensor:
        tensor = cls.__new__(cls)
        tensor._native, location = native, native.describe()[3]
        tensor._device = device if location == device.name else resolve(location)
        return tensor

    @classmethod
    def _borrowing(cls, address: int, dtype: str, shape: tuple[int, ...], device: Device, lender: object) -> Tensor:
        return cls._wrap(_native.Tensor.borrowing(address, dtype, shape, device._native, lender), device)

    @classmethod
    def from_dlpack(cls, other: Any, device: Device | str | None = None) -> Tensor:
        """A copy of another library's tensor, by default on the device where that is. It never leaves a CUDA card."""
        if isinstance(other, Tensor):
            return other.to(device or other._device)
        target = resolve(device) if device else None
        loan = _dlpack.borrow(other, target)
        source = loan.card or (target if target and target.name == "cpu" else resolve("cpu"))
        return cls._borrowing(loan.address, loan.dtype, loan.shape, source, loan).to(target or source)

    @property
    def dtype(self) -> str:
        """The name of the elements' type, as NumPy spells it, or `bfloat16`."""
        return self._native.describe()[0]

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis."""
        return tuple(self._native.describe()[1])

    @property
    def nbytes(self) -> int:
        """The size of the tensor's data in bytes."""
        return self._native.describe()[2]

    @property
    def device(self) -> Device:
        """The device that holds the tensor. An output that only the CPU can compute stays on the CPU."""
        return self._device

    def numpy(self) -> NDArray[Any]:
        """A copy of the tensor as a NumPy array. NumPy has no `bfloat16`, so that becomes `float32`."""
        import numpy as np

        return np.asarray(self._native.to_array())

    def to(self, device: Device | str) -> Tensor:
        """A copy of the tensor on `device`."""
        target = resolve(device)
        return self._wrap(self._native.copy_to(target._native), target)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise InvalidInput("this makes a copy; numpy.from_dlpack does not")
        return self.numpy() if dtype is None else self.numpy().astype(dtype, copy=False)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._native.dlpack_device()

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        # Nothing is pending on the memory when this returns, so it is ready on any stream.
        tensor = self
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            if copy is False or dl_device[0] != _dlpack.CPU:
                raise BufferError(f"a tensor on {self.device.name} cannot be lent on DLPack's device {dl_device}")
            tensor = self.to("cpu")
        elif copy:
            tensor = self.to(self._device)
        return tensor._native.to_dlpack(max_version is not None and max_version[0] >= 1, tensor is not self)

    def __repr__(self) -> str:
        return f"Tensor({self.dtype}, {list(self.shape)}, on {self.device.name})"
