"""Runs through the C API, with ONNX Runtime's own library as the oracle."""

import ctypes
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from c_api import (
    FAIL,
    INVALID_ARGUMENT,
    INVALID_PROTOBUF,
    NO_SUCHFILE,
    NOT_IMPLEMENTED,
    Status,
    ours,
    pointers,
    sizes,
    text_at,
    texts,
    theirs,
)
from classical import assert_same, model, node
from conftest import command
from graphs import build, noise
from huggingface_hub import hf_hub_download
from numpy.testing import assert_allclose, assert_array_equal

X = {"x": noise(3, 4)}
LOOP = "y = Loop(n, , x) <body = step (int64 i, bool go, float[] a) => (bool again, float[] b) { again = Identity(go) b = Neg(a) }>"  # noqa: E501


@pytest.fixture
def api():
    return ours()


def refusal(function, *arguments, **options):
    with pytest.raises(Status) as caught:
        function(*arguments, **options)
    return caught.value.code, str(caught.value)


def agree(source, inputs, outputs="y", tolerance=1e-5, **own):
    got, want = (api.run(api.session(source, **own), inputs, outputs) for api in (ours(), theirs()))
    assert_same(got, want, tolerance)


def test_minilm_within_a_limit_that_streams_its_weights():
    ids = np.arange(2000, 2024).reshape(2, 12)
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    agree(path, inputs, "last_hidden_state", 1e-4, memory_limit="16MiB")


@pytest.mark.parametrize(
    "dtype", "float16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64 bool".split()
)
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_each_type_and_tensors_with_one_element_or_none(tmp_path, dtype, shape):
    inputs = {"x": np.asarray(np.abs(noise(*shape) * 9)).astype(dtype)}
    agree(build(tmp_path, "y = Identity(x)", inputs).read_bytes(), inputs, tolerance=0)


@pytest.mark.parametrize("labels", [["zebra", "", "émeu"], [7, -1, 3]])
def test_strings_maps_and_sequences(labels):
    own, keys = ({f"classlabels_{kind}": labels} for kind in (("ints", "int64s") if 7 in labels else ["strings"] * 2))
    nodes = [
        node("LinearClassifier", "x", "label scores", coefficients=noise(12).tolist(), intercepts=[0.0] * 3, **own),
        node("ZipMap", "scores", "maps", **keys),
        node(":SequenceConstruct", "scores scores", "both"),
        node("LabelEncoder", "words", "codes", keys_strings=["a", "é"], values_int64s=[5, 6]),
    ]
    inputs = X | {"words": np.array(["é", "new", "a"], object)}
    agree(model(nodes, inputs, "label maps both codes"), inputs, "label maps both codes")


def test_an_initializer_may_be_overridden(tmp_path):
    path = build(tmp_path, "y = Add(x, w)", X | {"w": noise(4)}, {"w": noise(4)})
    agree(path, X)
    agree(path, X | {"w": -noise(4)})


def test_a_scalar_may_be_given_with_any_rank(api, tmp_path):
    path = build(tmp_path, "y = Add(x, s)", X | {"s": np.array(2, np.float32)})
    for shape in [(1,), (1, 1)]:
        agree(path, X | {"s": noise(*shape)})
    assert "must have rank 0" in refusal(api.run, api.session(path), X | {"s": noise(4)})[1]


def test_external_data_and_compiled_files(api, tmp_path):
    weights = {"w": noise(4, 512)}
    path = build(tmp_path, "y = MatMul(x, w)", X, weights, save_as_external_data=True, location="weights")
    agree(path, X)
    assert command("compile", path, "-o", tmp_path / "model.stow").returncode == 0
    for source in [tmp_path / "model.stow", (tmp_path / "model.stow").read_bytes()]:
        assert_allclose(api.run(api.session(source), X)[0], X["x"] @ weights["w"], atol=1e-5)


