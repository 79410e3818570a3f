"""Sequences in loops and branches, state that changes its rank, and arguments of a length that only a run knows."""

import numpy as np
import onnx
import pytest
import tenstow as runtime
from conftest import CPUS, OPENCL, open_oracle
from graphs import build, ints, noise

CONSTANTS = {"zero": np.int64(0), "one": np.int64(1), "two": np.int64(2), "yes": np.array(True)}
CONSTANTS |= {"first": ints(0), "second": ints(1), "last": ints(-1)}
EMPTY = "empty = SequenceEmpty()"


def loop(count, start, body, suffix=""):
    """A Loop with the counter `i`, whose `body` makes `next` from `s`. Those names take the `suffix`."""
    inputs, outputs = f"int64 i{suffix}, bool on{suffix}, s{suffix}", f"stay{suffix}, next{suffix}"
    nodes = f"stay{suffix} = Identity(on{suffix}) {body}"
    return f"Loop({count}, yes, {start}) <body = b{suffix} ({inputs}) => ({outputs}) {{ {nodes} }}>"


def branch(condition, then, otherwise):
    return f"If({condition}) <then_branch = t () => (a) {{ {then} }}, else_branch = e () => (a) {{ {otherwise} }}>"


def prefix(axis="first", counter="i"):
    """Makes `piece` of the first `d[i]` slices of `x`, plus the counter."""
    return f"""k = Gather(d, {counter}) end = Unsqueeze(k, first) part = Slice(x, first, end, {axis})
        shift = CastLike({counter}, x) piece = Add(part, shift)"""


def filled(body, result="y = ConcatFromSequence<axis=0>(all)"):
    return f"{EMPTY} n = Size(d) all = {loop('n', 'empty', body)} {result}"


def agree(folder, text, *feeds, **options):
    """Compares one session with ONNX Runtime on each of `feeds`, and returns it."""
    model = build(folder, text, feeds[0], CONSTANTS, **options)
    oracle, session = open_oracle(model, optimised=True), runtime.InferenceSession(model)
    for feed in feeds:
        for got, want in zip(session.run(None, feed), oracle.run(None, feed), strict=True):
            np.testing.assert_allclose(got, want, 1e-5, 1e-5, strict=True)
    return session


def refusal(folder, text, feed, **options):
    with pytest.raises(runtime.Error) as caught:
        runtime.InferenceSession(build(folder, text, feed, CONSTANTS, **options)).run(None, feed)
    return str(caught.value)


APPEND = "next = SequenceInsert(s, piece)"
IS_ODD = "rest = Mod(i, two) odd = Cast<to=9>(rest)"
REPEAT = f"""shape = Shape(d) ones = ConstantOfShape<value=int64[1]{{1}}>(shape) xs = SplitToSequence(x, ones)
    ds = SplitToSequence(d, ones)
    {filled(f"v = SequenceAt(xs, i) k = SequenceAt(ds, i) piece = Expand(v, k) {APPEND}")}"""
GATHER = "old = SequenceAt(s, i2) next2 = Concat<axis=0>(old, s2)"
FILLINGS = {
    "append": f"{prefix()} {APPEND}",
    "prepend": f"{prefix()} next = SequenceInsert(s, piece, zero)",
    "middle": f"{prefix()} half = Div(i, two) next = SequenceInsert(s, piece, half)",
    "some": f"{prefix()} {IS_ODD} next = {branch('odd', 'a = Identity(s)', 'a = SequenceInsert(s, piece)')}",
    "pop": f"""{prefix()} {IS_ODD} t = SequenceInsert(s, piece)
        next = {branch("odd", "a = SequenceErase(t, zero)", "a = Identity(t)")}""",
    "look back": f"""{prefix()} t = SequenceInsert(s, piece) half = Div(i, two) old = SequenceAt(t, half)
        next = SequenceInsert(t, old)""",
    "nested": f"""m = Add(i, one)
        next = {loop("m", "s", prefix(counter="i2") + " next2 = SequenceInsert(s2, piece)", "2")}""",
    "triangle": f"""{prefix()} more = {loop("i", "piece", GATHER, "2")} cut = Slice(more, first, end)
        next = SequenceInsert(s, cut)""",
    "two from one": f"""{prefix()} longer = SequenceInsert(s, x) {IS_ODD} other = SequenceInsert(s, piece)
        next = {branch("odd", "a = Identity(longer)", "a = Identity(other)")}""",
}
FEEDS = [{"x": noise(4, 3), "d": ints(*sizes)} for sizes in ([2, 0, 4, 1, 3], [1], [3, 3], [0, 0, 0])]


