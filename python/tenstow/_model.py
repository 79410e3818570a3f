"""Loading, describing and compiling models."""

import errno
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tenstow import _dlpack, _native
from tenstow._device import Device, count, resolve
from tenstow._encoding import Encodings
from tenstow._errors import FileError, InvalidInput, NoSuchFile, Unsupported
from tenstow._tensor import Tensor
from tenstow._types import tensor_type
from tenstow._value import OrtValue, array_module

Source: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview
Signature: TypeAlias = tuple[str, str, list[int | None] | None, list[str]]
Feed: TypeAlias = tuple[str, str, tuple[int, ...], object]


@dataclass(frozen=True, kw_only=True)
class NodeArg:
    """An input or an output, with a type such as `tensor(float)`. A dynamic axis is its name, or `None` without one.

    The shape is empty for a scalar, and also where the model declares no rank.
    """

    name: str
    type: str
    shape: list[int | str | None] = field(hash=False)


@dataclass(frozen=True, kw_only=True)
class ModelMetadata:
    """What a model's file says about the model."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def _node_arg(name: str, type: str, sizes: list[int | None] | None, axis_names: list[str]) -> NodeArg:
    shape = [(axis or None) if size is None else size for size, axis in zip(sizes or [], axis_names, strict=True)]
    return NodeArg(name=name, type=type, shape=[] if type.startswith("seq") else shape)


class Model:
    """A compiled model whose weights have not been read, and what it makes of the values that it is given."""

    def __init__(self, source: Source, device: Device) -> None:
        self.device = device
        self.native = _load(source, device)
        accepted = self.native.inputs() + self.native.overridable_initializers()
        self.dtypes = {name: dtype for name, dtype, _, _ in accepted}
        self._scalars = {name for name, _, sizes, _ in accepted if sizes == []}
        self.encodings = Encodings(self.native)
        self.overrides: dict[str, OrtValue] = {}

    def override(self, initializers: Mapping[str, OrtValue]) -> None:
        """Gives these values to every call that has none of its own for them."""
        declared = {name: dtype for name, dtype, _, _ in self.native.overridable_initializers()}
        for name, value in initializers.items():
            if name not in declared:
                raise Unsupported(
                    f"initializer '{name}' cannot be overridden; only those that the model lists as inputs can, "
                    f"and it has {', '.join(declared) or 'none'}"
                )
            if value._dtype != declared[name]:
                raise InvalidInput(f"initializer '{name}': expected {declared[name]}, but got {value._dtype}")
            self.overrides[name] = value

    def describe(self, inputs: list[Signature]) -> list[NodeArg]:
        return [
            _node_arg(name, tensor_type("string" if name in self.encodings.string_inputs else dtype), sizes, axes)
            for name, dtype, sizes, axes in inputs
        ]

    def outputs(self) -> list[NodeArg]:
        return [
            _node_arg(name, self.encodings.output_type(position), sizes, axis_names)
            for position, (name, _, sizes, axis_names) in enumerate(self.native.outputs())
        ]

    def feeds(self, inputs: Mapping[str, Any]) -> list[Feed]:
        feeds = [self._feed(name, value) for name, value in _items(inputs) if value is not None]
        return self._with_overrides(feeds) if self.overrides else feeds

    def feeds_or_shapes(self, inputs: Mapping[str, Any] | None) -> list[Feed]:
        """The inputs as the native module takes them, where a tuple stands for a shape with no data."""
        feeds: list[Feed] = [
            (name, "", tuple(count(size, f"a size of input '{name}'") for size in value), None)
            if isinstance(value, tuple)
            else self._feed(name, value)
            for name, value in _items({} if inputs is None else inputs)
        ]
        return self._with_overrides(feeds)

    def _with_overrides(self, feeds: list[Feed]) -> list[Feed]:
        given = {name for name, _, _, _ in feeds}
        return feeds + [self._feed(name, value) for name, value in self.overrides.items() if name not in given]

    def _feed(self, name: str, value: Any) -> Feed:
        arrays = array_module()
        try:
            if name in self.encodings.string_inputs:
                value = self.encodings.encode(value)
            if isinstance(value, arrays.np.ndarray) or not _is_value(value):
                dtype, shape, elements = arrays.flatten(value, self.dtypes.get(name))
            elif (held := OrtValue._of(value, self.device))._gpu:
                return name, held._dtype, held._data.shape, held._tensor_for(self.device)._native
            else:
                dtype, (_, shape, elements) = held._dtype, arrays.flatten(held._data)
            # ONNX Runtime does not check the rank of a scalar, and programs rely on that.
            return name, dtype, () if name in self._scalars and elements.size == 1 else shape, elements
        except InvalidInput as cause:
            raise InvalidInput(f"input '{name}': {cause}") from None


def compile(
    model: Source,
    output: str | os.PathLike[str],
    *,
    device: Device | str = "cpu",
    variants: Iterable[Mapping[str, Any]] = (),
) -> None:
    """Writes `model` as a `.stow` file, which opens in milliseconds and whose weights all processes share.

    A file at `output` is replaced only once the new one is whole. Where a call can change the model's ranks or override
    an initializer, the file serves the default and the calls in `variants`, whose inputs are given as for `plan`.
    """
    loaded = Model(model, resolve(device))
    for inputs in variants:
        loaded.native.compile_for([(name, shape) for name, _, shape, _ in loaded.feeds_or_shapes(inputs)])
    loaded.native.save(os.fspath(output))


def _load(source: Source, device: Device) -> _native.Model:
    if isinstance(source, bytes | bytearray | memoryview):
        return _native.Model.from_bytes(_immutable(source), device._native)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"expected the path or the bytes of a model, but got a {type(source).__name__}")
    with opening(source) as path:
        return _native.Model.load(path, device._native)


def _immutable(data: bytes | bytearray | memoryview) -> bytes:
    """The `bytes` that `data` is or shows, or else a copy. Even a read-only view may show memory that can change."""
    if isinstance(data, memoryview) and isinstance(whole := data.obj, bytes):
        return whole if data.c_contiguous and data.nbytes == len(whole) else bytes(data)
    return data if isinstance(data, bytes) else bytes(data)


@contextmanager
def opening(source: str | os.PathLike[str]) -> Iterator[str]:
    """Gives the path as the native module takes it, and turns the error for a missing file into `NoSuchFile`."""
    try:
        yield os.fsdecode(source)
    except FileError as cause:
        if os.path.exists(source):
            raise
        missing = NoSuchFile(str(cause))
        missing.errno = errno.ENOENT
        raise missing from None


def _items(inputs: Mapping[str, Any]) -> list[tuple[str, Any]]:
    if not hasattr(inputs, "items") or not all(isinstance(name, str) for name in inputs):
        raise InvalidInput(f"expected a mapping from the inputs' names to their values, but got {inputs!r:.80}")
    return list(inputs.items())


def _is_value(value: Any) -> bool:
    """Whether NumPy could make an array of this only by a copy."""
    return isinstance(value, OrtValue | Tensor) or _dlpack.is_on_gpu(value)
