"""Half-float and quantised models: their answers, their launches, and the size of their weights."""

import os

import numpy as np
import onnx
import pytest
from conftest import CPUS, OPENCL, open_oracle
from graphs import build, ints, noise

U8, I8 = np.uint8, np.int8
EVERYWHERE = CPUS if os.environ.get("TENSTOW_TEST_DEVICE") == "cpu" else CPUS + OPENCL


def octets(dtype, *shape):
    return np.random.default_rng(shape).integers(0, 256, shape, U8).view(dtype)


def scales(*shape):
    return np.asarray(np.abs(noise(*shape)) / 100 + 0.005, np.float32)


def launches(tenstow, model, inputs, *flags):
    report = tenstow.report("bench", model, "--inputs", tenstow.save(inputs), "--runs", 1, "--profile", *flags)
    return [node["operation"] for node in report["profile"]]


def weight_bytes(tenstow, model, inputs, *flags):
    return tenstow.report("plan", model, "--inputs", tenstow.save(inputs), *flags)["devices"][0]["weight_bytes"]


@pytest.fixture
def check_steps(tenstow):
    """A check for integer outputs that were rounded from floats, of which a few may be one step from ONNX Runtime's."""

    def check(body, inputs, weights, **options):
        model = build(tenstow.folder, body, inputs, weights, **options)
        [want] = open_oracle(model).run(None, inputs)
        assert len(np.unique(want)) > 8
        for flags, isa in CPUS:
            got = tenstow.run(model, inputs, *flags, isa=isa)[1]["y"]
            np.testing.assert_allclose(got, want, 0, 1, strict=True)
            assert np.mean(got != want) < 0.02
        return model

    return check


@pytest.mark.parametrize("signs", [(U8, I8), (I8, I8), (U8, U8), (I8, U8)])
@pytest.mark.parametrize(
    ("left", "right", "constant"),
    [((2, 37, 1031), (1031, 83), True), ((1, 6), (6, 5), True), ((2, 1, 9, 7), (3, 7, 18), False)],
)
def test_integer_matmul_is_exact_over_the_whole_range(tenstow, signs, left, right, constant):
    a, b = octets(signs[0], *left), octets(signs[1], *right)
    # The pairs that overflow the 16-bit sums of `vpmaddubsw`.
    a[..., 0, :], b[..., 0], b[..., 1] = np.iinfo(a.dtype).max, np.iinfo(b.dtype).max, np.iinfo(b.dtype).min
    inputs, weights = {"a": a, "az": signs[0](7)}, {"bz": octets(signs[1], right[-1])}
    (weights if constant else inputs)["b"] = b
    model = build(tenstow.folder, "y = MatMulInteger(a, b, az, bz)", inputs, weights, fixed=not constant)
    want = (a.astype(np.int32) - 7) @ (b.astype(np.int32) - weights["bz"])
    for flags, isa in CPUS:
        np.testing.assert_array_equal(tenstow.run(model, inputs, *flags, isa=isa)[1]["y"], want, strict=True)


def test_integer_matmul_with_a_zero_point_for_each_row(tenstow):
    inputs = {"a": octets(U8, 5, 9), "b": octets(I8, 9, 4), "az": octets(U8, 5)}
    got = tenstow.run(build(tenstow.folder, "y = MatMulInteger(a, b, az)", inputs), inputs)[1]["y"]
    np.testing.assert_array_equal(
        got, (inputs["a"].astype(np.int32) - inputs["az"][:, None]) @ inputs["b"], strict=True
    )


WINDOWS = [
    ((2, 3, 23, 19), (21, 3, 7, 7), "strides=[2,2], pads=[3,3,3,3]"),
    ((1, 50, 9, 8), (70, 50, 3, 3), "pads=[1,0,1,2]"),
    ((2, 12, 8, 9), (18, 4, 2, 3), "group=3, dilations=[2,2], pads=[1,1,1,1]"),
    ((1, 21, 9, 7), (21, 1, 3, 3), "group=21, pads=[1,1,1,1]"),
    ((2, 40, 15), (34, 20, 1), "group=2"),
]


