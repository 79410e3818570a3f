"""Folded constants, lists of numbers and sparse weights are made again from the file, and not held beside the limit."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from conftest import BINARY
from graphs import build, ints, noise
from onnx import TensorProto, helper, numpy_helper

MEASURE = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def resident_mib(tenstow, model, inputs):
    """The peak of a run under a limit of 8 MiB. A child inherits its parent's peak, so a new process starts it."""
    run = [BINARY, "run", model, "-i", tenstow.save(inputs), "--memory-limit", "8MiB", "--threads", "2"]
    return int(subprocess.check_output([sys.executable, "-S", "-c", MEASURE, *run])) / 1024


def varint(number):
    number &= (1 << 64) - 1
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(tag, contents):
    return varint(tag << 3 | 2) + varint(len(contents)) + contents


def with_initializer(model, encoded, after=b""):
    """Appends an encoded tensor to the graph, as protobuf merges a message that comes twice."""
    model.write_bytes(model.read_bytes() + field(7, field(5, encoded)) + after)
    return model


def header(values):
    return TensorProto(name="w", dims=values.shape, data_type=helper.np_dtype_to_tensor_dtype(values.dtype))


def listed(values):
    """The field that lists such values, its wire type, and each of them as it is written there."""
    flat = values.ravel()
    if values.dtype in (np.float32, np.float64):
        return *{4: (4, 5), 8: (10, 1)}[values.itemsize], [value.tobytes() for value in flat]
    tag = {"int64": 7, "uint32": 11, "uint64": 11}.get(values.dtype.name, 5)
    return tag, 0, [varint(number) for number in (flat.view("u2") if flat.dtype == "f2" else flat).tolist()]


def spellings(values):
    tag, wire_type, numbers = listed(values)

    def unpacked(part):
        return b"".join(varint(tag << 3 | wire_type) + number for number in part)

    yield field(tag, b"".join(numbers))
    yield unpacked(numbers)
    yield (
        field(tag, b"".join(numbers[:7])) + unpacked(numbers[7:9]) + field(tag, b"") + field(tag, b"".join(numbers[9:]))
    )


@pytest.mark.parametrize("dtype", ["?", "i1", "u1", "i2", "f2", "i4", "u4", "f4", "i8", "u8", "f8"])
def test_a_list_may_be_packed_or_not_or_in_parts(tenstow, tmp_path, dtype):
    random = np.random.default_rng(1)
    bits = random.integers(-(1 << 63), 1 << 63, (211, 199)) >> random.integers(0, 64, (211, 199))
    values = (noise(211, 199) if dtype[0] == "f" else bits > 0 if dtype == "?" else bits).astype(dtype)
    inputs = {"rows": ints(210, 0, 97, 98, 5)}
    for spelling in spellings(values):
        model = build(
            tmp_path,
            "y = Gather(w, rows) z = Identity(w) p = Gather(w, at)",
            inputs,
            {"at": ints(83, 165)},
            outputs="y, z, p",
        )
        outputs = tenstow.run(with_initializer(model, header(values).SerializeToString() + spelling), inputs)[1]
        for name, want in {"y": values[inputs["rows"]], "z": values, "p": values[[83, 165]]}.items():
            np.testing.assert_array_equal(outputs[name], want, strict=True)


def test_a_list_ends_with_its_tensor(tenstow, tmp_path):
    """The model's version has the same key as `int32_data`."""
    values = np.array([3, -1, 7], np.int32)
    tensor = header(values).SerializeToString() + list(spellings(values))[1]
    model = with_initializer(build(tmp_path, "y = Neg(w)", {}), tensor, after=b"\x28\x02")
    np.testing.assert_array_equal(tenstow.run(model, {})[1]["y"], -values)


@pytest.mark.parametrize(
    ("dtype", "damaged", "message"),
    [
        ("i8", field(7, b"\x01\x02"), "tensor 'w': int64 [3] takes 24 bytes, but it has 16"),
        ("i4", field(5, b"\x01\x02\x03\x04"), "tensor 'w': int32 [3] takes 12 bytes, but it has 16"),
        ("i4", field(7, b"\x01\x02\x03"), "tensor 'w': int32 [3] takes 12 bytes, but it has 0"),
        ("i8", field(7, b"\x01\x02\x83"), "damaged"),
        ("i8", field(7, b"\x01\x02" + b"\xff" * 10 + b"\x01"), "damaged"),
        ("i8", b"\x3a\x7f\x01", "damaged"),
        ("i8", b"\x38\x01\x38", "damaged"),
        ("i8", b"\x3d\x01\x02\x03\x04", "damaged"),
        ("f4", field(4, bytes(13)), "damaged"),
        ("f4", b"\x25\x00\x00", "damaged"),
    ],
    ids=range(10),
)
def test_a_damaged_list_is_refused(tenstow, tmp_path, dtype, damaged, message):
    tensor = header(np.zeros(3, dtype)).SerializeToString() + damaged
    assert message in tenstow.refusal("inspect", with_initializer(build(tmp_path, "y = Neg(w)", {}), tensor))


