"""State that a loop only hands on is read where it lies, and weights among it are packed once."""

import numpy as np
import pytest
from graphs import build, noise

COUNTERS = "int64 i, bool going"
STEP = "p = MatMul(h, v) next = Tanh(p) same = Identity(v)"
BODY = f"b ({COUNTERS}, h, v) => (stay, next, same) {{ stay = Identity(going) {STEP} }}"
INNER = f'next, same = Loop(n, "", g, u) <body = {BODY.replace("next", "inner").replace("same", "kept")}>'
LOOPS = {
    "loop": f'y, z = Loop(n, "", x, w) <body = {BODY}>',
    "transposed": f't = Transpose(w) y, z = Loop(n, "", x, t) <body = {BODY}>',
    "scan": f"y, z = Scan(x, w, rows) <num_scan_inputs = 1, body = b (h, v, row) => (next, same) {{ {STEP} }}>",
    "nested": f"""y, z = Loop(n, "", x, w) <body = outer (int64 j, bool on, g, u) => (still, next, same)
        {{ still = Identity(on) {INNER} }}>""",
}


def operands(trips):
    return {"x": noise(2, 24), "n": np.array(trips), "rows": noise(trips, 1)}, {"w": noise(24, 24) / 5}


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize("name", LOOPS)
def test_unchanged_state_is_not_copied(tenstow, tmp_path, name, is_constant):
    inputs, weights = operands(3)
    inputs, weights = (inputs, weights) if is_constant else (inputs | weights, {})
    model = build(tmp_path, LOOPS[name], inputs, weights, outputs="y, z")
    tenstow.check(model, inputs)
    profile = tenstow.report("bench", model, "--inputs", tenstow.save(inputs), "--runs", 1, "--profile")["profile"]
    # The one copy makes the output.
    assert [launch["shape"] for launch in profile].count([24, 24]) == 1
    assert ("in panels" in tenstow.report("inspect", model, "--bytecode")["bytecode"]) == is_constant


def test_a_loop_that_never_runs_gives_its_unchanged_state(check):
    check(LOOPS["loop"], *operands(0), outputs="y, z")


@pytest.mark.parametrize("step", ["next = Reshape(h, v)", "p = Gather(table, v) next = Add(h, p)"])
def test_constant_state_that_the_body_cannot_take_is_no_error_if_it_never_runs(tenstow, tmp_path, step):
    inputs, weights = {"x": noise(3), "n": np.array(0)}, {"w": np.int64([7]), "table": noise(3)}
    model = build(tmp_path, LOOPS["loop"].replace(STEP, f"{step} same = Identity(v)"), inputs, weights, outputs="y, z")
    assert np.array_equal(tenstow.run(model, inputs)[1]["y"], inputs["x"])


@pytest.mark.parametrize(
    "step",
    [
        "c = Identity(b) d = Identity(a)",
        "c = Transpose(a) d = Identity(b)",
        "c = Identity(a) d = Identity(a)",
        "c = Identity(a) d = Add(a, b)",
    ],
)
def test_state_that_is_moved_or_turned_changes(check, step):
    body = f"b ({COUNTERS}, a, b) => (stay, c, d, row) {{ stay = Identity(going) row = Identity(a) {step} }}"
    nodes = f'e = Exp(x) f = Neg(x) y, z, rows = Loop(n, "", e, f) <body = {body}> after = Sin(e)'
    check(nodes, {"x": noise(3, 3), "n": np.array(3)}, outputs="y, z, rows, after", fixed=True)


def test_state_that_is_unchanged_only_while_other_state_is_short(check):
    arms = "then_branch = t () => (r) { r = Identity(a) }, else_branch = e () => (r) { r = Neg(a) }"
    step = f"size = Size(b) short = Less(size, five) c = If(short) <{arms}> d = Concat<axis=0>(b, b)"
    body = f"b ({COUNTERS}, a, float[?] b) => (stay, c, d) {{ stay = Identity(going) {step} }}"
    inputs = {"x": noise(3), "n": np.array(4)}
    check(f'y, z = Loop(n, "", x, x) <body = {body}>', inputs, {"five": np.int64(5)}, outputs="y, z", fixed=True)
