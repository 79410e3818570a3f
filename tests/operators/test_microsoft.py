"""The float operators that ONNX Runtime's optimiser and model builder write, against ONNX Runtime."""

import numpy as np
import pytest
from graphs import build, ints, noise


def int32(*values):
    return np.array(values, np.int32)


def test_activations_and_products(check):
    body = """a = com.microsoft.Gelu(x) b = com.microsoft.BiasGelu(x, bias) c = com.microsoft.FastGelu(x, bias)
              d = com.microsoft.QuickGelu(x) e = com.microsoft.FusedMatMul<alpha=0.5, transB=1>(x, x)
              f = com.microsoft.FusedMatMul<transBatchA=1, transBatchB=1, transA=1>(x, x) m = Flatten<axis=2>(x)
              g = com.microsoft.FusedGemm<activation="LeakyRelu", activation_alpha=0.3, transB=1>(m, w)"""
    check(body, {"x": noise(2, 3, 20)}, {"bias": noise(20), "w": noise(7, 20)}, outputs=", ".join("abcdefg"))


@pytest.mark.parametrize(
    "activation", ['"Relu"', '"Clip", activation_params=[0.0, 6.0]', '"HardSigmoid", activation_params=[0.3, 0.4]']
)
def test_fused_conv(check, activation):
    body = f"y = com.microsoft.FusedConv<pads=[1,1,1,1], activation={activation}>(x, w, b, x)"
    check(body, {"x": noise(2, 5, 6, 7)}, {"w": noise(5, 5, 3, 3), "b": noise(5)})


def test_layer_norms(check):
    body = """a, , , sum = com.microsoft.SkipLayerNormalization<epsilon=1e-5>(x, skip, gain, shift, bias)
              b = com.microsoft.SkipSimplifiedLayerNormalization<epsilon=1e-5>(x, skip, gain, bias)
              c = SimplifiedLayerNormalization<epsilon=1e-3>(x, gain)"""
    weights = {"gain": noise(24), "shift": noise(24) * 2, "bias": noise(24) - 1}
    check(body, {"x": noise(2, 3, 24), "skip": noise(1, 3, 24)}, weights, outputs="a, sum, b, c")


def test_embed_layer_norm(check):
    body = "y, lengths = com.microsoft.EmbedLayerNormalization(ids, kinds, words, places, segments, gain, shift, mask)"
    inputs = {
        "ids": int32([4, 1, 8], [0, 2, 2]),
        "kinds": int32([0, 1, 1], [0, 0, 1]),
        "mask": int32([1, 1, 1], [1, 1, 0]),
    }
    weights = {"words": noise(9, 16), "places": noise(5, 16), "segments": noise(2, 16)}
    check(body, inputs, weights | {"gain": noise(16), "shift": noise(16) + 1}, outputs="y, lengths")


MASKS = [
    int32(5, 3),
    int32(5, 4, 1, 0),
    int32([1, 1, 1, 1, 1], [0, 1, 1, 0, 0]),
    (noise(2, 5, 5) > -0.5).astype(np.int32),
]


@pytest.mark.parametrize("mask", MASKS)
def test_attention_with_its_projection(check, mask):
    body = "y = com.microsoft.Attention<num_heads=3, qkv_hidden_sizes=[12,12,6]>(x, w, b, mask)"
    check(body, {"x": noise(2, 5, 8), "mask": mask}, {"w": noise(8, 30), "b": noise(30)})


def test_attention_with_a_past(check):
    body = "y, present = com.microsoft.Attention<num_heads=2, unidirectional=1>(x, w, b, , past)"
    inputs = {"x": noise(2, 3, 8), "past": noise(2, 2, 2, 6, 4)}
    check(body, inputs, {"w": noise(8, 24), "b": noise(24)}, outputs="y, present")


@pytest.mark.parametrize("causal", [0, 1])
def test_multi_head_attention(check, causal):
    body = f"""y, keys, values = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional={causal}, scale=0.4>
               (q, k, v, b, mask, bias, old_keys, old_values)"""
    inputs = {
        "q": noise(2, 3, 8),
        "k": noise(2, 3, 8) + 1,
        "v": noise(2, 3, 8) * 2,
        "mask": MASKS[2] | int32(1, 0, 0, 0, 0),
    }
    inputs |= {"bias": noise(1, 2, 3, 5), "old_keys": noise(2, 2, 2, 4), "old_values": noise(2, 2, 2, 4) - 1}
    check(body, inputs, {"b": noise(24)}, outputs="y, keys, values")


@pytest.mark.parametrize(("length", "past"), [(6, 0), (1, 6), (3, 4)])
@pytest.mark.parametrize(
    "attributes", ["do_rotary=1", "do_rotary=1, rotary_interleaved=1, local_window_size=3", "softcap=2.0"]
)
@pytest.mark.parametrize("operands", ["q, k, v", "packed, , "])
def test_group_query_attention(check, operands, attributes, length, past):
    body = f"""packed = Concat<axis=2>(q, k, v) y, keys, values = com.microsoft.GroupQueryAttention
               <num_heads=4, kv_num_heads=2, {attributes}>({operands}, old_keys, old_values, last, total, cos, sin)"""
    inputs = {"q": noise(1, length, 64), "k": noise(1, length, 32), "v": noise(1, length, 32) + 1}
    inputs |= {"old_keys": noise(1, 2, past, 16), "old_values": noise(1, 2, past, 16) * 2}
    inputs |= {"last": int32(past + length - 1), "total": np.array(past + length, np.int32)}
    check(body, inputs, {"cos": np.cos(noise(9, 8)), "sin": np.sin(noise(9, 8))}, outputs="y, keys, values")


@pytest.mark.parametrize("positions", [ints(2), ints(0, 1, 2, 5, 3, 8).reshape(2, 3)])
@pytest.mark.parametrize("attributes", ["interleaved=0", "interleaved=1, num_heads=2, rotary_embedding_dim=8"])
def test_rotary_embedding(check, attributes, positions):
    body = f"y = com.microsoft.RotaryEmbedding<{attributes}>(x, at, cos, sin)"
    check(body, {"x": noise(2, 3, 24), "at": positions}, {"cos": np.cos(noise(9, 4)), "sin": np.sin(noise(9, 4))})


@pytest.mark.parametrize(
    "operator",
    [
        "Attention<q_num_heads=4, kv_num_heads=2, is_causal=1>(q, k, k)",
        "com.microsoft.Attention<num_heads=4>(x, projection, , last)",
        "com.microsoft.MultiHeadAttention<num_heads=4, unidirectional=1>(q, q, q)",
        "com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2>(q, k, k, , , last, total)",
    ],
)
def test_attention_operators_never_store_their_scores(tenstow, operator):
    inputs = {"x": noise(1, 5, 8), "last": int32(4), "total": np.array(5, np.int32)}
    weights = {"wq": noise(8, 32), "wk": noise(8, 16), "projection": noise(8, 96)}
    model = build(tenstow.folder, f"q = MatMul(x, wq) k = MatMul(x, wk) y = {operator}", inputs, weights, opset=24)
    bytecode = str(tenstow.report("inspect", model, "--bytecode")["bytecode"])
    assert "launch attention" in bytecode and "launch softmax" not in bytecode
