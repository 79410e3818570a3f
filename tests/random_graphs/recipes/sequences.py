"""Sequences, which loops and branches fill and empty, and arguments whose lengths are known only at run time."""

import numpy as np
from onnx import parser

from random_graphs.graph import recipe
from random_graphs.values import F16, F32, I64, SETS, need


class Program:
    """Writes operations on sequences of pieces of `x`, which differ along the `uneven` axis if there is one."""

    def __init__(self, g, x):
        self.g, self.x, self.captured, self.lines = g, x.name, [x], []
        self.axis, self.rank, self.uneven = g.axis(x), x.rank, g.maybe(0.7)
        self.kind = "float[] " if x.dtype == F32 else "int64[] "

    def add(self, text):
        self.lines.append(f"{(name := self.g.name('q'))} = {text}")
        return name

    def outer(self, value):
        self.captured.append(value)
        return value.name

    def const(self, value):
        return self.outer(self.g.const(value, I64))

    def graph(self, inputs, body, kind=""):
        """The text of a graph whose outputs `body` makes."""
        outer, self.lines = self.lines, []
        outputs = [kind + self.add(f"Identity({name})") for name in body()]
        inner, self.lines = self.lines, outer
        return f"{self.g.name('g')} ({inputs}) => ({', '.join(outputs)}) {{ {' '.join(inner)} }}"

    def number(self, counter):
        """A small integer, from a constant, an input, the counter of a loop, or data."""
        g, way = self.g, self.g.random.random()
        if counter and way < 0.35:
            return counter
        if counter and way < 0.55:
            return self.add(f"Gather({self.outer(g.new([4], I64, 0.3, low=0, high=4))}, {counter})")
        return self.const(g.one(0, 1, 2, 3)) if g.maybe() else self.outer(g.new([], I64, 0, low=0, high=4))

    def piece(self, counter):
        piece = self.add(self.g.one(f"Identity({self.x})", f"Neg({self.x})", f"Abs({self.x})"))
        if counter:
            piece = self.add(f"Max({piece}, {self.add(f'CastLike({counter}, {piece})')})")
        if not self.uneven or self.g.maybe(0.2):
            return piece
        end = self.add(f"Reshape({self.number(counter)}, {self.const([1])})")
        return self.add(f"Slice({piece}, {self.const([0])}, {end}, {self.const([self.axis])})")

    def position(self, sequence, counter):
        """A position in a sequence that is not empty."""
        if self.g.maybe(0.4):
            return self.const(self.g.one(0, -1))
        return self.add(f"Mod({self.number(counter)}, {self.add(f'SequenceLength({sequence})')})")

    def start(self, x):
        g, axis = self.g, f"<axis={self.axis}>"
        way = g.one("empty", "empty", "list", *["size", "sizes"] * self.uneven)
        if way == "empty":
            return self.add(f"SequenceEmpty<dtype={1 if x.dtype == F32 else 7}>()")
        if way == "list":
            return self.add(f"SequenceConstruct({', '.join(self.piece(None) for _ in range(g.one(1, 2, 3)))})")
        if way == "size":
            return self.add(f"SplitToSequence{axis}({self.x}, {self.const(g.one(1, 2, 3))})")
        cuts = [np.sort(g.numbers.integers(0, size + 1, g.one(1, 2, 4))) for size in x.dims[self.axis]]
        sizes = [np.diff([0, *ends, size]) for ends, size in zip(cuts, x.dims[self.axis], strict=True)]
        return self.add(f"SplitToSequence{axis}({self.x}, {self.outer(g.given(sizes))})")

    def branch(self, condition, then, otherwise):
        arms = [self.graph("", lambda arm=arm: [arm()]) for arm in (then, otherwise)]
        return self.add(f"If({condition}) <then_branch = {arms[0]}, else_branch = {arms[1]}>")

    def steps(self, sequence, counter, depth):
        for _ in range(self.g.one(1, 1, 2)):
            sequence = self.step(sequence, counter, depth)
        return sequence

    def step(self, s, counter, depth):
        g = self.g
        way = g.one("append", "append", "edit", *["loop", "loop", "branch", "map"] * (depth > 0))
        if way == "append":
            return self.add(f"SequenceInsert({s}, {self.piece(counter)})")
        if way == "edit":
            is_filled = self.add(f"Greater({self.add(f'SequenceLength({s})')}, {self.const(0)})")
            return self.branch(is_filled, lambda: self.edit(s, counter), lambda: s)
        if way == "branch":
            condition = self.add(f"Less({self.number(counter)}, {self.const(2)})")
            arms = [lambda: self.steps(s, counter, depth - 1), lambda: s if g.maybe() else self.steps(s, counter, 0)]
            return self.branch(condition, *g.random.sample(arms, 2))
        i, going, state = (g.name("q") for _ in range(3))
        if way == "map":
            inputs = f"{self.kind}{i}, {self.kind}{state}"
            body = self.graph(inputs, lambda: [self.add(f"Sub({i}, {self.add(f'Neg({state})')})")], self.kind)
            s = self.add(f"SequenceInsert({s}, {self.piece(counter)})")
            return self.add(f"SequenceMap({s}, {s}) <body = {body}>")

        def iteration():
            goes_on = self.add(f"Less({self.number(i)}, {self.const(3)})") if g.maybe(0.2) else going
            return [goes_on, self.steps(state if g.maybe(0.9) else s, i, depth - 1)]

        body = self.graph(f"int64 {i}, bool {going}, {state}", iteration)
        return self.add(f"Loop({self.number(counter)}, {self.outer(g.const(True))}, {s}) <body = {body}>")

    def edit(self, s, counter):
        position, way = self.position(s, counter), self.g.one("erase", "insert", "repeat")
        if way == "erase":
            return self.add(f"SequenceErase({s}{self.g.one('', f', {position}')})")
        if way == "insert":
            return self.add(f"SequenceInsert({s}, {self.piece(counter)}, {position})")
        return self.add(f"SequenceInsert({s}, {self.add(f'SequenceAt({s}, {position})')})")

    def result(self, s):
        g, s = self.g, self.add(f"SequenceInsert({s}, {self.piece(None)})")
        axis = self.axis if self.uneven else g.random.randrange(self.rank)
        joins = [f"ConcatFromSequence<axis={axis}, new_axis={int(not self.uneven and g.maybe())}>({s})"] * 3
        return self.add(g.one(*joins, f"SequenceLength({s})", f"SequenceAt({s}, {self.position(s, None)})"))


