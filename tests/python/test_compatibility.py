"""Code that was written for ONNX Runtime sees the same through `import tenstow as ort`."""

import pickle

import numpy as np
import onnx
import onnxruntime
import pytest
import tenstow
from conftest import ROOT
from graphs import build, floats, noise
from tenstow.capi import onnxruntime_pybind11_state as states

DIGITS = ROOT / "examples/digits/model.onnx"
SEVEN = {"image": np.load(ROOT / "examples/digits/seven.npy")}


def signatures(session):
    return [[(arg.name, arg.type, arg.shape) for arg in args] for args in (session.get_inputs(), session.get_outputs())]


@pytest.mark.parametrize("source", [DIGITS, str(DIGITS), DIGITS.read_bytes()], ids=["path", "text", "bytes"])
def test_an_ordinary_program_sees_the_same(source):
    def program(ort):
        options = ort.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
        options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        assert "CPUExecutionProvider" in ort.get_available_providers()
        session = ort.InferenceSession(source, sess_options=options, providers=[("CPUExecutionProvider", {})])
        results = session.run(None, SEVEN) + session.run(["probabilities", "digit", "digit"], input_feed=SEVEN)
        return (signatures(session), session.get_providers()), results

    (facts, results), (expected_facts, expected) = program(tenstow), program(onnxruntime)
    assert facts == expected_facts
    for got, want in zip(results, expected, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-6, strict=True)
        assert got.flags.writeable


def test_metadata_and_axis_names_survive_compiling(tmp_path):
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["" : 20], producer_name: "maker", domain: "org.example", model_version: 7,'
        ' doc_string: "Negates", metadata_props: ["labels" : "a", "ü" : ""]>'
        " negate (double[batch, 3, ?] x) => (double[batch, 3, ?] y) { y = Neg(x) }"
    )
    model.graph.doc_string = "The graph"
    onnx.save(model, tmp_path / "model.onnx")
    tenstow.compile(tmp_path / "model.onnx", tmp_path / "model.stow")
    oracle = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for file in ("model.onnx", "model.stow"):
        session = tenstow.InferenceSession(tmp_path / file)
        assert signatures(session) == signatures(oracle)
        for field, value in vars(session.get_modelmeta()).items():
            assert value == getattr(oracle.get_modelmeta(), field), field


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int32", "uint64", "float16", "float64"])
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_each_type_and_shape_comes_back(tmp_path, dtype, shape):
    inputs = {"x": np.abs(noise(*shape) * 3, out=...).astype(dtype)}
    [y] = tenstow.InferenceSession(build(tmp_path, "y = Identity(x)", inputs)).run(None, inputs)
    np.testing.assert_array_equal(y, inputs["x"], strict=True)


def unaligned(array):
    moved = np.frombuffer(bytearray(array.nbytes + 1), array.dtype, offset=1).reshape(array.shape)
    moved[...] = array
    return moved


LAYOUTS = {
    "fortran": np.asfortranarray,
    "gaps": lambda x: np.repeat(x, 2, 1)[:, ::2],
    "backwards": lambda x: x[::-1].copy()[::-1],
    "big-endian": lambda x: x.astype(">f4"),
    "read-only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "unaligned": unaligned,
    "lists": np.ndarray.tolist,
    "tensor": tenstow.Tensor,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_of_an_input_works(tmp_path, layout):
    x = noise(5, 7)
    session = tenstow.InferenceSession(build(tmp_path, "y = Neg(x)", {"x": x}))
    np.testing.assert_array_equal(session.run(None, {"x": LAYOUTS[layout](x)})[0], -x, strict=True)


def test_bfloat16_goes_in_as_either_type_and_comes_out_as_float32(tmp_path):
    narrow = floats(1.00390625, 1.01171875, -3e38, np.inf, np.nan)
    x = narrow.astype(onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16))
    session = tenstow.InferenceSession(build(tmp_path, "y = Identity(x)", {"x": x}))
    for given in (x, narrow):
        np.testing.assert_array_equal(session.run(None, {"x": given})[0], x.astype(np.float32), strict=True)


@pytest.mark.parametrize(
    ("names", "inputs", "message"),
    [
        (None, {}, "'image'"),
        (None, {**SEVEN, "picture": floats(1)}, "'picture'"),
        (None, {"image": SEVEN["image"].astype(np.float64)}, "float32.*float64"),
        (None, {"image": noise(1, 8, 9)}, r"\[1, 8, 9\]"),
        (None, {"image": [[1], [2, 3]]}, "input 'image': cannot make an array"),
        (None, {"image": "seven"}, "input 'image': expected float32"),
        (None, {"image": [1e300]}, "float32 cannot hold 1e.300"),
        (None, [SEVEN["image"]], "expected a mapping"),
        (["answer"], SEVEN, "no output 'answer'; the model has digit, probabilities"),
        ("digit", SEVEN, "must be a list"),
    ],
)
def test_a_bad_call_is_an_exception_and_the_session_goes_on(names, inputs, message):
    session = tenstow.InferenceSession(DIGITS)
    with pytest.raises(states.InvalidArgument, match=message) as caught:
        session.run(names, inputs)
    assert isinstance(caught.value, ValueError)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    assert session.run(["digit"], SEVEN)[0] == 7


