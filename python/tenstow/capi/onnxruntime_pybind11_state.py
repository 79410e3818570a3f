"""What ONNX Runtime's native module holds, with Tenstow's exceptions under its names."""

from tenstow import _errors, _installed
from tenstow._binding import SessionIOBinding as SessionIOBinding
from tenstow._model import ModelMetadata as ModelMetadata
from tenstow._model import NodeArg as NodeArg
from tenstow._options import ExecutionMode as ExecutionMode
from tenstow._options import ExecutionOrder as ExecutionOrder
from tenstow._options import GraphOptimizationLevel as GraphOptimizationLevel
from tenstow._options import RunOptions as RunOptions
from tenstow._options import SessionOptions as SessionOptions
from tenstow._options import disable_telemetry_events as disable_telemetry_events
from tenstow._options import enable_telemetry_events as enable_telemetry_events
from tenstow._options import set_default_logger_severity as set_default_logger_severity
from tenstow._options import set_default_logger_verbosity as set_default_logger_verbosity
from tenstow._place import OrtAllocatorType as OrtAllocatorType
from tenstow._place import OrtDevice as OrtDevice
from tenstow._place import OrtMemoryInfo as OrtMemoryInfo
from tenstow._place import OrtMemType as OrtMemType
from tenstow._providers import get_all_providers as get_all_providers
from tenstow._providers import get_available_providers as get_available_providers
from tenstow._providers import get_device as get_device
from tenstow._session import InferenceSession as InferenceSession
from tenstow._swap import get_build_info as get_build_info
from tenstow._swap import get_version_string as get_version_string
from tenstow._value import OrtValue as OrtValue

DeviceReset = EPFail = EngineError = _errors.DeviceError
Fail = RuntimeException = _errors.Error
InvalidArgument = _errors.InvalidInput
InvalidGraph = InvalidProtobuf = NoModel = _errors.InvalidModel
NoSuchFile = _errors.NoSuchFile
NotImplemented = _errors.Unsupported


class NotFound(_errors.Error):
    """For handlers that name it. It is never raised: an unknown name is an `InvalidArgument`."""


class ModelLoaded(_errors.Error):
    """For handlers that name it. It is never raised: a session loads its model as it is made."""


class ModelLoadCanceled(_errors.Error):
    """For handlers that name it. It is never raised: a load cannot be cancelled."""


class ModelRequiresCompilation(_errors.Error):
    """For handlers that name it. It is never raised: a session compiles what it needs."""


def __getattr__(name: str) -> object:
    """The installed module's routines that its quantisers use, and its lists of operators."""
    return _installed.hidden_item(_installed.NATIVE, name, name.startswith(("quantize_", "pack_", "get_all_op")))
