"""Runs that ask for only some of a model's outputs."""

import itertools

import numpy as np
import pytest
import tenstow
from graphs import build, ints, noise

BODY = """
    a = Relu(x) cheap = Neg(a) shared = Sqrt(a) later = Exp(shared)
    t = Transpose(x) s = MatMul(x, t) p = Softmax<axis=0>(s) q = Softmax(p) dear = ReduceMax(q)
    found = NonZero(a) picked = Gather(x, where)
    state, rows = Loop(three, "", x) <body = step (int64 i, bool go, float[?,?] old) => (bool on, float[?,?] new,
        float[?,?] row) { on = Identity(go) new = Add(old, a) row = Mul(new, new) }>"""
NAMES = ["cheap", "shared", "later", "dear", "found", "picked", "state", "rows"]


@pytest.fixture
def model(tmp_path):
    inputs = {"x": noise(5, 4), "where": ints(1)}
    return build(tmp_path, BODY, inputs, {"three": np.int64(3)}, outputs=", ".join(NAMES))


def test_any_two_outputs_are_what_a_whole_run_gives(model):
    session, inputs = tenstow.InferenceSession(model), {"x": noise(5, 4), "where": ints(1)}
    whole = dict(zip(NAMES, session.run(None, inputs), strict=True))
    for names in itertools.combinations_with_replacement(NAMES, 2):
        for name, got in zip(names, session.run(names, inputs), strict=True):
            np.testing.assert_array_equal(got, whole[name], strict=True)


def test_an_output_that_is_left_out_takes_no_memory_and_raises_nothing(model):
    session, inputs = tenstow.InferenceSession(model, memory_limit="2MiB"), {"x": noise(2000, 4), "where": ints(9999)}
    assert len(session.run([name for name in NAMES if name not in ("dear", "picked")], inputs)) == 6
    with pytest.raises(tenstow.OutOfMemory):
        session.run(["dear"], inputs)
    with pytest.raises(tenstow.InvalidInput, match="index 9999"):
        session.run(["picked"], inputs)
