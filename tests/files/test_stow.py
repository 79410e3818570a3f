"""Compiled models. Every other test of a model checks its .stow file too."""

import re
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import tenstow as runtime
from conftest import BINARY, CPUS, OPENCL, ROOT, assert_identical
from graphs import build, ints, noise

# Files of each version, as a release of that version wrote them. Never make them again.
FIXTURES = sorted((ROOT / "tests/stow").glob("v*/*.stow"))
SCHEMA = (ROOT / "crates/vm/src/stow/schema.rs").read_text()


def arrays(fixture, kind):
    return dict(np.load(fixture.with_suffix(f".{kind}.npz")))


@pytest.mark.parametrize(("flags", "isa"), CPUS + OPENCL, ids=lambda value: str(value))
@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.stem)
@pytest.mark.usefixtures("unoptimised_kernels")
def test_released_files_run_everywhere(tenstow, fixture, flags, isa):
    outputs = tenstow.run(fixture, arrays(fixture, "inputs"), *flags, isa=isa)[1]
    for name, want in arrays(fixture, "outputs").items():
        np.testing.assert_allclose(outputs[name], want, atol=2e-5 * abs(want).max(), err_msg=name, strict=True)


def test_a_released_file_keeps_its_metadata(tenstow):
    report = tenstow.report("inspect", ROOT / "tests/stow/v1/described.stow")
    assert (report["producer"], report["properties"]) == ("maker 2.1", {"labels": "a b c", "ü": ""})


def test_released_files_use_every_instruction_primitive_and_scope(tenstow):
    flags = OPENCL[0][0]
    listing = "".join(tenstow.report("inspect", file, "--bytecode", *flags)["bytecode"] for file in FIXTURES)
    words = set(re.findall(r"[a-z_-]+", re.sub(";.*", "", listing)))
    renamed = {"mat_mul": "matmul", "block_quant_mat_mul": "blocked_matmul", "integer_gemm": "integer_matmul"}
    renamed |= {"depthwise_conv": "depthwise", "texture_nhwc": "texture-nhwc", "texture_weight": "texture-weight"}
    for choice in ("Instruction", "Primitive", "Scope"):
        variants = re.findall(r"\d+ (\w+)", re.search(rf"\n    {choice} \{{(.*\}}\n|[\s\S]*?\n    \}})", SCHEMA)[1])
        names = {re.sub("(?<=.)([A-Z])", r"_\1", variant).lower() for variant in variants}
        # No program holds pinned memory.
        assert len(names) > 4 and {renamed.get(name, name) for name in names} - words <= {"pinned"}


def test_a_released_file_has_a_launch_with_two_outputs(tenstow):
    listing = tenstow.report("inspect", ROOT / "tests/stow/v2/two_outputs.stow", "--bytecode")["bytecode"]
    assert re.search(r"launch host LinearAttention \(.*\) -> t\d+, t\d+ ", listing)


def test_a_released_decoder_is_fed_token_by_token():
    fixture = ROOT / "tests/stow/v2/int8_decoder.stow"
    decoder = runtime.Decoder(fixture, context=6)
    logits = [decoder.feed([token]) for token in arrays(fixture, "inputs")["input_ids"][0]]
    assert decoder.cache == "int8"
    np.testing.assert_allclose(logits[-1], arrays(fixture, "outputs")["logits"].ravel(), atol=1e-4)


def attend(state, results):
    """A node of linear attention, whose launch has two outputs."""
    return f"{results} = LinearAttention<q_num_heads=4, kv_num_heads=2>(q, k, v, {state}, decay, rate)"


def attention_inputs(steps):
    shapes = {"q": (2, steps, 12), "k": (2, steps, 6), "v": (2, steps, 10), "past": (2, 2, 3, 5)}
    return {name: noise(*shape) / 2 for name, shape in shapes.items()} | {
        "decay": -abs(noise(2, steps, 2)),
        "rate": abs(noise(2, steps, 1)) / 2,
    }