def test_a_bad_model_is_an_exception_of_its_kind(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent.onnx"):
        tenstow.InferenceSession(tmp_path / "absent.onnx")
    with pytest.raises(states.InvalidProtobuf):
        tenstow.InferenceSession(DIGITS.read_bytes()[:5000])
    with pytest.raises(tenstow.Unsupported, match="Unheard"):
        tenstow.InferenceSession(build(tmp_path, "y = custom.Unheard(x)", {"x": noise(2)}))


def test_settings_that_cannot_apply_are_named():
    with pytest.warns(UserWarning, match="memory_limt"):
        session = tenstow.InferenceSession(DIGITS, memory_limt=1)
    with pytest.raises(TypeError, match="RunOptions"):
        session.run(None, SEVEN, {})
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(session)
    with pytest.raises(tenstow.InvalidInput, match="not both"):
        tenstow.InferenceSession(DIGITS, providers=["CPUExecutionProvider"], device="opencl")
    with pytest.raises(tenstow.InvalidInput, match="a mapping for each"):
        tenstow.InferenceSession(DIGITS, None, ["CUDAExecutionProvider"], {"device_id": 0})


@pytest.mark.parametrize(("given", "limit"), [(2e9, 2 * 10**9), ("2000000000", 2 * 10**9), (2**64 - 1, None)])
def test_a_providers_limit_takes_each_form(given, limit):
    session = tenstow.InferenceSession(DIGITS, providers=[("OpenCLExecutionProvider", {"gpu_mem_limit": given})])
    assert session.device.memory().limit_bytes == limit


def test_inputs_that_onnx_runtime_lets_pass(tmp_path):
    declared = {"s": np.array(1), "b": np.array([True]), "u": np.array([1], np.uint64)}
    model = build(tmp_path, "x = Neg(s) y = Not(b) z = Identity(u)", declared, outputs="x, y, z")
    given = {"s": np.array([16000]), "b": np.array([255, 0], np.uint8).view(bool), "u": [2**63 + 1, 1]}
    session = tenstow.InferenceSession(model)
    assert [output.tolist() for output in session.run(None, given)] == [-16000, [False, True], [2**63 + 1, 1]]
    assert session._model_path == str(model) and len(set(session.get_inputs())) == 3


def test_compiling_never_replaces_its_source(tmp_path):
    model = build(tmp_path, "y = Neg(x)", {"x": noise(2)})
    before = model.read_bytes()
    with pytest.raises(tenstow.InvalidInput, match="the model itself"):
        tenstow.compile(model, model)
    assert model.read_bytes() == before


def test_a_provider_that_is_missing_is_passed_over_with_a_warning():
    providers = ["CoreMLExecutionProvider", ("CUDAExecutionProvider", {"device_id": 99}), "OpenCLExecutionProvider"]
    with pytest.warns(UserWarning, match="is not used") as notes:
        session = tenstow.InferenceSession(DIGITS, providers=providers)
    assert [note.filename for note in notes] == [__file__] * 2
    assert session.get_providers() == ["OpenCLExecutionProvider", "CPUExecutionProvider"]
    assert session.run(["digit"], SEVEN)[0] == 7
    session.set_providers(["CPUExecutionProvider"])
    assert session._providers == ["CPUExecutionProvider"]
    assert (session.device.name, session.run(["digit"], SEVEN)[0]) == ("cpu", 7)


def test_the_names_that_libraries_read_are_there():
    for name, theirs in vars(onnxruntime.capi._pybind_state).items():
        if isinstance(theirs, type) and issubclass(theirs, Exception):
            assert issubclass(getattr(tenstow.capi._pybind_state, name), states.Fail)
    for name in "OrtAllocatorType", "OrtMemType":
        theirs = getattr(onnxruntime, name).__members__
        assert getattr(tenstow, name).__members__ == {key: int(value) for key, value in theirs.items()}
    session, oracle = tenstow.InferenceSession(DIGITS), onnxruntime.InferenceSession(DIGITS)
    assert (session._providers, session._provider_options) == (oracle._providers, oracle._provider_options)
    assert isinstance(session, states.InferenceSession) and tenstow.__version__ in tenstow.get_build_info()


@pytest.fixture
def scaled(tmp_path):
    text = "g (float[2] x, float[n] gain) => (float[2] y) <float[1] gain = {2}, float bias = {1}>"
    text += " { p = Mul(x, gain) y = Add(p, bias) }"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 20]> {text}'), tmp_path / "scaled.onnx")
    return tmp_path / "scaled.onnx"


def test_an_added_initializer_serves_the_runs_that_give_none(scaled):
    def program(ort):
        options, gain, x = ort.SessionOptions(), floats(7, 8), floats(1, 2)
        options.add_initializer("gain", value := ort.OrtValue.ortvalue_from_numpy(gain))
        session = ort.InferenceSession(scaled, options)
        results = session.run(None, {"x": x}) + session.run(None, {"x": x, "gain": x})
        value.update_inplace(floats(3, 4))
        binding = session.io_binding()
        binding.bind_cpu_input("x", x)
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        return session, results + binding.copy_outputs_to_cpu()

    session, results = program(tenstow)
    np.testing.assert_array_equal(results, program(onnxruntime)[1])
    assert session.plan() == session.plan({"gain": (2,)})
    session.set_providers(["OpenCLExecutionProvider"])
    np.testing.assert_array_equal(session.run(None, {"x": floats(1, 2)})[0], results[-1])


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("bias", floats(1), "'bias' cannot be overridden.* has gain"),
        ("x", floats(1, 2), "'x' cannot be overridden"),
        ("gain", np.array([1]), "'gain': expected float32, but got int64"),
    ],
)
def test_an_added_initializer_that_cannot_apply_is_refused_by_name(scaled, name, value, message):
    options = tenstow.SessionOptions()
    options.add_initializer(name, tenstow.OrtValue(value))
    with pytest.raises(tenstow.Error, match=message):
        tenstow.InferenceSession(scaled, options)
    with pytest.raises(tenstow.InvalidInput, match="already"):
        options.add_initializer(name, tenstow.OrtValue(value))
