"""Calls a library through ONNX Runtime's C API. The entries' order and types are read from its header."""

import ctypes
import functools
import re
import subprocess
from ctypes import byref, c_char_p, c_int, c_int64, c_void_p
from pathlib import Path

import numpy as np
import onnxruntime
from conftest import BINARY, ROOT
from onnx import helper

OURS = Path(BINARY).parent / "libtenstow_c.so"
THEIRS = Path(onnxruntime.__file__).parent / f"capi/libonnxruntime.so.{onnxruntime.__version__}"
FAIL, INVALID_ARGUMENT, NO_SUCHFILE, INVALID_PROTOBUF, NOT_IMPLEMENTED = 1, 2, 3, 7, 9
STRING, TENSOR, SEQUENCE = 8, 1, 2


@functools.cache
def headers():
    return subprocess.check_output([ROOT / "scripts/ort-headers"], text=True).strip()


@functools.cache
def entries():
    """The result's type and the parameters of each entry, in the table's order."""
    text = subprocess.check_output(["cc", "-E", "-P", "-w", "-xc", f"{headers()}/onnxruntime_c_api.h"], text=True)
    table = text.partition("struct OrtApi {")[2].partition("};")[0]
    found = [re.match(r"(.*?)\(\s*\*\s*(\w+)\s*\)\s*\((.*?)\)", line, re.S) for line in table.split(";")[:-1]]
    return {each[2]: (each[1].strip(), [part for part in each[3].split(",") if part != "void"]) for each in found}


def c_type(declared):
    if re.search(r"\*|OrtStatusPtr|Fn\b|Function\b|Delegate\b", declared):
        return c_void_p
    return c_int64 if re.search("size_t|int64_t", declared) else c_int


def texts(items):
    return (c_char_p * len(items))(*(item.encode() for item in items))


def pointers(items):
    return (c_void_p * len(items))(*items)


def sizes(items):
    return (c_int64 * len(items))(*items)


def text_at(address):
    return ctypes.string_at(address).decode()


class Status(Exception):
    def __init__(self, code, message):
        super().__init__(message)
        self.code = code


class Api:
    """`api.Entry(...)` raises the entry's status, and returns the results of last arguments that are left out."""

    def __init__(self, path):
        entry_point = ctypes.CDLL(str(path)).OrtGetApiBase
        entry_point.restype = ctypes.POINTER(c_void_p)
        self.table_of = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_int)(entry_point()[0])
        self.table = self.table_of(24)
        self.env, self.allocator = self.CreateEnv(4, "test"), self.GetAllocatorWithDefaultOptions()
        self.host = self.CreateCpuMemoryInfo(0, 0)

    def __getattr__(self, name):
        result, parameters = entries()[name]
        function = ctypes.CFUNCTYPE(c_type(result), *map(c_type, parameters))(self.table[list(entries()).index(name)])

        def call(*given):
            outs = [c_type(parameter.replace("*", "", 1))() for parameter in parameters[len(given) :]]
            given = [item.encode() if isinstance(item, str) else item for item in given]
            returned = function(*given, *map(byref, outs))
            if result == "OrtStatusPtr":
                self.check(returned)
            elif result != "void":
                return returned
            return outs[0].value if len(outs) == 1 else [out.value for out in outs]

        return call

    def check(self, status):
        if status:
            error = Status(self.GetErrorCode(status), text_at(self.GetErrorMessage(status)))
            self.ReleaseStatus(status)
            raise error

    def options(self, **own):
        options = self.CreateSessionOptions()
        self.SetIntraOpNumThreads(options, 2)
        for key, value in own.items():
            self.AddSessionConfigEntry(options, f"tenstow.{key}", str(value))
        return options

    def session(self, model, options=None, **own):
        options = options or self.options(**own)
        if isinstance(model, bytes):
            return self.CreateSessionFromArray(self.env, model, len(model), options)
        return self.CreateSession(self.env, str(model), options)

    def value(self, array):
        """A tensor over the array's memory, or a copy of its strings."""
        code, shape = helper.np_dtype_to_tensor_dtype(array.dtype), (sizes(array.shape), array.ndim)
        if code != STRING:
            return self.CreateTensorWithDataAsOrtValue(self.host, array.ctypes.data, array.nbytes, *shape, code)
        value = self.CreateTensorAsOrtValue(self.allocator, *shape, code)
        self.FillStringTensor(value, texts(array.ravel()), array.size)
        return value

    def layout(self, info):
        """The element type and the sizes of a tensor's type."""
        shape = sizes([0] * self.GetDimensionsCount(info))
        self.GetDimensions(info, shape, len(shape))
        return self.GetTensorElementType(info), list(shape)

    def read(self, value):
        """A copy of the value, as an array, a list or a dict."""
        if (kind := self.GetValueType(value)) != TENSOR:
            items = [self.read(self.GetValue(value, at, self.allocator)) for at in range(self.GetValueCount(value))]
            return items if kind == SEQUENCE else dict(zip(*(part.tolist() for part in items), strict=True))
        code, shape = self.layout(self.GetTensorTypeAndShape(value))
        if code != STRING:
            data = ctypes.string_at(self.GetTensorMutableData(value), self.GetTensorSizeInBytes(value))
            return np.frombuffer(data, helper.tensor_dtype_to_np_dtype(code)).reshape(shape)
        text, starts = ctypes.create_string_buffer(self.GetStringTensorDataLength(value)), sizes([0] * np.prod(shape))
        self.GetStringTensorContent(value, text, len(text), starts, len(starts))
        spans = zip(starts, [*starts[1:], len(text)], strict=True)
        return np.array([text.raw[start:end].decode() for start, end in spans], object).reshape(shape)

    def run_values(self, session, inputs, outputs, options=None):
        """`outputs` holds a value for each name, or None for a new one."""
        slots, given = pointers(outputs.values()), (texts(inputs), pointers(inputs.values()), len(inputs))
        self.Run(session, options, *given, texts(outputs), len(outputs), slots)
        return list(slots)

    def run(self, session, inputs, outputs="y", options=None):
        values = {name: self.value(array) for name, array in inputs.items()}
        results = self.run_values(session, values, dict.fromkeys(outputs.split()), options)
        found = [self.read(result) for result in results]
        for value in [*values.values(), *results]:
            self.ReleaseValue(value)
        return found

    def statistics(self, session):
        pairs = self.AllocatorGetStats(self.CreateAllocator(session, self.host))
        return {key: int(text_at(self.GetKeyValue(pairs, key))) for key in ["Limit", "InUse", "MaxInUse"]}


ours, theirs = functools.cache(lambda: Api(OURS)), functools.cache(lambda: Api(THEIRS))
