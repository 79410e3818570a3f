"""Operators that pick, scatter, sort and filter."""

import numpy as np

from random_graphs.graph import recipe
from random_graphs.values import BOOL, F32, I32, I64, ONE, SETS, dim, need


def indices(g, dims, size):
    """Indices into an axis of `size`."""
    dims, dtype = [dim(each) for each in dims], g.one(I64, I64, I32)
    shapes = [tuple(each[k] for each in dims) for k in range(SETS)]
    if len(set(shapes)) == 1 and g.maybe():
        least = min([n for n in size if n] or [1])
        return g.const(g.array(shapes[0], dtype, -least, least))
    return g.given([g.array(shape, dtype, -n, n) for shape, n in zip(shapes, size, strict=True)])


@recipe(5)
def index(g):
    x = g.pick(ranks=(1, 2, 3, 4))
    operators = [gather, gather, gather_elements, scatter_elements, gather_tuples, scatter_tuples, one_hot, compress]
    return g.one(*operators, reverse_sequences, top_k, unique, nonzero)(g, x)


def reduction(g, x):
    """How a scatter combines updates. Without one, its indices must not repeat."""
    return g.one(None, "add", "mul", "max", "min") if g.opset >= 18 and x.dtype != BOOL else None


def gather(g, x):
    axis = g.axis(x)
    return g.op("Gather", x, indices(g, [g.size() for _ in range(g.one(0, 1, 1, 2))], x.dims[axis]), axis=axis)


def element_indices(g, x, axis, count):
    dims = [g.one(size, size, tuple(min(n, 2) for n in size)) for size in x.dims]
    dims[axis] = count
    return indices(g, dims, x.dims[axis])


def gather_elements(g, x):
    axis = g.axis(x)
    return g.op("GatherElements", x, element_indices(g, x, axis, g.size()), axis=axis)


def scatter_elements(g, x):
    axis, combine = g.axis(x), reduction(g, x)
    at = element_indices(g, x, axis, g.size() if combine else ONE)
    return g.op("ScatterElements", x, at, g.varied(at.dims, x.dtype), axis=axis, reduction=combine)


def tuples(g, dims, sizes):
    """Rows of indices, one into each of `sizes`."""
    return g.op("Concat", *[g.cast(indices(g, [*dims, ONE], size), I64) for size in sizes], axis=-1)


def gather_tuples(g, x):
    batch = g.one(0, 1) if x.rank > 1 and g.opset > 11 else 0
    sizes = x.dims[batch : g.random.randint(batch + 1, x.rank)]
    return g.op("GatherND", x, tuples(g, [*x.dims[:batch], g.size()], sizes), batch_dims=batch or None)


def scatter_tuples(g, x):
    depth, combine = g.random.randint(1, x.rank), reduction(g, x)
    count = g.size() if combine else ONE
    updates = g.varied([count, *x.dims[depth:]], x.dtype)
    return g.op("ScatterND", x, tuples(g, [count], x.dims[:depth]), updates, reduction=combine)


def one_hot(g, x):
    at = g.cast(indices(g, x.dims[:2], dim(5)), I64)
    return g.op("OneHot", at, g.ints(5), g.new([2], g.one(F32, I64)), axis=g.one(-1, 0, 1))


def compress(g, x):
    axis = g.axis(x)
    return g.op("Compress", x, g.new([x.dims[axis]], BOOL), axis=axis)


def reverse_sequences(g, x):
    need(x.rank > 1)
    lengths = g.given([g.array((batch,), I64, 1, steps + 1) for steps, batch in zip(*x.dims[:2], strict=True)])
    return g.op("ReverseSequence", x, lengths)


def top_k(g, x):
    need(not any(np.isnan(array).any() for array in x.live))
    axis = g.axis(x)
    count = g.op("Min", g.length(x, axis), g.const([g.one(1, 2, 5)], I64)) if g.maybe() else g.ints([1])
    return g.op("TopK", x, count, axis=axis, largest=g.one(0, 1), outputs=2)[0]


def unique(g, x):
    need(not x.noisy and not any(np.isnan(array).any() for array in x.live))
    return g.op("Unique", x, sorted=g.one(0, 1), outputs=4)[0]


def nonzero(g, x):
    return g.op("NonZero", g.op("Greater", x, g.number(x, 0)) if x.dtype != BOOL and g.maybe() else x)


@recipe(1)
def long_rows(g):
    """Rows that are longer than a line of look-ups, a chunk of a scan, or the least that is sorted by radix."""
    x = g.varied(g.random.sample([g.one(1, 3, 9), g.one(300, 530, 1100)], 2), g.one(F32, F32, I32, I64), 0.05)
    need(not any(np.isnan(array).any() for array in x.live))
    axis, way = g.axis(x), g.random.random()
    if way < 0.3:
        count = g.ints([max(1, x.dims[axis][0] // g.one(1, 3, 12))])
        return g.op("TopK", x, count, axis=axis, largest=g.one(0, 1), outputs=2)[0]
    if way < 0.5:
        return g.op("CumSum", x, g.const(axis, I64), exclusive=g.one(0, 1), reverse=g.one(0, 1))
    if way < 0.7:
        return g.op("GatherElements", x, element_indices(g, x, axis, dim(g.one(2, 270))), axis=axis)
    return g.one(scatter_elements, unique, nonzero)(g, x)


@recipe(1)
def repeated_lookup(g):
    """Two look-ups that may be one common subexpression, and may differ in a detail."""
    indices, table = g.new([g.size(), g.size()], I64, 0, low=0, high=4), g.const(g.array((6, g.one(3, 300)), F32))
    first, second = (g.op("Gather", table, g.op("Add", indices, g.const(g.one(1, 1, 2), I64))) for _ in "ab")
    return g.op("Concat", g.op("Neg", first), second, axis=g.one(0, 2))
