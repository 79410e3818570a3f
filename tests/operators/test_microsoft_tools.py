"""The rarer operators that ONNX Runtime's quantisers, optimisers and exporters write, against ONNX Runtime."""

import numpy as np
import pytest
from conftest import open_oracle
from graphs import build, floats, ints, noise


def codes(*shape, dtype=np.uint8, most=None):
    limits = np.iinfo(dtype)
    low, high = (max(limits.min, -most), most) if most else (limits.min, limits.max)
    return np.random.default_rng(shape).integers(low, high, shape, dtype, endpoint=True)


def int32(*values):
    return np.array(values, np.int32)


@pytest.mark.parametrize(
    ("causal", "dtype", "columns", "operands"),
    [(0, np.int8, (), "mask, xz, wz"), (0, np.uint8, (24,), "ends, xz, wz"), (1, np.int8, (24,), ", xz, , past")],
)
def test_quantized_attention(check_once, causal, dtype, columns, operands):
    node = f"com.microsoft.QAttention<num_heads=2, unidirectional={causal}>(x, w, b, xs, ws, {operands})"
    outputs = "y, present" if causal else "y"
    inputs = {"x": codes(2, 3, 10), "mask": int32([1, 1, 1], [1, 0, 1]), "ends": int32(3, 2)}
    inputs |= {"past": noise(2, 2, 2, 5, 4), "xs": np.array(0.02, np.float32), "xz": np.array(120, np.uint8)}
    weights = {"w": codes(10, 24, dtype=dtype, most=60), "b": noise(24), "ws": np.abs(noise(*columns)) / 100}
    check_once(f"{outputs} = {node}", inputs, weights | {"wz": codes(*columns, dtype=dtype, most=30)}, outputs=outputs)


@pytest.mark.parametrize(("dtype", "has_segments"), [(np.uint8, True), (np.int8, False)])
def test_quantized_embedding_layer(check_once, dtype, has_segments):
    shapes = {"words": (1500, 16), "places": (5, 16), "segments": (2, 16), "gain": (16,), "shift": (16,)}
    names = [name * (has_segments or name != "segments") for name in shapes]
    weights = {name: codes(*shape, dtype=dtype) for name, shape in shapes.items()}
    for index, name in enumerate(shapes):
        weights |= {f"{name}_scale": np.float32(0.01 * (index + 1)), f"{name}_zero": dtype(20 * index)}
    tables, scales, zeros = (", ".join(name and name + end for name in names) for end in ("", "_scale", "_zero"))
    operands = f"ids, {'kinds' * has_segments}, {tables}, mask, {scales}, {zeros}"
    inputs = {"ids": int32([4, 1, 899], [0, 2, 2]), "kinds": int32([0, 1, 1], [0, 0, 1])}
    body = f"y, lengths = com.microsoft.QEmbedLayerNormalization<epsilon=1e-5>({operands})"
    check_once(body, inputs | {"mask": int32([1, 1, 1], [1, 1, 0])}, weights, outputs="y, lengths")


