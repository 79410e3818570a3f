"""Arithmetic on shapes, which the compiler folds into size expressions."""

import numpy as np
from onnx import numpy_helper

from random_graphs.graph import recipe
from random_graphs.values import BOOL, F32, I8, I32, I64, U8, need


def size_formula(g, x, depth=3):
    """One integer, computed from sizes."""
    if g.maybe(0.03):
        return g.op("Reshape", g.op("Size", x), g.const([1], I64))
    if depth == 0 or g.maybe(0.2):
        return g.length(x, g.axis(x)) if g.maybe(0.7) else g.const([g.one(-3, -1, 0, 1, 2, 3, 7)], I64, 0.2)
    a, kind = size_formula(g, x, depth - 1), g.one(*"Add Sub Sub Mul Div Mod Min Max Neg Abs Where Real Narrow".split())
    if kind in ("Neg", "Abs"):
        return g.op(kind, a)
    if kind == "Narrow":
        return g.cast(g.cast(a, g.one(I32, I32, BOOL, U8, I8)), I64)
    if kind == "Real":
        real = g.op(g.one("Mul", "Div", "Add"), g.cast(a, F32), g.const(g.one(0.5, 3, 0.3, 1.1, -2), F32))
        real.noisy = None  # One operation rounds in one way
        return g.cast(g.op(g.one("Floor", "Ceil", "Round", "Identity"), real), I64)
    b = size_formula(g, x, depth - 1)
    if kind == "Where":
        return g.op(kind, g.op(g.one("Less", "Equal", "Greater"), a, b), size_formula(g, x, depth - 1), g.one(a, b))
    if kind in ("Div", "Mod"):
        b = b if all(array.all() for array in b.live) else g.const([g.one(2, 3, -2, 4)], I64)
        return g.op(kind, a, b, fmod=g.one(0, 1) if kind == "Mod" else None)
    return g.op(kind, a, b)


@recipe(4)
def sizes(g):
    """A computed size, as a length, a shape or a number."""
    x = g.pick(ranks=(1, 2, 3, 4))
    size, way = size_formula(g, x, g.one(2, 3, 4)), g.random.random()
    need(all(abs(array.item()) < 5000 for array in size.live))
    if way < 0.3:
        scalar = g.op("Reshape", size, g.const([], I64))
        return g.op("Range", *g.random.sample([g.ints(g.one(0, 1, -2)), scalar], 2), g.ints(g.one(1, 1, 2, -1, -3)))
    if way < 0.5:
        shape = g.op("Concat", g.op("Abs", size), g.length(x, -1), axis=0)
        return g.op("ConstantOfShape", shape, value=numpy_helper.from_array(g.array((1,), x.dtype)))
    if way < 0.7 and x.dtype != BOOL:
        return g.either(g.one("Mul", "Add"), x, g.cast(size, x.dtype))
    return size


def extreme(g, dtype):
    """A constant or an input near the limits of an integer type."""
    most = int(np.iinfo(dtype).max)
    values = (most, most - 1, -most - 1, -most, most // 2 + 1, most // 3, -most // 5, int(most**0.5) + 1, 7, -3)
    return g.const([g.one(*values)], dtype, data=0.4)


def wrapping_formula(g, x, dtype, depth):
    """One integer of `dtype`, computed from sizes in ways that overflow."""
    if depth == 0:
        return g.cast(g.length(x, g.axis(x)), dtype) if g.maybe(0.6) else extreme(g, dtype)
    kind = g.one(*"Add Sub Mul Mul Mul Div Mod Min Max Neg Abs Where Cast".split())
    a = wrapping_formula(g, x, g.one(I32, I64) if kind == "Cast" else dtype, depth - 1)
    if kind == "Cast":
        return g.cast(a, dtype)
    if kind in ("Neg", "Abs"):
        return g.op(kind, a)
    b = wrapping_formula(g, x, dtype, g.random.randrange(depth))
    if kind == "Where":
        return g.op(kind, g.op(g.one("Less", "Equal", "Greater"), a, b), *g.random.sample([a, extreme(g, dtype)], 2))
    # ONNX Runtime can crash on these divisors.
    need(kind not in ("Div", "Mod") or all(array.item() not in (0, -1) for array in b.arrays))
    return g.op(kind, a, b)


@recipe(3)
def wrapping(g):
    """Integers that overflow, as a result, as a small size, and as the bound of a slice."""
    x = g.pick(ranks=(1, 2, 3))
    number = g.cast(wrapping_formula(g, x, g.one(I32, I64), g.one(1, 2, 3, 4)), I64)
    if g.maybe(0.4):
        return number
    bound = g.op("Mod", number, g.const([g.one(3, 4, -5)], I64)) if g.maybe(0.6) else number
    bounds = g.one((g.ints([0]), bound), (bound, g.ints([2**63 - 1])))
    return g.op("Slice", x, *bounds, g.ints([g.axis(x)]))
