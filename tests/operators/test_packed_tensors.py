"""Tensors of 2 and 4 bits, and quantisation by blocks: their answers, their launches, and the size of their weights."""

import numpy as np
import onnx
import pytest
import tenstow as runtime
from conftest import CPUS, OPENCL, assert_identical
from graphs import build, ints, noise
from ml_dtypes import iinfo, int2, int4, uint2, uint4
from onnx.reference import ReferenceEvaluator
from onnx.reference.ops.op_dequantize_packed import GGUF_BLOCK_SIZES, GGUF_FORMATS

U8, I8, F16, F32 = np.uint8, np.int8, np.float16, np.float32
TOLERANCES = {F32: 2e-5, F16: 2e-3}


def codes(dtype, *shape):
    return np.random.default_rng(shape).integers(iinfo(dtype).min, iinfo(dtype).max + 1, shape).astype(dtype)


def scales(dtype, *shape):
    return np.asarray(np.abs(noise(*shape)) / 100 + 0.005, dtype)


def quantized(dtype, shape, axis, block, scale_type=F32, zeros=True):
    """Weights, and the node that makes `d` of them. `block` is 0 for a scale to each slice, and None for just one."""
    sizes = [-(-size // block) if index == axis else size for index, size in enumerate(shape)] if block else []
    sizes = [shape[axis]] if block == 0 else sizes
    weights = {"w": codes(dtype, *shape), "s": scales(scale_type, *sizes)}
    weights |= {"z": codes(dtype, *sizes)} if zeros else {}
    return weights, f"d = DequantizeLinear<axis={axis}, block_size={block or 0}>({', '.join(weights)})"


def launches(tenstow, model):
    code = tenstow.report("inspect", model, "--bytecode")["bytecode"]
    return [line.split()[1] for line in code.splitlines() if line.split()[:1] == ["launch"]]


def assert_packed(tenstow, model, inputs, floats, slack=1.25):
    """Checks that the weights take about what the file does, and that a run has no room for so many `floats`."""
    [plan] = tenstow.report("plan", model, "--inputs", tenstow.save(inputs), "--threads", 1)["devices"]
    assert plan["weight_bytes"] < slack * model.stat().st_size
    assert plan["peak_bytes"] - plan["weight_bytes"] < 4 * floats


@pytest.mark.parametrize(
    ("dtype", "shape", "axis", "block", "scale_type", "zeros"),
    [
        (int4, (1024, 768), 0, 32, F32, False),
        (uint4, (768, 1024), 1, 32, F16, True),
        (int4, (1001, 765), 0, 64, F16, True),
        (uint4, (765, 1001), 1, 16, F32, False),
        (int4, (1001, 768), 1, 0, F32, True),
        (uint4, (1024, 765), 0, None, F32, True),
        (int2, (1001, 765), 0, 128, F32, True),
        (I8, (1024, 768), 0, 32, F32, True),
        (U8, (768, 1001), 1, 128, F16, False),
    ],
)
def test_dequantized_weights_are_multiplied_as_stored(tenstow, dtype, shape, axis, block, scale_type, zeros):
    weights, body = quantized(dtype, shape, axis, block, scale_type, zeros)
    is_transposed = shape[0] < shape[1]
    inputs = {"x": noise(3, max(shape), dtype=scale_type)}
    body += " y = Gemm<transB=1>(x, d)" if is_transposed else " y = MatMul(x, d)"
    model = build(tenstow.folder, body, inputs, weights, opset=25)
    tenstow.check(model, inputs, TOLERANCES[scale_type], CPUS[:1] + OPENCL if block == 32 else CPUS[:1])
    assert [launch for launch in launches(tenstow, model) if launch != "map"] == ["blocked_matmul"]
    assert_packed(tenstow, model, inputs, weights["w"].size)


@pytest.mark.parametrize(
    "body",
    [
        "b = DequantizeLinear<axis=0>(rows, s) d = Reshape(b, shape)",
        "c = Cast<to=3>(w) r = Reshape(s, by_row) d = DequantizeLinear<axis=1, block_size=32>(c, r)",
    ],
)
def test_other_spellings_of_blocks_fuse_too(tenstow, body):
    weights = {"w": codes(int4, 768, 1024), "s": scales(F32, 768 * 32)}
    weights |= {"rows": codes(uint4, 768 * 32, 32), "by_row": ints(768, 32), "shape": ints(768, 1024)}
    inputs = {"x": noise(2, 1024)}
    model = build(tenstow.folder, f"{body} t = Transpose(d) y = MatMul(x, t)", inputs, weights, opset=21)
    tenstow.check(model, inputs, targets=CPUS[:1])
    assert launches(tenstow, model) == ["blocked_matmul"]
    assert_packed(tenstow, model, inputs, weights["w"].size, slack=0.7)


def test_weights_that_the_model_quantises_are_held_in_4_bits(tenstow):
    weights, body = quantized(int4, (1000, 768), 0, 32, zeros=False)
    weights["f"] = noise(*weights.pop("w").shape) / 20
    body = f"w = QuantizeLinear<axis=0, block_size=32, output_dtype=22>(f, s) {body} y = MatMul(x, d)"
    inputs = {"x": noise(2, 1000)}
    model = build(tenstow.folder, body, inputs, weights, opset=21)
    tenstow.check(model, inputs, targets=CPUS[:1])
    assert_packed(tenstow, model, inputs, weights["f"].size, slack=0.2)


@pytest.mark.parametrize(("shape", "axis"), [((4500, 1024), 1), ((1024, 4501), 0)])
def test_a_tied_table_is_held_once_and_can_be_streamed(tenstow, shape, axis):
    weights, body = quantized(int4, shape, axis, 32)
    table, head = "dt" if axis else "td"
    body, inputs = f"{body} t = Transpose(d) e = Gather({table}, i) y = MatMul(e, {head})", {"i": ints(4499, 0, -7)}
    model = build(tenstow.folder, body, inputs, weights, opset=21)
    tenstow.check(model, inputs, targets=CPUS[:1])
    assert_packed(tenstow, model, inputs, weights["w"].size / 8, slack=1.05)


def test_weights_from_outside_a_loop_fuse_inside_it(tenstow):
    weights, body = quantized(int4, (1024, 1024), 0, 32, F16)
    body += """ y = Loop<body = step (int64 i, bool go, float16[?,?] a) => (bool on, float16[?,?] b)
                         { on = Identity(go) b = MatMul(a, d) }>(n, "", x)"""
    inputs = {"x": noise(2, 1024, dtype=F16), "n": np.array(2)}
    model = build(tenstow.folder, body, inputs, weights, opset=21)
    tenstow.check(model, inputs, 2e-3, CPUS[:1])
    assert_packed(tenstow, model, inputs, weights["w"].size)


@pytest.mark.parametrize(
    ("dtype", "axis", "block", "scale_type", "along"),
    [(int4, 1, 32, F32, 0), (uint4, 0, 32, F16, 0), (int4, 0, 16, F32, 1), (I8, 1, 64, F16, 0), (uint2, 0, 0, F32, 0)],
)
def test_only_the_rows_that_are_looked_up_are_dequantised(tenstow, dtype, axis, block, scale_type, along):
    weights, body = quantized(dtype, (1001, 765), axis, block, scale_type)
    inputs = {"i": ints([0, 764, -1], [-765, 33, 33])}
    model = build(tenstow.folder, f"{body} y = Gather<axis={along}>(d, i)", inputs, weights, opset=25)
    tenstow.check(model, inputs, 0, CPUS[:1] + OPENCL if block == 32 else CPUS[:1])
    assert_packed(tenstow, model, inputs, weights["w"].size / 8)
    assert "1001 is out of range" in tenstow.refusal("run", model, "--inputs", tenstow.save({"i": ints([1001])}))


@pytest.mark.parametrize(
    "body",
    [
        # The blocks run along the rows, or the model rounds the weights.
        "d = DequantizeLinear<axis=1, block_size=32>(w, across) y = MatMul(x, d)",
        "d = DequantizeLinear(w, one) h = Cast<to=10>(d) f = Cast<to=1>(h) y = MatMul(x, f)",
        "f = Cast<to=1>(w) y = MatMul(x, f)",
        "r = DequantizeLinear(w, one) d = Reshape(r, filters) u = Unsqueeze(x, last) y = Conv(u, d)",
    ],
)
def test_weights_that_cannot_fuse_are_unpacked_by_each_run(tenstow, body):
    weights = {"w": codes(int4, 511, 511), "across": scales(F32, 511, 16), "one": scales(F32)}
    weights |= {"filters": ints(511, 511, 1), "last": ints(2)}
    inputs = {"x": noise(2, 511)}
    model = build(tenstow.folder, body, inputs, weights, opset=21)
    tenstow.check(model, inputs, targets=CPUS[:1])
    assert "blocked_matmul" not in launches(tenstow, model)
    assert_packed(tenstow, model, inputs, np.inf, slack=1.05)


@pytest.mark.parametrize("form", ["raw", "int32_data", "external", "Constant"])
@pytest.mark.parametrize("dtype", [int4, uint2])
def test_each_way_to_store_an_odd_number_of_values(tenstow, form, dtype):
    values, body = codes(dtype, 3, 5, 7), "t = Transpose<perm=[2,0,1]>(w) f = Flatten(t) y = Cast<to=6>(f)"
    path = build(tenstow.folder, body, {}, opset=25)
    model, tensor = onnx.load(path), onnx.numpy_helper.from_array(values, "w")
    if form == "int32_data":
        tensor.int32_data.extend(tensor.raw_data)
        tensor.ClearField("raw_data")
    if form == "Constant":
        model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=tensor))
    else:
        model.graph.initializer.append(tensor)
    onnx.save(model, path, save_as_external_data=form == "external", size_threshold=0)
    assert_identical(tenstow.run(path, {})[1], {"y": values.astype(np.int32).transpose(2, 0, 1).reshape(7, 15)})


