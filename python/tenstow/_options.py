"""ONNX Runtime's settings. Those that tune its own machinery are accepted, and change nothing."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum

from tenstow import _native
from tenstow._errors import InvalidInput, Unsupported
from tenstow._value import OrtValue


class GraphOptimizationLevel(IntEnum):
    """ONNX Runtime's levels of optimisation. They have no effect: Tenstow always runs all its passes."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    """ONNX Runtime's modes of execution. They have no effect: Tenstow runs one node at a time, on all its threads."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    """ONNX Runtime's orders of execution. They have no effect: Tenstow orders nodes for a low peak."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True, kw_only=True)
class SessionOptions:
    """The settings of a session. Only `intra_op_num_threads`, `memory_limit` and `add_initializer` affect its runs."""

    intra_op_num_threads: int = 0
    """The number of CPU threads. Zero means as many as the process may use."""
    memory_limit: int | str | None = None
    """The session's memory limit, for libraries that pass on only the options to `InferenceSession`."""
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    """After the swap, an installed ONNX Runtime writes its optimised model here. Its tools rely on that."""
    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    _initializers: dict[str, OrtValue] = field(default_factory=dict, init=False, repr=False)
    _overrides: dict[str, OrtValue] = field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Keeps the entry, which has no effect."""
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        """The value that `add_session_config_entry` stored under this key."""
        return _entry(self._entries, key)

    def add_initializer(self, name: str, ort_value: OrtValue) -> None:
        """Overrides an initializer in each run that gives no value for it. Runs read the value where it lies.

        A session refuses a name that is not among its model's overridable initializers.
        """
        if name in self._overrides:
            raise InvalidInput(f"initializer '{name}' has already been added")
        self._overrides[name] = OrtValue._of(ort_value)

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        """Supplies weights that the model lacks. Only a session that writes `optimized_model_filepath` takes them."""
        if len(names) != len(values):
            raise InvalidInput(f"there are {len(names)} names, but {len(values)} values")
        self._initializers.update(zip(names, map(OrtValue._of, values), strict=True))

    def register_custom_ops_library(self, path: str) -> None:
        """Raises `Unsupported`."""
        raise Unsupported(f"libraries of custom operators are not supported, so '{path}' cannot be used")

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Has no effect: the axis stays dynamic, and each run is planned for its own sizes."""

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """Has no effect: the axis stays dynamic, and each run is planned for its own sizes."""


class RunOptions:
    """The settings of runs. Only `terminate` has an effect."""

    def __init__(self) -> None:
        self._stop = _native.Stop()
        self._entries: dict[str, str] = {}
        self.logid = ""
        self.log_severity_level = -1
        self.log_verbosity_level = 0

    @property
    def terminate(self) -> bool:
        """While this flag is set, runs with these options raise `Cancelled`, even if they are under way."""
        return self._stop.get()

    @terminate.setter
    def terminate(self, wanted: bool) -> None:
        self._stop.set(bool(wanted))

    def add_run_config_entry(self, key: str, value: str) -> None:
        """Keeps the entry, which has no effect."""
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        """The value that `add_run_config_entry` stored under this key."""
        return _entry(self._entries, key)


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise InvalidInput(f"the options have no entry '{key}'")
    return entries[key]


def set_default_logger_severity(level: int) -> None:
    """Has no effect: Tenstow logs nothing unless `TENSTOW_LOG` is set."""


def set_default_logger_verbosity(level: int) -> None:
    """Has no effect: Tenstow logs nothing unless `TENSTOW_LOG` is set."""


def disable_telemetry_events() -> None:
    """Has no effect: Tenstow has no telemetry."""


def enable_telemetry_events() -> None:
    """Has no effect: Tenstow has no telemetry."""


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None) -> None:
    """Has no effect: Tenstow finds NVIDIA's libraries when it opens a device."""