def test_repeat_interleave_runs_on_each_device_and_from_a_file(tenstow, tmp_path):
    inputs = {"x": noise(4), "d": ints(2, 0, 5, 1)}
    tenstow.check(build(tmp_path, REPEAT, inputs, CONSTANTS), inputs, targets=CPUS[:1] + OPENCL)


@pytest.mark.parametrize("name", FILLINGS)
def test_a_loop_may_edit_a_sequence_of_uneven_pieces(tmp_path, name):
    results = "y = ConcatFromSequence<axis=0>(all) count = SequenceLength(all) z = SequenceAt(all, last)"
    agree(tmp_path, filled(FILLINGS[name], results), *FEEDS, outputs="y, count, z")


def test_uneven_pieces_are_looked_up_and_joined_on_opencl(tenstow, tmp_path):
    body = FILLINGS["look back"].replace("end, first)", "end, last)")
    model = build(tmp_path, filled(body, "y = ConcatFromSequence<axis=1>(all)"), FEEDS[0], CONSTANTS)
    tenstow.check(model, FEEDS[0], targets=[*OPENCL, (["--device", "opencl,cpu"], "")])


@pytest.mark.parametrize(("name", "axis"), [("second", 1), ("last", -1)])
def test_pieces_may_differ_along_any_axis(tmp_path, name, axis):
    text = filled(f"{prefix(name)} {APPEND}", f"y = ConcatFromSequence<axis={axis}>(all)")
    agree(tmp_path, text, *({**feed, "x": noise(2, 4, 3)} for feed in FEEDS))


@pytest.mark.parametrize("name", ["append", "prepend", "pop"])
@pytest.mark.parametrize("settings", ["axis=1, new_axis=1", "axis=1"])
def test_pieces_must_agree_along_the_other_axes(tmp_path, name, settings):
    text = filled(FILLINGS[name], f"y = ConcatFromSequence<{settings}>(all)")
    agree(tmp_path, text, {"x": noise(4, 3), "d": ints(2, 2, 2)})
    message = refusal(tmp_path, text, {"x": noise(4, 3), "d": ints(2, 2, 3)})
    assert "axis 0 has size 3 in some and less in others" in message


def test_a_loop_that_never_runs_leaves_its_sequence(tmp_path):
    feed = {"x": noise(4, 3), "d": ints()}
    agree(tmp_path, filled(FILLINGS["append"]).replace(EMPTY, "empty = SequenceConstruct(x, x)"), feed)
    agree(tmp_path, filled(FILLINGS["append"], "y = SequenceLength(all)"), feed)
    assert "no position 0 in a sequence of 0" in refusal(
        tmp_path, filled(FILLINGS["append"], "y = SequenceAt(all, zero)"), feed
    )


def test_a_list_that_keeps_its_length_may_hold_any_ranks(tmp_path):
    body = "p = SequenceAt(s, zero) q = SequenceAt(s, one) r = Add(p, q) m = ReduceMax<keepdims=0>(r)"
    text = f"""total = ReduceSum<keepdims=0>(x) start = SequenceConstruct(x, total) n = Size(d)
        all = {loop("n", "start", body + " next = SequenceConstruct(r, m)")} y = SequenceAt(all, zero)"""
    agree(tmp_path, text, *FEEDS)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("split", ["d", "two"])
