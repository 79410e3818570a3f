"""How `tenstow plan` presents a plan."""

import itertools
import re
from html.parser import HTMLParser

import numpy as np
import onnx
import pytest
from conftest import command
from graphs import build, noise

NAME = "</script><img src=x onerror='a()'> & \"é\"\x1b[2J"
SHAPE = ("--shape", "x=64x16")


@pytest.fixture
def model(tmp_path):
    weights = {"up": noise(16, 256), "across": noise(256, 64), "down": noise(64, 16)}
    body = "a = MatMul(x, up) b = MatMul(a, across) c = MatMul(b, down) y = ReduceSum(c)"
    path = build(tmp_path, body, {"x": noise(64, 16)}, weights)
    named = onnx.load(path)
    named.graph.node[0].name = NAME
    onnx.save(named, path)
    return path


def elements(page):
    found, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(page.read_text())
    return found


def test_the_largest_tensors_at_the_peak_are_named(tenstow, model):
    device = tenstow.report("plan", model, *SHAPE)["devices"][0]
    first, second, *scratch = device["largest_at_peak"]
    assert NAME in first.pop("node") and "'b'" in second["node"]
    assert first == {"operation": "matmul", "dtype": "float32", "shape": [64, 256], "bytes": 65536}
    assert sum(tensor["bytes"] for tensor in [first, second, *scratch]) == device["arena_floor_bytes"]

    least = device["minimum_limit_bytes"]
    text = command("plan", model, *SHAPE, "--memory-limit", least).stdout
    assert "it fits in" in text.splitlines()[0] and re.search(rf"least limit .* {least} bytes", text)
    assert re.search(r"64\.0 KiB +float32 \[64, 256\] +matmul", text) and "\x1b" not in text
    assert "does not fit" in command("plan", model, *SHAPE, "--memory-limit", least - 1).stdout


def test_the_page_draws_the_arena_and_needs_nothing_else(tenstow, model, tmp_path):
    page = tmp_path / "plan.html"
    device = tenstow.report("plan", model, *SHAPE, "--html", page)["devices"][0]
    found = elements(page)
    assert [tag for tag, _ in found].count("script") == 1
    assert not any({"src", "href", "onerror"} & set(attributes) for _, attributes in found)

    blocks = [attributes for tag, attributes in found if tag == "b"]
    boxes = [[float(number) for number in re.findall(r"([\d.]+)%", block["style"])] for block in blocks]
    (named,) = (box for box, block in zip(boxes, blocks, strict=True) if NAME in block["title"] and box[1] > 25)
    assert named[:2] == [0, 50] and named[3] == pytest.approx(100 * 65536 / device["arena_bytes"], abs=1e-3)
    assert len(boxes) >= 3 and max(bottom + height for _, _, bottom, height in boxes) == pytest.approx(100, abs=1e-3)
    for a, b in itertools.combinations(boxes, 2):
        assert any(min(a[at] + a[at + 1], b[at] + b[at + 1]) - max(a[at], b[at]) < 1e-3 for at in (0, 2))


def test_a_page_for_a_model_with_no_arena_or_no_exact_plan(tenstow, tmp_path):
    page, inputs = tmp_path / "plan.html", {"x": noise(4)}
    tenstow.report("plan", build(tmp_path, "y = Identity(x)", inputs), "--shape", "x=4", "--html", page)
    assert "figure" not in [tag for tag, _ in elements(page)] and "at least" not in page.read_text()
    body = "y = If<then_branch = a () => (p) { p = Neg(x) }, else_branch = b () => (q) { q = Abs(x) }>(flag)"
    inputs["flag"] = np.array(True)
    model = build(tmp_path, body, inputs, fixed=True)
    assert tenstow.report("plan", model, "--inputs", tenstow.save(inputs))["exact"]
    assert "at least this much" in command("plan", model, "--html", page).stdout
    assert "at least this much" in page.read_text()
    assert "cannot write" in tenstow.refusal("plan", model, "--html", tmp_path / "absent/plan.html")