@recipe(2)
def sequences(g):
    """A value cannot be a sequence, so all this is the arm of a branch that is always taken."""
    need(g.opset >= 17 and g.depth == 0)
    x = g.pick((F32, I64), ranks=(1, 2, 2, 3))
    program, count = Program(g, x), g.one(1, 2)

    def results():
        earlier = program.steps(program.start(x), None, 2)
        return [program.result(each) for each in (program.steps(earlier, None, 2), earlier)[:count]]

    arm = parser.parse_graph(program.graph("", results))
    return g.op("If", g.const(True), then_branch=arm, else_branch=arm, outputs=count, captured=program.captured)


def sliced(g, values):
    """The integers `values`, cut out of a longer input at a place that is an input too."""
    starts = [g.one(0, 1, 2) for _ in range(SETS)]
    longer = g.given([np.array([5] * start + [*values] + [7] * g.one(0, 1), np.int64) for start in starts])
    start = g.given([np.array([start]) for start in starts])
    return g.op("Slice", longer, start, g.op("Add", start, g.const([len(values)], I64)))


@recipe(1)
def sliced_arguments(g):
    need(g.opset >= 13)
    x = g.pick((F32, F16, I64), ranks=(1, 2, 3))
    axes, small = g.axes(x.rank), lambda count: [g.one(0, 1, 2) for _ in range(count)]
    kind, *arguments = g.one(
        ("Slice", small(len(axes)), [g.one(-1, 2, 9) for _ in axes], axes),
        ("Reshape", [1, -1]),
        ("Expand", [2] + [1] * x.rank),
        ("Tile", small(x.rank)),
        ("Pad", small(2 * x.rank)),
        ("Unsqueeze", axes),
        ("ReduceSum", axes),
    )
    return g.op(kind, x, *(sliced(g, values) for values in arguments))