@pytest.mark.parametrize(("dtype", "code"), [(int4, 22), (uint4, 21), (int2, 26)])
def test_casts_wrap_and_quantisation_saturates(tenstow, dtype, code):
    body = f"""a = Cast<to={code}>(x) cast = Cast<to=1>(a) n = Cast<to=7>(x) b = CastLike(n, z) like = Cast<to=3>(b)
               q = QuantizeLinear<block_size=4>(x, s, z) blocks = DequantizeLinear<block_size=4>(q, s, z)
               p = QuantizeLinear<output_dtype={code}>(x, one) t = Transpose(p) plain = DequantizeLinear(t, one)"""
    inputs = {"x": np.arange(-75, 75, dtype=F32).reshape(15, 10) / 4}
    weights = {"s": scales(F32, 15, 3) * 100, "z": codes(dtype, 15, 3), "one": F32(1)}
    model = build(tenstow.folder, body, inputs, weights, outputs="cast, like, blocks, plain", opset=25)
    tenstow.check(model, inputs, 0, CPUS[:1] + OPENCL if dtype == int4 else CPUS[:1])


@pytest.mark.parametrize("opset", [21, 23])
def test_half_floats_are_divided_as_the_opset_says(check, opset):
    check("y = QuantizeLinear(x, s, z)", {"x": noise(5000, dtype=F16)}, {"s": F16(0.0523), "z": I8(0)}, opset=opset)


