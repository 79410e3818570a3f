"""What exporters spell out and passes recognise, and near misses that they must leave alone."""

import math

import numpy as np

from random_graphs.graph import recipe
from random_graphs.recipes.elementwise import tail
from random_graphs.recipes.images import conv
from random_graphs.recipes.products import product
from random_graphs.values import FLOATS, I64, need


def disturbed(g, x, chance=0.06):
    """`x`, or now and then something that a pattern must not mistake for it."""
    if not g.maybe(chance):
        return x
    if x.rank > 1 and g.maybe(0.4):
        return g.op("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])
    if x.rank and g.maybe():
        return g.op(
            "Slice", x, *[g.const([n], I64) for n in g.one((-1, -(2**63), g.axis(x), -1), (0, 1, g.axis(x), 1))]
        )
    return g.op(g.one("Neg", "Identity", "Abs"), x)


@recipe(5)
def norm(g):
    x = g.pick(FLOATS, (1, 2, 3, 4))
    if g.maybe(0.3):
        side = g.size(3, 16, 65)
        x = g.varied([g.size(1, 2), side, side], x.dtype, 0.05)
    axis = g.one(-1, -1, -1, g.axis(x))
    return tail(g, norm_operator(g, x, axis) if g.maybe(0.3) else spelt_out_norm(g, x, axis))


def norm_operator(g, x, axis):
    if g.maybe(0.2):
        vectors = [g.new(x.dims[-1:], x.dtype) for _ in range(g.one(1, 2, 3))]
        return g.op("ms:SkipLayerNormalization", x, g.varied(x.dims, x.dtype), *vectors, epsilon=1e-3)
    kind, count = g.one(
        ("LayerNormalization", 1),
        ("LayerNormalization", 2),
        ("RMSNormalization", 1),
        ("SimplifiedLayerNormalization", 1),
        ("LpNormalization", 0),
    )
    return g.op(kind, x, *[g.varied(x.dims[axis:], x.dtype) for _ in range(count)], axis=axis)


def spelt_out_norm(g, x, axis):
    def mean(x):
        axes = g.one(*[[axis]] * 12, [g.axis(x)], g.axes(x.rank))
        if g.maybe(0.85):
            return g.with_axes("ReduceMean", x, axes, keepdims=1)
        means = g.with_axes("ReduceMean", x, axes, keepdims=0)
        return g.with_axes("Unsqueeze", means, [g.one(-1, -1, 0)]) if g.maybe(0.7) else means

    deviations = x
    if g.maybe(0.7):
        centre = disturbed(g, mean(disturbed(g, x)))
        deviations = g.op("Sub", x, centre) if g.maybe(0.9) else g.op("Sub", centre, x)
    base = disturbed(g, deviations)
    squares = g.op("Mul", base, disturbed(g, base)) if g.maybe() else g.op("Pow", base, g.number(x, g.one(2, 2, 2, 4)))
    variance = g.either("Add", disturbed(g, mean(squares)), g.number(x, g.one(1e-5, 1e-2, 1)))
    root = disturbed(g, g.op("Sqrt", variance))
    if g.maybe():
        return g.op("Div", deviations, root)
    inverse = g.op("Reciprocal", root) if g.maybe() else g.op("Div", g.number(x, g.one(1, 1, 2)), root)
    return g.either("Mul", deviations, inverse)


@recipe(3)
def gelu(g):
    """GELU in either form, or SiLU."""
    x = g.pick(FLOATS) if g.maybe(0.6) else product(g)

    def number(exact):
        return g.number(x, exact * g.one(*[1] * 14, 1.01, 1.0005, 2, -1))

    def read():
        return disturbed(g, x)

    way = g.random.random()
    if way < 0.05:
        return g.op("ms:BiasGelu", x, g.new(x.dims[-1:], x.dtype))
    if way < 0.25:
        return g.either(
            "Mul", read(), g.op("Sigmoid", read() if g.maybe(0.7) else g.either("Mul", read(), number(1.702)))
        )
    if way < 0.65:
        call = g.op(
            "Erf", g.op("Div", read(), number(2**0.5)) if g.maybe() else g.either("Mul", read(), number(0.5**0.5))
        )
    else:
        cube = g.op("Pow", read(), g.number(x, 3)) if g.maybe() else g.op("Mul", g.op("Mul", read(), read()), read())
        inner = g.either("Add", read(), g.either("Mul", cube, number(0.044715)))
        call = g.op("Tanh", g.either("Mul", inner, number((2 / math.pi) ** 0.5)))
    a, b, c = g.random.sample([read(), number(0.5), g.either("Add", call, number(1))], 3)
    return tail(g, g.either("Mul", g.either("Mul", a, b), c))


@recipe(2)
def best(g):
    """Compares a computed tensor with its own largest elements, as a sampler does."""
    x = g.pick(FLOATS, (1, 2, 3, 4)) if g.maybe() else g.random.choice([product, norm, conv])(g)
    x, way = g.op(g.one("Mul", "Add"), x, g.number(x, 0.7)), g.random.random()
    need(all(array.size and np.isfinite(array).all() for array in x.live))
    if way < 0.3:
        most = g.with_axes("ReduceMax", x, [g.axis(x)])
    elif way < 0.6:
        most = g.op("GatherElements", x, g.op("ArgMax", x, axis=(axis := g.axis(x))), axis=axis)
    else:
        most = g.op("TopK", x, g.const([1], I64), axis=g.axis(x), outputs=2)[0]
    return g.op(g.one("Equal", "Less"), x, most)
