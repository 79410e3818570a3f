"""Plans through sizes that depend on data, and through loops."""

import numpy as np
import pytest
import tenstow as runtime
from conftest import ROOT
from graphs import build, ints, noise

MIB = 1 << 20
BOXES = np.sort(abs(noise(1, 300, 2, 2)), axis=2).reshape(1, 300, 4)
GROWING = """y = Loop("", yes, x) <body = step (int64 i, bool go, float[?] old) => (bool on, float[?] new) {
    new = Concat<axis=0>(old, x) total = ReduceSum<keepdims=0>(new) on = Less(total, most) }>"""
STACKING = """last, y = Loop(trips, yes, x) <body = step (int64 i, bool go, float[?] old) => (bool on, float[?] new,
    float[?] row) { new = Add(old, x) row = Neg(new) total = ReduceSum<keepdims=0>(new) on = Less(total, most) }>"""
BRANCH = """total = ReduceSum<keepdims=0>(x) flag = Greater(total, zero) y = If(flag) <
    then_branch = cheap () => (float[?] a) { a = Neg(x) },
    else_branch = dear () => (float[?] b) { b = Tile(x, many) }>"""
CONSTANTS = {"yes": True, "most": np.float32(40_000), "zero": np.float32(0), "many": ints(50), "end": ints(1 << 40)}
CONSTANTS |= {"trips": np.int64(1 << 62), "five": ints(5)}

# Each case has its nodes, its inputs, and the bound that the model sets on each size.
CASES = {
    "NonZero": ("y = NonZero(x)", {"x": noise(300, 200) > 0}, {"y": 60_000}),
    "Compress": ("y = Compress<axis=0>(x, keep)", {"x": noise(900, 40), "keep": noise(900) > 0}, {"y": 900}),
    "Unique": ("y = Unique(x)", {"x": np.round(9 * noise(20_000))}, {"y": 20_000}),
    "TopK": (
        "m = ReduceMax(x) k = Cast<to=7>(m) v, y = TopK(x, k)",
        {"x": 900 * noise(30_000)},
        {"v": 30_000},
    ),
    "suppression": ("y = NonMaxSuppression(b, s, five)", {"b": BOXES, "s": noise(1, 40, 300)}, {"y": 200}),
    "predicted length": (
        "m = ReduceMax(x) n = Cast<to=7>(m) y = Tile(x, n)",
        {"x": 9 * noise(5000)},
        {"y": None},
    ),
    "start of a slice": (
        "m = ReduceMax(x) n = Cast<to=7>(m) y = Slice(x, n, end)",
        {"x": 9000 * noise(90_000)},
        {"y": None},
    ),
    "branch": (BRANCH, {"x": -abs(noise(5000))}, {"y.condition": 1}),
    "growing loop": (GROWING, {"x": np.ones(2000, np.float32)}, {"y": None, "on.condition": 1}),
    "stacking loop": (STACKING, {"x": np.ones(500, np.float32)}, {"last": None, "on.condition": 1}),
}


def assumed(sizes):
    return [f"--assume={size['name']}={size['value']}" for size in sizes]


def peak(report):
    return report["devices"][0]["peak_bytes"]


@pytest.mark.parametrize("case", CASES)
def test_the_sizes_of_a_run_give_a_plan_that_bounds_it(tenstow, tmp_path, case):
    body, inputs, bounds = CASES[case]
    model = build(tmp_path, body, inputs, CONSTANTS)
    tenstow.report("compile", model, "-o", tmp_path / "model.stow")
    for file in (model, tmp_path / "model.stow"):
        ran, job = tenstow.run(file, inputs)[0], ("plan", file, "--inputs", tenstow.save(inputs))
        plain, bounded = tenstow.report(*job), tenstow.report(*job, *assumed(ran["data_sizes"]))
        assert {size["name"]: size["bound"] for size in plain["data_sizes"]} == bounds
        assert (plain["exact"], plain["upper_bound"]) == (False, False) and peak(plain) <= peak(ran)
        assert (bounded["exact"], bounded["upper_bound"]) == (False, True) and peak(ran) <= peak(bounded)
        # A slice could have started at zero.
        assert peak(bounded) <= 1.1 * peak(ran) or case == "start of a slice"
        tenstow.run(file, inputs, "--memory-limit", bounded["devices"][0]["minimum_limit_bytes"])
        assert tenstow.report(*job, "--upper-bound")["upper_bound"] == (None not in bounds.values())


