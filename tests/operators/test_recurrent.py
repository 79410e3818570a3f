"""RNN, GRU and LSTM in one launch: each way of sharing out the work, and each form of their operands."""

import numpy as np
import onnx
import onnx.reference
import pytest
from conftest import CPUS, OPENCL
from graphs import build, noise

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
CELLS = [("RNN", ""), ("GRU", ""), ("GRU", "linear_before_reset=1,"), ("LSTM", "")]
EVERYWHERE = CPUS + OPENCL


def layer(operator, settings, direction, steps, batch, hidden, dtype=np.float32, depth=5):
    """The node, inputs, weights and outputs of a layer with every optional input."""
    count, width = 1 + (direction == "bidirectional"), GATES[operator] * hidden
    weights = {"w": noise(count, width, depth) / depth**0.7, "r": noise(count, width, hidden) / hidden**0.5}
    weights["b"] = noise(count, 2 * width) / 2
    inputs = {"x": noise(steps, batch, depth), "h": noise(count, batch, hidden)}
    outputs, more = "y, last", ""
    if operator == "LSTM":
        inputs["c"], weights["p"] = -inputs["h"], noise(count, 3 * hidden) / 3
        outputs, more = "y, last, cell", ", c, p"
    inputs, weights = ({name: value.astype(dtype) for name, value in each.items()} for each in (inputs, weights))
    inputs["lengths"] = (steps - np.arange(batch) * 3 % max(steps, 1)).astype(np.int32)
    attributes = f'{settings} hidden_size={hidden}, direction="{direction}"'
    return f"{outputs} = {operator}<{attributes}>(x, w, r, b, lengths, h{more})", inputs, weights, outputs


def launches(tenstow, model, *flags):
    return tenstow.report("inspect", model, "--bytecode", *flags)["bytecode"].count("launch recurrent")


@pytest.mark.parametrize(("operator", "settings"), CELLS)
@pytest.mark.parametrize(
    ("direction", "steps", "batch", "hidden"),
    [
        ("bidirectional", 3, 1, 1),
        ("reverse", 40, 5, 33),  # The threads share out the sequences.
        ("forward", 4, 1, 270),  # They share out the hidden units.
        ("forward", 3, 3, 200),
        ("reverse", 3, 2, 45),
        ("bidirectional", 4, 101, 20),  # There are more blocks of sequences than threads.
    ],
)
def test_work_is_shared_out(tenstow, tmp_path, operator, settings, direction, steps, batch, hidden):
    body, inputs, weights, outputs = layer(operator, settings, direction, steps, batch, hidden)
    model = build(tmp_path, body, inputs, weights, outputs=outputs)
    assert tenstow.check(model, inputs, targets=[(["--threads", 8], ""), *EVERYWHERE])["exact"]
    assert launches(tenstow, model) == 1


@pytest.mark.parametrize("batch", [1, 2])
def test_weights_that_outgrow_the_cache(check, batch):
    body, inputs, weights, outputs = layer("RNN", "", "bidirectional", 3, batch, 900)
    check(body, inputs, weights, outputs=outputs)


def test_very_large_weights_make_a_loop(tenstow, tmp_path):
    """There they can be streamed in slices."""
    body, inputs, weights, outputs = layer("LSTM", "", "bidirectional", 3, 2, 520)
    model = build(tmp_path, body, inputs, weights, outputs=outputs)
    tenstow.check(model, inputs, targets=CPUS[:1])
    assert launches(tenstow, model) == 0


@pytest.mark.parametrize(("operator", "settings"), CELLS)
def test_weights_may_be_inputs(tenstow, tmp_path, operator, settings):
    body, inputs, weights, outputs = layer(operator, settings, "bidirectional", 3, 2, 70)
    inputs |= weights
    tenstow.check(build(tmp_path, body, inputs, outputs=outputs), inputs, targets=EVERYWHERE)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ('"HardSigmoid", "Relu", "Sigmoid", "HardSigmoid", "Relu", "Sigmoid"', 1),
        ('"HardSigmoid", "Tanh", "Tanh", "HardSigmoid", "Relu", "Tanh"', 0),
        ('"HardSigmoid", "Softsign", "Tanh", "HardSigmoid", "Softsign", "Tanh"', 0),
    ],
)
def test_only_rare_activations_make_a_loop(tenstow, tmp_path, names, expected):
    settings = f"activations=[{names}], activation_alpha=[0.3, 0.3], activation_beta=[0.4, 0.4], clip=1.5,"
    body, inputs, weights, outputs = layer("LSTM", settings, "bidirectional", 4, 3, 9)
    model = build(tmp_path, body, inputs, weights, outputs=outputs)
    tenstow.check(model, inputs, targets=EVERYWHERE)
    assert launches(tenstow, model) == expected


@pytest.mark.parametrize("reset", [0, 1])
def test_a_gru_in_a_loop(check, reset):
    settings = f'activations=["Sigmoid", "Softsign"], linear_before_reset={reset},'
    body, inputs, weights, outputs = layer("GRU", settings, "reverse", 4, 3, 9)
    check(body, inputs, weights, outputs=outputs)


@pytest.mark.parametrize("hidden", [6, 70, 130])
@pytest.mark.parametrize("are_inputs", [False, True])
def test_half_floats(tenstow, tmp_path, hidden, are_inputs):
    body, inputs, weights, outputs = layer("LSTM", "", "bidirectional", 4, 2, hidden, np.float16)
    inputs, weights = (inputs | weights, {}) if are_inputs else (inputs, weights)
    tenstow.check(build(tmp_path, body, inputs, weights, outputs=outputs), inputs, 2e-3, EVERYWHERE)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("operator", GATES)