def test_a_tensor_may_be_split_by_any_number_of_sizes(tmp_path, axis, split):
    body = """b (float[] p, float[] q, float[] r) => (float[] u, float[] v)
        { t = Mul(p, q) u = Add(t, r) v = ReduceSum<keepdims=0>(p) }"""
    text = f"""parts = SplitToSequence<axis={axis}>(x, {split}) us, vs = SequenceMap(parts, parts, w) <body = {body}>
        more = SequenceInsert(parts, x, one) y = ConcatFromSequence<axis={axis}>(us)
        z = ConcatFromSequence<axis=0, new_axis=1>(vs) whole = ConcatFromSequence<axis={axis}>(more)"""
    feeds = ({"x": noise(5, 5, 2), "d": ints(*sizes), "w": noise(2)} for sizes in ([2, 0, 3], [5], [0] * 70 + [4, 1]))
    agree(tmp_path, text, *feeds, outputs="y, z, whole")


@pytest.mark.parametrize(("sizes", "words"), [([2, 1], "add up to 3, but the axis has size 4"), ([5, -1], "negative")])
def test_sizes_that_do_not_fit_the_axis_are_refused(tmp_path, sizes, words):
    text = "parts = SplitToSequence(x, d) y = SequenceAt(parts, zero)"
    assert words in refusal(tmp_path, text, {"x": noise(4), "d": ints(*sizes)})


def test_unbind_drops_the_axis_beside_a_size_of_one(tmp_path):
    agree(tmp_path, "parts = SplitToSequence<keepdims=0>(x, one) y = SequenceAt(parts, last)", {"x": noise(4, 3)})


def test_a_position_may_choose_from_a_list_of_uneven_pieces(tmp_path):
    text = "t = Transpose(x) u = Concat<axis=0>(x, x) s = SequenceConstruct(x, t, u) y = SequenceAt(s, i)"
    feeds = [{"x": noise(4, 3), "i": np.array(i)} for i in range(-3, 3)]
    assert agree(tmp_path, text, *feeds).plan(feeds[0]).exact


@pytest.mark.parametrize("name", ["append", "some", "nested"])
def test_appending_copies_only_the_piece(tenstow, tmp_path, name):
    inputs = {"x": noise(4, 3), "d": ints(*[1, 4, 2] * 4)}
    model = build(tmp_path, filled(FILLINGS[name]), inputs, CONSTANTS)
    profile = tenstow.report("bench", model, "--inputs", tenstow.save(inputs), "--runs", 1, "--profile")["profile"]
    # The one larger launch makes the output.
    assert sum(np.prod(launch["shape"]) > inputs["x"].size for launch in profile) == 1


def test_a_known_number_of_even_pieces_takes_only_their_own_memory(tenstow, tmp_path):
    inputs = {"x": noise(100, 100), "d": noise(65)}
    report = tenstow.check(
        build(tmp_path, filled(f"piece = Neg(x) {APPEND}"), inputs, CONSTANTS), inputs, targets=CPUS[:1]
    )
    assert report["exact"] and report["devices"][0]["peak_bytes"] < 1.1 * 65 * inputs["x"].nbytes


def test_pieces_whose_sizes_follow_from_shapes_are_planned_exactly(tenstow, tmp_path):
    body = f"end = Unsqueeze(i, first) piece = Slice(x, first, end) {APPEND}"
    inputs = {"x": noise(30, 50), "d": noise(30)}
    assert tenstow.check(build(tmp_path, filled(body), inputs, CONSTANTS), inputs, targets=CPUS[:1])["exact"]