@pytest.mark.parametrize(("image", "filters", "attributes"), WINDOWS)
def test_integer_and_linear_conv(check, check_steps, image, filters, attributes):
    x, w = {"x": octets(U8, *image)}, {"w": octets(U8, *filters)}
    check(f"y = ConvInteger<{attributes}>(x, w, xz, wz)", {**x, **w}, {"xz": U8(100), "wz": U8(131)}, fixed=True)
    zeros = {"xz": U8(100), "wz": np.full(filters[0], 131, U8), "yz": U8(120)}
    factors = {"xs": scales(), "ws": scales(filters[0]), "ys": np.float32(0.2)}
    weights = {**w, **zeros, **factors, "b": (noise(filters[0]) * 9000).astype(np.int32)}
    check_steps(f"y = QLinearConv<{attributes}>(x, xs, xz, w, ws, wz, ys, yz, b)", x, weights)


def test_a_dynamically_quantised_layer_is_one_product(tenstow):
    body = """q, s, z = DynamicQuantizeLinear(x) both = Mul(s, ws) i = MatMulInteger(q, w, z, wz) f = Cast<to=1>(i)
              p = Mul(f, both) b = Add(bias, p) r = Add(b, x) y = Relu(r)"""
    inputs = {"x": noise(3, 50, 70)}
    weights = {"w": octets(U8, 70, 70), "wz": octets(U8, 70), "ws": scales(70), "bias": noise(70)}
    model = build(tenstow.folder, body, inputs, weights, fixed=True)
    tenstow.check(model, inputs, targets=EVERYWHERE)
    assert launches(tenstow, model, inputs)[-1] == "integer_matmul+bias+residual+relu"


def test_dynamic_quantisation_of_zeros(check):
    check("y, s, z = DynamicQuantizeLinear(x)", {"x": np.zeros((3, 40), np.float32)}, outputs="y, s, z")


