"""Values, and runs that read and write the caller's memory."""

import ctypes
import gc
import os
import queue
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import tenstow
from graphs import noise
from tenstow import InvalidInput, OrtValue
from test_tensors import Foreign

same = np.testing.assert_array_equal
# Each element of `y` and `z` depends on others of `x`, so neither can be computed over it.
MIRROR = """(float[n, n] x) => (float[n, n] y, float[n, n] z) { y = Transpose(x) z = Sub(x, y) }"""
# `y` is written before the size of `z` is known.
REGIONS = "(float[n] x) => (float[n] y, int64[1, m] z) { y = Neg(x) z = NonZero(y) }"


def session_of(text, ort=tenstow, **options):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 20]> g {text}')
    return ort.InferenceSession(model.SerializeToString(), **options)


def bound(session, inputs, outputs):
    binding = session.io_binding()
    for name, value in inputs.items():
        binding.bind_ortvalue_input(name, value)
    for name, value in outputs.items():
        binding.bind_output(name, value) if isinstance(value, str) else binding.bind_ortvalue_output(name, value)
    return binding


def describe(value):
    methods = "shape data_type element_type tensor_size_in_bytes device_name has_value is_tensor is_sparse_tensor"
    return [getattr(value, name)() for name in methods.split()], value.numpy().dtype, value.numpy().tolist()


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "float32", "float64"])
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_a_program_with_values_and_bindings_sees_what_onnx_runtime_shows(dtype, shape):
    kind = {"float32": "float", "float64": "double"}.get(dtype, dtype) + (str(list(shape)) if shape else "")
    number = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

    def program(ort):
        session = session_of(f"({kind} x) => ({kind} y, {kind} z) {{ y = Identity(x) z = Identity(x) }}", ort)
        x, y = np.arange(1, 1 + np.prod(shape)).astype(dtype).reshape(shape), np.zeros(shape, dtype)
        value, binding = ort.OrtValue.ortvalue_from_numpy(x), ort.IOBinding(session)
        binding.bind_input("x", "cpu", 0, x.dtype.type, x.shape, x.ctypes.data)
        binding.bind_output("z")
        binding.bind_output("y", "cpu", 0, number, y.shape, y.ctypes.data)
        session.run_with_iobinding(binding)
        seen = [y.tolist(), [describe(each) for each in binding.get_outputs()]]
        copies = binding.copy_outputs_to_cpu()
        value.update_inplace(np.zeros_like(x))
        session.run_with_iobinding(binding)
        seen += [x.tolist(), y.tolist(), [copy.tolist() for copy in copies], describe(value)]
        seen += [describe(each) for each in session.run_with_ort_values(["z"], {"x": value})]
        return seen, session.run(None, {"x": value})[0].tolist(), describe(ort.OrtValue.ortvalue_from_numpy(y))

    assert program(tenstow) == program(onnxruntime)


def test_bound_memory_needs_no_room_under_a_limit():
    x, y = noise(1 << 20), np.zeros(1 << 20, np.float32)
    session = session_of("(float[n] x) => (float[n] y) { y = Neg(x) }", memory_limit="1MiB")
    session.run_with_iobinding(bound(session, {"x": x}, {"y": y}))
    same(y, -x)
    with pytest.raises(tenstow.OutOfMemory):
        session.run_with_iobinding(bound(session, {"x": x}, {"y": "cpu"}))


@pytest.mark.parametrize("device", ["cpu", "opencl"])
@pytest.mark.parametrize("starts", [(0, 0, 200), (0, 200, 50), (50, 0, 200), (0, 100, 150), (0, 100, 100)])
def test_outputs_may_overlap_inputs_and_each_other(device, starts):
    session, memory = session_of(MIRROR, device=device), noise(300)
    expected = memory.copy()
    x, y, z = (expected[start : start + 100].reshape(10, 10) for start in starts)
    y[:], z[:] = x.T.copy(), x - x.T
    x, y, z = (memory[start : start + 100].reshape(10, 10) for start in starts)
    session.run_with_iobinding(bound(session, {"x": x}, {"y": y, "z": z}))
    same(memory, expected)


