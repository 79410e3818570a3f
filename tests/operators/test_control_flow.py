"""Branches, loops, sequences and sizes that depend on data, against ONNX Runtime."""

import random

import numpy as np
import pytest
from conftest import CPUS, OPENCL
from graphs import build, ints, noise

CONSTANTS = {"zero": np.int64(0), "one": np.int64(1), "first": ints(0), "last": ints(-1), "yes": np.array(True)}
COUNTERS = "int64 i, bool going"


def branch(condition, then, otherwise, results="a"):
    """An If, each of whose arms is text that makes `results`."""
    then, otherwise = (f"g () => ({results}) {{ {text} }}" for text in (then, otherwise))
    return f"If({condition}) <then_branch = {then}, else_branch = {otherwise}>"


def loop(arguments, state, results, body):
    """A Loop that stops early only if `body` makes `stay`."""
    body += "" if "stay =" in body else " stay = Identity(going)"
    return f"Loop({arguments}) <body = b ({COUNTERS}, {state}) => (stay, {results}) {{ {body} }}>"


@pytest.mark.parametrize("flag", [False, True])
def test_a_branch_on_an_input_is_planned_exactly(check, flag):
    arms = branch("c", "p = MatMul(x, w) a = Relu(p)", "a = Concat<axis=0>(x, x)")
    assert check(f"r = {arms} y = Neg(r)", {"x": noise(3, 4), "c": np.array(flag)}, {"w": noise(4, 9)})["exact"]


@pytest.mark.parametrize("sign", [-1, 1])
def test_a_branch_on_data(check, sign):
    arms = branch("c", "a = Identity(e) b = Shape(e)", "a = Transpose(e) b = Concat<axis=0>(one1, last)", "a, b")
    body = f"e = Exp(x) s = ReduceSum<keepdims=0>(x) c = Less(s, limit) y, shape = {arms} z = Reshape(e, shape)"
    weights = {**CONSTANTS, "limit": np.float32(0), "one1": ints(1)}
    assert not check(body, {"x": sign * abs(noise(2, 5))}, weights, outputs="y, z")["exact"]


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize(
    "rest",
    [
        "y = Identity(r)",
        "s = Shape(r) n = Size(s) f = Cast<to=1>(n) p = MatMul(r, w) y = Mul(p, f)",
        "y = Flatten<axis=0>(r)",
    ],
)
def test_branches_may_differ_in_rank(check, rows, rest):
    squeeze = branch("c", "a = Squeeze(x, first)", "a = Identity(x)")
    nested = branch("c2", f"q = {squeeze.replace('(a)', '(u)').replace('a =', 'u =')} a = Abs(q)", "a = Neg(x)")
    sizes = "sizes = Shape(x) rows = Gather(sizes, zero) c = Equal(rows, one)"
    inputs = {"x": noise(rows, 4), "c2": np.array(True)}
    for arms in (squeeze, nested):
        assert check(f"{sizes} r = {arms} {rest}", inputs, {**CONSTANTS, "w": noise(4, 2)})["exact"]


@pytest.mark.parametrize("count", [2, 5])
def test_a_choice_between_large_constants_copies_neither(check, tenstow, tmp_path, count):
    arms = branch("c", "a = Identity(long)", "a = Identity(short)")
    body = f"n = Size(i) c = Greater(n, three) table = {arms} y = Gather(table, i) z = Shape(table)"
    weights = {"three": np.int64(3), "long": noise(4000, 16), "short": noise(900, 16)}
    inputs = {"i": ints(-1, 7, 0, 899, -900)[:count]}
    assert check(body, inputs, weights, outputs="y, z")["exact"]
    plan = tenstow.report("plan", build(tmp_path, body, inputs, weights), "--inputs", tenstow.save(inputs))
    assert plan["devices"][0]["arena_bytes"] < weights["short"].nbytes / 10