TWO_OUTPUTS = {
    "both returned": attend("past", "y, z"),
    "only the first used": attend("past", "y, unused") + " z = Neg(past)",
    "only the second used": attend("past", "unused, z") + " y = Neg(q)",
    "overwritten": attend("past", "a, b") + " y = Tanh(a) z = Add(b, past)",
    "concatenated": attend("past", "a, b") + " y = Concat<axis=1>(a, a) z = Concat<axis=2>(past, b)",
    "chained": attend("past", "a, b") + attend("b", " c, z") + " y = Add(a, c)",
    "in a loop": f"""n = Constant<value=int64 {{3}}>() z, y = Loop(n, "", past) <body = step
        (int64 i, bool go, float[?,?,?,?] old) => (bool on, float[?,?,?,?] new, float[?,?,?] row)
        {{ on = Identity(go) {attend("old", "row, new")} }}>""",
}


@pytest.mark.parametrize("body", TWO_OUTPUTS.values(), ids=TWO_OUTPUTS)
def test_each_output_of_a_launch_reaches_its_readers(tenstow, tmp_path, body):
    model = build(tmp_path, body, inputs := attention_inputs(3), outputs="y, z", opset=27)
    tenstow.check(model, inputs, targets=OPENCL + CPUS[:1])
    # This file is compiled for the CPU, so on a GPU the launch becomes a host fallback as the file loads.
    tenstow.report("compile", model, "-o", file := tmp_path / "m.stow")
    got = tenstow.run(file, inputs, *OPENCL[0][0])[1]
    for name, want in tenstow.run(file, inputs)[1].items():
        np.testing.assert_allclose(got[name], want, atol=2e-5, strict=True)


@pytest.mark.parametrize("steps", [0, 3])
def test_a_launch_with_two_outputs_is_folded(tenstow, tmp_path, steps):
    inputs = attention_inputs(steps)
    expected = tenstow.run(build(tmp_path, attend("past", "y, z"), inputs, outputs="y, z", opset=27), inputs)[1]
    model = build(tmp_path, attend("past", "y, z"), {"x": noise(1)}, inputs, outputs="y, z", opset=27)
    assert "LinearAttention (" not in tenstow.report("inspect", model, "--bytecode")["bytecode"]
    assert_identical(tenstow.run(model, {"x": noise(1)})[1], expected)


@pytest.mark.parametrize("made_for", [[], OPENCL[0][0]], ids=["cpu", "opencl"])
def test_a_launch_whose_first_output_is_empty_writes_its_second(tenstow, tmp_path, made_for):
    model = build(tmp_path, attend("past", "y, z"), inputs := attention_inputs(0), outputs="y, z", opset=27)
    tenstow.report("compile", model, "-o", file := tmp_path / "m.stow", *made_for)
    for flags in [[], OPENCL[0][0]]:
        assert_identical(tenstow.run(file, inputs, *flags)[1], {"y": noise(2, 0, 20), "z": inputs["past"]})


def test_the_specification_has_every_code():
    specification = (ROOT / "docs/stow-format.md").read_text()
    missing = [
        pair for pair in re.findall(r"\b(\d+) ([A-Z]\w+)", SCHEMA) if "{} `{}".format(*pair) not in specification
    ]
    assert not missing


def language_model(folder):
    """With 5 MB of weights, one of them tied, and a product that a GPU declines."""
    body = """rows = Gather(table, ids) q, s, z = DynamicQuantizeLinear(x) sums = MatMulInteger(q, bytes, z)
        f = Cast<to=1>(sums) both = Add(rows, f) turned = Transpose(table) y = MatMul(both, turned)"""
    inputs = {"ids": ints(5, 4100), "x": np.arange(0, 256, 15, "f").reshape(2, 9)}
    weights = {"table": noise(4101, 300), "bytes": (noise(9, 300) * 3).astype("i1")}
    return build(folder, body, inputs, weights), inputs


@pytest.mark.parametrize("limit", [[], ["--memory-limit", "4MiB"]], ids=["whole", "streamed"])
def test_a_file_runs_on_other_devices_and_instruction_sets(tenstow, tmp_path, limit):
    model, inputs = language_model(tmp_path)
    targets = CPUS + OPENCL + [(["--device", "opencl:0,opencl:1"], "")]
    expected = tenstow.run(model, inputs)[1]["y"]
    for made_for, isa in [CPUS[0], *targets[-2:]]:
        tenstow.report("compile", model, "-o", tmp_path / "m.stow", *made_for, isa=isa)
        for flags, isa in targets:
            got = tenstow.run(tmp_path / "m.stow", inputs, *flags, *limit, isa=isa)[1]["y"]
            np.testing.assert_allclose(got, expected, atol=1e-5 * abs(expected).max())


