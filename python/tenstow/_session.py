"""Running models."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, cast

from tenstow import _background, _providers
from tenstow._binding import IOBinding
from tenstow._device import Device, record, resolve
from tenstow._errors import InvalidInput, InvalidModel, Unsupported
from tenstow._model import ModelMetadata, NodeArg, Source
from tenstow._optimizer import write_optimized
from tenstow._options import RunOptions, SessionOptions
from tenstow._place import OrtDevice
from tenstow._plan import Plan, bounds, plan_of
from tenstow._providers import Providers
from tenstow._runner import Runner
from tenstow._tensor import Tensor
from tenstow._value import OrtValue

if TYPE_CHECKING:
    from numpy.typing import NDArray

# Keywords of ONNX Runtime that tune its own machinery.
_IGNORED = {"disabled_optimizers", "enable_fallback", "read_config_from_model"}


class InferenceSession:
    """An ONNX or `.stow` model, from a path or bytes, that any number of threads can run at once.

    It runs on `device`, or else on the first of `providers` that works, or else on the CPU. `memory_limit`, in bytes or
    as text such as `"64MiB"` or `"auto"`, bounds all that it holds there; weights that don't fit are read in each run.
    With neither that nor a `Device`, it shares the default limit, if `set_default_memory_limit` or the variable
    `TENSTOW_MEMORY_LIMIT` gives one. A model in `bytes` is borrowed, and one in any other buffer is copied.

        session = InferenceSession("model.onnx", memory_limit="64MiB")
        print(session.plan({"image": (1, 8, 8)}).peak_bytes)
        [digit] = session.run(["digit"], {"image": image})
    """

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        device: Device | str | None = None,
        memory_limit: int | str | None = None,
        **ignored: Any,
    ) -> None:
        if unknown := sorted(ignored.keys() - _IGNORED):
            warnings.warn(f"InferenceSession ignores the unknown keyword '{unknown[0]}'", stacklevel=2)
        if device is not None and providers:
            raise InvalidInput("give either a device or providers, but not both")
        if not isinstance(sess_options, SessionOptions | None):
            raise TypeError(f"sess_options must be SessionOptions, but is a {type(sess_options).__name__}")
        self._options = options = sess_options or SessionOptions()
        if options.enable_profiling:
            warnings.warn("no profile is written; `tenstow bench --profile` makes one", stacklevel=2)
        self._limit = options.memory_limit if memory_limit is None else memory_limit
        self._threads = options.intra_op_num_threads if options.intra_op_num_threads > 0 else None
        if device is None:
            device = _providers.open_first(providers, provider_options, self._limit, self._threads)
        else:
            device = resolve(device, self._limit, self._threads)
        self._runner = _open(path_or_bytes, device, options, ignored.get("disabled_optimizers"))
        # ONNX Runtime has these attributes too, and libraries read them.
        self._provider_options = _providers.in_use(device)
        self._providers = list(self._provider_options)
        self._model_path = os.path.abspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[NDArray[Any]]:
        """Runs the model, and returns the named outputs, or with `None` all of them.

        Other outputs are not computed, except as far as they decide a size or a branch. Strings come as an array of
        `str`, and the result of a `ZipMap` as a list of dicts.

        An input is an array of the model's type, an `OrtValue`, a `Tensor`, anything with DLPack, or Python's own lists
        and numbers. A contiguous array is read where it lies, so no thread may change it meanwhile.
        """
        return self._runner.arrays(output_names, input_feed, run_options)

    def run_on_device(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Tensor]:
        """Runs the model as `run` does, but leaves the outputs on the device, where they count towards its limit."""
        return self._runner.tensors(output_names, input_feed, run_options)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """Runs the model as `run` does, and returns its outputs as values on the host."""
        positions = self._runner.positions(output_names)
        values = self._runner.values(dict.fromkeys(positions), input_dict_ort_values, run_options)
        return [values[position] for position in positions]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[NDArray[Any]], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Starts `run` on another thread, which then calls `callback(outputs, user_data, error)`.

        `error` is empty, or the text of what the run raised. The inputs may not change until then. Python waits for
        these runs before it exits.
        """
        if not callable(callback):
            raise TypeError(f"callback must be callable, but is a {type(callback).__name__}")
        runner, inputs = self._runner, dict(input_feed)
        names = [runner.names[position] for position in runner.positions(output_names)]
        if missing := [arg.name for arg in self.get_inputs() if arg.name not in inputs]:
            raise InvalidInput(f"input '{missing[0]}' is missing")
        _background.start(lambda: runner.arrays(names, inputs, run_options), callback, user_data)

    def io_binding(self) -> IOBinding:
        """A new binding of this session, with nothing bound."""
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        """Runs the model on the bound inputs, into the bound outputs. After an error their values are arbitrary."""
        if not isinstance(iobinding, IOBinding):
            raise TypeError(f"expected an IOBinding, but got a {type(iobinding).__name__}")
        if iobinding._session is not self:
            raise InvalidInput("the binding was made for another session")
        iobinding._run(run_options)

    def create_ortvalue_from_shape_and_type(
        self, shape: Sequence[int], element_type: Any, device_type: str, device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """A value of zeros. On the session's GPU it counts towards the session's limit."""
        return OrtValue._zeros(shape, element_type)._moved(OrtDevice.make(device_type, device_id)._open(self.device))

    def plan(self, inputs: Mapping[str, Any] | None = None, *, assume: Mapping[str, int] | None = None) -> Plan:
        """The memory that a run needs under the session's limit, or at the least limit if it does not fit that.

        A tuple is a shape. Anything else is an input as for `run`, whose values count where a size or a branch
        depends on them. Inputs of fixed shape may be left out.

        `assume` bounds the plan's `data_sizes` by name. With it, even if it is empty, the others are taken at the
        bounds that the model sets, and if none is left without, the plan is an `upper_bound`.
        """
        return plan_of(self._runner.model, inputs, assume)

    def reserve(self, inputs: Mapping[str, Any] | None = None, *, assume: Mapping[str, int] | None = None) -> Plan:
        """Gets and keeps the memory for one run at a time on inputs up to these, which are given as for `plan`.

        A server then fails as it starts, not under load. Returns the plan; unless that is an upper bound, a run may
        need more.
        """
        self._runner.native.reserve(self._runner.model.feeds_or_shapes(inputs), bounds(assume))
        return self.plan(inputs, assume=assume)

    def trim(self) -> None:
        """Gives back the arenas, reserved or not, and whatever the device has only cached."""
        self._runner.native.trim()

    @property
    def device(self) -> Device:
        """The device that the session runs on. Its `memory()` has the peak."""
        return self._runner.model.device

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that a run must be given."""
        return self._runner.model.describe(self._runner.model.native.inputs())

    def get_outputs(self) -> list[NodeArg]:
        """The outputs that a run returns, in order."""
        return self._runner.model.outputs()

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The initializers that the model also lists as inputs, for which a run may be given other values."""
        return self._runner.model.describe(self._runner.model.native.overridable_initializers())

    def get_modelmeta(self) -> ModelMetadata:
        """What the model's file says about the model."""
        return record(ModelMetadata, self._runner.model.native.metadata())

    def get_session_options(self) -> SessionOptions:
        """The options that the session was made with."""
        return self._options

    def get_providers(self) -> list[str]:
        """The provider that the session runs on, and then the CPU's if that is another."""
        return list(self.get_provider_options())

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """The options of each provider in use, which for a GPU are its `device_id`."""
        return _providers.in_use(self.device)

    def set_providers(
        self, providers: Providers | None = None, provider_options: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        """Loads the model's file again if that moves it to another device."""
        device = _providers.open_first(providers, provider_options, self._limit, self._threads)
        if device.name != self.device.name:
            if self._model_path is None:
                raise Unsupported(f"a session that was made from bytes cannot move; make a new one on {device.name}")
            self._runner = Runner(self._model_path, device, self._runner.model.overrides)
            self._providers, self._provider_options = self.get_providers(), self.get_provider_options()

    def enable_fallback(self) -> None:
        """Has no effect: a run that fails is never tried again on another device."""

    def disable_fallback(self) -> None:
        """Has no effect: a run that fails is never tried again on another device."""


def _open(source: Source, device: Device, options: SessionOptions, disabled_optimizers: Any) -> Runner:
    path = options.optimized_model_filepath
    if path and write_optimized(source, options, list(_providers.in_use(device)), disabled_optimizers):
        try:
            return Runner(path if options._initializers else source, device, options._overrides)
        except (InvalidModel, Unsupported) as refusal:
            return cast(Runner, _Refused(refusal))
    if options._initializers:
        raise Unsupported("external initializers are not supported; save the model with its weights")
    return Runner(source, device, options._overrides)


class _Refused:
    """Puts off a model's refusal until its session is used. Tools open one only to have the optimised file written."""

    def __init__(self, refusal: Exception) -> None:
        self._refusal = refusal

    def __getattr__(self, name: str) -> NoReturn:
        raise self._refusal
