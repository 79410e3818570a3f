"""The command line: its reports, its files, and what it says about bad ones."""

import numpy as np
import onnx
import pytest
from conftest import ROOT, command
from graphs import build, noise
from safetensors.numpy import save_file

DIGITS, SEVEN = ROOT / "examples/digits/model.onnx", ROOT / "examples/digits/seven.npy"


def test_the_first_command_of_the_readme():
    line = next(line for line in (ROOT / "README.md").read_text().splitlines() if line.startswith("cargo run"))
    done = command(*line.split(" -- ")[1].split(), cwd=ROOT)
    assert done.stdout.splitlines()[0].split() == ["digit", "int64", "[1]", "7"]
    assert "peak memory" in done.stdout
    assert DIGITS.stat().st_size < 200_000


def test_reports_have_their_keys(tenstow):
    bench = tenstow.report("bench", DIGITS, "--shape", "image=4x8x8", "--runs", 3, "--profile")
    assert bench["min_ms"] <= bench["median_ms"] <= bench["max_ms"] and bench["load_ms"] > 0 < bench["first_run_ms"]
    assert [node["operation"] for node in bench["profile"]] == ["matmul+bias+relu", "matmul+bias", "reduce", "softmax"]
    kinds, times = {each["kind"]: each for each in bench["profile_by_kind"]}, [n["median_ms"] for n in bench["profile"]]
    assert {kind: each["launches"] for kind, each in kinds.items()} == {"matmul": 2, "reduce": 1, "softmax": 1}
    assert kinds["matmul"]["total_ms"] == pytest.approx(sum(times[:2]), abs=0.002)
    assert list(kinds) == sorted(kinds, key=lambda kind: -kinds[kind]["total_ms"])
    plan = tenstow.report("plan", DIGITS, "--shape", "image=4x8x8")
    moved = {"texture_bytes": 0, "uploaded_bytes": 0, "downloaded_bytes": 0}
    assert bench["devices"] == [{"name": "cpu", "peak_bytes": plan["devices"][0]["peak_bytes"], **moved, "launches": 4}]
    inspected = tenstow.report("inspect", DIGITS, "--bytecode", "--verify")
    assert inspected["inputs"] == [{"name": "image", "dtype": "float32", "shape": [None, 8, 8]}]
    assert inspected["operators"]["Gemm"] == 2 and "alloc_storage" in inspected["bytecode"]
    assert tenstow.report("devices")["devices"][0]["name"] == "cpu"


def test_devices_says_what_to_install(tenstow, monkeypatch, tmp_path):
    assert {"opencl:0", "opencl:1"} <= {device["name"] for device in tenstow.report("devices")["devices"]}
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path))
    assert any(
        "opencl is unavailable" in line and "install" in line for line in tenstow.report("devices")["unavailable"]
    )
    assert "pocl-opencl-icd" in tenstow.refusal("inspect", DIGITS, "--device", "opencl")


def test_a_damaged_kernel_cache_is_rebuilt(tenstow, monkeypatch, tmp_path):
    monkeypatch.setenv("TENSTOW_CACHE_DIR", str(tmp_path / "kernels"))
    run = ("run", DIGITS, "-i", f"image={SEVEN}", "--device", "opencl")
    expected = tenstow.report(*run)["outputs"]
    files = sorted((tmp_path / "kernels").iterdir())
    whole = [file.stat().st_ino for file in files]
    damaged = [b"", files[1].read_bytes()[:-9], files[2].read_bytes()[:-9] + b"123456789"]
    for file, contents in zip(files, damaged, strict=False):
        file.write_bytes(contents)
    assert tenstow.report(*run)["outputs"] == expected
    assert [file.read_bytes() in damaged for file in files] == [False] * 4 and files[3].stat().st_ino == whole[3]
    monkeypatch.setenv("TENSTOW_CACHE_DIR", str(SEVEN))
    assert tenstow.report(*run)["outputs"] == expected