def test_what_is_wrong_with_a_model_has_its_code(api, tmp_path):
    assert refusal(api.session, tmp_path / "none.onnx")[0] == NO_SUCHFILE
    whole = build(tmp_path, "y = Neg(x)", X).read_bytes()
    assert refusal(api.session, whole[: len(whole) // 2])[0] == INVALID_PROTOBUF
    code, message = refusal(api.session, build(tmp_path, "y = custom.Mystery(x)", X))
    assert code == NOT_IMPLEMENTED and "Mystery" in message


def test_a_session_describes_its_model_as_onnx_runtime_does():
    source = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 20], producer_name: "me", domain: "here", model_version: 12,
         doc_string: "What it does", metadata_props: ["rate": "16000", "é": ""]>
        named (float[batch, 4] x, int64[?, 2] i, float[4] w) => (float[batch, 4] y, int64[?, 2] j)
        <float[4] w = {1, 2, 3, 4}> { y = Add(x, w) j = Neg(i) }""").SerializeToString()

    def describe(api):
        session, found = api.session(source), []
        for kind in ["Input", "Output", "OverridableInitializer"]:
            for index in range(getattr(api, f"SessionGet{kind}Count")(session)):
                info = api.CastTypeInfoToTensorInfo(getattr(api, f"SessionGet{kind}TypeInfo")(session, index))
                names = texts([""] * api.GetDimensionsCount(info))
                api.GetSymbolicDimensions(info, names, len(names))
                name = getattr(api, f"SessionGet{kind}Name")(session, index, api.allocator)
                found.append((kind, text_at(name), api.layout(info), list(names)))
        metadata = api.SessionGetModelMetadata(session), api.allocator
        for field in ["ProducerName", "GraphName", "Domain", "Description", "GraphDescription"]:
            found.append(text_at(getattr(api, f"ModelMetadataGet{field}")(*metadata)))
        keys, count = api.ModelMetadataGetCustomMetadataMapKeys(*metadata)
        for key in sorted((ctypes.c_char_p * count).from_address(keys)):
            found.append((key, text_at(api.ModelMetadataLookupCustomMetadataMap(*metadata, key))))
        return (
            found,
            api.ModelMetadataGetVersion(metadata[0]),
            api.ModelMetadataLookupCustomMetadataMap(*metadata, "no"),
        )

    assert describe(ours()) == describe(theirs())


@pytest.mark.parametrize("own", [{}, {"memory_limit": "64MiB"}, {"device": "opencl"}])
def test_outputs_go_into_the_callers_memory_even_an_inputs(api, tmp_path, own):
    inputs = {"x": noise(4, 4)}
    session = api.session(build(tmp_path, "y = Transpose(x) z = Neg(x)", inputs, outputs="y, z"), **own)
    x, z = inputs["x"].copy(), np.zeros((4, 4), np.float32)
    given = {"y": api.value(x), "z": api.value(z)}
    assert api.run_values(session, {"x": given["y"]}, given) == list(given.values())
    assert_same([x, z], [inputs["x"].T, -inputs["x"]])
    for wrong in [z[:2], z.view(np.int32)]:
        code, message = refusal(api.run_values, session, {"x": given["y"]}, {"z": api.value(wrong)})
        assert code == INVALID_ARGUMENT and "'z'" in message


def test_a_single_element_may_have_any_rank_and_a_truth_any_byte(tmp_path):
    inputs = {"x": noise(4), "b": np.array([0, 1, 255, 2], np.uint8).view(bool)}
    path = build(tmp_path, "y = ReduceSum<keepdims=0>(x) z = Less(x, x) w = Cast<to=1>(b)", inputs, outputs="y, z, w")
    api, y, z = ours(), np.zeros(1, np.float32), np.full(4, 0xBE, np.uint8)
    given = {"y": api.value(y), "z": api.value(z.view(bool)), "w": None}
    *_, w = api.run_values(api.session(path), {name: api.value(array) for name, array in inputs.items()}, given)
    assert_allclose(y, [inputs["x"].sum()], 1e-6)
    assert (z.tolist(), api.read(w).tolist()) == ([0] * 4, [0, 1, 1, 1])


def test_outputs_may_overlap_each_other_in_part_and_be_asked_for_twice(api, tmp_path):
    session = api.session(build(tmp_path, "y = Neg(x) z = Abs(x)", X, outputs="y, z"))
    memory = np.tile(X["x"], (3, 1))
    memory[1:4] = X["x"]
    slots = pointers([api.value(memory[:3]), api.value(memory[6:]), None])
    api.Run(session, None, texts(["x"]), pointers([api.value(memory[1:4])]), 1, texts(["y", "z", "z"]), 3, slots)
    assert_same([memory[:3], memory[6:], api.read(slots[2])], [-X["x"], abs(X["x"]), abs(X["x"])])


def test_a_slot_that_holds_maps_is_filled_again(api):
    source = model([node("ZipMap", "x", "y", classlabels_int64s=[4, 3, 2, 1])], X, "y")
    session, slot = api.session(source), None
    for x in [X["x"], -X["x"][:2]]:
        [slot] = api.run_values(session, {"x": api.value(x)}, {"y": slot})
        assert [row[4] for row in api.read(slot)] == x[:, 0].tolist()


def test_data_need_not_be_aligned(api, tmp_path):
    x, y = (np.zeros(49, np.uint8)[1:].view(np.float32).reshape(3, 4) for _ in range(2))
    x[:] = X["x"]
    api.run_values(api.session(build(tmp_path, "y = Neg(x)", X)), {"x": api.value(x)}, {"y": api.value(y)})
    assert_array_equal(y, -x)


@pytest.mark.parametrize("own", [{}, {"memory_limit": "64MiB"}, {"device": "opencl"}])
def test_results_feed_later_runs_may_be_changed_and_outlive_their_session(api, tmp_path, own):
    session = api.session(build(tmp_path, "y = Add(x, x)", X), **own)
    values = [api.value(X["x"])]
    for step in range(3):
        values += api.run_values(session, {"x": values[-1]}, {"y": None})
        if step == 1:
            ctypes.c_float.from_address(api.TensorAt(values[-1], sizes([1, 2]), 2)).value = 0
    api.ReleaseSession(session)
    changed = X["x"].copy()
    changed[1, 2] = 0
    assert_same(list(map(api.read, values[1:])), [2 * X["x"], 4 * changed, 8 * changed])


@pytest.mark.parametrize("library", [ours, theirs])
def test_a_binding_follows_its_inputs(library, tmp_path):
    api, x, z = library(), X["x"].copy(), np.zeros((3, 4), np.float32)
    session = api.session(build(tmp_path, "y = Abs(x) z = Neg(x)", X, outputs="y, z"))
    binding, options = api.CreateIoBinding(session), api.CreateRunOptions()
    api.BindInput(binding, "x", api.value(x))
    api.BindOutput(binding, "z", api.value(z))
    api.BindOutputToDevice(binding, "y", api.host)
    api.RunWithBinding(session, options, binding)
    values, count = api.GetBoundOutputValues(binding, api.allocator)
    for _ in range(2):
        x *= 3
        api.RunWithBinding(session, options, binding)
        assert_same([z, *map(api.read, (ctypes.c_void_p * count).from_address(values))], [-x, -x, abs(x)])
    names, _, count = api.GetBoundOutputNames(binding, api.allocator)
    assert ctypes.string_at(names, count) == b"zy"
    api.ClearBoundInputs(binding)
    assert "x" in refusal(api.RunWithBinding, session, options, binding)[1]


@pytest.mark.parametrize("name", ["Cuda", "WebGPU_Buf"])
def test_any_memory_may_be_named_but_a_gpus_cannot_be_used_on_the_cpu(api, tmp_path, name):
    info, binding = (
        api.CreateMemoryInfo(name, 0, 0, 0),
        api.CreateIoBinding(api.session(build(tmp_path, "y = Neg(x)", X))),
    )
    assert (text_at(api.MemoryInfoGetName(info)), api.MemoryInfoGetDeviceType(info)) == (name, 1)
    assert name in refusal(api.BindOutputToDevice, binding, "y", info)[1]
    assert refusal(api.CreateTensorWithDataAsOrtValue, info, 64, 4, None, 0, 1)[0] == NOT_IMPLEMENTED


def test_terminate_stops_a_run_and_later_ones_until_it_is_unset(api, tmp_path):
    short = {"n": np.array(2), "x": noise(64)}
    session, options = api.session(build(tmp_path, LOOP, short)), api.CreateRunOptions()
    with ThreadPoolExecutor() as threads:
        endless = threads.submit(refusal, api.run, session, short | {"n": np.array(1 << 60)}, options=options)
        time.sleep(0.2)
        api.RunOptionsSetTerminate(options)
        code, message = endless.result(60)
    assert code == FAIL and "cancel" in message
    assert refusal(api.run, session, short, options=options)[0] == FAIL
    api.RunOptionsUnsetTerminate(options)
    assert_array_equal(api.run(session, short, options=options)[0], short["x"])


def test_run_async_calls_back_with_results_or_a_status(api, tmp_path):
    session, called, found = api.session(build(tmp_path, "y = Neg(x)", X)), threading.Semaphore(0), []

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p), ctypes.c_size_t, ctypes.c_void_p)
    def callback(user_data, outputs, count, status):
        found.append((user_data, [api.read(output) for output in outputs[:count]], api.GetErrorCode(status)))
        called.release()

    for name in ["x", "unknown"]:
        arguments = texts([name]), pointers([api.value(X["x"])]), 1, texts(["y"]), 1, pointers([None])
        api.RunAsync(session, None, *arguments, callback, 77)
        assert called.acquire(timeout=60)
    assert_array_equal(found[0][1], [-X["x"]])
    assert (found[0][0], found[0][2], found[1]) == (77, 0, (77, [], INVALID_ARGUMENT))


def test_many_asynchronous_runs_share_a_few_threads(api, tmp_path):
    session, go, called, threads = (
        api.session(build(tmp_path, "y = Neg(x)", X)),
        threading.Event(),
        threading.Semaphore(0),
        set(),
    )

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)
    def callback(*_):
        go.wait()
        threads.add(threading.get_native_id())
        called.release()

    slots = [pointers([None]) for _ in range(50)]
    for slot in slots:
        api.RunAsync(session, None, texts(["x"]), pointers([api.value(X["x"])]), 1, texts(["y"]), 1, slot, callback, 0)
    go.set()
    assert all(called.acquire(timeout=60) for _ in slots) and len(threads) <= 4
    assert_same([api.read(slot[0]) for slot in slots], [-X["x"]] * 50)


def test_threads_share_a_session_and_its_limit_whatever_results_they_keep(api, tmp_path):
    inputs = {"x": noise(1 << 18)}
    session = api.session(build(tmp_path, "y = Add(x, x)", inputs), memory_limit="2.5MiB")

    def run(scale):
        x = inputs["x"] * scale
        return api.run_values(session, {"x": api.value(x)}, {"y": None})[0]

    with ThreadPoolExecutor(6) as threads:
        for scale, value in enumerate(list(threads.map(run, range(48)))):
            assert_array_equal(api.read(value), 2 * scale * inputs["x"])
    statistics = api.statistics(session)
    assert 1 << 20 <= statistics["MaxInUse"] <= statistics["Limit"] == 5 << 19
    code, message = refusal(api.run, session, {"x": noise(1 << 21)})
    assert code == FAIL and "limit" in message


@pytest.mark.parametrize(
    ("own", "cause"),
    [
        ({"memory_limit": "lots"}, "lots"),
        ({"precision": "f7"}, "f7"),
        ({"memory-limit": "1GiB"}, "tenstow.memory_limit"),
        ({"device": "abacus"}, "abacus"),
        ({"device": "opencl:99"}, "opencl:99"),
    ],
)
def test_a_wrong_config_entry_is_named(api, tmp_path, own, cause):
    assert cause in refusal(api.session, build(tmp_path, "y = Neg(x)", X), **own)[1]


def test_the_device_takes_a_precision_and_a_cache_folder(api, tmp_path):
    path, want = build(tmp_path, "y = MatMul(x, w)", X, {"w": noise(4, 64)}), X["x"] @ noise(4, 64)
    got = api.run(api.session(path, device="opencl", precision="f16", cache_folder=tmp_path / "cache"), X)[0]
    assert 1e-5 < np.abs(got - want).max() < 2e-2
    assert any((tmp_path / "cache").rglob("*"))


def test_a_provider_that_tenstow_lacks_is_refused_and_the_session_still_loads(api, tmp_path):
    options = api.options()
    code, message = refusal(api.SessionOptionsAppendExecutionProvider, options, "XNNPACK", None, None, 0)
    assert code == NOT_IMPLEMENTED and "XNNPACK" in message
    assert_array_equal(api.run(api.session(build(tmp_path, "y = Neg(x)", X), options), X)[0], -X["x"])


@pytest.mark.parametrize("shape", [[1 << 62, 4], [1 << 60], [-1], [1 << 45]])
@pytest.mark.parametrize("code", [1, 8])
def test_a_tensor_that_cannot_exist_gets_a_status(api, shape, code):
    assert refusal(api.CreateTensorAsOrtValue, api.allocator, sizes(shape), len(shape), code)[0] in (1, 2)
