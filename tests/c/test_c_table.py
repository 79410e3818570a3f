"""The table of the C API: its layout, its missing entries, and arguments that are null."""

import ctypes
import re

import pytest
from c_api import INVALID_ARGUMENT, NOT_IMPLEMENTED, Status, c_type, entries, ours
from conftest import ROOT


def status_of(name, *arguments):
    try:
        getattr(ours(), name)(*arguments)
    except Status as status:
        return status


def test_every_version_has_a_table_with_no_null():
    assert not ours().table_of(0) and not ours().table_of(33)
    assert all(ours().table_of(version) for version in range(1, 33))
    assert all(ours().table_of(32)[:429])


def test_each_entry_survives_null_arguments_and_names_itself():
    refused = {}
    for name, (result, parameters) in entries().items():
        status = status_of(name, *[0] * len(parameters))
        if result == "OrtStatusPtr" and name != "ReleaseAvailableProviders":
            assert status.code in (INVALID_ARGUMENT, NOT_IMPLEMENTED), name
            # That also shows that the entry is where the header has it.
            assert re.search(rf"\b{name}\b", str(status))
            refused[name] = status.code
    assert refused["Run"] == INVALID_ARGUMENT and refused["EnableProfiling"] == NOT_IMPLEMENTED
    assert len(refused) > 300


def test_one_null_among_good_arguments_is_no_crash():
    """Each object is good, and each other pointer leads to zeros."""
    api, model = ours(), ROOT / "examples/digits/model.onnx"
    session = api.session(model)
    objects = {
        "OrtEnv": lambda: api.env,
        "OrtSession": lambda: session,
        "OrtSessionOptions": api.options,
        "OrtRunOptions": api.CreateRunOptions,
        "OrtAllocator": lambda: api.allocator,
        "OrtMemoryInfo": lambda: api.host,
        "OrtValue": lambda: api.CreateTensorAsOrtValue(api.allocator, None, 0, 1),
        "OrtIoBinding": lambda: api.CreateIoBinding(session),
        "OrtModelMetadata": lambda: api.SessionGetModelMetadata(session),
        "OrtTypeInfo": lambda: api.SessionGetInputTypeInfo(session, 0),
        "OrtTensorTypeAndShapeInfo": api.CreateTensorTypeAndShapeInfo,
    }

    def good(parameter):
        handle = re.search(r"\b(Ort\w+)\s*\*\s*\w*\s*$", parameter)
        if handle:
            return objects.get(handle[1], lambda: None)()
        if "*" in parameter:
            return ctypes.create_string_buffer(256)
        return None if c_type(parameter) is ctypes.c_void_p else 1

    refusals = 0
    for name, (_, parameters) in entries().items():
        takes_over = name.startswith("Release") or name in ("AllocatorFree", "CreateTensorWithDataAndDeleterAsOrtValue")
        for null in [] if takes_over else [at for at, parameter in enumerate(parameters) if "*" in parameter]:
            status = status_of(name, *[None if at == null else good(each) for at, each in enumerate(parameters)])
            assert "a bug" not in str(status), name
            refusals += f"argument {null + 1} of {name} is null" == str(status)
    assert refusals > 200


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("CreateEnv", (9, "id")), ("CreateCpuMemoryInfo", (7, 0)), ("CreateCpuMemoryInfo", (0, -3))],
)
def test_a_number_that_its_enum_lacks_is_refused(name, arguments):
    status = status_of(name, *arguments)
    assert status.code == INVALID_ARGUMENT and "is no Ort" in str(status)


def test_what_other_languages_bindings_ask_as_they_start():
    api = ours()
    names, count = api.GetAvailableProviders()
    assert set((ctypes.c_char_p * count).from_address(names)) - {b"CUDAExecutionProvider"} == {b"CPUExecutionProvider"}
    environment = api.CreateEnvWithOptions(ctypes.create_string_buffer(48))
    session = api.CreateSession(environment, str(ROOT / "examples/digits/model.onnx"), None)
    assert api.SessionGetProfilingStartTimeNs(session) == 0 and api.GetCompileApi()