def test_a_qdq_network_runs_on_integers(tenstow, check_steps):
    body = """t = Transpose<perm=[0,3,1,2]>(x) a = DequantizeLinear(t, xs, xz) k = DequantizeLinear<axis=0>(w, ws, wz)
              c = Conv<pads=[1,1,1,1], group=2>(a, k, bias) r = Relu(c) y = QuantizeLinear(r, ys, xz)"""
    inputs = {"x": octets(U8, 2, 9, 8, 60)}
    weights = {"w": octets(I8, 70, 30, 3, 3), "ws": scales(70), "wz": octets(I8, 70) // 8, "bias": noise(70)}
    model = check_steps(body, inputs, {**weights, "xs": scales(), "xz": U8(90), "ys": np.float32(0.3)})
    assert launches(tenstow, model, inputs)[0] == "integer_conv+bias+relu+quantize"
    assert weight_bytes(tenstow, model, inputs) < 2 * weights["w"].nbytes


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("quantised_input", [True, False])
def test_dequantised_weights_stay_bytes(tenstow, rows, quantised_input):
    body = f"""f = DequantizeLinear(table, s, z) e = Gather(f, ids) q = QuantizeLinear(e, s, z)
               d = DequantizeLinear(q, s, z) k = DequantizeLinear<axis=0>(w, ws, wz)
               y = Gemm<transB=1>({"d" if quantised_input else "e"}, k, ws)"""
    weights = {"table": octets(U8, 300, 901), "w": octets(I8, 125, 901), "ws": scales(125), "wz": octets(I8, 125)}
    inputs = {"ids": np.arange(rows) * 7}
    model = build(tenstow.folder, body, inputs, {**weights, "s": scales(), "z": U8(128)})
    tenstow.check(model, inputs, targets=EVERYWHERE)
    product = ["integer_matmul+bias"] if quantised_input else ["map", "blocked_matmul+bias"]
    assert launches(tenstow, model, inputs) == ["gather", *product]


@pytest.mark.parametrize("dtype", [U8, I8, np.int16])
@pytest.mark.parametrize(
    ("attributes", "shape"),
    [("axis=1", ()), ("axis=-2", (12,)), ("block_size=4", (2, 3, 37)), ("block_size=5", (2, 3, 37))],
)
def test_quantize_and_dequantize(check, dtype, attributes, shape):
    body = f"q = QuantizeLinear<{attributes}>(x, s, z) y = DequantizeLinear<{attributes}>(q, s, z)"
    weights = {
        "s": scales(*shape),
        "z": (octets(U8, 999)[: np.prod(shape, dtype=int)] // 2).reshape(shape).astype(dtype),
    }
    check(body, {"x": noise(2, 12, 37)}, weights, outputs="q, y", opset=21, fixed=True)


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize(
    ("bits", "block", "depth", "zeros"),
    [(4, 32, 1000, "packed"), (4, 16, 77, None), (4, 64, 192, "float"), (8, 32, 96, "packed"), (2, 16, 83, "packed")],
)
def test_matmul_of_few_bits(tenstow, rows, bits, block, depth, zeros):
    count = -(-depth // block)
    weights = {"w": octets(U8, 125, count, block * bits // 8), "s": scales(125 * count), "bias": noise(125)}
    if zeros:
        weights["z"] = noise(125 * count) + 8 if zeros == "float" else octets(U8, 125 * -(-count * bits // 8))
    attributes = f"K={depth}, N=125, bits={bits}, block_size={block}"
    zero_points = "z" if zeros else '""'
    body = f'y = com.microsoft.MatMulNBits<{attributes}>(x, w, s, {zero_points}, "", bias)'
    inputs = {"x": noise(1, rows, depth)}
    model = build(tenstow.folder, body, inputs, weights)
    tenstow.check(model, inputs, targets=EVERYWHERE if rows > 1 else CPUS)
    assert launches(tenstow, model, inputs) == ["blocked_matmul+bias"]
    assert weight_bytes(tenstow, model, inputs) < 1.1 * sum(weight.nbytes for weight in weights.values())


@pytest.mark.parametrize(
    "body",
    [
        "DynamicQuantizeMatMul(x, w, ws, wz, bias)",
        "MatMulIntegerToFloat(a, w, s, ws, z, wz, bias)",
        "QGemm<alpha=0.5>(a, s, z, w, ws, wz, sums)",
    ],
)
def test_microsoft_products(check, body):
    weights = {"w": octets(U8, 50, 21), "ws": scales(21), "wz": octets(U8, 21), "bias": noise(21), "s": scales()}
    weights |= {"z": U8(99), "sums": (noise(21) * 9000).astype(np.int32)}
    check(f"y = com.microsoft.{body}", {"x": noise(7, 50), "a": octets(U8, 7, 50)}, weights)


@pytest.mark.parametrize(
    "body",
    [
        "QLinearMatMul(a, s, z, m, s, z, wide, z)",
        "com.microsoft.QLinearAdd(a, s, z, b, t, z, s, z)",
        "com.microsoft.QLinearMul(a, s, z, b, t, z, s, z)",
        "com.microsoft.QLinearSigmoid(a, s, z, t, z)",
        "com.microsoft.QLinearLeakyRelu<alpha=0.3>(a, s, z, t, z)",
        "com.microsoft.QLinearSoftmax<axis=-1, opset=13>(a, s, z, unit, z)",
        "com.microsoft.QLinearConcat<axis=1>(t, z, a, s, z, a, t, z)",
        "com.microsoft.QLinearWhere(which, a, s, z, b, t, z, t, z)",
        "com.microsoft.QLinearGlobalAveragePool<channels_last=1>(a, s, z, t, z)",
        "com.microsoft.QLinearAveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(a, s, z, t, z)",
    ],
)
def test_linear_operators(check_steps, body):
    weights = {"s": np.float32(0.0213), "t": np.float32(0.00517), "wide": np.float32(0.11), "z": U8(120)}
    weights |= {"unit": np.float32(1 / 256), "m": octets(U8, 9, 20), "b": octets(U8, 9), "which": noise(9) > 0}
    check_steps(f"y = {body}", {"a": octets(U8, 3, 5, 6, 9)}, weights)


def test_bad_quantisation_is_refused_by_its_cause(tenstow):
    x, weights = {"x": noise(4, 32)}, {"w": octets(U8, 8, 1, 16), "s": scales(8), "z": octets(U8, 8)}
    for body, cause in [
        ("com.microsoft.MatMulNBits<K=32, N=8, bits=3, block_size=32>(x, w, s)", "3 bits"),
        ("com.microsoft.MatMulNBits<K=32, N=9, block_size=32>(x, w, s)", "cannot reshape"),
        ("com.microsoft.MatMulNBits<K=32, N=8>(x, w, s)", "blocks of 0"),
        ("QuantizeLinear(x, s, z)", "cannot be broadcast"),
        ("MatMulInteger(x, w)", "int8 or uint8, not float32"),
    ]:
        assert cause in tenstow.refusal("inspect", build(tenstow.folder, f"y = {body}", x, weights, fixed=True))


@pytest.mark.parametrize("rows", [1, 21])
@pytest.mark.parametrize("half", [10, 16])
def test_half_weights_behind_a_cast_stay_half(tenstow, rows, half):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(half)
    weights = {"table": noise(190, 900).astype(dtype), "filters": noise(64, 190, 3).astype(dtype)}
    body = """t = Cast<to=1>(table) e = Gather(t, ids) u = Transpose(t) p = MatMul(e, u) r = Transpose<perm=[0,2,1]>(p)
              f = Cast<to=1>(filters) y = Conv<pads=[1,1]>(r, f)"""
    inputs = {"ids": np.arange(rows)[None] * 3}
    model = build(tenstow.folder, body, inputs, weights)
    tenstow.check(model, inputs, targets=EVERYWHERE)
    for flags, _ in (EVERYWHERE[0], EVERYWHERE[-1]):
        assert weight_bytes(tenstow, model, inputs, *flags) < 1.05 * sum(weight.nbytes for weight in weights.values())
        assert launches(tenstow, model, inputs, *flags) == ["gather", "map", "matmul", "conv", "copy"]


def test_a_half_float_layer_fuses_as_float32_does(tenstow):
    body = """h = Cast<to=10>(x) p = MatMul(h, w) b = Add(p, bias) d = Div(b, root) e = Erf(d) o = Add(e, one)
              m = Mul(b, o) g = Mul(m, half) n = LayerNormalization(g, bias, bias) r = Reshape(n, shape)
              y = Cast<to=1>(r)"""
    numbers = {"w": noise(150, 128) / 12, "bias": noise(128), "root": np.sqrt(2), "one": 1, "half": 0.5}
    weights = {name: np.asarray(value, np.float16) for name, value in numbers.items()}
    inputs = {"x": noise(9, 150)}
    model = build(tenstow.folder, body, inputs, {**weights, "shape": ints(-1, 64)})
    tenstow.check(model, inputs, 2e-3, EVERYWHERE)
    # The maps round where the model casts.
    assert launches(tenstow, model, inputs) == ["map", "matmul+bias+gelu", "normalize", "map"]


def test_a_cast_to_half_floats_still_rounds(check):
    check("s = Neg(x) h = Cast<to=10>(s) y = Cast<to=1>(h)", {"x": noise(99)}, tolerance=0)


@pytest.mark.parametrize("rows", [1, 9])
def test_subnormal_half_weights_keep_their_values(check, rows):
    weights = {"w": (noise(70, 83) * 1e-5).astype(np.float16), "large": np.float32(1e5)}
    check("f = Cast<to=1>(w) p = MatMul(x, f) y = Mul(p, large)", {"x": noise(rows, 70)}, weights)


def test_half_float_scores_that_are_widened_for_the_softmax_are_never_stored(tenstow):
    body = """s = MatMul(q, k) wide = Cast<to=1>(s) p = Softmax(wide) values = Cast<to=1>(v) y = MatMul(p, values)"""
    shapes = {"q": (2, 9, 8), "k": (2, 8, 12), "v": (2, 12, 8)}
    inputs = {name: noise(*shape, dtype=np.float16) for name, shape in shapes.items()}
    model = build(tenstow.folder, body, inputs, fixed=True)
    tenstow.check(model, inputs, 2e-3, EVERYWHERE)
    assert launches(tenstow, model, inputs)[-1] == "attention"