@pytest.mark.parametrize("case", ["NonZero", "start of a slice", "branch"])
def test_a_bound_holds_for_every_smaller_value(tmp_path, case):
    body, inputs, bounds = CASES[case]
    model, x = build(tmp_path, body, inputs, CONSTANTS), inputs["x"]
    plan = runtime.plan(model, {"x": x.shape}, assume={name: 80_000 for name in bounds if bounds[name] is None})
    assert plan.upper_bound
    for share in (0, 1e-4, 0.01, 0.1, 0.6, 1):
        values = abs(noise(*x.shape)) < 9 * share if x.dtype == bool else np.full_like(x, 80_000 * share)
        session = runtime.InferenceSession(model)
        session.run(None, {"x": values})
        assert session.device.memory().peak_bytes <= plan.peak_bytes - x.nbytes


LOWER_NEEDS_MORE = {
    "nothing found": """n = Size(found) none = Equal(n, nought) y = If(none) <
        then_branch = dear () => (float[?] b) { b = Tile(x, many) },
        else_branch = cheap () => (float[?] a) { a = Neg(x) }>""",
    "few found": """n = Size(found) few = Less(n, some) y = If(few) <
        then_branch = dear () => (int64[?,?] b) { b = Tile(found, wide) },
        else_branch = cheap () => (int64[?,?] a) { a = Neg(found) }>""",
    "the rest": "n = Shape<start=1>(found) rest = Slice(x, n, end) y = Tile(rest, many)",
}


@pytest.mark.parametrize("case", LOWER_NEEDS_MORE)
def test_a_bound_holds_where_a_lower_count_needs_more(tmp_path, case):
    weights = CONSTANTS | {"nought": np.int64(0), "some": np.int64(777), "wide": ints(200, 1)}
    model = build(tmp_path, f"found = NonZero(x) {LOWER_NEEDS_MORE[case]}", {"x": noise(5000)}, weights)
    plan = runtime.plan(model, {"x": (5000,)}, assume={})
    assert plan.upper_bound
    for count in (0, 1, 776, 777, 5000):
        session = runtime.InferenceSession(model)
        session.run(None, {"x": np.float32(np.arange(5000) < count)})
        assert session.device.memory().peak_bytes <= plan.peak_bytes


def test_a_plan_is_no_bound_where_the_middle_of_a_range_needs_most(tmp_path):
    body = """found = NonZero(x) n = Shape<start=1>(found) rest = Slice(x, n, end)
        floats = Cast<to=1>(found) column = Transpose(floats) y = Mul(column, rest)"""
    assert not runtime.plan(build(tmp_path, body, {"x": noise(900)}, CONSTANTS), {"x": (900,)}, assume={}).upper_bound


def test_a_refusal_after_a_size_is_read_names_a_limit_that_would_do(tenstow, tmp_path):
    body, inputs, _ = CASES["predicted length"]
    model = build(tmp_path, body, inputs)
    message = tenstow.refusal("run", model, "--inputs", tenstow.save(inputs), "--memory-limit", "100KiB")
    tenstow.run(model, inputs, "--memory-limit", message.split("raise the limit to ")[1].split()[0])


def test_a_loop_whose_memory_settles_needs_no_bound(tmp_path):
    body = STACKING.replace("last, y =", "y =").replace(",\n    float[?] row", "").replace("row = Neg(new)", "")
    session = runtime.InferenceSession(build(tmp_path, body, x := {"x": np.ones(500, np.float32)}, CONSTANTS))
    plan = session.plan(x, assume={})
    session.run(None, x)
    assert plan.upper_bound and session.device.memory().peak_bytes <= plan.peak_bytes