def test_the_same_input_gives_the_same_bytes(tenstow, tmp_path):
    model, inputs = language_model(tmp_path)
    files = [tmp_path / f"{name}.stow" for name in "abc"]
    for source, file, threads in zip([model, model, files[0]], files, [1, 3, 2], strict=True):
        tenstow.report("compile", source, "-o", file, "--threads", threads)
    assert files[0].read_bytes() == files[1].read_bytes()
    assert_identical(
        *(tenstow.run(file, inputs, *flags)[1] for file, flags in [(files[0], ["--no-map"]), (files[2], [])])
    )
    assert "is the model itself" in tenstow.refusal("compile", model, "-o", model)


def test_a_newer_format_and_damaged_weights_are_named(tenstow, tmp_path):
    model, inputs = language_model(tmp_path)
    tenstow.report("compile", model, "-o", file := tmp_path / "m.stow")
    whole, job = file.read_bytes(), (file, "--inputs", tenstow.save(inputs))
    file.write_bytes(whole[:8] + b"\x07" + whole[9:])
    assert "format version 7, but this release of Tenstow reads up to version 2" in tenstow.refusal("inspect", file)
    middle = len(whole) // 2
    file.write_bytes(whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :])
    tenstow.report("plan", *job)
    for command in [("run", *job), ("run", *job, "--memory-limit", "4MiB"), ("inspect", file, "--verify")]:
        assert f"{file}: the file is damaged: the weights from byte" in tenstow.refusal(*command)


def wide_layer(folder):
    """With 64 MiB of weights."""
    return build(folder, "y = MatMul(x, w)", {"x": noise(1, 4096)}, {"w": np.ones((4096, 4096), "f")}, fixed=True)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_compile_that_is_stopped_leaves_only_the_old_file(tmp_path, stop):
    model, out = wide_layer(tmp_path), tmp_path / "out"
    out.mkdir()
    (out / "m.stow").write_bytes(b"the old file")
    with subprocess.Popen([BINARY, "compile", model, "-o", out / "m.stow"]) as process:
        while process.poll() is None and not has_written(process.pid):
            time.sleep(0.001)
        process.send_signal(stop)
    assert [file.name for file in out.iterdir()] == ["m.stow"]
    assert (out / "m.stow").read_bytes() == b"the old file" or (out / "m.stow").stat().st_size > 64 << 20


def has_written(pid):
    return int(re.search(r"wchar: (\d+)", Path(f"/proc/{pid}/io").read_text())[1]) > 1 << 20


def test_four_processes_hold_one_copy_of_the_weights(tenstow, tmp_path):
    tenstow.report("compile", wide_layer(tmp_path), "-o", file := tmp_path / "m.stow")

    def mebibytes(process, key):
        return int(re.search(rf"^{key}: +(\d+)", Path(f"/proc/{process.pid}/smaps_rollup").read_text(), re.M)[1]) / 1024

    processes = [subprocess.Popen([BINARY, "bench", file, "--runs", "9999999", "--threads", "1"]) for _ in range(4)]
    try:
        while any(mebibytes(process, "Rss") < 64 + 8 for process in processes):
            time.sleep(0.05)
        assert 64 < sum(mebibytes(process, "Pss") for process in processes) < 64 * 1.75
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.mark.parametrize("name", ["dangling.stow", "n" * 255])
def test_a_new_file_gets_the_usual_permissions(tenstow, tmp_path, name):
    (tmp_path / "dangling.stow").symlink_to(tmp_path / "nothing")
    model = build(tmp_path, "y = Neg(x)", {"x": noise(1)})
    tenstow.report("compile", model, "-o", tmp_path / name)
    assert (tmp_path / name).stat().st_mode == model.stat().st_mode
