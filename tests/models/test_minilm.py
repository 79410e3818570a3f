"""A real model, as its publisher ships it."""

import numpy as np
import pytest
from conftest import OPENCL
from huggingface_hub import hf_hub_download


@pytest.fixture(scope="module")
def minilm():
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def sentences(lengths):
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    ids = np.random.default_rng(0).integers(1000, 30000, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


@pytest.mark.parametrize("lengths", [[1], [128], [37, 5, 20]])
def test_matches_onnx_runtime(tenstow, minilm, lengths):
    report = tenstow.check(minilm, sentences(lengths))
    assert report["devices"][0]["launches"] <= 60


def test_runs_on_opencl_alone_and_split_over_two_devices(tenstow, minilm):
    inputs = sentences([9, 4])
    gpu, cpu = tenstow.check(minilm, inputs, targets=OPENCL)["devices"]
    report = 16  # in which a gather would name a bad index
    assert (gpu["uploaded_bytes"], gpu["downloaded_bytes"]) == (3 * 18 * 8 + report, 18 * 384 * 4 + report)
    assert cpu["launches"] == 0
    first, second, cpu = tenstow.check(minilm, inputs, targets=[(["--device", "opencl:0,opencl:1"], "")])["devices"]
    assert 0.8 < first["peak_bytes"] / second["peak_bytes"] < 1.25 and cpu["launches"] == 0


def test_the_arena_is_at_its_floor(tenstow, minilm):
    shapes = [f"{name}=8x200" for name in sentences([1])]
    plan = tenstow.report("plan", minilm, "--shape", *shapes)["devices"][0]
    assert plan["arena_floor_bytes"] <= plan["arena_bytes"] <= 1.05 * plan["arena_floor_bytes"]


def test_mistakes_are_put_in_terms_of_the_inputs(tenstow, minilm):
    def refusal(inputs):
        return tenstow.refusal("run", minilm, "--inputs", tenstow.save(inputs))

    inputs = sentences([6])
    assert "'input_ids' [1, 6], 'attention_mask' [1, 4]" in refusal({**inputs, "attention_mask": np.ones((1, 4), int)})
    assert "size 600 and 512" in refusal(sentences([600]))
    inputs["input_ids"][0, 3] = 40000
    assert all(part in refusal(inputs) for part in ("input 'input_ids'", "index 40000", "0 to 30521"))
