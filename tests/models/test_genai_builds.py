"""Tiny random decoders from ONNX Runtime GenAI's model builder, which `decoders/build_genai.py` makes."""

import json
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import pytest
import tenstow
from conftest import open_oracle

BUILDS = sorted(config.parent for config in (Path(__file__).parent / "decoders").glob("*/genai_config.json"))
TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
# A prompt, single tokens across the position at which Phi-3 changes its rotary table, and a few tokens at once.
LENGTHS = [0, 62, 63, 64, 65, 69]


def with_float_activations(model):
    for node in model.graph.node:
        for attribute in node.attribute:
            if attribute.name == "accuracy_level":
                attribute.i = 0
    return model


@pytest.mark.parametrize("activations", ["int8", "float"])
@pytest.mark.parametrize("folder", BUILDS, ids=lambda folder: folder.name)
def test_a_prompt_and_the_tokens_after_it(folder, activations):
    model = onnx.load(folder / "model.onnx")
    model = (with_float_activations(model) if activations == "float" else model).SerializeToString()
    oracle, session = open_oracle(model, optimised=True), tenstow.InferenceSession(model)
    config = json.loads((folder / "genai_config.json").read_text())["model"]
    empty = (1, config["decoder"]["num_key_value_heads"], 0, config["decoder"]["head_size"])
    types = {value.name: value.type for value in oracle.get_inputs()}
    past = {name: np.zeros(empty, TYPES[kind]) for name, kind in types.items() if name.startswith("past")}
    outputs = ["logits", *(name.replace("past_key_values", "present") for name in past)]
    ids = np.random.default_rng(0).integers(0, config["vocab_size"], (1, LENGTHS[-1]))
    for start, end in pairwise(LENGTHS):
        inputs = {"input_ids": ids[:, start:end], "attention_mask": np.ones((1, end), np.int64), **past}
        if "position_ids" in types:
            inputs["position_ids"] = np.arange(start, end)[None]
        expected = oracle.run(outputs, inputs)
        for name, got, want in zip(outputs, session.run(outputs, inputs), expected, strict=True):
            # Each runtime rounds activations to 8 bits in its own way.
            tolerance = 0.08 if activations == "int8" else 5e-3 if want.dtype == np.float16 else 2e-5
            np.testing.assert_allclose(got, want, 0, tolerance * np.abs(want).max(), err_msg=name, strict=True)
        past = dict(zip(past, expected[1:], strict=True))
