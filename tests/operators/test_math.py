"""Operators against ONNX Runtime, at sizes that leave partial tiles and vectors, with dynamic shapes."""

import numpy as np
import pytest
from graphs import build, floats, ints, noise


@pytest.mark.parametrize("constant", [True, False])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((7, 13), (13, 5)),
        ((1, 301), (301, 203)),
        ((50, 1700), (1700, 131)),
        ((3, 1, 40), (40, 70)),
        ((3, 1, 9), (3, 9, 17)),
        ((2, 1, 11, 6), (3, 6, 33)),
        ((19,), (2, 19, 4)),
        ((400, 19), (19,)),
        ((5, 0), (0, 3)),
        ((2, 1, 5, 1), (3, 1, 19)),
        ((0, 4), (4, 3)),
    ],
)
def test_matmul(check, left, right, constant):
    a, b = {"a": noise(*left)}, {"b": noise(*right)}
    check("y = MatMul(a, b)", *((a, b) if constant else ({**a, **b}, {})))


@pytest.mark.parametrize("rows", [1, 45])
@pytest.mark.parametrize("activation", ["Relu", "Gelu", "Softplus"])
def test_gemm_with_its_whole_epilogue(check, rows, activation):
    body = f"s = Sin(r) p = Gemm<transA=1, transB=1>(a, w, bias) q = Add(p, s) y = {activation}(q)"
    inputs = {"a": noise(900, rows) / 30, "r": noise(rows, 75)}
    report = check(body, inputs, {"w": noise(75, 900), "bias": noise(75)}, fixed=True)
    assert report["devices"][0]["launches"] == 2


@pytest.mark.parametrize("constant", [True, False])
@pytest.mark.parametrize(
    ("image", "filters", "attributes"),
    [
        ((2, 3, 23, 19), (21, 3, 7, 7), "strides=[2,2], pads=[3,3,3,3]"),
        ((1, 150, 9, 8), (70, 150, 3, 3), "pads=[1,0,1,2]"),
        ((1, 1, 20, 30), (4, 1, 11, 11), 'auto_pad="SAME_LOWER", strides=[2,3]'),
        ((2, 12, 8, 9), (18, 4, 2, 3), "group=3, dilations=[2,2], pads=[1,1,1,1]"),
        ((1, 85, 9, 7), (85, 1, 3, 3), "group=85, strides=[2,1], pads=[1,1,1,1]"),
        ((1, 5, 6, 6), (10, 1, 3, 3), "group=5"),
        ((2, 40, 5, 5), (34, 20, 1, 1), "group=2"),
        ((1, 9, 7, 7), (8, 9, 1, 1), "strides=[2,2]"),
        ((2, 6, 50), (7, 6, 5), "pads=[2,2], dilations=[3]"),
        ((1, 2, 5, 6, 7), (3, 2, 3, 2, 3), "pads=[1,0,1,1,1,0]"),
    ],
)
def test_conv(check, image, filters, attributes, constant):
    x, w = {"x": noise(*image)}, {"w": noise(*filters), "b": noise(filters[0])}
    body = f"c = Conv<{attributes}>(x, w, b) y = Relu(c)"
    check(body, *((x, w) if constant else ({**x, **w}, {})), fixed=not constant)


@pytest.mark.parametrize("operator", ["MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1, "])
@pytest.mark.parametrize("window", ["strides=[2,2], pads=[1,1,1,1]", "strides=[2,3], ceil_mode=1", "dilations=[2,1]"])
def test_pool(check, operator, window):
    check(f"y = {operator}kernel_shape=[3,2], {window}>(x)", {"x": noise(2, 70, 10, 9)})


@pytest.mark.parametrize(("queries", "keys"), [(1, 129), (3, 5), (17, 17), (70, 211)])
@pytest.mark.parametrize("mask_rows", ["one", "all"])
def test_attention(check, queries, keys, mask_rows):
    mask = np.where(noise(2, 1, queries if mask_rows == "all" else 1, keys) > 0.5, -np.inf, 0).astype(np.float32)
    mask[0, :, :, : keys - 1] = -np.inf
    mask[1, :, 0] = -np.inf
    inputs = {"q": noise(2, 3, queries, 20), "k": noise(2, 3, keys, 20), "v": noise(2, 3, keys, 37), "mask": mask}
    body = """t = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q, t) u = Mul(s, scale) m = Add(u, mask) p = Softmax(m)
              n = IsNaN(p) w = Where(n, zero, p) y = MatMul(w, v)"""
    report = check(body, inputs, {"scale": np.float32(0.3), "zero": np.float32(0)})
    assert report["devices"][0]["launches"] == 1


