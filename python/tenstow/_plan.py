"""What a run will need."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tenstow._device import Device, resolve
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
class Plan:
    """The memory of one run."""

    exact: bool
    """False if a size or a branch depends on data. The plan then ends there, and a run needs at least what it says."""
    devices: tuple[DevicePlan, ...]
    """The model's device, and then the CPU if that is another."""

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
) -> Plan:
    """Plans a run as `InferenceSession.plan` does, but without a session, so that no weight is read."""
    return plan_of(Model(model, resolve(device, memory_limit)), inputs)


def plan_of(model: Model, inputs: Mapping[str, Any] | None) -> Plan:
    exact, devices = model.native.plan(model.feeds_or_shapes(inputs))
    return Plan(exact=exact, devices=tuple(DevicePlan(name=name, **figures) for name, figures in devices))
