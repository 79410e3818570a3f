"""Models whose ranks or weights depend on the call, which get a variant for each kind of call."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import tenstow as runtime
from conftest import OPENCL, ROOT, open_oracle
from graphs import build, floats, ints, noise
from onnxruntime.quantization import quantize_dynamic

KIB = 1 << 10
LAYERS = "a = MatMul(x, w) b = Relu(a) c = MatMul(b, v) y = Squeeze(c)"
WEIGHTS = {"w": noise(512, 1024) / 16, "v": noise(1024, 1) / 16}


def edit(path, *, unranked=(), defaults=()):
    """Takes the declared rank from some inputs, and lists some initializers as inputs."""
    model = onnx.load(path)
    for tensor in model.graph.initializer:
        if tensor.name in defaults:
            model.graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    for info in model.graph.input:
        if info.name in unranked:
            info.type.tensor_type.ClearField("shape")
    onnx.save(model, path)
    return path


def agree(session, path, calls, tolerance=1e-4):
    oracle = open_oracle(path, optimised=True)
    for inputs in calls:
        for got, want in zip(session.run(None, inputs), oracle.run(None, inputs), strict=True):
            np.testing.assert_allclose(got, want, atol=tolerance, strict=True)


def batches(*sizes):
    return [{"x": noise(size, 512)} for size in sizes]


@pytest.fixture
def layers(tmp_path):
    return build(tmp_path, LAYERS, batches(2)[0], WEIGHTS)


@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_a_squeeze_follows_each_call(layers, device):
    agree(runtime.InferenceSession(layers, device=device), layers, batches(3, 1, 2, 1, 0, 1))


def test_every_pattern_of_ones_is_squeezed_even_in_a_computed_size(tmp_path):
    body = "a = Slice(x, one, end, one) b = Squeeze(a) shape = Shape(b) y = Transpose(b)"
    path = build(tmp_path, body, {"x": noise(2, 2, 2)}, {"one": ints(1), "end": ints(99)}, outputs="y, shape")
    calls = [{"x": noise(a, b, c)} for a in (1, 3) for b in (1, 2, 4) for c in (5, 1)]
    agree(runtime.InferenceSession(path), path, calls * 2)


def test_a_model_that_needs_a_batch_of_one_loads(tmp_path):
    path = build(tmp_path, "a = Squeeze(x) y = Gemm(a, w)", {"x": noise(1, 4, 3)}, {"w": noise(3, 2)})
    session = runtime.InferenceSession(path)
    assert [(output.name, output.type) for output in session.get_outputs()] == [("y", "tensor(float)")]
    agree(session, path, [{"x": noise(1, 4, 3)}, {"x": noise(6, 1, 3)}])
    with pytest.raises(runtime.InvalidInput, match=r"cannot run on 'x' \[2, 4, 3\].*Gemm"):
        session.run(None, {"x": noise(2, 4, 3)})
    agree(session, path, [{"x": noise(1, 7, 3)}])
    runtime.compile(path, tmp_path / "model.stow")
    agree(runtime.InferenceSession(tmp_path / "model.stow"), path, [{"x": noise(1, 5, 3)}])


def test_a_model_that_no_variant_mends_is_refused_as_it_loads(tmp_path):
    path = build(tmp_path, "a = Squeeze(x) y = Add(a, missing)", {"x": noise(2, 2)})
    for unranked in ((), ["x"]):
        with pytest.raises(runtime.InvalidModel, match="nothing in the graph makes 'missing'"):
            runtime.InferenceSession(edit(path, unranked=unranked))


def test_an_input_with_no_rank_takes_any(tmp_path):
    path = edit(build(tmp_path, "a = MatMul(x, w) y = Softmax(a)", batches(1)[0], WEIGHTS), unranked=["x"])
    session = runtime.InferenceSession(path)
    assert [(tensor.name, tensor.shape) for tensor in session.get_inputs()] == [("x", [])]
    agree(session, path, [{"x": noise(*shape, 512)} for shape in [(), (3,), (2, 1, 3), (4,), (1,) * 6]])
    assert session.device.memory().reserved_bytes < 2560 * KIB
    with pytest.raises(runtime.InvalidInput, match=r"input 'x' .* is missing"):
        session.run(None, {})


def test_inputs_with_no_rank_may_need_different_ones(tmp_path):
    inputs = {"x": noise(1, 2, 5, 5), "w": noise(3, 2, 2, 2), "b": noise(3)}
    path = build(tmp_path, "y = Conv(x, w, b)", inputs, outputs="float[1,3,?,?] y", fixed=True)
    session = runtime.InferenceSession(edit(path, unranked=["x", "b"]))
    assert session.get_outputs()[0].shape == [1, 3, None, None]
    agree(session, path, [inputs])


def test_initializers_are_overridden_one_call_at_a_time(tmp_path):
    weights = WEIGHTS | {"gain": np.float32(2), "shape": ints(-1, 1024)}
    body = "scaled = Mul(w, gain) a = MatMul(x, scaled) y = Reshape(a, shape)"
    path = edit(build(tmp_path, body, batches(1)[0], weights), defaults=["w", "gain", "shape"])
    session, x = runtime.InferenceSession(path), batches(2)[0]
    assert [tensor.name for tensor in session.get_inputs()] == ["x"]
    described = [(tensor.name, tensor.type, tensor.shape) for tensor in session.get_overridable_initializers()]
    assert described == [
        ("w", "tensor(float)", [512, 1024]),
        ("gain", "tensor(float)", []),
        ("shape", "tensor(int64)", [2]),
    ]
    overrides = [{}, {"gain": np.array(3, np.float32)}, {}, {"shape": ints(64, 32)}, {"w": -WEIGHTS["w"]}, {}]
    agree(session, path, [x | override for override in overrides])
    with pytest.raises(runtime.InvalidInput, match=r"'shape' must have shape \[2\]"):
        session.run(None, x | {"shape": ints(1, 2, -1)})


def test_initializers_of_the_third_ir_version_stay_weights(tmp_path):
    path = build(tmp_path, "y = Mul(x, gain)", {"x": noise(2)}, {"gain": floats(2)}, opset=8)
    model = onnx.load(edit(path, defaults=["gain"]))
    model.ir_version = 3
    session = runtime.InferenceSession(model.SerializeToString())
    assert session.get_overridable_initializers() == []
    with pytest.raises(runtime.InvalidInput, match="'gain' is a weight of the model"):
        session.run(None, {"x": noise(2), "gain": floats(3)})


def as_bytes(path):
    return path.read_bytes(), {}


def with_external_data(path):
    onnx.save(onnx.load(path), path, save_as_external_data=True)
    return path, {}


def as_listed_numbers(path):
    model = onnx.load(path)
    for tensor in model.graph.initializer:
        tensor.CopyFrom(onnx.helper.make_tensor(tensor.name, 1, tensor.dims, onnx.numpy_helper.to_array(tensor)))
    return model.SerializeToString(), {}


def quantized(path):
    quantize_dynamic(path, path)
    return path, {}


def rounded(path):
    return path, {"device": runtime.Device(precision="bf16")}


def computed(path):
    body = "w = Add(halves, halves) " + LAYERS
    return build(path.parent, body, batches(2)[0], {"halves": WEIGHTS["w"] / 2, "v": WEIGHTS["v"]}), {}


def compiled(path):
    runtime.compile(path, path.with_suffix(".stow"), variants=batches(1))
    assert path.with_suffix(".stow").stat().st_size < 2176 * KIB
    return path.with_suffix(".stow"), {}


def compiled_elsewhere(path):
    runtime.compile(path, path.with_suffix(".stow"), device="opencl", variants=batches(1))
    return path.with_suffix(".stow"), {}


FORMS = [as_bytes, with_external_data, as_listed_numbers, quantized, rounded, computed, compiled, compiled_elsewhere]


@pytest.mark.parametrize("form", FORMS, ids=lambda form: form.__name__)
def test_variants_share_their_weights(layers, form):
    source, options = form(layers)
    session = runtime.InferenceSession(source, **options)
    many, one = (session.plan(inputs).devices[0].weight_bytes for inputs in batches(2, 1))
    assert many > 512 * KIB and one < many + 8 * KIB
    agree(session, layers, batches(2, 1), 0.05)
    assert session.device.memory().reserved_bytes < many + 256 * KIB


def test_a_weight_that_differs_between_variants_is_not_shared(tmp_path):
    body = """a = Squeeze(x) shape = Shape(a) rank = Size(shape) factor = Cast<to=1>(rank)
              big = Mul(w, factor) small = Mul(v, factor) b = MatMul(a, big) y = MatMul(b, small)"""
    path = build(tmp_path, body, batches(2)[0], WEIGHTS)
    agree(runtime.InferenceSession(path), path, batches(2, 1, 2, 1), 1e-3)


@pytest.mark.parametrize("limit", [[], ["--memory-limit", "8MiB"], ["--memory-limit", "3MiB"]])
def test_the_plan_of_a_variant_is_exact(tenstow, limit):
    body = "a = MatMul(x, w) b = Squeeze(a) shape = Shape(b) rank = Size(shape) f = Cast<to=1>(rank) u = Mul(v, f)"
    path = build(tenstow.folder, body + " y = MatMul(b, u)", batches(2)[0], WEIGHTS | {"v": noise(1024, 300)})
    inputs = batches(1)[0]
    plan = tenstow.report("plan", path, "--inputs", tenstow.save(inputs), *limit)
    report, outputs = tenstow.run(path, inputs, *limit)
    assert plan["exact"] and plan["devices"][0]["peak_bytes"] == report["devices"][0]["peak_bytes"]
    np.testing.assert_allclose(outputs["y"], inputs["x"][0] @ WEIGHTS["w"] @ noise(1024, 300), atol=1e-2)


def test_a_reservation_serves_every_variant(layers):
    least = runtime.plan(layers, {"x": (64, 512)}).devices[0].minimum_limit_bytes
    session = runtime.InferenceSession(layers, memory_limit=least + 64 * KIB)
    session.reserve({"x": (64, 512)})
    agree(session, layers, batches(1, 64, 1, 64))


@pytest.mark.parametrize("limit", [None, "5MiB"])
def test_threads_compile_and_run_variants_at_once(tmp_path, limit):
    body = "a = MatMul(x, w) shape = Shape(a) rank = Size(shape) f = Cast<to=1>(rank) u = Mul(v, f) y = MatMul(a, u)"
    path = edit(build(tmp_path, body, batches(2)[0], WEIGHTS), unranked=["x"])
    session = runtime.InferenceSession(path, memory_limit=limit)
    calls = [{"x": noise(*(2,) * rank, 512)} for rank in range(5)] * 3
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda start: agree(session, path, calls[start:], 1e-3), range(4)))


def test_a_removed_file_still_gives_variants_but_a_rewritten_one_is_refused(layers):
    contents = layers.read_bytes()
    rewritten, removed = (runtime.InferenceSession(layers) for _ in range(2))
    kept = layers.rename(layers.with_name("kept.onnx"))
    agree(removed, kept, batches(1))
    kept.write_bytes(contents[:-8] + bytes(8))
    with pytest.raises(runtime.FileError, match="has been rewritten since the model was loaded"):
        rewritten.run(None, batches(1)[0])
    assert rewritten.run(None, batches(2)[0])[0].shape == (2,)


def test_a_compiled_file_names_the_variants_that_it_lacks(tenstow):
    weights, compiled = {"gain": floats(2)}, tenstow.folder / "model.stow"
    path = build(tenstow.folder, "a = Mul(x, gain) y = Squeeze(a)", {"x": noise(2)}, weights)
    edit(path, unranked=["x"], defaults=["gain"])
    assert "only for given shapes, since input 'x' declares no rank" in tenstow.refusal("compile", path, "-o", compiled)
    tenstow.report("compile", path, "-o", compiled, "--shape", "x=2x3", "--shape", "x=4", "gain=1")
    held = [{"x": noise(5, 6)}, {"x": noise(3), "gain": floats(5)}]
    agree(runtime.InferenceSession(compiled), path, held)
    for inputs, reason in [
        ({"x": noise(2, 2, 2)}, "no variant of the model for 'x' of rank 3; the nearest is for 'x' of rank 2"),
        ({"x": noise(2, 2), "gain": floats(5)}, "no variant of the model for 'gain' given"),
        ({"x": noise(1, 2)}, "no variant of the model was compiled for an axis of size 1"),
    ]:
        assert reason in tenstow.refusal("run", compiled, "--inputs", tenstow.save(inputs))
    for file in (path, compiled):
        report = tenstow.report("inspect", file)
        assert report["inputs"] == [{"name": "x", "dtype": "float32", "shape": None}]
        assert report["overridable_initializers"] == [{"name": "gain", "dtype": "float32", "shape": [1]}]
        assert tenstow.run(file, held[1], *OPENCL[0][0])[1]["y"] == pytest.approx(5 * held[1]["x"])


def test_a_released_file_keeps_its_variants():
    session, x = runtime.InferenceSession(ROOT / "tests/stow/v2/variants.stow"), floats(1, 2)
    assert session.run(None, {"x": x[None]})[0] == 22
    assert session.run(None, {"x": np.stack([x, -x])})[0].tolist() == [22, -22]
    assert session.run(None, {"x": x, "gain": np.array(3, np.float32)})[0] == 33