def test_a_cache_may_be_its_own_output():
    text = """<ir_version: 9, opset_import: ["" : 20, "com.microsoft" : 1]>
    g (float[1, 1, 32] q, float[1, 1, 16] k, float[1, 1, 4, 16] pk, float[1, 1, 4, 16] pv, int32[1] last, int32[1] all)
    => (float[1, 1, 32] y, float[1, 1, 4, 16] ck, float[1, 1, 4, 16] cv)
    { y, ck, cv = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1>(q, k, k, pk, pv, last, all) }"""

    def decode(ort):
        session, results = ort.InferenceSession(onnx.parser.parse_model(text).SerializeToString()), []
        keys, values = (ort.OrtValue.ortvalue_from_numpy(np.zeros((1, 1, 4, 16), np.float32)) for _ in range(2))
        binding = bound(session, {"pk": keys, "pv": values}, {"y": "cpu", "ck": keys, "cv": values})
        for step, (q, k) in enumerate(zip(queries, rows, strict=True)):
            for name, array in {"q": q, "k": k, "last": np.int32([step]), "all": np.int32([step + 1])}.items():
                binding.bind_cpu_input(name, array)
            session.run_with_iobinding(binding)
            results += binding.copy_outputs_to_cpu()
        return results

    queries, rows = noise(3, 1, 1, 32), noise(3, 1, 1, 16)
    for got, want in zip(decode(tenstow), decode(onnxruntime), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)


def test_each_run_makes_new_values_and_binding_again_keeps_the_order():
    session, small, large = session_of(MIRROR), noise(2, 2), noise(3, 3)
    binding = bound(session, {"x": small}, {"z": np.zeros_like(small), "y": "cpu"})
    with pytest.raises(InvalidInput, match="'y' has no value"):
        binding.copy_outputs_to_cpu()
    session.run_with_iobinding(binding)
    first = binding.get_outputs()[1]
    binding.bind_cpu_input("x", large)
    binding.bind_output("z")
    session.run_with_iobinding(binding)
    same(first, small.T)
    same(binding.copy_outputs_to_cpu(), [large - large.T, large.T])
    binding.clear_binding_outputs()
    with pytest.raises(InvalidInput, match="no output is bound"):
        session.run_with_iobinding(binding)


def test_a_binding_keeps_its_arrays_until_it_is_cleared():
    session, x = session_of(MIRROR), noise(4, 4).copy()
    watch, expected, binding = weakref.ref(x), x.T.copy(), bound(session, {"x": x}, {"y": "cpu"})
    del x
    session.run_with_iobinding(binding)
    same(binding.get_outputs()[0], expected)
    binding.clear_binding_inputs()
    gc.collect()
    assert watch() is None


def test_null_and_unaligned_addresses():
    session, memory = session_of(MIRROR), np.zeros(40, np.uint8)
    x, y = (memory[start : start + 16].view(np.float32).reshape(2, 2) for start in (1, 19))
    x[:] = [[1, 2], [3, 4]]
    binding = session.io_binding()
    for shape, source, target in ((0, 0), 0, 0), ((2, 2), x.ctypes.data, y.ctypes.data):
        binding.bind_input("x", "cpu", 0, np.float32, shape, source)
        binding.bind_output("y", "cpu", 0, np.float32, shape, target)
        session.run_with_iobinding(binding)
        assert binding.get_outputs()[0].data_ptr() == target
    same(y, x.T)


@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_bfloat16_keeps_its_type(device):
    session = session_of("(bfloat16[2] x) => (bfloat16[2] y, bfloat16[2] z) { y = Neg(x) z = Abs(x) }", device=device)
    x = OrtValue.ortvalue_from_numpy_with_onnx_type(np.uint16([0x3FC0, 0xC000]), onnx.TensorProto.BFLOAT16)
    y = session.create_ortvalue_from_shape_and_type([2], onnx.TensorProto.BFLOAT16, device)
    session.run_with_iobinding(binding := bound(session, {"x": x}, {"y": y, "z": "cpu"}))
    same(binding.copy_outputs_to_cpu(), np.float32([[-1.5, 2], [1.5, 2]]), strict=True)
    z = binding.get_outputs()[1]
    shared = OrtValue.from_dlpack(z)
    assert (shared.data_type(), shared.data_ptr()) == ("tensor(bfloat16)", z.data_ptr())


def test_values_share_the_memory_of_tensors_and_of_other_libraries():
    x, tensor = noise(2, 3).copy(), tenstow.Tensor(noise(2, 3))
    for value in OrtValue(x), OrtValue.from_dlpack(Foreign(x)), OrtValue.from_dlpack(x.__dlpack__()):
        assert value.data_ptr() == np.from_dlpack(value).ctypes.data == np.asarray(value).ctypes.data == x.ctypes.data
    tenstow.copy_tensors([OrtValue(2 * x)], [OrtValue(tensor)])
    same(tensor, 2 * x)