def test_an_impossible_branch_is_an_error_only_if_it_is_taken(tenstow, tmp_path):
    inputs = {"x": noise(6), "c": np.array(False)}
    model = build(tmp_path, f"y = {branch('c', 'a = Reshape(x, s)', 'a = Neg(x)')}", inputs, {"s": ints(4)}, fixed=True)
    np.testing.assert_array_equal(tenstow.run(model, inputs)[1]["y"], -inputs["x"])
    refusal = tenstow.refusal("run", model, "--inputs", tenstow.save({**inputs, "c": np.array(True)}))
    assert "its then_branch cannot run: Reshape node for 'a': cannot reshape [6] to [4]" in refusal


def test_what_a_branch_requires_does_not_bind_the_rest(check):
    arms = branch("c", "a = Add(x, four)", "a = Identity(x)")
    check(f"r = {arms} y = Concat<axis=0>(r, x)", {"x": noise(7), "c": np.array(False)}, {"four": noise(4)})


@pytest.mark.parametrize("trips", [0, 1, 5])
def test_a_counted_loop_is_planned_exactly(tenstow, tmp_path, trips):
    body = "p = MatMul(h, w) q = Add(p, x) h2 = Tanh(q) g2 = Identity(h) row = Cast<to=1>(i)"
    text = f"y, z, rows = {loop('n, yes, x, x', 'h, g', 'h2, g2, row', body)}"
    inputs = {"x": noise(2, 3), "n": np.array(trips)}
    model = build(tmp_path, text, inputs, {**CONSTANTS, "w": noise(3, 3)}, outputs="y, z, rows")
    assert tenstow.check(model, inputs, targets=CPUS[:1] + OPENCL)["exact"]


def test_a_loop_whose_state_grows_until_its_data_says_stop(tenstow, tmp_path):
    body = "g = Mul(h, two) h2 = Concat<axis=0>(h, g) most = ReduceMax<keepdims=0>(h2) stay = Less(most, limit)"
    text = f"""y, z = {loop('"", yes, x', "h", "h2, most", body)}"""
    inputs, weights = {"x": np.ones((1, 2), "f")}, {**CONSTANTS, "two": np.float32(2), "limit": np.float32(100)}
    tenstow.check(build(tmp_path, text, inputs, weights, outputs="y, z"), inputs, targets=CPUS[:1] + OPENCL)


def test_a_loop_may_slice_by_its_counter(check):
    body = "i1 = Add(i, one) end = Unsqueeze(i1, first) part = Slice(x, first, end) s = ReduceSum(part) h2 = Add(h, s)"
    text = f"n = Size(x) y = {loop('n, yes, x', 'h', 'h2', body)}"
    assert check(text, {"x": noise(11)}, CONSTANTS)["exact"]


def test_a_sum_may_start_from_a_single_element(check):
    body = "r = Gather(x, i) h2 = Add(h, r)"
    text = f"sizes = Shape(x) n = Gather(sizes, zero) y = {loop('n, yes, h0', 'h', 'h2', body)}"
    check(text, {"x": noise(4, 2, 3)}, {**CONSTANTS, "h0": noise(1)})


def test_rows_of_different_sizes_cannot_be_stacked(tenstow, tmp_path):
    text = f"z, y = {loop('n, yes, x', 'h', 'h2, row', 'h2 = Concat<axis=0>(h, x) row = Identity(h)')}"
    inputs = {"x": noise(2), "n": np.array(3)}
    refusal = tenstow.refusal("run", build(tmp_path, text, inputs, CONSTANTS), "--inputs", tenstow.save(inputs))
    assert "Loop node" in refusal and "sizes along one axis are 2 and 4" in refusal


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize("new_axis", [0, 1])
def test_a_loop_may_fill_a_sequence(check, fixed, new_axis):
    body = "row = Gather(x, i) e = Exp(row) s2 = SequenceInsert(s, e)"
    text = f"""sizes = Shape(x) n = Gather(sizes, zero) start = Gather(x, zero) s0 = SequenceConstruct(start)
        all = {loop("n, yes, s0", "s", "s2", body)} y = ConcatFromSequence<axis=-1, new_axis={new_axis}>(all)"""
    check(text, {"x": noise(4, 2, 3)}, CONSTANTS, fixed=fixed)


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize("split", ["<axis=1, keepdims=0>(x)", "<axis=1>(x)", "<axis=1>(x, two)", "<axis=1>(x, sizes)"])
def test_a_tensor_may_be_split_into_a_sequence(check, fixed, split):
    body = f"""s = SplitToSequence{split} n = SequenceLength(s) a = SequenceAt(s, end) b = SequenceAt(s, one)
        y = ConcatFromSequence<axis=1>(s)"""
    weights = {**CONSTANTS, "two": np.int64(2), "end": np.int64(-1), "sizes": ints(1, 4)}
    check(body, {"x": noise(2, 5, 3)}, weights, outputs="n, a, b, y", fixed=fixed)


