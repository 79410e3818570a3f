"""What the command gives a person at a terminal: progress, a log and completions."""

import contextlib
import json
import os
import pty
import re
import subprocess
import termios

import numpy as np
import onnx
import pytest
from conftest import BINARY, ROOT, command
from graphs import build, noise

DIGITS = ROOT / "examples/digits/model.onnx"
RUN = ("run", DIGITS, "-i", ROOT / "examples/digits/seven.npy")


@contextlib.contextmanager
def on_a_terminal(*arguments):
    """The process, and a function that reads its standard error up to a pattern or to the end."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    environment = os.environ | {"TERM": "xterm"}
    process = subprocess.Popen([BINARY, *map(str, arguments)], stdout=subprocess.PIPE, stderr=theirs, env=environment)
    os.close(theirs)

    def read(pattern=r"(?!)"):
        shown = ""
        with contextlib.suppress(OSError):
            while not re.search(pattern, shown):
                shown += os.read(ours, 4096).decode(errors="replace")
        return shown

    try:
        yield process, read
    finally:
        process.kill()
        process.wait()
        os.close(ours)


def test_a_long_benchmark_counts_its_runs():
    bar = r"timing \[.*\] [1-9]\d* of 1000000 runs"
    with on_a_terminal("bench", DIGITS, "--shape", "image=64x8x8", "--runs", 1000000) as (_, read):
        assert re.search(bar, read(bar))


def test_the_bar_of_a_load_that_waits_is_cleared_before_its_error(tmp_path):
    os.mkfifo(tmp_path / "model.onnx")
    with on_a_terminal("inspect", tmp_path / "model.onnx") as (process, read):
        assert "reading the model" in read("reading the model")
        (tmp_path / "model.onnx").write_bytes(b"")
        assert "\r\x1b[2Kerror: " in read() and process.stdout.read() == b""


@pytest.mark.parametrize(
    ("level", "spans"),
    [("", ""), ("info", "load import optimise weights"), ("debug", "load run bind"), ("trace", "run launch")],
)
def test_the_log_times_the_spans_of_its_level(monkeypatch, level, spans):
    monkeypatch.setenv("TENSTOW_LOG", level)
    log = command(*RUN).stderr
    closed = set(re.findall(r"(\w+)(?:\{[^}]*\})?: close time.busy", log))
    assert closed >= set(spans.split()) and ("launch" in closed) == (level == "trace") and bool(log) == bool(level)


def test_bash_completes_commands_and_flags(tenstow):
    script = command("completions", "bash").stdout
    assert script == tenstow.report("completions", "bash")["script"]

    def complete(*words):
        call = (
            f'COMP_WORDS=({" ".join(words)}); COMP_CWORD={len(words) - 1}; _tenstow tenstow "{words[-1]}" {words[-2]}'
        )
        return subprocess.check_output(["bash", "-c", f"{script}\n{call}; echo ${{COMPREPLY[*]}}"], text=True).split()

    assert complete("tenstow", "pl") == ["plan"]
    assert complete("tenstow", "run", "--mem") == ["--memory-limit"]
    assert command("completions", "cmd").returncode == 2


def test_no_control_character_of_a_name_reaches_the_terminal(tmp_path, monkeypatch):
    name = "a\x1b[31m\x9b\x07\x7f\u202e\r\nforged"
    model = onnx.load(build(tmp_path, "y = Softmax(x)", {"x": noise(2)}, fixed=True))
    node = model.graph.node[0]
    model.graph.input[0].name = node.input[0] = node.name = model.producer_name = name
    model.graph.output[0].name = node.output[0] = name + "y"
    onnx.save(model, good := tmp_path / f"{name}.onnx")
    node.op_type = name
    onnx.save(model, bad := tmp_path / "bad.onnx")
    np.save(double := tmp_path / "double.npy", np.ones(2))
    np.save(long := tmp_path / "long.npy", np.ones(3, "f"))

    monkeypatch.setenv("TENSTOW_LOG", "trace")
    commands = [("inspect", good, "--bytecode"), ("inspect", bad), ("run", good), ("run", good, "-i", double)]
    commands += [
        ("run", good, good),
        ("run", good, "-i", long),
        ("plan", good),
        ("bench", good, "--profile", "--runs", 1),
    ]
    for arguments in [*commands, ("compile", good, "-o", good.with_suffix(".stow"))]:
        for done in (command(*arguments), command(*arguments, "--json")):
            shown = done.stdout + done.stderr
            assert "forged" in shown and not re.search("[\x1b\x9b\x07\x7f\u202e]|\nforged", shown), arguments
    assert json.loads(command("inspect", good, "--json").stdout)["inputs"][0]["name"] == name
