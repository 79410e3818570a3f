"""Grows a random graph. Graph N depends only on N and on the recipes that are allowed."""

import math
import random

import numpy as np
from onnx import helper, numpy_helper

from random_graphs.oracle import evaluate, evaluator, make_model
from random_graphs.values import (
    BOOL,
    F16,
    F32,
    FLOATS,
    I64,
    INTS,
    MOST_ELEMENTS,
    ONE,
    SETS,
    Reject,
    Value,
    code,
    dim,
    need,
)

RECIPES = {}


def recipe(weight):
    """Registers a function that adds nodes to a graph. It is chosen in proportion to `weight`."""
    return lambda function: RECIPES.setdefault(function.__name__, (function, weight))[0]


def reads(node):
    """The names that a node and its subgraphs read."""
    names = set(node.input)
    for attribute in node.attribute:
        for inner in attribute.g.node:
            names |= reads(inner)
    return names


class Graph:
    def __init__(self, seed, only):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.opset = self.one(11, 12, 13, 14, 16, 17, 18, 18, 19, 20, 20, 21, 22, 23, 23)
        # The sets of inputs on which every node so far is defined.
        self.alive = list(range(SETS))
        self.count, self.depth, self.most = 0, 0, MOST_ELEMENTS
        # `pool` has the values that a new node may read, and `made` the results of nodes.
        self.nodes, self.inputs, self.weights, self.pool, self.made = [], [], [], [], []
        self.float = self.random.choices(FLOATS, [7, 2, 1])[0]
        # Whether inputs may hold infinities and NaN, and the chance that an axis is dynamic.
        self.specials, self.dynamic = self.maybe(0.08), self.one(0, 0.3, 0.6, 0.6, 0.9)
        self.symbols = [self.symbol() for _ in range(3)]
        if only:
            self.grow(only, self.one(1, 1, 2, 3, 5))
        else:
            names = self.random.sample(sorted(RECIPES), 6) + ["binary", "move"] if self.maybe() else sorted(RECIPES)
            self.grow(names, self.one(1, 2, 3, 5, 8, 12))

    def grow(self, names, wanted):
        """Applies about `wanted` of the recipes `names`."""
        for _ in range(6 * wanted):
            name = self.random.choices(names, [RECIPES[name][1] for name in names])[0]
            wanted -= self.attempt(RECIPES[name][0]) is not None
            if wanted == 0:
                break

    def attempt(self, recipe, *arguments):
        """What `recipe` returns, or None after taking back all that it added."""
        lists = (self.nodes, self.inputs, self.weights, self.pool, self.made)
        lengths, alive, depth = [len(each) for each in lists], list(self.alive), self.depth
        try:
            return recipe(self, *arguments) or True
        except Reject:
            for each, length in zip(lists, lengths, strict=True):
                del each[length:]
            self.alive, self.depth = alive, depth
            return None

    def maybe(self, chance=0.5):
        return self.random.random() < chance

    def one(self, *options):
        return self.random.choice(options)

    def name(self, prefix):
        self.count += 1
        return f"{prefix}{self.count}"

    def symbol(self, low=2, high=9, large=(16, 17, 24, 33, 40)):
        """A dynamic size."""
        small = [self.random.randint(low, high) for _ in range(4)]
        return (
            *small[:2],
            1 if self.maybe(0.7) else small[2],
            0 if self.maybe() else small[3],
            self.random.choice(large),
        )

    def size(self, *options):
        """A dynamic size, or one of the fixed `options`."""
        if self.maybe(self.dynamic):
            return self.random.choice(self.symbols)
        return dim(self.random.choice(options or (1, 2, 2, 3, 3, 4, 4, 5, 6, 8, 16, 17)))

    def array(self, shape, dtype, low=None, high=None, scale=1.0):
        need(math.prod(shape) <= 4 * self.most)
        if dtype == BOOL:
            return np.asarray(self.numbers.random(shape) < 0.5)
        if dtype.kind != "f":
            if low is None and self.maybe(0.25):
                return np.asarray(
                    self.numbers.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
                )
            low, high = (-9 if dtype.kind == "i" else 0) if low is None else low, 10 if high is None else high
            return np.asarray(self.numbers.integers(low, max(high, low + 1), shape)).astype(dtype)
        if low is not None:
            return np.asarray(self.numbers.uniform(low, high, shape)).astype(dtype)
        values = np.array(self.numbers.standard_normal(shape) * scale)
        if self.maybe(0.1):
            values = np.array(np.round(values * 2) / 2)
        if self.specials and values.size and self.maybe(0.4):
            values.flat[self.random.randrange(values.size)] = self.one(np.inf, -np.inf, np.nan, 0.0, -0.0, 90.0, -110.0)
        return values.astype(dtype)

    def given(self, arrays):
        """A new input of the model."""
        value = Value(self, self.name("x"), [np.asarray(array) for array in arrays])
        axes = [None if len(set(sizes)) > 1 or self.maybe(self.dynamic / 5) else sizes[0] for sizes in value.dims]
        self.inputs.append((value, axes))
        return value

    def const(self, array, dtype=None, data=0.0):
        """A weight, or with the chance `data` an input that always has this value."""
        array = np.asarray(array, dtype)
        value = Value(self, self.name("c"), [array] * SETS)
        if self.maybe(data):
            self.inputs.append((value, list(array.shape)))
        else:
            self.weights.append(value)
        return value

    def ints(self, values):
        return self.const(values, I64, data=0.06)

    def new(self, dims, dtype, weight=0.5, **how):
        """A random input, or with the chance `weight` a weight if its shape is fixed."""
        dims = [dim(size) for size in dims]
        shapes = [tuple(size[k if k in self.alive else 0] for size in dims) for k in range(SETS)]
        if len(set(shapes)) == 1 and self.maybe(weight):
            return self.const(self.array(shapes[0], dtype, **how))
        return self.given([self.array(shape, dtype, **how) for shape in shapes])

    def varied(self, dims, dtype, weight=0.5, **how):
        """A random input or weight, which may be made as a view of another tensor."""
        dims, way = [dim(size) for size in dims], self.random.random()
        if way < 0.15 and len(dims) > 1:
            order = self.random.sample(range(len(dims)), len(dims))
            inner = self.new([dims[axis] for axis in order], dtype, weight, **how)
            return self.op("Transpose", inner, perm=np.argsort(order).tolist())
        if way < 0.25 and dims:
            axis = self.random.randrange(len(dims))
            start, step = self.one((0, -1), (1, 1), (0, 2))
            dims[axis] = tuple(size * abs(step) + start for size in dims[axis])
            bounds = ([-1], [-(2**63)]) if step < 0 else ([start], [2**63 - 1])
            return self.op("Slice", self.new(dims, dtype, weight, **how), *map(self.ints, (*bounds, [axis], [step])))
        if way < 0.3 and dtype == F32:
            return self.cast(self.new(dims, F16, weight, **how), F32)
        return self.new(dims, dtype, weight, **how)

    def pick(self, dtypes=None, ranks=(0, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5)):
        """Mostly a recent value of one of these types and ranks, and otherwise a new one."""
        fits = [each for each in self.pool if (not dtypes or each.dtype in dtypes) and each.rank in ranks]
        if fits and self.maybe(0.9):
            return fits[-1] if self.maybe(0.55) else self.random.choice(fits)
        dtypes = dtypes or (*FLOATS, *INTS, BOOL)
        dtype = self.float if self.float in dtypes and self.maybe(0.75) else self.random.choice(dtypes)
        value = self.new([self.size() for _ in range(self.random.choice(ranks))], dtype, 0.1)
        self.pool.append(value)
        return value

    def partner(self, x, dtype=None, **how):
        """Something that broadcasts with `x`."""
        dtype, dims = x.dtype if dtype is None else dtype, x.dims

        def suits(other):
            pairs = zip(other.dims[::-1], dims[::-1], strict=False)
            return other.dtype == dtype and all(
                a == b or 1 in (a, b) for pair in pairs for a, b in zip(*pair, strict=True)
            )

        if not how and self.maybe(0.4) and (fits := [other for other in self.pool if suits(other)]):
            return self.random.choice(fits)
        way = self.random.random()
        if way < 0.15:
            dims = []
        elif way < 0.35:
            dims = dims[-1:]
        elif way < 0.7:
            dims = [self.one(size, size, ONE, tuple(self.one(1, n, n) for n in size)) for size in dims]
            dims = dims[self.one(0, 0, 1) :]
        elif way < 0.8 and x.rank < 5:
            dims = [self.one(ONE, self.size(2, 3))] + [self.size(2, 3) if size == ONE else size for size in dims]
        return self.varied(dims, dtype, 0.7, **how)

    def number(self, x, number):
        """A constant of one element, of the type of `x`."""
        return self.const(np.full([1] * self.one(0, 0, 0, 0, 1, min(x.rank, 3)), number), x.dtype, data=0.03)

    def cast(self, x, dtype):
        return x if x.dtype == dtype else self.op("Cast", x, to=code(dtype))

    def axis(self, x):
        need(x.rank)
        return self.random.randrange(-x.rank, x.rank)

    def axes(self, rank):
        need(rank)
        return [axis - self.one(0, rank) for axis in self.random.sample(range(rank), self.random.randint(1, rank))]

    def with_axes(self, kind, x, axes, **attributes):
        """An operator that took its axes as an attribute in older opsets."""
        if self.opset >= (13 if kind in ("Squeeze", "Unsqueeze", "ReduceSum") else 18):
            return self.op(kind, x, *([] if axes is None else [self.ints(axes)]), **attributes)
        return self.op(kind, x, axes=axes, **attributes)

    def length(self, x, axis):
        """The size of an axis, as the model would compute it."""
        return self.op("Gather", self.op("Shape", x), self.const([axis], I64))

    def either(self, kind, a, b):
        """An operator on `a` and `b` in either order."""
        return self.op(kind, *self.random.sample([a, b], 2))

    def op(self, kind, *inputs, outputs=1, captured=(), **attributes):
        """Adds a node and evaluates it. `captured` are what its subgraphs read; `ms:` and `ml:` are domains."""
        domain, _, kind = kind.rpartition(":")
        names = [self.name("t") for _ in range(outputs)]
        arguments = [each.name if each else "" for each in inputs]
        while arguments and not arguments[-1]:
            arguments.pop()
        domain = {"": "", "ms": "com.microsoft", "ml": "ai.onnx.ml"}[domain]
        node = helper.make_node(kind, arguments, names, self.name("n"), domain=domain, **attributes)
        sources = list({each.name: each for each in (*inputs, *captured) if each}.values())
        run, results = evaluator(node, sources, self.opset), {}
        for k in list(self.alive):
            try:
                is_constant = k and all(each.arrays[k] is each.arrays[0] for each in sources)
                results[k] = results[0] if is_constant else evaluate(self, run, kind, sources, k)
                need([array.ndim for array in results[k][0]] == [array.ndim for array in results[0][0]])
            except Reject:
                need(k > 1 and self.maybe(0.6))
                self.drop(k)
        values = []
        for index, name in enumerate(names):
            arrays, *noisy = ([results[k if k in self.alive else 0][v][index] for k in range(SETS)] for v in range(3))
            same = all(
                np.array_equal(a, b, a.dtype.kind == "f") for each in noisy for a, b in zip(arrays, each, strict=True)
            )
            values.append(Value(self, name, arrays, None if same else noisy))
        self.nodes.append(node)
        self.made += values
        self.pool += [value for value in values if value.arrays[0].size or self.maybe(0.2)]
        return values[0] if outputs == 1 else values

    def drop(self, k):
        """Stops running the graph on set `k`."""
        self.alive = [other for other in self.alive if other != k]

    def model(self, outputs):
        """The part of the graph that `outputs` need, and its inputs in each set."""

        def declare(value, axes):
            return helper.make_tensor_value_info(value.name, code(value.dtype), axes)

        needed, nodes = {value.name for value in outputs}, []
        for node in reversed(self.nodes):
            if needed.intersection(node.output):
                nodes.insert(0, node)
                needed |= reads(node)
        graph = helper.make_graph(
            nodes,
            "random",
            [declare(value, axes) for value, axes in self.inputs if value.name in needed],
            [declare(value, None) for value in outputs],
            [numpy_helper.from_array(value.arrays[0], value.name) for value in self.weights if value.name in needed],
        )
        feeds = {k: {x.name: x.arrays[k] for x, _ in self.inputs if x.name in needed} for k in self.alive}
        return make_model(graph, self.opset), feeds

    def choose_outputs(self):
        """Most values that nothing reads, and now and then one from inside a pattern."""
        read, share = set().union(*map(reads, self.nodes)), self.one(0, 0, 0.1, 0.3)
        outputs = [value for value in self.made if (value.name not in read and self.maybe(0.9)) or self.maybe(share)]
        return outputs or self.made[-1:]