def test_lists_and_optional_values(check):
    body = """n = Neg(x) s = SequenceConstruct(x, n) t = SequenceInsert(s, w, one) u = SequenceErase(t, zero)
        o = Optional(u) has = OptionalHasElement(o) v = OptionalGetElement(o) y = SequenceAt(v, i)"""
    check(body, {"x": noise(3), "i": np.array(-2)}, {**CONSTANTS, "w": noise(3) + 1}, outputs="y, has")


@pytest.mark.parametrize(
    "settings",
    ["", "scan_input_axes=[1, 0], scan_input_directions=[1, 0], scan_output_axes=[-1], scan_output_directions=[1],"],
)
def test_scan(check, settings):
    body = "b (h, p, q) => (h2, row) { s = Mul(p, q) h2 = Add(h, s) row = Neg(h2) }"
    text = f"y, z = Scan<{settings} num_scan_inputs=2, body={body}>(h0, x, w)"
    assert check(text, {"h0": noise(4), "x": noise(4, 4), "w": noise(4, 1)}, outputs="y, z")["exact"]


def test_sizes_that_come_from_data(check):
    body = """most = ReduceMax<keepdims=0>(counts) r = Range(zero, most, one) n = Unsqueeze(most, first)
        sizes = Shape(x) shape = Concat<axis=0>(n, sizes) e = Expand(x, shape) y = MatMul(e, w)"""
    report = check(body, {"x": noise(3), "counts": ints(2, 70, 5)}, {**CONSTANTS, "w": noise(3, 2)}, outputs="y, r")
    assert not report["exact"]


def test_a_size_from_data_obeys_the_limit(tenstow, tmp_path):
    inputs = {"x": noise(1), "counts": ints(1 << 30)}
    model = build(tmp_path, "n = ReduceMax(counts) e = Expand(x, n) y = Exp(e)", inputs)
    refusal = tenstow.refusal("run", model, "--inputs", tenstow.save(inputs), "--memory-limit", "8MiB")
    assert "4294967296 bytes" in refusal and "8388608 bytes" in refusal