UNARY = """Abs Atan Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish LeakyRelu LogSoftmax Mish Neg Relu
           Round Selu Sigmoid Sign Sin Softmax Softplus Softsign Tanh ThresholdedRelu Softmax<axis=0>""".split()


def test_functions_of_one_tensor(check):
    body = " ".join(f"y{index} = {operator}(x)" for index, operator in enumerate(UNARY))
    check(body, {"x": noise(5, 3, 67) * 3}, outputs=", ".join(f"y{index}" for index in range(len(UNARY))))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64])
def test_arithmetic_broadcasts(check, dtype):
    operators = "Add Sub Mul Div Max Min Less GreaterOrEqual Equal Mod<fmod=1>".split()
    body = " ".join(f"y{index} = {operator}(a, b)" for index, operator in enumerate(operators))
    inputs = {"a": (noise(4, 1, 700) * 50).astype(dtype), "b": (np.arange(-3, 3)[:, None] * 2 + 1).astype(dtype)}
    check(body, inputs, outputs=", ".join(f"y{index}" for index in range(len(operators))))


@pytest.mark.parametrize("axes", [[0], [1], [2], [0, 2], [0, 1, 2]])
def test_reductions(check, axes):
    operators = "Sum Mean Max Min L1 L2 LogSumExp SumSquare".split()
    body = " ".join(f"{name} = Reduce{name}<keepdims=0>(x, axes)" for name in operators)
    body += f" most = ArgMax<axis={axes[0]}>(x) least = ArgMin<axis={axes[-1]}, select_last_index=1>(x)"
    body += " running = CumSum<reverse=1, exclusive=1>(x, axis)"
    weights = {"axes": ints(*axes), "axis": np.int64(axes[0])}
    check(body, {"x": noise(3, 5, 601).round(1)}, weights, outputs=", ".join([*operators, "most, least, running"]))


@pytest.mark.parametrize(
    ("shape", "axis"), [((6, 3), 1), ((6, 203), 1), ((203, 6), 0), ((6, 70001), 1), ((9001, 150), 0)]
)
@pytest.mark.parametrize("flags", [("--threads", 3), ("--device", "opencl")])
def test_norms_of_every_magnitude(tenstow, shape, axis, flags):
    scales = np.resize([1e-33, 1e-15, 0, 1, 1e18, 1e33], shape[1 - axis])
    inputs = {"x": np.float32(noise(*shape) * np.expand_dims(scales, axis))}
    model = build(tenstow.folder, "y = ReduceL2<keepdims=0>(x, axes)", inputs, {"axes": ints(axis)})
    want = np.linalg.norm(np.float64(inputs["x"]), axis=axis)
    np.testing.assert_allclose(tenstow.run(model, inputs, *flags)[1]["y"], want, rtol=3e-6)


@pytest.mark.parametrize(
    ("body", "weights"),
    [
        ("y = Slice(x, a, b, c, d)", [ints(-1, 1), ints(-99, 2**63 - 1), ints(3, 1), ints(-2, 3)]),
        ("y = Gather<axis=2>(x, a)", [ints(0, -1, 3, 3).reshape(2, 2)]),
        ("y = Gather<axis=1>(x, a)", [np.int64(-2)]),
        ("y = GatherND<batch_dims=1>(x, a)", [ints(1, 2, -1, 0).reshape(2, 1, 2)]),
        ("y = GatherElements<axis=3>(x, a)", [np.arange(48).reshape(2, 8, 1, 3) % 30]),
        ("t = Transpose<perm=[0,3,1,2]>(x) y = Reshape(t, a)", [ints(0, -1, 6)]),
        ("p, q = Split<axis=2>(x, a) y = Concat<axis=2>(q, x, p)", [ints(17, 1)]),
        ("y = Tile(x, a)", [ints(1, 2, 1, 3)]),
        ("y = Pad(x, a)", [ints(0, 1, -2, 3, 1, 0, 2, -1)]),
        ('y = Pad<mode="reflect">(x, a)', [ints(0, 0, 2, 3, 0, 0, 1, 4)]),
        ('y = Pad<mode="edge">(x, a)', [ints(0, 0, 2, 3, 0, 0, 1, 4)]),
        ("y = Trilu<upper=0>(x, a)", [np.int64(2)]),
        ("d = DepthToSpace<blocksize=2>(x) y = SpaceToDepth<blocksize=4>(d)", []),
        ("y = BatchNormalization(x, a, b, c, d)", [noise(8), noise(8) + 1, noise(8) - 1, noise(8) ** 2]),
        ("y = InstanceNormalization(x, a, b)", [noise(8), noise(8) + 1]),
        ("y = LayerNormalization<axis=2>(x, a, b)", [noise(18, 30), noise(18, 30) + 1]),
        ("y = Clip(x, a, b)", [np.float32(-0.5), np.float32(0.25)]),
        ("h = Cast<to=10>(x) m = Mul(x, a) i = Cast<to=3>(m) g = Cast<to=10>(i) y = Max(h, g)", [np.float32(9)]),
    ],
)
def test_operators_with_constant_arguments(check, body, weights):
    check(body, {"x": noise(2, 8, 18, 30)}, dict(zip("abcd", weights, strict=False)))


