"""ONNX Runtime's `IOBinding`: the memory that a session's runs read and write, by name."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

from tenstow import _native
from tenstow._errors import InvalidInput, Unsupported
from tenstow._options import RunOptions
from tenstow._place import OrtDevice
from tenstow._runner import Destination, Runner
from tenstow._tensor import Tensor
from tenstow._types import dtype_name
from tenstow._value import OrtValue

if TYPE_CHECKING:
    from numpy.typing import NDArray


class _Session(Protocol):
    _runner: Runner


class IOBinding:
    """The inputs and the outputs of `session.run_with_iobinding`. One thread may use it at a time.

    A run reads what each input holds at that time, and writes each output that has memory where that lies. Only the
    outputs that are bound are computed. Binding a name again replaces its memory, and keeps its place in the order.

        binding = session.io_binding()
        binding.bind_cpu_input("image", image)
        binding.bind_ortvalue_output("digit", OrtValue.ortvalue_from_numpy(digit))
        session.run_with_iobinding(binding)

    Arrays, values and tensors are kept alive. The memory at a raw address must outlive its use here.
    """

    def __init__(self, session: _Session) -> None:
        if not hasattr(session, "_runner"):
            raise TypeError(f"expected an InferenceSession, but got a {type(session).__name__}")
        self._session = session
        self._inputs: dict[str, OrtValue] = {}
        self._outputs: dict[int, Destination] = {}
        # What the last run gave the outputs that have no memory.
        self._results: dict[int, OrtValue] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        """Binds an input to an array. One that is not contiguous, or must change its type, is copied now."""
        self.bind_ortvalue_input(name, arr_on_cpu)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue | Tensor) -> None:
        """Binds an input to a value, a `Tensor` or anything with DLPack."""
        model = self._session._runner.model
        if name not in model.dtypes:
            raise InvalidInput(f"there is no input {name!r}; the model has {', '.join(model.dtypes)}")
        if name in model.encodings.string_inputs:
            raise Unsupported(f"input '{name}' holds strings, which cannot be bound; give them to `run`")
        with _blaming(f"input '{name}'"):
            self._inputs[name] = OrtValue._of(ortvalue, model.device, model.dtypes[name])

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        """Binds an input to the contiguous memory at an address. The type is NumPy's, or ONNX's number for one."""
        with _blaming(f"input '{name}'"):
            gpu = OrtDevice.make(device_type, device_id)._open(self._session._runner.model.device)
            value = OrtValue._at(buffer_ptr, dtype_name(element_type), shape, gpu)
        self.bind_ortvalue_input(name, value)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Binds an output to the memory at an address, or without one to a device, where each run makes a new value."""
        with _blaming(f"output '{name}'"):
            gpu = OrtDevice.make(device_type, device_id)._open(self._session._runner.model.device)
            if buffer_ptr is None:
                value = None
            elif element_type is None or shape is None:
                raise InvalidInput("an address needs an element_type and a shape")
            else:
                value = OrtValue._at(buffer_ptr, dtype_name(element_type), shape, gpu)
        if value is None:
            self._bind(name, gpu)
        else:
            self.bind_ortvalue_output(name, value)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue | Tensor) -> None:
        """Binds an output to a value, a `Tensor` or anything with DLPack, which must have its type and its shape."""
        runner = self._session._runner
        [position] = runner.positions([name])
        runner.model.encodings.require_numbers([position])
        dtype = runner.dtypes[position]
        with _blaming(f"output '{name}'"):
            # Unlike an array's, a loan's memory is never a copy.
            value = OrtValue.from_dlpack(ortvalue)
            if value._dtype != dtype:
                raise InvalidInput(f"expected memory of {dtype}, but got {value._dtype}")
            if not isinstance(value._data, Tensor) and not value._data.flags.writeable:
                raise InvalidInput("the memory is read-only")
        self._bind(name, value)

    def get_outputs(self) -> list[OrtValue]:
        """The outputs, in the order in which they were bound.

        Those that have no memory are the last run's. Until a run succeeds, their `has_value()` is false.
        """
        names = self._session._runner.names
        return [
            to if isinstance(to, OrtValue) else self._results.get(position) or _Pending(names[position])
            for position, to in self._outputs.items()
        ]

    def copy_outputs_to_cpu(self) -> list[NDArray[Any]]:
        """A copy of each output, which no later run changes."""
        return [value._copy_to_host() for value in self.get_outputs()]

    def synchronize_inputs(self) -> None:
        """Waits for all work on the CUDA cards that hold inputs, such as another library's writes to those."""
        _wait_for_cards(self._inputs.values())

    def synchronize_outputs(self) -> None:
        """Waits for all work on the CUDA cards that hold outputs. A run's own has finished when it returns."""
        _wait_for_cards(value for value in self._outputs.values() if isinstance(value, OrtValue))

    def clear_binding_inputs(self) -> None:
        """Lets go of all inputs."""
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        """Lets go of all outputs."""
        self._outputs.clear()
        self._results.clear()

    def _bind(self, name: str, destination: Destination) -> None:
        [position] = self._session._runner.positions([name])
        self._outputs[position] = destination
        self._results.pop(position, None)

    def _run(self, options: RunOptions | None) -> None:
        if not self._outputs:
            raise InvalidInput("no output is bound")
        # Under a limit, the new values may need the room of the old.
        self._results = {}
        self._results = self._session._runner.values(self._outputs, self._inputs, options)


class SessionIOBinding(IOBinding):
    """The binding of ONNX Runtime's native module, which names a device by an `OrtDevice`."""

    def bind_input(  # type: ignore[override]
        self, name: str, device: OrtDevice, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        """Binds an input to the contiguous memory at an address."""
        super().bind_input(name, *_kind_and_number(device), element_type, shape, buffer_ptr)

    def bind_output(  # type: ignore[override]
        self,
        name: str,
        device: OrtDevice,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Binds an output to the memory at an address, or without one to a device."""
        super().bind_output(name, *_kind_and_number(device), element_type, shape, buffer_ptr)


def _kind_and_number(device: OrtDevice) -> tuple[str, int]:
    if not isinstance(device, OrtDevice):
        raise TypeError(f"expected an OrtDevice, but got a {type(device).__name__}")
    return device._kind, device._number


class _Pending(OrtValue):
    """An output that is bound only to a device, and that no run has made."""

    def __init__(self, name: str) -> None:
        self._name = name

    def has_value(self) -> bool:
        return False

    def is_tensor(self) -> bool:
        return False

    def __repr__(self) -> str:
        return f"OrtValue(none yet for output '{self._name}')"

    def __getattr__(self, name: str) -> NoReturn:
        if name in ("_data", "_dtype"):
            raise InvalidInput(f"output '{self._name}' has no value until a run succeeds")
        raise AttributeError(name)


@contextmanager
def _blaming(subject: str) -> Iterator[None]:
    try:
        yield
    except InvalidInput as cause:
        raise InvalidInput(f"{subject}: {cause}") from None


def _wait_for_cards(values: Iterable[OrtValue]) -> None:
    for place in {value._place for value in values if value.device_name() == "cuda"}:
        _native.wait_for_cuda_card(int(place.removeprefix("cuda:")))