@pytest.mark.parametrize("name", ["append", "pop", "look back"])
def test_a_bound_on_the_pieces_bounds_every_run(tmp_path, name):
    feed = {"x": noise(8, 1000), "d": ints(*[8] * 9)}
    model = build(tmp_path, filled(FILLINGS[name]), feed, CONSTANTS)
    sizes = runtime.plan(model, feed).data_sizes
    plan = runtime.plan(model, feed, assume={size.name: 8 for size in sizes if size.name == "part"})
    assert plan.upper_bound
    for seed in range(4):
        session = runtime.InferenceSession(model, memory_limit=plan.peak_bytes)
        session.run(None, {**feed, "d": np.random.default_rng(seed).integers(2 * seed, 9, 9)})
    with pytest.raises(runtime.Error, match="limit"):
        runtime.InferenceSession(model, memory_limit=8 * feed["x"].nbytes // 2).run(None, feed)


@pytest.mark.parametrize("start", [(), (1,), (3,)])
def test_the_first_iteration_may_change_the_rank_of_the_state(tmp_path, start):
    body = "c = CastLike(i, x) p = Mul(x, c) next = Add(s, p) row = ReduceSum<keepdims=0>(s)"
    text = f"h, rows = {loop('n', 'w', body).replace('(stay, next)', '(stay, next, float row)')} y = Neg(h)"
    feeds = [{"x": noise(2, 3), "w": np.asarray(noise(*start)), "n": np.array(count)} for count in (3, 1, 0)]
    agree(tmp_path, text, *feeds, outputs="y, rows")


def test_a_rank_that_keeps_changing_is_refused(tmp_path):
    text = f"y = {loop('n', 'x', 'next = Unsqueeze(s, first)')}"
    assert "changes in more than its first iteration" in refusal(tmp_path, text, {"x": noise(2), "n": np.array(3)})


def test_a_squeeze_may_drop_axes_whose_sizes_depend_on_data(tmp_path):
    text = "p = NonZero(x) q = Squeeze(p) y = Gather(w, q) u = Unique(x) z = Squeeze(u)"
    feeds = [{"x": ints(*values), "w": noise(4, 2)} for values in ([0, 3, 0], [1, 1, 0], [0, 0], [7], [2, 2])]
    agree(tmp_path, text, *feeds, outputs="y, z")


def test_a_loop_may_squeeze_the_row_that_it_slices(tmp_path):
    row = "at = Unsqueeze(i, first) end = Add(at, second) part = Slice(x, at, end, first) row = Squeeze(part)"
    text = filled(f"{row} next = SequenceInsert(s, row)", "y = ConcatFromSequence<axis=0, new_axis=1>(all)")
    agree(tmp_path, text, *({"x": noise(*shape), "d": ints(0, 0)} for shape in [(3, 2), (2, 1), (4, 5)]))


def test_many_squeezes_may_depend_on_data_if_their_ranks_soon_agree_again(tmp_path):
    each = """k# = Constant<value_int=#>() is# = Equal(x, k#) p# = NonZero(is#) q# = Squeeze(p#) s# = Shape(q#)
        n# = Size(s#) g# = Add(q#, n#) r# = Reshape(g#, last)"""
    text = " ".join(each.replace("#", str(k)) for k in range(8))
    feeds = [{"x": np.random.default_rng(size).integers(0, 8, size)} for size in (1, 8, 20)]
    agree(tmp_path, f"{text} y = Concat<axis=0>({', '.join(f'r{k}' for k in range(8))})", *feeds)


@pytest.mark.parametrize("direction", [0, 1])
def test_a_scan_of_opset_8_stops_at_each_length(tmp_path, direction):
    body = "b (float[2] h, float[2] p) => (float[2] next, float[2] row) { next = Add(h, p) row = Neg(next) }"
    text = f"y, z = Scan<num_scan_inputs=1, directions=[{direction}], body={body}>(lengths, start, x)"
    feed = {"lengths": ints(4, 1, 2), "start": noise(3, 2), "x": noise(3, 4, 2)}
    agree(tmp_path, text, feed, outputs="y, z", opset=8)
    assert "cannot take 5 of 4 slices" in refusal(tmp_path, text, {**feed, "lengths": ints(5, 1, 1)}, opset=8)


# Each argument `a` is cut from a longer tensor, at a place that is data.
ARGUMENTS = [
    ("y = Slice(x, a, ends)", [1, 0]),
    ("b = Add(a, two) y = Slice(x, a, b)", [1]),
    ("y = Reshape(x, a)", [2, -1, 3]),
    ("b = Concat<axis=0>(a, last) y = Reshape(x, b)", [2, 2]),
    ("y = Expand(x, a)", [2, 1, 1]),
    ("y = ConstantOfShape(a)", [2, 3]),
    ("y = Tile(x, a)", [2, 1]),
    ("y = Pad(x, a)", [0, 1, 2, 0]),
    ("y, where = TopK(x, a)", [2]),
    ("y, rest = Split(x, a)", [3, 1]),
    ("y = CenterCropPad(x, a)", [8, 2]),
    ("b = Squeeze(a, first) y = Range(zero, b, one)", [5]),
    ("y = Unsqueeze(x, a)", [0, 3]),
    ("b = Unsqueeze(x, second) y = Squeeze(b, a)", [1]),
    ("y = ReduceSum<keepdims=0>(x, a)", [-1]),
    (f"y = {loop('a', 'x', 'next = Add(s, s)')}", [3]),
    (f"c = Cast<to=9>(a) y = {branch('c', 'a2 = Neg(x)', 'a2 = Abs(x)').replace('(a)', '(a2)')}", [1]),
]


@pytest.mark.parametrize(("text", "values"), ARGUMENTS)
def test_an_argument_may_be_a_slice(tmp_path, text, values):
    cut = f"count = Constant<value_int={len(values)}>() end = Add(start, count) a = Slice(all, start, end)"
    feeds = [{"x": noise(4, 3), "all": ints(*[9] * at, *values, 9), "start": ints(at)} for at in (0, 2)]
    agree(tmp_path, f"{cut} ends = Constant<value_ints=[3, 2]>() {text}", *feeds)


@pytest.mark.parametrize(
    "text", ["b = Add(a, two) y = Slice(x, a, b)", "y = Slice(x, a, a, a)", "y = Expand(x, a)", "y = ReduceMax(x, a)"]
)
def test_an_argument_that_decides_no_rank_may_have_any_length(tmp_path, text):
    feeds = [{"x": noise(3, 1, 1), "all": ints(1, 2), "end": ints(end)} for end in (1, 2)]
    agree(tmp_path, f"a = Slice(all, first, end) {text}", *feeds)


def test_a_shape_whose_length_is_data_needs_a_declared_rank(tmp_path):
    text, feed = "a = Slice(all, first, end) y = Reshape(x, a)", {"x": noise(6), "all": ints(2, 3, 1), "end": ints(2)}
    agree(tmp_path, text, feed, outputs="float[?, ?] y")
    assert "the length of its input 'a' must not depend on data" in refusal(tmp_path, text, feed)
    message = refusal(tmp_path, text, {**feed, "end": ints(3)}, outputs="float[?, ?] y")
    assert "its input 'a' has 3 elements, but must have 2" in message


def test_a_shape_that_is_an_input_may_have_any_length(tmp_path):
    agree(tmp_path, "y = Reshape(x, a)", *({"x": noise(6), "a": ints(*shape)} for shape in ([2, 3], [6], [1, 3, 2])))


@pytest.mark.parametrize(
    ("signature", "node", "words"),
    [
        ("(seq(float[2]) s) => (int64 y)", "SequenceLength(s)", "input 's': .*sequences"),
        ("(float[N] x) => (seq(float[N]) y)", "SequenceConstruct(x)", "output 'y': a sequence can be returned only"),
        ("(optional(float[2]) x) => (bool y)", "OptionalHasElement(x)", "input 'x': .*optional"),
    ],
)
def test_a_sequence_or_an_optional_value_at_the_edge_is_refused_at_load(signature, node, words):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 20]> g {signature} {{ y = {node} }}')
    with pytest.raises(runtime.Error, match=words):
        runtime.InferenceSession(model.SerializeToString())