def stay_on(name):
    """Runs into values on a GPU, and checks that nothing but a data size leaves it."""
    x, session = noise(8, 8), session_of(MIRROR, device=name)
    given, y, z = (session.create_ortvalue_from_shape_and_type([8, 8], np.float32, name) for _ in range(3))
    given.update_inplace(x)
    same(y, 0)  # A copy on the host must not hide what is written later.
    address, before = y.data_ptr(), session.device.traffic()
    session.run_with_iobinding(bound(session, {"x": given}, {"y": y, "z": z}))
    session.run_with_iobinding(binding := bound(session, {"x": given}, {"y": given, "z": name}))
    made = binding.get_outputs()[1]
    assert (session.device.traffic(), y.data_ptr(), made.device_name()) == (before, address, name)
    same([y, z, given, made], [x.T, x - x.T] * 2)
    with pytest.raises(InvalidInput, match=r"'y' has shape \[2, 2\], but its memory has \[8, 8\]"):
        session.run_with_iobinding(bound(session, {"x": noise(2, 2)}, {"y": y}))
    same(y, x.T)

    session, y = session_of(REGIONS, device=name), tenstow.Tensor(noise(3), name)
    session.run_with_iobinding(binding := bound(session, {"x": np.float32([1, 0, 2])}, {"y": y, "z": "cpu"}))
    assert [each.tolist() for each in binding.copy_outputs_to_cpu()] == [[-1, 0, -2], [[0, 2]]]
    session = session_of(REGIONS)
    session.run_with_iobinding(binding := bound(session, {"x": y}, {"y": y, "z": name}))
    assert (y.numpy().tolist(), binding.get_outputs()[1].device_name()) == ([1, 0, 2], name)


def test_values_stay_on_opencl():
    stay_on("opencl")


def bind_cuda_addresses():
    stay_on("cuda")
    x, session = noise(8, 8), session_of(MIRROR, providers=["CUDAExecutionProvider"], memory_limit="8MiB")
    cuda, context, stream, memory = ctypes.CDLL("libcuda.so.1"), *(ctypes.c_void_p() for _ in range(3))
    cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    cuda.cuCtxPushCurrent_v2(context)
    cuda.cuStreamCreate(ctypes.byref(stream), 1)
    cuda.cuMemAlloc_v2(ctypes.byref(memory), ctypes.c_size_t(1024))
    source = OrtValue.ortvalue_from_numpy(x, "cuda", 0)
    cuda.cuMemcpyDtoDAsync_v2(memory, ctypes.c_void_p(source.data_ptr()), ctypes.c_size_t(x.nbytes), stream)

    binding, before = session.io_binding(), session.device.traffic()
    binding.bind_input("x", "cuda", 0, np.float32, x.shape, memory.value)
    binding.bind_output("y", "cuda", 0, np.float32, x.shape, memory.value + 256)
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    plan = session.plan({"x": x}).devices[0]
    assert session.device.memory().peak_bytes <= plan.peak_bytes - plan.input_bytes - plan.output_bytes
    binding.bind_ortvalue_input("x", Foreign(source))
    binding.bind_output("z", "cuda", 0, np.float32, x.shape, memory.value + 516)
    session.run_with_iobinding(binding)
    assert session.device.traffic() == before
    same(binding.copy_outputs_to_cpu(), [x.T, x - x.T])
    assert cuda.stand_in_faults() == 0


@pytest.mark.usefixtures("cuda_driver")
def test_values_stay_on_cuda_and_its_addresses_are_bound():
    code = f"import {Path(__file__).stem} as module; module.bind_cuda_addresses()"
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)})


def test_what_does_not_fit_is_refused_by_name():
    session, x, frozen = session_of(MIRROR), noise(2, 2).copy(), noise(2, 2).copy()
    binding, address, frozen.flags.writeable = session.io_binding(), x.ctypes.data, False
    for message, call in [
        ("no input 'w'", lambda: binding.bind_cpu_input("w", x)),
        ("no output 'x'", lambda: binding.bind_output("x")),
        ("'x': the address is null", lambda: binding.bind_input("x", "cpu", 0, 1, [2, 2], 0)),
        ("'x': a size must be", lambda: binding.bind_input("x", "cpu", 0, 1, [-1, 2], address)),
        ("'x': the shape .* too large", lambda: binding.bind_input("x", "cpu", 0, 1, [1 << 62, 2], address)),
        ("'x': .* element type string,", lambda: binding.bind_input("x", "cpu", 0, 8, [2, 2], address)),
        ("'x': opencl:0 has no addresses", lambda: binding.bind_input("x", "opencl", 0, 1, [2, 2], address)),
        ("'y': .* got 'dml'", lambda: binding.bind_output("y", "dml")),
        ("'y': an address needs", lambda: binding.bind_output("y", buffer_ptr=address)),
        ("'y': expected memory of float32", lambda: binding.bind_output("y", "cpu", 0, np.int32, [2, 2], address)),
        ("'y': the memory is read-only", lambda: binding.bind_ortvalue_output("y", OrtValue(frozen))),
        ("'y': the tensor is not contiguous", lambda: binding.bind_ortvalue_output("y", x.T)),
        ("cannot be updated with float64", lambda: OrtValue(x).update_inplace(np.zeros((2, 2)))),
        ("another session", lambda: session_of(MIRROR).run_with_iobinding(binding)),
        ("input 'x'", lambda: session.run_with_iobinding(bound(session, {"x": np.zeros((2, 2))}, {"y": x}))),
        (r"memory has \[4\]", lambda: session.run_with_iobinding(bound(session, {"x": frozen}, {"y": x.ravel()}))),
        (r"memory has \[4\]", lambda: session.run_with_iobinding(bound(session, {"x": x}, {"y": x.ravel()}))),
    ]:
        with pytest.raises(InvalidInput, match=message):
            call()
    same(x, frozen)


