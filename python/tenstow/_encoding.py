"""Strings, maps and sequences, which a model takes and returns as tensors of numbers."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NoReturn

from tenstow import _native
from tenstow._errors import InvalidInput, Unsupported
from tenstow._types import tensor_type
from tenstow._value import OrtValue, array_module

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Encodings:
    """Converts those inputs and outputs of one model that are not tensors of numbers."""

    def __init__(self, model: _native.Model) -> None:
        self._strings = model.strings()
        self.string_inputs = set(model.string_inputs())
        self._positions = {string: at for at, string in enumerate(self._strings)} if self.string_inputs else {}
        self._outputs = model.outputs()
        self._kinds = {position: kind for position, kind, _, _ in model.output_encodings()}
        self.decoders = {
            position: self._decoder(kind, integers, strings)
            for position, kind, integers, strings in model.output_encodings()
        }

    def output_type(self, position: int) -> str:
        """ONNX's name for the type of an output."""
        dtype = self._outputs[position][1]
        match self._kinds.get(position):
            case None:
                return tensor_type(dtype)
            case "strings":
                return tensor_type("string")
            case "sequence":
                return f"seq({tensor_type(dtype)})"
            case keys:
                return f"seq(map({keys},{tensor_type(dtype)}))"

    def require_numbers(self, outputs: Iterable[int]) -> None:
        """Refuses the outputs that only Python's own objects can stand for."""
        for position in self.decoders.keys() & outputs:
            name, declared = self._outputs[position][0], self.output_type(position)
            raise Unsupported(f"output '{name}' is a {declared}, which lies only on the host, in memory of its own")

    def as_value(self, position: int, array: NDArray[Any]) -> OrtValue:
        """What the numbers of an output stand for, as a value."""
        decoded = self.decoders[position](array)
        if isinstance(decoded, list):
            return _SequenceValue(self.output_type(position), decoded)
        return OrtValue._holding("string", decoded)

    def encode(self, value: Any) -> NDArray[Any]:
        """The positions of strings among the model's, with -1 for those that it does not know."""
        np = array_module().np
        array = np.asarray(value, object)
        strings = array.ravel().tolist()
        if not set(map(type, strings)) <= {str}:
            strings = [_text(each) for each in strings]
        positions = np.fromiter(map(self._positions.get, strings, itertools.repeat(-1)), np.int64, len(strings))
        encoded: NDArray[Any] = positions.reshape(array.shape)
        return encoded

    def _decoder(self, kind: str, integers: list[int], strings: list[str]) -> Callable[[NDArray[Any]], Any]:
        if kind == "strings":
            table = array_module().np.array(self._strings, object)
            return lambda positions: table.take(positions.ravel()).reshape(positions.shape)
        if kind == "sequence":
            bounds = list(itertools.pairwise([0, *itertools.accumulate(integers)]))
            return lambda whole: [whole[..., start:end].copy() for start, end in bounds]
        # ONNX Runtime's maps are sorted by key.
        listed: list[Any] = [*integers, *strings]
        columns = sorted(range(len(listed)), key=listed.__getitem__)
        keys = sorted(listed)
        return lambda rows: list(map(dict, map(zip, itertools.repeat(keys), rows.take(columns, 1).tolist())))


class _SequenceValue(OrtValue):
    """A sequence of maps or of tensors, whose items `IOBinding.copy_outputs_to_cpu` gives."""

    def __init__(self, type: str, items: list[Any]) -> None:
        self._type, self._items = type, items

    def data_type(self) -> str:
        return self._type

    def is_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return self._type.startswith("seq(tensor")

    def _copy_to_host(self) -> Any:
        return [item.copy() for item in self._items]

    def __getattr__(self, name: str) -> NoReturn:
        if name in ("_data", "_dtype"):
            raise InvalidInput(f"the value is a {self._type}, not a tensor")
        raise AttributeError(name)

    def __repr__(self) -> str:
        return f"OrtValue({self._type})"


def _text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    # A column of pandas has these where a value is missing, and ONNX Runtime spells them out.
    if isinstance(value, str) or value is None or isinstance(value, float) and value != value:
        return str(value)
    raise InvalidInput(f"expected strings, but got the {type(value).__name__} {value!r:.40}")