@pytest.mark.parametrize(
    ("dtype", "bits", "shape", "along", "axis", "scale_type", "zeros"),
    [
        (U8, 4, (900, 48), 0, 1, F32, False),
        (U8, 4, (900, 41), 0, -1, F16, True),
        (U8, 2, (90, 3, 40), 0, 2, F32, True),
        (U8, 8, (900, 70), 0, 1, F32, True),
        (int4, 4, (900, 64), 0, 1, F16, False),
        (uint4, 4, (901, 35), 0, 0, F32, True),
        (int4, 4, (70, 90, 5), -2, 0, F32, True),
    ],
)
def test_gather_block_quantized(tenstow, dtype, bits, shape, along, axis, scale_type, zeros):
    per_byte, sizes = 8 // bits if dtype == U8 else 1, list(shape)
    sizes[-1] *= per_byte
    sizes[axis] = -(-sizes[axis] // 32)
    weights = {"w": codes(dtype, *shape), "s": scales(scale_type, *sizes)}
    weights |= {"z": codes(dtype, *sizes[:-1], -(-sizes[-1] // per_byte))} if zeros else {}
    attributes = f"bits={bits}, block_size=32, gather_axis={along}, quantize_axis={axis}"
    body = f"y = com.microsoft.GatherBlockQuantized<{attributes}>(w, i, s{', z' * zeros})"
    # Those that are out of range give zeros.
    size = shape[along]
    inputs = {"i": np.array([[0, 45, size - 1, size], [-1, -size, -size - 1, 2**31 - 1]], np.int32 if zeros else int)}
    model = build(tenstow.folder, body, inputs, weights, opset=21)
    tenstow.check(model, inputs, 0, CPUS[:1] + OPENCL if scale_type == F16 else CPUS[:1])
    assert_packed(tenstow, model, inputs, np.inf)


def gguf_blocks(name, rows, columns):
    """Random blocks whose values are finite and moderate, and the node that makes `d` of them."""
    values, size = GGUF_BLOCK_SIZES[GGUF_FORMATS[f"gguf:{name}"]]
    blocks = codes(U8, rows * columns // values, size).copy()
    floats = {"q2_k": [80, 82], "q3_k": [108], "q6_k": [208], "tq1_0": [52], "tq2_0": [64], "q8_k": [2], "nvfp4": []}
    starts = floats.get(name, [0, 2] if name in ("q4_1", "q5_1", "q4_k", "q5_k") else [0])
    if name == "mxfp4":
        blocks[:, 0] = blocks[:, 0] % 8 + 120
    elif starts:
        blocks[:, np.add(starts, 1)] &= 0xBB
        # A scale of zero leaves only the offset.
        blocks[1, starts[0] : starts[0] + 2] = 0
    return blocks.ravel(), f'd = DequantizePacked<format="gguf:{name}", shape=[{rows},{columns}]>(w)'


@pytest.mark.parametrize(
    "name",
    """q1_0 q2_0 q4_0 q4_1 q5_0 q5_1 q8_0 q8_1 q2_k q3_k q4_k q5_k q6_k q8_k iq4_nl iq4_xs tq1_0 tq2_0 mxfp4
    nvfp4""".split(),
)
def test_gguf_blocks_as_data_and_as_weights(tenstow, name):
    # ONNX Runtime lacks the operator.
    blocks, body = gguf_blocks(name, 70, 512)
    model = build(tenstow.folder, body, {"w": blocks}, outputs="d", opset=29)
    [want] = ReferenceEvaluator(str(model)).run(None, {"w": blocks})
    np.testing.assert_array_equal(runtime.InferenceSession(model).run(None, {"w": blocks})[0], want, strict=True)

    inputs = {"x": noise(3, 512), "i": ints(69, 0, -2)}
    body += " y = Gemm<transB=1>(x, d) rows = Gather(d, i)"
    model = build(tenstow.folder, body, inputs, {"w": blocks}, outputs="y, rows", opset=29)
    results = runtime.InferenceSession(model).run(None, inputs)
    for got, expected in zip(results, [inputs["x"] @ want.T, want[inputs["i"]]], strict=True):
        np.testing.assert_allclose(got, expected, 0, 1e-5 * np.abs(expected).max(), strict=True)
    assert "blocked_matmul" in launches(tenstow, model)


@pytest.mark.parametrize(("name", "slack"), [("q4_0", 1.05), ("q4_k", 1.4)])
def test_gguf_weights_stay_small_and_can_be_streamed(tenstow, name, slack):
    (blocks, body), inputs = gguf_blocks(name, 4096, 2048), {"x": noise(1, 2048)}
    model = build(tenstow.folder, f"{body} y = Gemm<transB=1>(x, d)", inputs, {"w": blocks}, opset=29)
    assert_packed(tenstow, model, inputs, 4096 * 2048 / 8, slack)
    plan = ("plan", model, "--inputs", tenstow.save(inputs))
    limit = ("--memory-limit", tenstow.report(*plan)["devices"][0]["minimum_limit_bytes"])
    assert tenstow.report(*plan, *limit)["devices"][0]["streamed_bytes"] >= blocks.size
    assert_identical(tenstow.run(model, inputs, *limit)[1], tenstow.run(model, inputs)[1])


def test_a_compiled_model_decodes_gguf_blocks(tenstow):
    blocks, body = gguf_blocks("q5_k", 2, 256)
    model, inputs = build(tenstow.folder, body, {"w": blocks}, outputs="d", opset=29), {"w": blocks}
    tenstow.check_compiled(model, inputs, tenstow.run(model, inputs)[1], [], "")


def test_bad_blocks_are_refused_by_their_cause(tenstow):
    x = {"x": noise(4, 32), "i": ints(1)}
    weights = {"w": codes(int4, 4, 32), "b": codes(U8, 4, 18), "v": codes(U8, 36), "s": scales(F32, 4, 2)}
    gather = "com.microsoft.GatherBlockQuantized"
    for body, cause in [
        ("Identity(w)", "output 'y': int4"),
        ("Cast<to=21>(x)", "output 'y': uint4"),
        ("Add(w, w)", "input 0 cannot be int4"),
        ("DequantizeLinear<block_size=8>(w, s)", "2 scales or zero points for 4 blocks"),
        ("DequantizeLinear<block_size=9223372036854775807>(w, s)", "block_size"),
        (f"{gather}<block_size=32>(w, i, s)", "axis 1 of scales has size 2"),
        (f"{gather}<block_size=0>(w, i, s)", "block_size is 0"),
        (f"{gather}<block_size=32, bits=3>(b, i, s)", "3 bits"),
        (f"{gather}<block_size=32, gather_axis=1>(b, i, s)", "axis that is packed"),
        (f"{gather}<block_size=32>(b, i, s, b)", "axis 1 of zero_points has size 18"),
        (f"{gather}<block_size=32>(b, x, s)", "indices cannot be float32"),
        ('DequantizePacked<format="gguf:iq2_xs", shape=[256]>(v)', "'gguf:iq2_xs' is not supported"),
        ('DequantizePacked<format="gguf:q4_0", shape=[3,32]>(v)', "36 bytes, but its shape takes 54"),
        ('DequantizePacked<format="gguf:q4_0", shape=[4,16]>(v)', "whole blocks of 32"),
        ('DequantizePacked<format="gguf:q4_0", shape=[4,32]>(b)', "rank 2"),
    ]:
        assert cause in tenstow.refusal("inspect", build(tenstow.folder, f"y = {body}", x, weights, opset=29))
    model = build(tenstow.folder, "y = Cast<to=1>(x)", {"x": weights["w"]}, opset=21)
    assert "input 'x': int4" in tenstow.refusal("inspect", model)

    short = onnx.load(build(tenstow.folder, "y = Cast<to=1>(w)", {}, weights, opset=21))
    short.graph.initializer[0].dims[0] = 5
    onnx.save(short, model)
    assert "int4 [5, 32] takes 80 bytes, but it has 64" in tenstow.refusal("inspect", model)
