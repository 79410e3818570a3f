"""Tiny random decoders from PyTorch's two exporters, which `decoders/export_pytorch.py` makes."""

import re
from pathlib import Path

import numpy as np
import pytest
import tenstow
from conftest import command, open_oracle

MODELS = sorted((Path(__file__).parent / "decoders").glob("*-*-*-*/model.onnx"))
each_model = pytest.mark.parametrize("path", MODELS, ids=lambda path: path.parent.name)


def inputs_for(oracle, batch, past, new, padding):
    """The first sequence is padded on the left."""
    numbers, mask = np.random.default_rng(past + new), np.ones((batch, past + new), np.int64)
    mask[0, :padding] = 0
    inputs = {"input_ids": numbers.integers(0, 64, (batch, new)), "attention_mask": mask}
    inputs["position_ids"] = np.maximum(mask.cumsum(1) - 1, 0)[:, past:]
    for cache in oracle.get_inputs()[3:]:
        rows = numbers.standard_normal((batch, cache.shape[1], past, cache.shape[3]))
        inputs[cache.name] = rows.astype("f2" if "16" in cache.type else "f4")
    return inputs


@each_model
def test_prompts_and_tokens_of_padded_batches(path):
    oracle, session = open_oracle(path, optimised=True), tenstow.InferenceSession(path)
    for sizes in [(1, 0, 1, 0), (1, 0, 9, 0), (3, 0, 9, 4), (2, 20, 1, 5), (2, 7, 5, 9), (2, 3, 140, 101)]:
        inputs = inputs_for(oracle, *sizes)
        for got, want in zip(session.run(None, inputs), oracle.run(None, inputs), strict=True):
            tolerance = 1e-2 if want.dtype == np.float16 else 2e-5
            np.testing.assert_allclose(got, want, 0, tolerance * np.abs(want).max(), err_msg=str(sizes), strict=True)


@each_model
def test_memory_grows_with_the_length_and_not_its_square(path):
    oracle = open_oracle(path, optimised=True)
    shapes = [{name: x.shape for name, x in inputs_for(oracle, 1, 0, new, 0).items()} for new in (8192, 32768)]
    short, long = (tenstow.plan(path, each).minimum_limit_bytes for each in shapes)
    assert long < 4.5 * short


@each_model
def test_attention_reads_the_caches_where_they_lie(path):
    listing = command("inspect", path, "--bytecode").stdout
    launches = re.findall(r"((?:^t\d+ = alloc_tensor .*\n|^s\d+ = .*\n)+)launch attention", listing, re.MULTILINE)
    read = {storage for operands in launches for storage in re.findall(r"t[12] = alloc_tensor (s\d+)", operands)}
    returned = re.findall(r"s\d+", listing[listing.rindex("\nret ") :])
    assert len(returned) == 5 and set(returned[1:]) <= read
