"""A model whose weights are on its device, and the places where its runs put their outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from tenstow import _native
from tenstow._device import Device
from tenstow._errors import InvalidInput
from tenstow._model import Feed, Model, Source
from tenstow._options import RunOptions
from tenstow._tensor import Tensor
from tenstow._value import OrtValue, array_module, overlapping

if TYPE_CHECKING:
    from numpy.typing import NDArray

# A value to overwrite, or else where a new one goes: a GPU, or with `None` the host.
Destination: TypeAlias = OrtValue | Device | None
_Output = TypeVar("_Output")
# CUDA aligns its allocations so, and kernels may rely on that for what they write.
_CUDA_ALIGNMENT = 256


class Runner:
    def __init__(self, source: Source, device: Device, overrides: Mapping[str, OrtValue]) -> None:
        self.model = Model(source, device)
        self.model.override(overrides)
        self.native = _native.Runner(self.model.native)
        self.names = [name for name, _, _, _ in self.model.native.outputs()]
        self.dtypes = [dtype for _, dtype, _, _ in self.model.native.outputs()]
        self._positions = {name: position for position, name in enumerate(self.names)}
        self._all = list(range(len(self.names)))

    def positions(self, names: Sequence[str] | None) -> list[int]:
        """The positions of the named outputs, or of all if none is named."""
        if names is None:
            return self._all
        try:
            if not isinstance(names, str):
                return [self._positions[name] for name in names] or self._all
        except KeyError as missing:
            raise InvalidInput(f"there is no output {missing}; the model has {', '.join(self.names)}") from None
        except TypeError:
            pass
        raise InvalidInput(f"output_names must be a list of names or None, but is {names!r}")

    def arrays(
        self, names: Sequence[str] | None, inputs: Mapping[str, Any], options: RunOptions | None
    ) -> list[NDArray[Any]]:
        positions = self.positions(names)
        wanted = positions if positions is self._all else list(dict.fromkeys(positions))
        outputs = self.native.run(self.model.feeds(inputs), wanted, None if options is None else _stop(options))
        arrays = list(map(array_module().np.asarray, _repeated(outputs, wanted, positions)))
        if decoders := self.model.encodings.decoders:
            return [decoders[at](each) if at in decoders else each for at, each in zip(positions, arrays, strict=True)]
        return arrays

    def tensors(
        self, names: Sequence[str] | None, inputs: Mapping[str, Any], options: RunOptions | None
    ) -> list[Tensor]:
        wanted = list(dict.fromkeys(positions := self.positions(names)))
        self.model.encodings.require_numbers(wanted)
        outputs: list[Any] = self.native.run_to(self.model.feeds(inputs), wanted, wanted, [], _stop(options))
        return [Tensor._wrap(tensor, self.model.device) for tensor in _repeated(outputs, wanted, positions)]

    def values(
        self, destinations: Mapping[int, Destination], inputs: Mapping[str, Any], options: RunOptions | None
    ) -> dict[int, OrtValue]:
        """Runs the model for the outputs at these positions. An input that one may overlap must be an `OrtValue`."""
        self.model.encodings.require_numbers(position for position, to in destinations.items() if to is not None)
        given = {position: value for position, value in destinations.items() if isinstance(value, OrtValue)}
        bound = self._writable(given, inputs) if given else {}
        wanted = [position for position in destinations if position not in bound]
        gpus = {position: to._gpu if isinstance(to, OrtValue) else to for position, to in destinations.items()}
        on_device = [position for position in wanted if gpus[position]]
        outputs = self.native.run_to(self.model.feeds(inputs), wanted, on_device, list(bound.items()), _stop(options))
        made = {position: self._value(position, output) for position, output in zip(wanted, outputs, strict=True)}
        for position in wanted:
            if position not in given:
                made[position] = made[position]._moved(gpus[position])
            elif (shape := made[position].shape()) != (room := given[position].shape()):
                raise InvalidInput(f"output '{self.names[position]}' has shape {shape}, but its memory has {room}")
            else:
                given[position].update_inplace(made[position])
        return made | given

    def _writable(self, given: Mapping[int, OrtValue], inputs: Mapping[str, Any]) -> dict[int, Feed]:
        """The outputs that kernels can write where they lie. The others are copied there after the run."""
        device, bound = self.model.device, dict[int, Feed]()
        read = [value for value in (*inputs.values(), *self.model.overrides.values()) if isinstance(value, OrtValue)]
        shared = overlapping(list(given.values()), read)
        for index, (position, value) in enumerate(given.items()):
            name, data = self.names[position], value._data
            if index in shared:
                continue
            if not isinstance(data, Tensor):
                if data.flags.aligned:
                    bound[position] = name, value._dtype, data.shape, data.ravel()
            elif (tensor := value._tensor_for(device)).device is device:
                if value.device_name() != "cuda" or value.data_ptr() % _CUDA_ALIGNMENT == 0:
                    bound[position] = name, value._dtype, data.shape, tensor._native
        return bound

    def _value(self, position: int, output: _native.Array | _native.Tensor) -> OrtValue:
        if isinstance(output, _native.Tensor):
            return OrtValue._of(Tensor._wrap(output, self.model.device))
        array = array_module().np.asarray(output)
        if position in self.model.encodings.decoders:
            return self.model.encodings.as_value(position, array)
        return OrtValue._of_array(array, self.dtypes[position])


def _stop(options: RunOptions | None) -> _native.Stop | None:
    if not isinstance(options, RunOptions | None):
        raise TypeError(f"run_options must be RunOptions, but is a {type(options).__name__}")
    return None if options is None else options._stop


def _repeated(outputs: list[_Output], wanted: list[int], positions: list[int]) -> list[_Output]:
    """The `wanted` outputs, each as often as `positions` has it."""
    return outputs if len(wanted) == len(positions) else [outputs[wanted.index(output)] for output in positions]
