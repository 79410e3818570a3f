"""Each `com.microsoft` attention operator against ONNX Runtime, over random attributes and optional inputs."""

import random

import numpy as np
import onnx
import pytest
import tenstow
from conftest import open_oracle
from graphs import build, ints, noise
from onnx import helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

CASES = 300


class Draw(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.numbers, self.dtype = np.random.default_rng(seed), self.one("f4", "f4", "f4", "f2")

    def one(self, *options):
        return self.choice(options)

    def perhaps(self, value, chance=0.5):
        return value if self.random() < chance else None

    def floats(self, *shape):
        return self.numbers.standard_normal(shape).astype(self.dtype)

    def ints(self, low, high, *shape, dtype="i4"):
        """Random integers from `low` to `high`, both included."""
        return self.numbers.integers(low, high, shape, dtype, endpoint=True)

    def bias(self, batch, heads, length, total, hidden=-np.inf):
        bias = self.floats(self.one(1, batch), self.one(1, heads), length, total)
        if self.random() < 0.2:
            bias[self.numbers.random(bias.shape) < 0.4] = hidden
        return self.perhaps(bias, 0.4)

    def padding(self, batch, length, total):
        """A mask in each of its forms. Some hide every key from a query."""
        ends = self.ints(0, total, batch)
        forms = [ends, np.concatenate([ends, self.ints(0, 2, batch)]), self.ints(0, 1, batch, total)]
        forms += [self.ints(-1, 2, batch, total), self.ints(0, 1, batch, length, total), self.ints(0, 1, batch, 1)]
        forms += [np.concatenate([ends, np.arange(batch + 1) * length, np.arange(batch + 1) * total], dtype="i4")]
        return self.perhaps(self.choice(forms), 0.7)

    def scoring(self):
        return {
            "unidirectional": self.one(0, 1),
            "scale": self.one(None, 0.3, -0.2),
            "mask_filter_value": self.one(None, None, -3.0, -1e30, -np.inf),
        }


def attention(draw):
    batch, length, heads, depth, past = draw.one(1, 2, 3), draw.one(1, 2, 5), draw.one(1, 3), 4, draw.one(0, 0, 3)
    sizes = [heads * depth, heads * depth, heads * draw.one(depth, depth, 2)]
    inputs = [draw.floats(batch, length, 6), draw.floats(6, sum(sizes)) / 2, draw.floats(sum(sizes))]
    inputs += [draw.padding(batch, length, past + length)]
    inputs += [draw.perhaps(draw.floats(2, batch, heads, past, depth), 1 if past else 0.2)]
    inputs += [draw.bias(batch, heads, length, past + length)]
    attributes = {"num_heads": heads, "qkv_hidden_sizes": draw.perhaps(sizes, 0.5 if len(set(sizes)) == 1 else 1)}
    has_present = inputs[4] is not None or draw.one(False, len(set(sizes)) == 1)
    return inputs, attributes | draw.scoring(), 1 + has_present


def multi_head_attention(draw):
    batch, length, heads, depth, past = draw.one(1, 2, 3), draw.one(1, 2, 5), draw.one(1, 3), 4, draw.one(0, 0, 3)
    new, width, in_heads = draw.one(length, length, 1, 4, 7), draw.one(depth, depth, 6), draw.random() < 0.2
    inputs = [draw.floats(batch, length, heads * depth)]
    for size in (depth, width):
        inputs.append(draw.floats(batch, heads, new, size) if in_heads else draw.floats(batch, new, heads * size))
    inputs += [draw.perhaps(draw.floats(heads * (2 * depth + width))), draw.padding(batch, length, past + new)]
    inputs += [draw.bias(batch, heads, length, past + new)]
    if past or draw.random() < 0.2:
        inputs += [draw.floats(batch, heads, past, size) for size in (depth, width)]
    return inputs, {"num_heads": heads} | draw.scoring(), 3 if len(inputs) > 6 else draw.one(1, 3)


def group_query_attention(draw):
    batch, length, shared, depth = draw.one(1, 1, 2, 3), draw.one(1, 1, 2, 5), draw.one(1, 2), draw.one(16, 32)
    heads, past = shared * draw.one(1, 3), draw.one(0, 0, 1, 4)
    total = past + length
    inputs = [draw.floats(batch, length, count * depth) for count in (heads, shared, shared)]
    if draw.random() < 0.3:
        inputs = [np.concatenate(inputs, 2), None, None]
    room = draw.one(past, past, total, total + 3)
    has_cache = past or draw.random() < 0.7
    inputs += [draw.floats(batch, shared, room, depth) if has_cache else None for _ in "kv"]
    # Some sequences of a batch are shorter than the longest.
    last = draw.one(np.full(batch, total - 1, "i4"), draw.ints(length - 1 if past else 0, total - 1, batch))
    inputs += [last, np.array(draw.one(total, [total]), "i4")]
    rotates, pairs = draw.one(0, 1, 1), draw.one(depth // 2, 8)
    inputs += [draw.floats(24, pairs) if rotates else None for _ in "cs"]
    inputs += [draw.perhaps(draw.ints(0, 12, batch, length, dtype="i8"))]
    # ONNX Runtime's own kernels disagree on a query that sees no key, and on the window of a token in the padding.
    inputs += [draw.bias(batch, heads, length, total, hidden=-100)]
    window = draw.one(-1, 0, 1, 2, 3, 50) if last.min() >= length - 1 else -1
    attributes = {"num_heads": heads, "kv_num_heads": shared, "scale": draw.one(None, 0.3), "do_rotary": rotates}
    attributes |= {"rotary_interleaved": draw.one(0, 1), "softcap": draw.one(None, None, 2.0, -2.0)}
    attributes |= draw.one({}, {}, {"causal": 0}, {"local_window_size": window})
    attributes |= {"smooth_softmax": draw.one(None, -1, 0)}
    return inputs, attributes, 3 if has_cache else draw.one(1, 3)


def rotary_embedding(draw):
    batch, length, heads, depth = draw.one(1, 2), draw.one(1, 3), draw.one(1, 3), draw.one(4, 8, 16)
    rotated = draw.one(0, 0, depth, depth // 2)
    x = draw.one(draw.floats(batch, length, heads * depth), draw.floats(batch, heads, length, depth))
    positions = draw.ints(0, 8, *draw.one((), (1,), (1, 1), (batch, length), (batch, length), (1, length)), dtype="i8")
    pairs = draw.one(rotated or depth, rotated or depth, depth) // 2
    attributes = {
        "interleaved": draw.one(0, 1),
        "num_heads": draw.one(0, heads, heads),
        "rotary_embedding_dim": rotated,
    }
    return (
        [x, positions, draw.floats(12, pairs), draw.floats(12, pairs)],
        attributes | {"scale": draw.one(None, 0.5)},
        1,
    )


OPERATORS = {
    "Attention": attention,
    "MultiHeadAttention": multi_head_attention,
    "GroupQueryAttention": group_query_attention,
    "RotaryEmbedding": rotary_embedding,
}


def make(operator, seed):
    """A model of one node, and its inputs."""
    draw = Draw(seed)
    inputs, attributes, count = OPERATORS[operator](draw)
    feed = {f"x{index}": np.asarray(value) for index, value in enumerate(inputs) if value is not None}
    names, outputs = [f"x{index}" * (f"x{index}" in feed) for index in range(len(inputs))], list("yabc"[:count])
    node = helper.make_node(operator, names, outputs, domain="com.microsoft", **attributes)
    is_dynamic = draw.random() < 0.5
    declared = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(value.dtype), [None] * value.ndim if is_dynamic else value.shape
        )
        for name, value in feed.items()
    ]
    graph = helper.make_graph([node], operator, declared, [onnx.ValueInfoProto(name=name) for name in outputs])
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feed


@pytest.mark.parametrize("operator", OPERATORS)
def test_it_gives_what_onnx_runtime_does(operator):
    compared = 0
    for seed in range(CASES):
        model, feed = make(operator, seed)
        try:
            expected = open_oracle(model.SerializeToString(), optimised=True).run(None, feed)
        except (Fail, InvalidArgument, RuntimeException):
            continue
        outputs = tenstow.InferenceSession(model.SerializeToString()).run(None, feed)
        # A row that the default mask hides entirely has scores near -10,000, which are only this precise.
        tolerance = 2e-3 if feed["x0"].dtype == np.float32 else 2e-2
        for got, want in zip(outputs, expected, strict=True):
            np.testing.assert_allclose(got, want, tolerance, tolerance, err_msg=f"seed {seed}", strict=True)
        compared += 1
    assert compared > CASES / 2


def grouped(folder, inputs, before="", attributes="", arguments="q, k, v, pk, pv, last, total, cos, sin"):
    settings = f"num_heads=4, kv_num_heads=2, do_rotary=1, local_window_size=3{attributes}"
    body = f"{before} y, a, b = com.microsoft.GroupQueryAttention<{settings}>({arguments})"
    return build(folder, body, inputs, {"heads": ints(0, 0, -1, 16), "joined": ints(0, 0, -1)}, outputs="y, a, b")


def grouped_inputs(slots, total):
    inputs = {
        "q": noise(1, 2, 64),
        "k": noise(1, 2, 32),
        "v": -noise(1, 2, 32),
        "cos": noise(9, 8),
        "sin": noise(10, 8)[1:],
    }
    past = {"pk": noise(1, 2, slots, 16), "pv": -noise(1, 2, slots, 16)}
    return inputs | past | {"last": np.int32([total - 1]), "total": np.array(total, np.int32)}


def test_norm_weights_do_what_a_normalisation_of_each_head_does(tmp_path):
    # ONNX Runtime takes these inputs only on a GPU.
    inputs = grouped_inputs(4, 6) | {"qw": noise(16), "kw": noise(17)[1:]}
    norm = """
        {0}1 = Reshape({0}, heads)  {0}2 = SimplifiedLayerNormalization<epsilon={1}>({0}1, {0}w)
        {0}3 = Reshape({0}2, joined) """
    rest = "v, pk, pv, last, total, cos, sin"
    spelt_out = grouped(tmp_path, inputs, norm.format("q", 0.5) + norm.format("k", 0.25), arguments=f"q3, k3, {rest}")
    expected = open_oracle(spelt_out, optimised=True).run(None, inputs)
    fused = grouped(
        tmp_path, inputs, "", ", qk_norm_epsilon=0.5, k_norm_epsilon=0.25", f"q, k, {rest}, , , , , , qw, kw"
    )
    for got, want in zip(tenstow.InferenceSession(fused).run(None, inputs), expected, strict=True):
        np.testing.assert_allclose(got, want, 1e-5, 1e-5, strict=True)


def test_a_sliding_cache_grows_and_must_hold_every_earlier_token(tmp_path):
    model = grouped(tmp_path, grouped_inputs(5, 4), attributes=", sliding_window_cache=1")
    oracle, session = open_oracle(model, optimised=True), tenstow.InferenceSession(model)
    for total in (4, 5, 7):
        inputs = grouped_inputs(5, total)
        (got, keys, _), (want, kept, _) = session.run(None, inputs), oracle.run(None, inputs)
        np.testing.assert_allclose(got, want, 1e-5, 1e-5)
        assert keys.shape[2] == max(total, 5)
        if total <= 5:
            np.testing.assert_allclose(keys[:, :, :total], kept[:, :, :total], 1e-5, 1e-5)
    with pytest.raises(Exception, match="its sliding cache has 5 slots, but must still hold all 6 earlier tokens"):
        session.run(None, grouped_inputs(5, 8))
