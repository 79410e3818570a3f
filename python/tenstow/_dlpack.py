"""Other libraries' tensors, which DLPack lends."""

from dataclasses import dataclass
from typing import Any

from tenstow import _native
from tenstow._device import Device, resolve_near
from tenstow._errors import InvalidInput

CPU = 1
_CUDA = 2
_PINNED = 3


@dataclass(frozen=True, kw_only=True)
class Loan:
    """A dense tensor that is ready to use, and whose memory lives as long as this does."""

    capsule: object
    address: int
    dtype: str
    shape: tuple[int, ...]
    card: Device | None
    """The CUDA device that reaches the memory, unless that is the host's."""
    is_read_only: bool


def is_on_gpu(value: Any) -> bool:
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] not in (CPU, _PINNED)


def borrow(other: Any, preferred: Device | None = None) -> Loan:
    """Borrows a tensor, or takes a capsule. One on the card of `preferred` is reached through that device."""
    if hasattr(other, "__dlpack__"):
        kind, number = other.__dlpack_device__()
        card = _card(kind, number, preferred)
        options = {"stream": card._native.stream()} if card else {}
        try:
            capsule = other.__dlpack__(max_version=(1, 0), **options)
        except TypeError:
            capsule = other.__dlpack__(**options)
    elif type(other).__name__ == "PyCapsule":
        card, capsule = None, other
    else:
        raise InvalidInput(f"this {type(other).__name__} has no __dlpack__")
    address, dtype, shape, (kind, number), is_read_only = _native.describe_dlpack(capsule)
    if card:
        # The lender has ordered only the stream of kernels after its own work, and copies take others.
        card._native.synchronize()
    elif card := _card(kind, number, preferred):
        _native.wait_for_cuda_card(number)
    return Loan(capsule=capsule, address=address, dtype=dtype, shape=tuple(shape), card=card, is_read_only=is_read_only)


def _card(kind: int, number: int, preferred: Device | None) -> Device | None:
    if kind not in (CPU, _CUDA, _PINNED):
        raise InvalidInput(f"only the CPU's and CUDA's tensors can be borrowed, not one on DLPack's device {kind}")
    return resolve_near(f"cuda:{number}", preferred) if kind == _CUDA else None
