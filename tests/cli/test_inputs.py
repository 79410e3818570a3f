"""Inputs on the command line: the files that people have, and the mistakes that they make."""

import io
import json
import os
import re
import subprocess
import zipfile

import numpy as np
import onnx
import pytest
from conftest import BINARY, command
from graphs import build, noise

BLOCK = np.arange(24).reshape(2, 3, 4)
TYPES = ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "?"]


def npy(array, version=None):
    file = io.BytesIO()
    np.lib.format.write_array(file, array, version)
    return file.getvalue()


def with_header(text, data=b""):
    return b"\x93NUMPY\x02\x00" + len(text).to_bytes(4, "little") + text.encode() + data


@pytest.fixture
def echo(tmp_path):
    """Gives a file to a model that returns an input like `expected`, and checks that this comes back."""

    def check(contents, expected):
        (tmp_path / "given").write_bytes(contents)
        model = build(tmp_path, "y = Identity(x)", {"x": expected})
        done = command("run", model, "-i", f"x={tmp_path}/given", "-o", tmp_path / "out.npz")
        assert done.returncode == 0, done.stderr
        np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["y"], expected, strict=True)
        return done.stderr

    return check


@pytest.mark.parametrize("code", TYPES)
def test_every_form_of_npy_gives_the_same_array(echo, code):
    for array in BLOCK.astype(code), np.array(1, code), BLOCK[:, :0].astype(code):
        swapped = array.astype(array.dtype.newbyteorder(">"))
        for version, form in [((1, 0), array.copy("F")), ((2, 0), swapped), ((3, 0), swapped.copy("F"))]:
            assert echo(npy(form, version), array) == ""


def test_any_byte_but_zero_is_true(echo):
    echo(npy(np.uint8([0, 1, 2, 255]).view(bool)), np.array([False, True, True, True]))


@pytest.mark.parametrize(
    "header",
    [
        "{'descr': '<i8', 'fortran_order': False, 'shape': (2L, 3L, 4L), }\n",
        '{"shape":[2,3,4],"descr":"=i8","fortran_order":False}',
        "{ 'fortran_order' : False , 'descr' : 'i8' , 'shape' : ( 2 , 3 , 4 , ) }  ",
    ],
)
def test_headers_from_other_writers(echo, header):
    echo(with_header(header, BLOCK.tobytes() + b"trailing"), BLOCK)


def test_archives_may_be_compressed_unnamed_or_piped(tenstow, tmp_path, echo):
    inputs = {"a": noise(2, 3), "b": noise(3)}
    model, path = build(tmp_path, "y = Sub(a, b)", inputs), tmp_path / "given.npz"
    expected = tenstow.run(model, inputs)[0]["outputs"]
    np.savez_compressed(path, *inputs.values())
    assert tenstow.report("run", model, "--inputs", path)["outputs"] == expected
    np.savez_compressed(path, **inputs)
    assert tenstow.report("run", model, "-i", f"b={path}", "-i", f"a={path}")["outputs"] == expected
    arguments = [BINARY, "run", model, "--inputs", "/dev/stdin", "-o", "/dev/stdout"]
    piped = subprocess.run(arguments, input=path.read_bytes(), capture_output=True, check=True)
    np.testing.assert_array_equal(np.load(io.BytesIO(piped.stdout))["y"], inputs["a"] - inputs["b"])
    assert "one called 'c', but it has ['a', 'b']" in tenstow.refusal("run", model, "-i", f"c={path}")


@pytest.mark.parametrize(
    ("values", "given", "wanted"),
    [
        ([0.1, -np.inf, np.nan, 1e-60], "float64", "float32"),
        ([-(2**31), 7], "int32", "int64"),
        ([2**31 - 1, 0], "int64", "int32"),
        ([1, 0], "bool", "int64"),
        ([1, 0], "int64", "bool"),
        ([1, -(2**53)], "float64", "int64"),
    ],
)
def test_another_type_is_converted_with_a_note(echo, values, given, wanted):
    array = np.array(values, given)
    assert echo(npy(array), array.astype(wanted)) == f"note: converted input 'x' from {given} to {wanted}\n"