def test_a_function_may_hand_its_lists_to_any_attribute(check):
    body = "t = Transpose<perm: ints = @value_ints>(v) c = Constant<value_floats: floats = @by>() r = Mul(t, c)"
    function = f'<domain: "custom", opset_import: ["" : 20]> F <value_ints, by> (v) => (r) {{ {body} }}'
    check("y = custom.F<value_ints=[2, 0, 1], by=[1.0, 2.0, 3.0]>(x)", {"x": noise(2, 3, 4)}, functions=function)


def sparse(values, order=slice(None)):
    where = np.flatnonzero(values)[order]
    stored = numpy_helper.from_array(values.ravel()[where], "w")
    return helper.make_sparse_tensor(stored, numpy_helper.from_array(where), values.shape)


def test_a_sparse_weight_may_be_in_any_order(tenstow, tmp_path):
    inputs, values = {"x": noise(2, 500)}, noise(500, 400).clip(0)
    path = build(tmp_path, "y = MatMul(x, w)", inputs)
    model = onnx.load(path)
    model.graph.sparse_initializer.append(
        sparse(values, np.random.default_rng(1).permutation(np.count_nonzero(values)))
    )
    onnx.save(model, path)
    tenstow.check(path, inputs)


def chain(length, link):
    return "c0 = Neg(w) " + " ".join(link.format(last=f"c{n}", next=f"c{n + 1}") for n in range(length))


@pytest.mark.parametrize("size", [20, 128, 150])
def test_long_chains_of_constants_with_many_ways_through_them(check, size):
    """Reading the last would take 2^100 steps if each way were followed."""
    links = chain(100, "s{next} = Sin({last}) {next} = Add(s{next}, {last})")
    body = f"{links} a = MatMul(x, c100) b = MatMul(a, c31) y = MatMul(b, c5)"
    check(body, {"x": noise(2, size)}, {"w": noise(size, size)}, tolerance=1e-4)


def test_a_long_chain_of_short_constants_costs_a_run_nothing(check):
    body = chain(500, "{next} = Sin({last})") + " y = MatMul(x, c500)"
    assert check(body, {"x": noise(2, 30)}, {"w": noise(30, 30)})["devices"][0]["launches"] == 1


def test_a_bad_index_among_constants_is_refused_at_once(tenstow, tmp_path):
    model = build(tmp_path, "y = Gather(w, at)", {}, {"w": noise(3, 500), "at": ints(1, 3)})
    assert "Gather node for 'y'" in tenstow.refusal("inspect", model)


def dequantised(folder, inputs, count):
    body = " ".join(f"v{n} = DequantizeLinear(w{n}, s) h{n + 1} = MatMul(h{n}, v{n})" for n in range(count))
    weights = {f"w{n}": np.ones((128, 128), np.int8) for n in range(count)} | {"s": np.float32(1 / 128)}
    return build(folder, body, inputs, weights, outputs=f"h{count}")


def test_folded_constants_are_inside_the_limit(tenstow, tmp_path):
    """The 600 more would take 37 MiB."""
    inputs = {"h0": noise(1, 128)}
    few, many = (resident_mib(tenstow, dequantised(tmp_path, inputs, count), inputs) for count in (200, 800))
    assert many - few < 12


@pytest.mark.parametrize("form", ["list", "attribute", "sparse"])
def test_a_table_in_any_form_is_inside_the_limit(tenstow, tmp_path, form):
    """The table takes 32 MiB."""
    inputs, values = {"rows": ints(5, 1 << 21, 77)}, np.arange(1 << 22) % 1000
    path = build(tmp_path, "y = Gather(w, rows)", inputs, {"w": values})
    model, raw = onnx.load(path), resident_mib(tenstow, path, inputs)
    del model.graph.initializer[:]
    if form == "list":
        model.graph.initializer.append(
            TensorProto(name="w", dims=values.shape, data_type=TensorProto.INT64, int64_data=values.tolist())
        )
    elif form == "attribute":
        model.graph.node.add(op_type="Constant", output=["w"]).attribute.add(name="value_ints", ints=values.tolist())
    else:
        model.graph.sparse_initializer.append(sparse(values))
    onnx.save(model, path)
    assert resident_mib(tenstow, path, inputs) < raw + 8
    got = tenstow.run(path, inputs, "--memory-limit", "8MiB")[1]["y"]
    np.testing.assert_array_equal(got, values[inputs["rows"]])