def test_shape_arithmetic_launches_nothing(check):
    body = """s = Shape(x) n = Gather(s, one) m = Div(n, two) u = Unsqueeze(m, axes) h = Slice(s, axes, ends)
              c = Concat<axis=0>(h, u, rest) r = Reshape(x, c) e = Equal(c, rest) w = Where(e, ends, c)
              z = Expand(half, w) y = Mul(r, z)"""
    weights = {"one": np.int64(1), "two": np.int64(2), "axes": ints(0), "ends": ints(1), "rest": ints(-1)}
    report = check(body, {"x": noise(3, 10, 7)}, {**weights, "half": np.float32(0.5)})
    assert report["devices"][0]["launches"] == 1


@pytest.mark.parametrize(("length", "past"), [(5, 0), (1, 5), (3, 40)])
def test_a_decoder_takes_any_length_and_past(check, length, past):
    body = """k = Concat<axis=1>(past, x) a = Shape<start=1, end=2>(past) b = Shape<start=1, end=2>(k)
              first = Squeeze(a) total = Squeeze(b) rows = Range(first, total, one) columns = Range(zero, total, one)
              r = Unsqueeze(rows, last) seen = LessOrEqual(columns, r) mask = Where(seen, open, shut)
              t = Transpose<perm=[0,2,1]>(k) s = MatMul(x, t) m = Add(s, mask) p = Softmax(m) y = MatMul(p, k)"""
    weights = {
        "zero": np.int64(0),
        "one": np.int64(1),
        "last": ints(1),
        "open": np.float32(0),
        "shut": np.float32(-1e9),
    }
    check(body, {"x": noise(2, length, 16), "past": noise(2, past, 16)}, weights, outputs="y, k")


@pytest.mark.parametrize("length", [7, 10, 33])
@pytest.mark.parametrize(
    "arithmetic",
    [
        "f = Cast<to=1>(s) d = Div(f, three) c = Ceil(d) m = Sub(c, half) k = Clip(m, half) e = Cast<to=7>(k)",
        "f = Cast<to=1>(s) d = Mul(f, most) c = Floor(d) e = Cast<to=7>(c)",
        "n = Neg(two) d = Div(s, n) e = Clip(d, n)",
        "p = Pow(s, two) d = Div(p, s) m = ReduceMax(d) e = Sub(m, two)",
    ],
)
def test_sizes_compute_in_floats_and_with_signs(check, arithmetic, length):
    weights = {
        "zero": ints(0),
        "two": np.int64(2),
        "three": np.float32(3),
        "half": np.float32(0.5),
        "most": np.float32(0.7),
    }
    check(f"s = Shape(x) {arithmetic} y = Slice(x, zero, e)", {"x": noise(length)}, weights)


def test_a_float_size_is_also_data(check):
    body = "s = Size(x) f = Cast<to=1>(s) r = Range(zero, f, one) q = Sqrt(f) y = Div(r, q)"
    check(body, {"x": noise(7)}, {"zero": np.float32(0), "one": np.float32(1)})


def test_the_inferred_axis_of_an_empty_batch_keeps_its_size(check):
    body = "s = Shape(w) c = Concat<axis=0>(s, rest) y = Reshape<allowzero=1>(x, c)"
    check(body, {"x": noise(0, 5, 32), "w": noise(0, 5)}, {"rest": ints(-1)})


@pytest.mark.parametrize("body", ["y = ReduceL2(x)", "y = Mean(x, x, x)", "y = Gemm<alpha=1e-8, transB=1>(x, x)"])
def test_half_floats_are_rounded_only_at_the_end(check, body):
    check(body, {"x": np.full((2, 2), 30000, np.float16)}, tolerance=1e-3)


def test_local_response_norm(check):
    check("p = MaxPool<kernel_shape=[2,2]>(x) y = LRN<size=3, alpha=0.5>(p)", {"x": noise(2, 7, 5, 6)})