@pytest.mark.parametrize(
    ("value", "given", "wanted"),
    [
        (2**31, "int64", "int32"),
        (-1, "int64", "uint64"),
        (2**63, "uint64", "int64"),
        (2, "int64", "bool"),
        (0.5, "float64", "int64"),
        (2.0**63, "float64", "int64"),
        (np.nan, "float32", "int32"),
        (1e39, "float64", "float32"),
        (70000, "float32", "float16"),
    ],
)
def test_a_value_that_does_not_fit_is_an_error(tenstow, tmp_path, value, given, wanted):
    model = build(tmp_path, "y = Identity(x)", {"x": np.zeros(2, wanted)})
    refusal = tenstow.refusal("run", model, "--inputs", tenstow.save({"x": np.array([0, value], given)}))
    assert f"input 'x' must be {wanted}, but it is {given} and holds" in refusal


def test_errors_name_the_inputs_and_their_shapes(tenstow, tmp_path):
    def refusal(model, **inputs):
        return tenstow.refusal("run", model, "--inputs", tenstow.save(inputs))

    ids, image = np.ones((1, 8), np.int64), noise(1, 3, 6, 5)
    model = build(tmp_path, "a = Neg(ids) b = Abs(mask) y = Mul(a, b)", {"ids": ids, "mask": ids})
    assert "cannot run on 'ids' [1, 8], 'mask' [1, 7]" in refusal(model, ids=ids, mask=ids[:, :7])
    assert "input 'mask' (int64 [?, ?]) is missing" in refusal(model, ids=ids)
    assert "no input 'masks'; it takes 'ids', 'mask'" in refusal(model, ids=ids, masks=ids)

    model = build(tmp_path, "y = Conv(image, w)", {"image": image}, {"w": noise(2, 3, 1, 1)})
    assert "cannot run on 'image' [1, 6, 5, 3]" in refusal(model, image=image.transpose(0, 2, 3, 1))

    model = build(tmp_path, "y = Neg(image) z = Neg(ids)", {"image": image, "ids": ids}, outputs="y, z", fixed=True)
    assert [line.split("input ")[1] for line in refusal(model, image=ids, ids=image).splitlines()] == [
        "'image' must be float32 [1, 3, 6, 5], but it is int64 [1, 8]; are 'image' and 'ids' swapped?",
        "'ids' must be int64 [1, 8], but it is float32 [1, 3, 6, 5]; are 'ids' and 'image' swapped?",
    ]
    for wrong, guess in [
        (image.transpose(0, 2, 3, 1), "[1, 6, 5, 3]; its channels seem to come last"),
        (image.transpose(0, 3, 1, 2), "[1, 5, 3, 6]; its channels seem to come first"),
        (image[0], "[3, 6, 5]; it seems to lack the axis of the batch"),
        (image.astype(np.uint8), "uint8 [1, 3, 6, 5]; scale and convert it"),
    ]:
        assert guess in refusal(model, image=wrong, ids=ids)


@pytest.mark.parametrize("device", ["cpu", "opencl", "cuda"])
def test_a_token_outside_the_vocabulary_and_an_empty_batch(tenstow, tmp_path, cuda_driver, device):
    ids, weights = np.array([[3, 49]]), {"table": noise(50, 8), "w": noise(8, 5)}
    model = build(tmp_path, "a = Gather(table, ids) b = MatMul(a, w) y = Softmax(b)", {"ids": ids}, weights)
    for token in 50, -51, 2**32 + 3:
        refusal = tenstow.refusal("run", model, "--inputs", tenstow.save({"ids": [[3, token]]}), "--device", device)
        assert "input 'ids'" in refusal and f"index {token} is out of range" in refusal and "0 to 49" in refusal
    assert tenstow.run(model, {"ids": ids[:0]}, "--device", device)[1]["y"].shape == (0, 2, 5)


def test_odd_names_and_paths(tenstow, tmp_path):
    names = ["a", "a=b", "serving/x:0", "é ü", "-x", "x.npy"]
    outputs = ["../escaped", f"{tmp_path}/absolute", "C:\\y", "folder/", "é=\n", "y.npy"]
    nodes = [onnx.helper.make_node("Neg", [name], [output]) for name, output in zip(names, outputs, strict=True)]
    infos = ([onnx.helper.make_tensor_value_info(name, 1, [None]) for name in group] for group in (names, outputs))
    folder = tmp_path / os.fsdecode(b"a=b: \xc3\xa9 \xff")
    folder.mkdir()
    graph = onnx.helper.make_graph(nodes, "odd", *infos)
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 20)])
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    inputs = {name: noise(length) for length, name in enumerate(names, 1)}
    singles = []
    for length, name in enumerate(names, 1):
        (folder / f"{length}=.npy").write_bytes(npy(inputs[name]))
        singles += ["-i", f"{name}={folder}/{length}=.npy"]

    for flags in singles, ["--inputs", tenstow.save(inputs)]:
        before = {*tmp_path.rglob("*"), folder / "out.npz"}
        tenstow.report("run", folder / "model.onnx", *flags, "-o", "out.npz", cwd=folder)
        assert set(tmp_path.rglob("*")) == before
        results = np.load(folder / "out.npz")
        assert [results[output].tolist() for output in outputs] == [(-value).tolist() for value in inputs.values()]
    shapes = [f"--shape={name}=4" for name in names]
    assert tenstow.report("plan", folder / "model.onnx", *shapes)["devices"][0]["input_bytes"] == 16 * len(names)

    model = build(tmp_path, "y = Neg(x)", {"x": noise(1)})
    assert tenstow.report("run", model, "-i", folder / "2=.npy")["outputs"][0]["shape"] == [2]