def bnb4(depth, columns, block, kind=1):
    settings = f"K={depth}, N={columns}, block_size={block}, quant_type={kind}"
    weights = {"w": codes(-(-depth * columns // 2)), "scales": noise(-(-depth * columns // block))}
    return f"y = com.microsoft.MatMulBnb4<{settings}>(x, w, scales)", weights


@pytest.mark.parametrize("settings", [(32, 5, 16, 0), (7, 3, 16, 1), (201, 199, 64, 1)])
def test_weights_in_four_bit_floats(check_once, settings):
    body, weights = bnb4(*settings)
    check_once(body, {"x": noise(2, 3, settings[0])}, weights)


def test_four_bit_floats_keep_their_size(tenstow):
    (body, weights), inputs = bnb4(512, 512, 64), {"x": noise(1, 512)}
    plan = tenstow.report("plan", build(tenstow.folder, body, inputs, weights), "--inputs", tenstow.save(inputs))
    assert plan["devices"][0]["weight_bytes"] < 512 * 512 * 5 // 8


@pytest.mark.parametrize("zeros", ["", "real"])
def test_blocks_whose_rows_are_shuffled(check_once, zeros):
    weights = {"w": codes(5, 3, 8), "scales": noise(15), "real": noise(15) + 8}
    weights["order"] = np.random.default_rng(0).permutation(48).astype(np.int32) // 16
    body = f"y = com.microsoft.MatMulNBits<K=48, N=5, bits=4, block_size=16>(x, w, scales, {zeros}, order, b)"
    check_once(body, {"x": noise(3, 48)}, weights | {"b": noise(5)})


def test_blocks_that_are_data(check_once):
    inputs = {"x": noise(3, 40), "w": codes(5, 3, 8), "scales": noise(15), "zeros": codes(10)}
    check_once("y = com.microsoft.MatMulNBits<K=40, N=5, bits=4, block_size=16>(x, w, scales, zeros)", inputs)


def test_small_operators(check_once):
    body = """a = com.microsoft.NhwcMaxPool<kernel_shape=[3,2], strides=[2,2], pads=[1,0,1,0]>(bytes)
              b = com.microsoft.MatMulInteger16(shorts, shorts) c = com.microsoft.CDist<metric="euclidean">(p, q)
              d = com.microsoft.CDist<metric="sqeuclidean">(p, q) e = com.microsoft.Pad<mode="edge">(p, pads)
              f = com.microsoft.UnfoldTensor<dim=1, size=3, step=2>(p) g, h, i = com.microsoft.Unique(repeats)"""
    inputs = {"bytes": codes(2, 6, 5, 3), "shorts": codes(2, 4, 4, dtype=np.int16), "p": noise(4, 7), "q": noise(3, 7)}
    inputs["repeats"] = floats(3, 1, 3, 2, 1, 3)
    check_once(body, inputs, {"pads": ints(1, 0, 2, 3)}, outputs=", ".join("abcdefghi"))


@pytest.mark.parametrize("x", [floats([0, 2], [3, 0]), noise(2, 3, 7, 7), noise(1, 1, 1)])
def test_inverse(check_once, x):
    check_once("y = com.microsoft.Inverse(x)", {"x": x}, tolerance=1e-4)


@pytest.mark.parametrize(("mode", "size"), [("bilinear", (3, 4)), ("nearest", (4, 1))])
def test_crop_and_resize(check_once, mode, size):
    rois = floats([0, 0, 1, 1], [0.13, 0.21, 0.8, 0.55], [0.9, -0.3, 0.17, 1.2])
    body = f'y = com.microsoft.CropAndResize<mode="{mode}", extrapolation_value=7.0>(x, rois, images, size)'
    check_once(body, {"x": noise(2, 3, 6, 8), "rois": rois, "images": int32(1, 0, 1)}, {"size": int32(*size)})


SILU = "y = com.microsoft.QuickGelu<alpha=1.0>(last)"
NORM = f"""first = Transpose<perm=[0,3,1,2]>(sum) normal = GroupNormalization<num_groups=2, epsilon=1e-3>(first, g, b)
           last = Transpose<perm=[0,2,3,1]>(normal) {SILU}"""
HEADS = "q, k, v = Split<axis=3, num_outputs=3>(qkv) qs = Reshape(q, flat) ks = Reshape(k, flat) vs = Reshape(v, flat)"
ATTEND = "y = com.microsoft.MultiHeadAttention<num_heads=2>"

# ONNX Runtime runs each first model only on GPUs, so it gets what was fused.
FUSED_AND_PLAIN = [
    ("y = com.microsoft.BiasAdd(x, b, x)", "a = Add(x, b) y = Add(a, x)"),
    (
        "y = com.microsoft.BiasSplitGelu(x, b)",
        "a = Add(x, b) l, r = Split<axis=3, num_outputs=2>(a) e = Gelu(r) y = Mul(l, e)",
    ),
    ("y = com.microsoft.GemmFastGelu(x, m, b)", "a = MatMul(x, m) y = com.microsoft.FastGelu(a, b)"),
    ("y = com.microsoft.GroupNorm<groups=2, epsilon=1e-3, activation=1>(x, g, b)", f"sum = Identity(x) {NORM}"),
    (
        "y = com.microsoft.SkipGroupNorm<groups=2, epsilon=1e-3, activation=1>(x, g, b, skip, g)",
        f"pixel = Unsqueeze(skip, middle) sum = Sum(x, pixel, g) {NORM}",
    ),
    (
        "y = com.microsoft.NhwcConv<pads=[1,0,1,0]>(x, w, b)",
        """i = Transpose<perm=[0,3,1,2]>(x) f = Transpose<perm=[0,3,1,2]>(w) o = Conv<pads=[1,0,1,0]>(i, f, b)
           y = Transpose<perm=[0,2,3,1]>(o)""",
    ),
    (f"{ATTEND}(qkv)", f"{HEADS} {ATTEND}(qs, ks, vs)"),
    (f"{HEADS} kv = Concat<axis=3>(k, v) {ATTEND}(qs, kv)", f"{HEADS} {ATTEND}(qs, ks, vs)"),
]


@pytest.mark.parametrize(("fused", "plain"), FUSED_AND_PLAIN)
def test_fusions_for_gpus(tenstow, fused, plain):
    inputs = {"x": noise(2, 4, 5, 6), "skip": noise(2, 6), "qkv": noise(2, 5, 2, 3, 4)}
    weights = {"b": noise(6), "g": noise(6) + 1, "m": noise(6, 6), "w": noise(6, 3, 2, 6)}
    weights |= {"middle": ints(1, 2), "flat": ints(0, 0, 8)}
    want = open_oracle(build(tenstow.folder, plain, inputs, weights, opset=21), optimised=True).run(None, inputs)[0]
    got = tenstow.run(build(tenstow.folder, fused, inputs, weights, opset=21), inputs)[1]["y"]
    np.testing.assert_allclose(got, want, 1e-5, 1e-5, strict=True)


def test_a_layout_for_one_processor_is_refused_with_its_remedy(tenstow):
    model = build(tenstow.folder, "y = com.microsoft.nchwc.ReorderInput(x)", {"x": noise(1, 8, 2, 2)})
    assert "ORT_ENABLE_EXTENDED" in tenstow.refusal("inspect", model)


def test_layers_with_a_state(check_once):
    body = """a, b = com.microsoft.CausalConvWithState<activation="silu">(x, w, bias, history)
              c, d = com.microsoft.LinearAttention<q_num_heads=4, kv_num_heads=2>(q, k, v, state, decay, rate)"""
    inputs = {"x": noise(1, 4, 5), "history": noise(1, 4, 2), "state": noise(1, 2, 4, 3), "rate": noise(1, 3, 1) / 4}
    inputs |= {"q": noise(1, 3, 16), "k": noise(1, 3, 8) / 3, "v": noise(1, 3, 6), "decay": -np.abs(noise(1, 3, 2))}
    check_once(body, inputs, {"w": noise(4, 1, 3), "bias": noise(4)}, outputs="a, b, c, d")


def test_what_onnx_runtime_is_lenient_about(check_once):
    body = """a = Squeeze<axes=[0,-3]>(x) b = ReduceSum<axes=[1,2,-1]>(x) c, d = Split<axis=2, split: ints=[]>(x)
              e = com.microsoft.Range(from, to) f, g, h, i, j = BatchNormalization(x, s, t, u, v)"""
    weights = {name: np.abs(noise(3)) + index for index, name in enumerate("stuv")}
    inputs = {"x": noise(1, 3, 4), "from": np.array(2), "to": np.array(5)}
    check_once(body, inputs, weights, outputs="a, b, c, d, e, f", opset=11)