@pytest.mark.parametrize("opset", [7, 11, 13, 18])
def test_operators_follow_their_version(check, opset):
    clip = "Clip<min=-0.5, max=0.25>(x)" if opset < 11 else "Clip(x, , high)"
    squeeze = "Squeeze<axes=[1]>(x)" if opset < 13 else "Squeeze(x, one)"
    mean = "ReduceMean<axes=[1]>(x)" if opset < 18 else "ReduceMean(x, one)"
    cut = "Slice<starts=[1], ends=[9]>(x)" if opset < 10 else "Slice(x, one, nine)"
    pad = "Pad<pads=[0,0,1,0,0,2,0,1], value=2.0>(x)" if opset < 11 else "Pad(x, pads, high)"
    top = "TopK<k=1>(x)" if opset < 10 else "TopK(x, one)"
    body = f"""a = {clip} b = {squeeze} c = {mean} d = {cut} e = {pad} f, g = {top}
               h = Softmax(x) i = LogSoftmax<axis=2>(x) j = Hardmax(x)"""
    weights = {"high": np.float32(0.25), "one": ints(1), "nine": ints(9), "pads": ints(0, 0, 1, 0, 0, 2, 0, 1)}
    check(body, {"x": noise(2, 1, 3, 5)}, weights, opset=opset, outputs=", ".join("abcdefghij"))


def test_an_empty_batch_gives_empty_results(check):
    body = """a = Resize<mode="linear">(x, , scales) b = ConvTranspose<strides=[2,2]>(x, w) c = Pad(x, pads)
              d, e = TopK(x, one) f = NonZero(x) g = Softmax(x) h = CumSum(x, axis) i = ReduceSum(x, zero)
              j = Einsum<equation="nchw,nchv->nwv">(x, x) k = Concat<axis=1>(x, x) l = Tile(x, times)"""
    weights = {"scales": floats(1, 1, 2, 1.5), "w": noise(3, 2, 2, 2), "pads": ints(0, 0, 1, 0, 0, 2, 0, 1)}
    weights |= {"one": ints(1), "zero": ints(0), "axis": np.int64(0), "times": ints(2, 1, 1, 2)}
    check(body, {"x": noise(0, 3, 4, 5)}, weights, outputs=", ".join("abcdefghijkl"))


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 7, 5), (2, 3, 4, 5)]),
        ("bmchw,bnmc->bmhwn", [(2, 3, 5, 4, 6), (2, 7, 3, 5)]),
        ("...ij,j...k", [(2, 1, 3, 4), (4, 2, 5, 6)]),
        ("ab,bc,cda->d", [(3, 4), (4, 5), (5, 2, 3)]),
        ("iij,k->kj", [(3, 3, 2), (4,)]),
        ("ba", [(3, 2)]),
    ],
)
def test_einsum(check, equation, shapes):
    inputs = {name: noise(*shape) for name, shape in zip("abc", shapes, strict=False)}
    check(f'y = Einsum<equation="{equation}">({", ".join(inputs)})', inputs)


@pytest.mark.parametrize("length", [1, 2, 60, 97])
def test_fourier_transforms(check, length):
    body = """spectrum = DFT<axis=1>(x) back = DFT<axis=1, inverse=1>(spectrum) side = DFT<axis=1, onesided=1>(x, n)
              window = HannWindow(n) frames = STFT(audio, step, window)"""
    inputs, weights = {"x": noise(2, length, 3, 1), "audio": noise(2, 90, 1)}, {"n": np.int64(24), "step": np.int64(7)}
    check(body, inputs, weights, 1e-4, opset=17, outputs="spectrum, back, side, frames")


@pytest.mark.parametrize("length", [6, 16, 20, 400])
def test_a_negative_mean_has_the_phase_that_vocoders_expect(check, length):
    body = "terms = DFT<axis=1>(x) first = Gather<axis=1>(terms, at) y = Greater(first, zero)"
    check(body, {"x": noise(5, length, 1) / 10 - 1}, {"at": np.int64(0), "zero": np.float32(0)}, opset=17)


def test_normalisations(check):
    body = """a = GroupNormalization<num_groups=3>(x, scale, shift) b = LpNormalization<axis=1>(x)
              c = MeanVarianceNormalization(x) d = GlobalLpPool<p=3>(x)"""
    weights = {"scale": noise(6), "shift": noise(6) + 1}
    check(body, {"x": noise(2, 6, 5, 7)}, weights, opset=21, outputs="a, b, c, d")


def test_a_product_of_two_scalars_that_were_integers(check):
    check("n = Neg(i) f = Cast<to=1>(n) y = Mul(f, x)", {"i": np.array(3, np.int32), "x": np.array(2, np.float32)})