def test_every_kind_of_input_file_gives_the_same_answer(tenstow, tmp_path):
    image = np.load(SEVEN)
    np.savez_compressed(tmp_path / "compressed.npz", image=image)
    np.save(tmp_path / "a=b é.npy", np.asfortranarray(image).astype(">f8"))
    save_file({"image": image}, tmp_path / "image.safetensors")
    onnx.save_tensor(onnx.numpy_helper.from_array(image), tmp_path / "input_0.pb")
    expected = tenstow.report("run", DIGITS, "-i", f"image={SEVEN}")["outputs"]
    for flags in [("--inputs", tmp_path / name) for name in ("compressed.npz", "image.safetensors", ".")]:
        assert tenstow.report("run", DIGITS, *flags)["outputs"] == expected
    assert tenstow.report("run", DIGITS, "-i", f"image={tmp_path}/a=b é.npy")["outputs"] == expected


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "No such file"),
        (b"", "an empty file"),
        (DIGITS.read_bytes()[:5000], "truncated: expected at least 29360 bytes, but it has 5000"),
        (DIGITS.read_bytes()[:-6], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>", "HTML"),
        (b"PK\x03\x04archive/data.pkl", "PyTorch"),
        (b"\x02\0\0\0\0\0\0\0{}", "safetensors"),
        (b"hello", 'starts with "hello"'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_model_file_is_named_for_what_it_is(tenstow, tmp_path, contents, message):
    if contents is not None:
        (tmp_path / "bad.onnx").write_bytes(contents)
    refusal = tenstow.refusal("run", tmp_path / "bad.onnx", "-i", f"image={SEVEN}")
    assert str(tmp_path / "bad.onnx") in refusal and message in refusal


@pytest.mark.parametrize("damage", [lambda data: data[:-20], lambda data: data[:30], lambda _: b"text", lambda _: b""])
def test_a_bad_input_file_is_named(tenstow, tmp_path, damage):
    (tmp_path / "bad.npy").write_bytes(damage(SEVEN.read_bytes()))
    (tmp_path / "bad.npz").write_bytes(damage(tenstow.save({"image": np.load(SEVEN)}).read_bytes()))
    assert "bad.npy: " in tenstow.refusal("run", DIGITS, "-i", f"image={tmp_path}/bad.npy")
    assert "bad.npz: " in tenstow.refusal("run", DIGITS, "--inputs", tmp_path / "bad.npz")


def test_all_unsupported_operators_are_listed_together(tenstow, tmp_path):
    body = "a = Frob(x) b = custom.Relu(a) c = Frob(b) y = Twiddle(c)"
    refusal = tenstow.refusal("inspect", build(tmp_path, body, {"x": noise(2)}))
    assert refusal.splitlines()[1:] == [
        "  Frob (ai.onnx, version 20): Frob node for 'a' and 1 more",
        "  Twiddle (ai.onnx, version 20): Twiddle node for 'y'",
        "  Relu (custom, version 3): Relu node for 'b'",
    ]


def test_nodes_may_be_out_of_order_but_not_in_a_cycle(tenstow, tmp_path):
    inputs = {"x": noise(3)}
    outputs = tenstow.run(build(tmp_path, "y = Neg(a) a = Abs(x)", inputs), inputs)[1]
    np.testing.assert_array_equal(outputs["y"], -abs(inputs["x"]))
    assert "cycle through Neg node" in tenstow.refusal("inspect", build(tmp_path, "y = Neg(a) a = Add(x, y)", inputs))


def test_external_data(tenstow, tmp_path):
    inputs = {"x": noise(3, 300)}
    saving = {"save_as_external_data": True, "location": "weights.bin"}
    model = build(tmp_path, "y = MatMul(x, w)", inputs, {"w": noise(300, 500)}, **saving)
    tenstow.check(model, inputs)
    data = tmp_path / "weights.bin"
    data.write_bytes(data.read_bytes()[:1000])
    assert f"tensor 'w': its external data {data} is truncated: expected at least 600000 bytes, but it has 1000" in (
        tenstow.refusal("inspect", model)
    )
    data.unlink()
    assert f"cannot open its external data {data}" in tenstow.refusal("inspect", model)
    model.write_bytes(model.read_bytes().replace(b"weights.bin", b"../ghts.bin"))
    assert "outside the model's folder" in tenstow.refusal("inspect", model)


def test_a_failed_run_leaves_the_output_file_as_it_was(tenstow, tmp_path):
    inputs = {"i": np.array([9])}
    model, out = build(tmp_path, "y = Gather(w, i)", inputs, {"w": noise(3)}), tmp_path / "kept.npz"
    out.write_bytes(b"earlier results")
    assert "index 9" in tenstow.refusal("run", model, "--inputs", tenstow.save(inputs), "-o", out)
    assert out.read_bytes() == b"earlier results"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["inputs.npz", "kept.npz", "model.onnx"]


def test_a_limit_is_kept_or_refused_with_the_need(tenstow):
    run = ("run", DIGITS, "-i", f"image={SEVEN}", "--memory-limit")
    least = tenstow.report("plan", *run[1:-1])["devices"][0]["minimum_limit_bytes"]
    assert tenstow.report(*run, least)["devices"][0]["peak_bytes"] == least
    assert f"needs {least} bytes" in tenstow.refusal(*run, least - 1)


@pytest.mark.parametrize("flags", [["--threads", "0"], ["--memory-limit", "64Mibs"], ["--shape", "image"], ["--wat"]])
def test_wrong_usage_exits_with_2(flags):
    assert command("plan", DIGITS, *flags).returncode == 2