def test_run_async_calls_back_with_outputs_or_an_error():
    session, calls, x = session_of(MIRROR), queue.Queue(), noise(2, 2)
    session.run_async(["y"], {"x": x}, lambda *arguments: calls.put(arguments), "first")
    [y], *rest = calls.get(timeout=60)
    assert (y.tolist(), rest) == (x.T.tolist(), ["first", ""])
    session.run_async(None, {"x": noise(2)}, lambda *arguments: calls.put(arguments), None)
    outputs, _, error = calls.get(timeout=60)
    assert outputs == [] and "input 'x'" in error
    with pytest.raises(ValueError, match="'x' is missing"):
        session.run_async(None, {}, print, None)


def test_an_output_has_no_value_before_a_run_as_in_onnx_runtime():
    for ort in onnxruntime, tenstow:
        session = session_of(MIRROR, ort)
        binding = bound(session, {}, {"y": "cpu", "z": ort.OrtValue.ortvalue_from_numpy(noise(2, 2))})
        assert [(value.has_value(), value.is_tensor()) for value in binding.get_outputs()] == [
            (False, False),
            (True, True),
        ]
    with pytest.raises(InvalidInput, match="'y' has no value until a run"):
        binding.get_outputs()[0].numpy()


def test_each_of_onnx_types_is_held_or_refused_by_its_name():
    for name, number in onnx.TensorProto.DataType.items()[1:]:
        try:
            assert OrtValue.ortvalue_from_shape_and_type([2], number).element_type() == number
        except InvalidInput as refusal:
            assert f"type {name.lower()}, " in str(refusal)
    for given, name in (22, "int4"), (np.complex64, "complex64"), (99, "99"):
        with pytest.raises(InvalidInput, match=f"type {name}, "):
            OrtValue.ortvalue_from_shape_and_type([2], given)


def test_the_native_forms_of_devices_and_bindings():
    native, session, x, y = tenstow.capi._pybind_state, session_of(MIRROR), noise(2, 2), np.zeros((2, 2), "f")
    cpu, cuda = (
        native.OrtDevice(kind, native.OrtDevice.default_memory(), 1)
        for kind in (native.OrtDevice.cpu(), native.OrtDevice.cuda())
    )
    assert (cpu, cuda) == (tenstow.OrtDevice.make("cpu", 0), tenstow.OrtDevice.make("cuda", 1))
    binding = native.SessionIOBinding(session)
    binding.bind_input("x", cpu, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("y", cpu, np.float32, y.shape, y.ctypes.data)
    binding.bind_output("z", cpu)
    session.run_with_iobinding(binding)
    same([y, binding.copy_outputs_to_cpu()[1]], [x.T, x - x.T])
    with pytest.raises(InvalidInput, match="memory type"):
        native.OrtDevice(native.OrtDevice.cuda(), 5, 0)


def test_a_memory_info_says_where_a_value_lies():
    def info(name, number):
        return tenstow.OrtMemoryInfo(
            name, tenstow.OrtAllocatorType.ORT_ARENA_ALLOCATOR, number, tenstow.OrtMemType.DEFAULT
        )

    assert OrtValue.ortvalue_from_shape_and_type([2], 1, memory_info=info("Cpu", 0)).device_name() == "cpu"
    with pytest.raises(tenstow.DeviceError):
        OrtValue.ortvalue_from_shape_and_type([2], 1, memory_info=info("Cuda", 99))
    with pytest.raises(InvalidInput, match="CudaPinned"):
        info("CudaPinned", 0)