@pytest.mark.parametrize(("length", "direction"), [(1, "forward"), (5, "reverse"), (4, "bidirectional")])
@pytest.mark.parametrize(
    ("operator", "gates", "settings", "extra"),
    [
        ("RNN", 1, "", ""),
        ("GRU", 3, "", ', b, "", h'),
        ("GRU", 3, "linear_before_reset=1, clip=0.7,", ", b, lengths, h"),
        ("LSTM", 4, "", ", b"),
        ("LSTM", 4, "input_forget=1,", ", b, lengths, h, c, p"),
    ],
)
def test_recurrent_layers(check, length, direction, operator, gates, settings, extra):
    count = 2 if direction == "bidirectional" else 1
    weights = {"w": noise(count, gates * 7, 5), "r": noise(count, gates * 7, 7) / 3, "b": noise(count, gates * 14)}
    inputs = {"x": noise(length, 3, 5), "h": noise(count, 3, 7), "c": -noise(count, 3, 7)}
    inputs["lengths"] = np.array([length, 1, (length + 1) // 2], np.int32)
    outputs = "y, last, cell" if operator == "LSTM" else "y, last"
    body = f'{outputs} = {operator}<{settings} hidden_size=7, direction="{direction}">(x, w, r{extra})'
    assert check(body, inputs, {**weights, "p": noise(count, 21)}, outputs=outputs)["exact"]


def test_recurrent_layers_take_any_activations(check):
    names = 'activations=["HardSigmoid", "LeakyRelu", "Softsign"], activation_alpha=[0.3, 0.1], activation_beta=[0.4]'
    weights = {"w": noise(1, 8, 3), "r": noise(1, 8, 2)}
    check(f"y = LSTM<hidden_size=2, {names}>(x, w, r)", {"x": noise(4, 1, 3)}, weights)


class RandomProgram:
    """Nested branches and loops over vectors, which read and pass on whatever is in scope."""

    def __init__(self, seed):
        self.random, self.count = random.Random(seed), 0

    def name(self):
        self.count += 1
        return f"v{self.count}"

    def condition(self, values):
        total, flag = self.name(), self.name()
        value, kind = self.random.choice(values), self.random.randrange(3)
        text = [
            f"{total} = ReduceSum<keepdims=0>({value}) {flag} = Less({total}, level)",
            f"{total} = Size({value}) {flag} = Less({total}, short)",
            f"{flag} = Identity(flag)",
        ]
        return text[kind], flag

    def block(self, values, depth, results):
        """The text of a graph, and the names of its results."""
        values, lines = list(values), []
        for _ in range(self.random.randint(1, 4)):
            a, b, y, z = *self.random.choices(values, k=2), self.name(), self.name()
            kind = self.random.randrange(7 if depth else 4)
            if kind < 4:
                mean = f"{z} = ReduceMean({b}) {y} = Sub({a}, {z})"
                joined = f"{z} = Concat<axis=0>({a}, {b}) {y} = Slice({z}, second, ninth)"
                lines.append([f"{y} = Sin({a})", f"{y} = Add({a}, {a})", mean, joined][kind])
                values.append(y)
            elif kind < 6:
                test, flag = self.condition(values)
                arms = [self.block(values, depth - 1, 2) for _ in range(2)]
                then, otherwise = (f"g () => ({names}) {{ {text} }}" for text, names in arms)
                lines.append(f"{test} {y}, {z} = If({flag}) <then_branch = {then}, else_branch = {otherwise}>")
                values += [y, z]
            else:
                i, going, p, q, row, rows, first = (self.name() for _ in range(7))
                text, names = self.block([*values, p, q], depth - 1, 2)
                test, stay = self.condition(names.split(", "))
                text += f" {test} {row} = ReduceMax<keepdims=0>({p})"
                body = f"g (int64 {i}, bool {going}, {p}, {q}) => ({stay}, {names}, {row}) {{ {text} }}"
                lines.append(f"{y}, {first}, {rows} = Loop(trips, yes, {a}, {b}) <body = {body}>")
                lines.append(f"{z} = Concat<axis=0>({first}, {rows})")
                values += [y, z]
        names = [self.name() for _ in range(results)]
        lines += [f"{name} = Identity({self.random.choice(values[-4:])})" for name in names]
        return " ".join(lines), ", ".join(names)


@pytest.mark.parametrize("seed", range(40))
def test_random_programs(tenstow, tmp_path, seed):
    text, outputs = RandomProgram(seed).block(["x", "w"], 3, 3)
    inputs = {"x": noise(2 + seed % 4), "flag": np.array(seed % 3 > 0), "trips": np.array(1 + seed % 3)}
    weights = {"w": noise(3, 1).ravel(), "level": np.float32(0.31), "short": np.int64(5), "yes": np.array(True)}
    model = build(tmp_path, text, inputs, {**weights, "second": ints(1), "ninth": ints(8)}, outputs=outputs)
    split = [(["--device", "opencl,cpu"], "")] if seed < 4 else []
    tenstow.check(model, inputs, 1e-4, CPUS[:1] + split)