def archive(**members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as writer:
        for name, contents in members.items():
            writer.writestr(name, contents)
    return file.getvalue()


def of_shape(shape):
    return with_header(f"{{'descr': '<f4', 'fortran_order': True, 'shape': {shape}}}")


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (npy(np.array([b"text"])), "its type is '|S4'"),
        (npy(np.array([{}])), "its type is '|O'"),
        (npy(np.zeros(1, "c8")), "its type is '<c8'"),
        (npy(np.zeros(1, "f4,i4")), "records"),
        (b"\x89PNG\r\n", "a picture"),
        (b"1.0,2.0\n", 'starts with "1.0,2.0'),
        (archive(x=b"not an array"), "'x': expected an .npy array"),
        (archive(x=npy(np.float32([1.5]))).replace(np.float32(1.5).tobytes(), bytes(4)), "checksum"),
        (b"\x93NUMPY\x09\x00" + bytes(99), "version 9"),
        (of_shape((-1,)), "shape"),
        (of_shape((2**40,)), "truncated"),
        (of_shape((2**32, 2**32, 4)), "overflows"),
        (of_shape((1,) * 65), "no valid 'shape'"),
        (of_shape("(" * 60), "no valid 'shape'"),
        (with_header("{'scR':" + "[" * 150), "no valid 'descr'"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff{", "claims 4294967295 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_holds_no_tensor_says_why(tenstow, tmp_path, contents, message):
    (tmp_path / "bad").write_bytes(contents)
    refusal = tenstow.refusal("run", build(tmp_path, "y = Neg(x)", {"x": noise(1)}), "--inputs", tmp_path / "bad")
    assert f"{tmp_path}/bad: " in refusal and message in refusal


@pytest.mark.parametrize("kind", ["safetensors", "converted", "fortran", "shape"])
def test_running_out_of_memory_is_an_error(tmp_path, kind):
    model, count = build(tmp_path, "y = ReduceSum(x)", {"x": noise(1, 1)}), 128 << 20
    file = tmp_path / "x"
    if kind == "safetensors":
        header = json.dumps({"x": {"dtype": "F32", "shape": [2, count // 2], "data_offsets": [0, 4 * count]}}).encode()
        file.write_bytes(len(header).to_bytes(8, "little") + header)
        os.truncate(file, 8 + len(header) + 4 * count)
    else:
        shape, dtype = (2, count // 2), "f2" if kind == "converted" else "f4"
        np.lib.format.open_memmap(file, "w+", dtype, shape, fortran_order=kind == "fortran")
    flags = ["--shape", f"x=2x{count // 2}"] if kind == "shape" else ["--inputs", file]
    limited = ["bash", "-c", 'ulimit -v 460000 && exec "$@"', "-", BINARY, "bench", model, "--threads", "1", *flags]
    done = subprocess.run(limited, capture_output=True, text=True)
    assert done.returncode == 1 and re.fullmatch(r"error: input 'x': cpu cannot allocate .*\n", done.stderr)


def test_a_pipe_with_nowhere_to_go_runs_out_of_memory_cleanly(tmp_path):
    model = build(tmp_path, "y = Neg(x)", {"x": noise(1)})
    endless = 'ulimit -v 460000 && (printf PK; cat /dev/zero) | TMPDIR=/dev/null "$@"'
    arguments = ["bash", "-c", endless, "-", BINARY, "run", model, "--threads", "1", "-i", "/dev/stdin"]
    done = subprocess.run(arguments, capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.startswith("error: /dev/stdin: out of memory: "), done.stderr
