"""What a run will need."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tenstow._device import Device, resolve
from tenstow._errors import InvalidInput
from tenstow._model import Model, Source


@dataclass(frozen=True, kw_only=True)
class DevicePlan:
    """One device's part of a `Plan`."""

    name: str
    peak_bytes: int
    """The most memory that the device holds at once, over loading and running."""
    minimum_limit_bytes: int
    """The least memory limit under which the run succeeds."""
    weight_bytes: int
    streamed_bytes: int
    """The bytes of the weights that the device's limit leaves in their files, and that each run reads."""
    texture_bytes: int
    arena_bytes: int
    """The size of the arena, into which the intermediate tensors and the kernels' scratch are packed."""
    input_bytes: int
    """The bytes of the inputs. The CPU borrows arrays, so a run on them takes that much less."""
    output_bytes: int


@dataclass(frozen=True, kw_only=True)
class DataSize:
    """A size that depends on data, such as how many elements `NonZero` finds or how long a loop goes on."""

    name: str
    """The name under which `assume` bounds the size."""
    node: str
    bound: int | None
    """The most that the model lets the size be, unless it sets no bound or the size comes after one without."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The memory of one run."""

    exact: bool
    """False if a size or a branch depends on data. Unless it is an `upper_bound`, the plan then ends there."""
    devices: tuple[DevicePlan, ...]
    """The model's device, and then the CPU if that is another."""
    upper_bound: bool = False
    """Whether the plan covers the whole run: it is exact, or takes each size that depends on data at its bound."""
    data_sizes: tuple[DataSize, ...] = ()

    @property
    def peak_bytes(self) -> int:
        """The most memory that the model's device holds at once."""
        return self.devices[0].peak_bytes

    @property
    def minimum_limit_bytes(self) -> int:
        """The least memory limit on the model's device under which the run succeeds."""
        return self.devices[0].minimum_limit_bytes


def plan(
    model: Source,
    inputs: Mapping[str, Any] | None = None,
    *,
    device: Device | str = "cpu",
    memory_limit: int | str | None = None,
    assume: Mapping[str, int] | None = None,
) -> Plan:
    """Plans a run as `InferenceSession.plan` does, but without a session, so that no weight is read."""
    return plan_of(Model(model, resolve(device, memory_limit)), inputs, assume)


def plan_of(model: Model, inputs: Mapping[str, Any] | None, assume: Mapping[str, int] | None) -> Plan:
    exact, upper_bound, sizes, devices = model.native.plan(model.feeds_or_shapes(inputs), bounds(assume))
    return Plan(
        exact=exact,
        upper_bound=upper_bound,
        data_sizes=tuple(DataSize(name=name, node=node, bound=bound) for name, node, bound in sizes),
        devices=tuple(DevicePlan(name=name, **figures) for name, figures in devices),
    )


def bounds(assume: Mapping[str, int] | None) -> list[tuple[str, int]] | None:
    """The bounds as the native module takes them."""
    if assume is None:
        return None
    try:
        pairs = [(name, operator.index(bound)) for name, bound in assume.items()]
        if all(isinstance(name, str) and bound.bit_length() < 64 for name, bound in pairs):
            return pairs
    except (AttributeError, TypeError):
        pass
    raise InvalidInput(f"assume must map the names of sizes to whole numbers, but is {assume!r:.80}")