def test_the_batch_may_come_first(tenstow, tmp_path, operator, dtype):
    """ONNX Runtime has neither this layout nor `float64`, so the oracle is ONNX's reference."""
    width, inputs = GATES[operator] * 6, {"x": noise(3, 4, 5, dtype=dtype)}
    weights = {"w": noise(1, width, 5, dtype=dtype), "r": noise(1, width, 6, dtype=dtype) / 3}
    model = build(
        tmp_path, f"y, last = {operator}<hidden_size=6, layout=1>(x, w, r)", inputs, weights, outputs="y, last"
    )
    outputs = tenstow.run(model, inputs)[1].values()
    for got, want in zip(outputs, onnx.reference.ReferenceEvaluator(str(model)).run(None, inputs), strict=True):
        np.testing.assert_allclose(got, want, atol=200 * np.finfo(dtype).eps, strict=True)


def test_stacked_layers_copy_nothing_between_them(tenstow, tmp_path):
    """As PyTorch writes a bidirectional GRU with the batch first."""
    node = 'GRU<hidden_size=8, direction="bidirectional", linear_before_reset=1>'
    joined = "{0}t = Transpose<perm=[0, 2, 1, 3]>({0}) {0}j = Reshape({0}t, shape)"
    body = f"""t = Transpose<perm=[1, 0, 2]>(x) a = {node}(t, w, r) {joined.format("a")}
        b = {node}(aj, w, r) {joined.format("b")} y = Transpose<perm=[1, 0, 2]>(bj)"""
    inputs, weights = {"x": noise(3, 5, 16)}, {"w": noise(2, 24, 16) / 4, "r": noise(2, 24, 8) / 3}
    model = build(tmp_path, body, inputs, weights | {"shape": np.array([0, 0, 16])})
    tenstow.check(model, inputs)
    profile = tenstow.report("bench", model, "--inputs", tenstow.save(inputs), "--runs", 1, "--profile")["profile"]
    assert [launch["operation"] for launch in profile] == ["matmul", "recurrent"] * 2


@pytest.mark.parametrize(("flags", "isa"), CPUS[:1] + OPENCL)
@pytest.mark.parametrize("steps", [0, 3])
def test_sequences_without_steps_keep_their_state(tenstow, tmp_path, flags, isa, steps):
    body, inputs, weights, outputs = layer("LSTM", "", "bidirectional", steps, 2, 4)
    inputs["lengths"] = np.array([0, -1], np.int32)
    got = tenstow.run(build(tmp_path, body, inputs, weights, outputs=outputs), inputs, *flags, isa=isa)[1]
    for name, want in {"y": np.zeros((steps, 2, 2, 4), np.float32), "last": inputs["h"], "cell": inputs["c"]}.items():
        np.testing.assert_array_equal(got[name], want, strict=True)


@pytest.mark.parametrize("targets", [(CPUS[0], OPENCL[0]), (OPENCL[0], CPUS[0]), (CPUS[0], CPUS[-1])], ids=str)
def test_a_compiled_layer_runs_on_another_device(tenstow, tmp_path, targets):
    (first, first_isa), (second, second_isa) = targets
    body, inputs, weights, outputs = layer("LSTM", "", "bidirectional", 3, 2, 70)
    model = build(tmp_path, body, inputs, weights, outputs=outputs)
    tenstow.report("compile", model, "-o", tmp_path / "a.stow", *first, isa=first_isa)
    got, want = (tenstow.run(file, inputs, *second, isa=second_isa)[1] for file in (tmp_path / "a.stow", model))
    for name in want:
        np.testing.assert_allclose(got[name], want[name], atol=1e-5)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("hidden", [8, 80])
def test_dynamic_quantize_lstm(tenstow, tmp_path, hidden, per_channel):
    """ONNX Runtime also rounds the activations to 8 bits, and Tenstow does not."""
    body, inputs, weights, outputs = layer("LSTM", "", "bidirectional", 4, 3, hidden, depth=hidden)
    quantized = dict(weights)
    for name in "wr":
        scale = abs(weights[name]).max(axis=2 if per_channel else (1, 2)) / 63
        codes = np.round(weights[name] / scale.reshape(2, -1, 1))
        weights[name] = codes * scale.reshape(2, -1, 1)
        quantized[name] = codes.transpose(0, 2, 1).astype(np.int8)
        quantized |= {f"{name}s": scale, f"{name}z": np.zeros(scale.shape, np.int8)}
    exact = tenstow.run(build(tmp_path, body, inputs, weights, outputs=outputs), inputs)[1]
    body = body.replace("LSTM", "com.microsoft.DynamicQuantizeLSTM").replace("p)", "p, ws, wz, rs, rz)")
    model = build(tmp_path, body, inputs, quantized, outputs=outputs)
    tenstow.check(model, inputs, 0.02)
    assert "launch map" not in tenstow.report("inspect", model, "--bytecode")["bytecode"]
    for name, got in tenstow.run(model, inputs)[1].items():
        np.testing.assert_allclose(got, exact[name], atol=2e-5)


def test_operands_of_another_type_are_refused(tenstow, tmp_path):
    inputs, weights = {"x": noise(2, 1, 3)}, {"w": noise(1, 2, 3), "r": np.ones((1, 2, 2), np.int32)}
    model = build(tmp_path, "y = RNN<hidden_size=2>(x, w, r)", inputs, weights)
    assert "X is float32, but R is int32" in tenstow.refusal("inspect", model)