def test_a_loop_of_a_million_trips_is_planned_exactly(tmp_path):
    body = """last, y = Loop(trips, "", x) <body = step (int64 i, bool go, float[?] old) => (bool on, float[?] new,
        float[?] row) { on = Identity(go) new = Neg(old) row = Abs(new) }>"""
    plan = runtime.plan(build(tmp_path, body, {"x": noise(4)}, {"trips": np.int64(10**6)}), {"x": (4,)})
    assert plan.exact and plan.data_sizes == () and plan.devices[0].output_bytes == 16 * 10**6


def test_a_size_that_is_read_in_vain_leaves_the_plan_exact(tenstow, tmp_path):
    body = "m = ReduceMax(x) n = Cast<to=7>(m) none = Mul(n, nought) times = Add(none, five) y = Tile(x, times)"
    model = build(tmp_path, body, x := {"x": noise(5000)}, {"nought": ints(0), "five": ints(5)})
    plan = tenstow.report("plan", model, "--inputs", tenstow.save(x))
    assert plan["exact"] and plan["data_sizes"] == [] and peak(plan) == peak(tenstow.run(model, x)[0])


def test_a_reservation_covers_the_sizes_that_it_assumes(tmp_path):
    body, inputs, _ = CASES["predicted length"]
    session = runtime.InferenceSession(build(tmp_path, body, inputs), memory_limit=MIB)
    assert not session.reserve(inputs).upper_bound
    assert session.reserve(inputs, assume={"y": 40}).upper_bound
    with pytest.raises(runtime.OutOfMemory, match="raise the limit to 2"):
        session.reserve(inputs, assume={"y": 100})


def test_the_elements_of_an_input_are_sizes_until_their_values_are_given(tmp_path):
    model = build(tmp_path, "y = Expand(x, to)", inputs := {"x": noise(1), "to": ints(30, 20)}, fixed=True)
    assert [size.name for size in runtime.plan(model).data_sizes] == ["to[0]", "to[1]"]
    assert runtime.plan(model, inputs).exact
    assert runtime.plan(model, assume={"to[0]": 300, "to[1]": 20}).devices[0].output_bytes == 4 * 300 * 20
    assert not runtime.plan(model, assume={"to[0]": 300}).upper_bound


def test_a_bad_assumption_is_named(tenstow, tmp_path):
    model = build(tmp_path, "found = NonZero(x) y = Reshape(found, to)", x := {"x": noise(40)}, {"to": ints(-1, 7)})
    job = ("plan", model, "--inputs", tenstow.save(x))
    assert "no size 'fond' that depends on data; it has 'found'" in tenstow.refusal(*job, "--assume", "fond=3")
    assert "'found' cannot be -3" in tenstow.refusal(*job, "--assume", "found=-3")
    assert "assumed twice" in tenstow.refusal(*job, "--assume", "found=7", "--assume", "found=14")
    assert "assuming found=10: " in tenstow.refusal(*job, "--assume", "found=10")
    for assume in ({"found": 1.5}, {3: 3}, {"found": 1 << 70}, ["found"]):
        with pytest.raises(runtime.InvalidInput, match="assume must map"):
            runtime.plan(model, x, assume=assume)


def test_a_released_file_keeps_its_sizes(tenstow):
    fixture = ROOT / "tests/stow/v2/data_sizes.stow"
    sizes = tenstow.report("run", fixture, "--inputs", fixture.with_suffix(".inputs.npz"))["data_sizes"]
    assert [(size["name"], size["value"], size["bound"]) for size in sizes] == [
        ("times", 2, None),
        ("stop", 3, None),
        ("found", 6, 10),
        ("grown", 4, 9),
        ("on.condition", 1, 1),
    ]
