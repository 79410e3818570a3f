"""Weights that are large enough to be streamed under a memory limit."""

import math

import numpy as np

from random_graphs.graph import recipe
from random_graphs.recipes.control import subgraph
from random_graphs.recipes.elementwise import tail
from random_graphs.recipes.images import has_windows
from random_graphs.recipes.indexing import indices
from random_graphs.values import F16, F32, I8, MOST_ELEMENTS, SETS


@recipe(0.4)
def streamed(g):
    """Weights of over 2 MiB, which a limit cuts into panels or rows."""

    def weight(dims):
        count, way, pool, made = math.prod(dims), g.random.random(), len(g.pool), len(g.made)
        g.most, scale = 4 * count, (min(dims) if len(dims) == 2 else 600) ** -0.5
        try:
            if way < 0.25:
                axis = g.random.randrange(len(dims))
                parameters = g.new([dims[axis]], F32, 1, low=0.0005, high=0.001), g.new([dims[axis]], I8, 1)
                return g.op("DequantizeLinear", g.new(dims, I8, 1, low=-99, high=99), *parameters, axis=axis)
            if way < 0.45:
                return g.cast(g.new(dims, F16, 1, scale=scale), F32)
            w = g.varied(dims, F32, 1, scale=scale)
            return g.op("Mul", w, g.new(dims[-1:], F32, 1)) if way < 0.55 else w
        finally:
            g.most = MOST_ELEMENTS
            del g.pool[pool:], g.made[made:]

    rows, way = [g.size(1, 2, 7) for _ in range(g.one(1, 2))], g.random.random()
    if way < 0.3:
        channels, features, groups = g.one(130, 256), g.one(258, 512, 1000), g.one(1, 1, 2)
        x = g.varied([g.one(1, 2), channels, g.size(1, 4, 9), g.one(3, 8)], F32, 0)
        has_windows(
            x, settings := {"kernel_shape": [3, 3], "pads": [1] * 4, "strides": [g.one(1, 1, 2)] * 2, "group": groups}
        )
        kind = g.one("Conv", "Conv", "ConvTranspose")
        dims = [features, channels // groups] if kind == "Conv" else [channels, features // groups]
        return tail(
            g, g.op(kind, x, weight(dims + [3, 3]), g.new([features], F32, 1) if g.maybe() else None, **settings)
        )
    depth, columns = g.one((300, 2500), (2100, 333), (1100, 2100), (70, 9000), (40000, 17))
    w = weight([depth, columns])

    def use(g):
        way = g.random.random()
        if way < 0.3:
            return g.op("Gather", w, indices(g, rows[:1], w.dims[(axis := g.one(0, 0, 1))]), axis=axis)
        if way < 0.45:
            return g.op("Gemm", g.new([rows[0], columns], F32, 0), w, transB=1)
        if way < 0.55:
            return g.op("MatMul", w, g.new([columns, rows[0]], F32, 0))
        return tail(g, g.op("MatMul", g.new([rows[0], depth], F32, 0), w))

    g.made.append(w)  # For a subgraph to find
    try:
        if g.maybe(0.25):
            (then, a), (otherwise, b) = (subgraph(g, [], lambda: [g.op("Flatten", use(g))]) for _ in "ab")
            g.op(
                "If",
                g.given([np.array(g.maybe()) for _ in range(SETS)]),
                then_branch=then,
                else_branch=otherwise,
                captured=a + b,
            )
        return [use(g) for _ in range(g.one(1, 1, 2))][-1]
    finally:
        g.made.remove(w)
