"""Elementwise operators, which fuse into programs and epilogues."""

import numpy as np

from random_graphs.graph import recipe
from random_graphs.recipes.shapes import move
from random_graphs.values import BOOL, F32, F64, FLOATS, I64, INTS, code, need


def activation(g, x):
    kind = g.one(*"Relu Relu Sigmoid Tanh Clip Clip Max Min LeakyRelu HardSwish Gelu Erf Softplus Floor Sign".split())
    if kind == "Clip":
        bounds = [g.const(g.one(-1, 0, 0.5, 2, 6), x.dtype, 0.1) if g.maybe(0.8) else None for _ in range(2)]
        return g.op(kind, x, *bounds)
    if kind in ("Max", "Min"):
        return g.either(kind, x, g.number(x, g.one(-1, 0, 0.5, 2)))
    return g.op(kind, x)


def with_partner(g, y):
    return g.either(g.one("Add", "Add", "Add", "Mul", "Sub"), y, g.partner(y))


def per_channel(g, y):
    need(y.rank > 2)
    return g.either(g.one("Add", "Mul"), y, g.new([y.dims[1]] + [1] * (y.rank - 2), y.dtype, 0.8))


def tail(g, y):
    """`y` after a few steps that an epilogue may or may not take in."""
    for step in g.random.choices([with_partner, per_channel, activation, move], [9, 2, 6, 3], k=g.one(0, 1, 2, 3, 4)):
        y = g.attempt(step, y) or y
    return y


@recipe(6)
def unary(g):
    if g.maybe(0.2):
        return g.op(g.one("Abs", "Neg", "Sign", "Relu", "BitwiseNot", "Not", "Identity"), g.pick((*INTS, BOOL)))
    x = g.pick(FLOATS)
    kind = g.one(
        *"""Abs Neg Exp Log Sqrt Reciprocal Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh Erf Sigmoid
        Softplus Softsign Relu Elu Celu Selu LeakyRelu HardSigmoid HardSwish Mish Gelu ThresholdedRelu Shrink
        Floor Ceil Round Sign IsNaN IsInf Dropout ms:Gelu ms:FastGelu ms:QuickGelu""".split()
    )
    if kind in ("Log", "Sqrt", "Acosh") and g.maybe(0.8):
        x = g.op("Add", g.op("Abs", x), g.number(x, 1.25))
    if kind in ("Asin", "Acos", "Atanh"):
        x = g.op("Mul", g.op("Tanh", x), g.number(x, 0.9))
    attributes = {}
    if kind in ("Elu", "Celu", "Selu", "LeakyRelu", "HardSigmoid", "ThresholdedRelu") and g.maybe():
        attributes["alpha"] = g.one(0.25, 2.0, -0.5, 1.0)
    if kind == "Gelu":
        attributes["approximate"] = g.one("none", "tanh")
    if kind == "Shrink":
        attributes = {"lambd": 0.75, "bias": 0.25}
    return g.op(kind, x, **attributes) if g.maybe(0.8) else activation(g, x)


@recipe(9)
def binary(g):
    x = g.pick()
    kinds = "Add Add Sub Mul Mul Div Max Min Mod Equal Less Greater LessOrEqual GreaterOrEqual Where Where Pow "
    kinds += "Sum Mean PRelu" if x.dtype in FLOATS else "BitwiseAnd BitwiseOr BitwiseXor BitShift"
    kind = g.one("And", "Or", "Xor", "Equal", "Where") if x.dtype == BOOL else g.one(*kinds.split())
    if kind == "Where":
        return g.op(kind, g.partner(x, BOOL), *g.random.sample([x, g.partner(x)], 2))
    if kind == "Pow":
        powers = (2, 3, 0, 1, 4) + ((0.5, -1, -2, 1.5, -0.5) if x.dtype in FLOATS else ())
        need(x.dtype in FLOATS or all(np.abs(array.astype(F64)).max(initial=0) < 100 for array in x.live))
        power = g.one(*powers)
        return g.op(kind, x, g.const(power, g.one(x.dtype, F32, I64 if power == int(power) else F32), 0.1))
    if kind == "BitShift":
        return g.op(kind, x, g.partner(x, low=0, high=8), direction=g.one("LEFT", "RIGHT"))
    if kind in ("Div", "Mod") and x.dtype not in FLOATS:
        y = g.partner(x, **g.one({"low": 1, "high": 7}, {"low": -7, "high": -1} if x.dtype.kind == "i" else {"low": 2}))
        return g.op(kind, x, y, **({"fmod": g.one(0, 1)} if kind == "Mod" else {}))
    if kind in ("Mod", "PRelu"):
        y = g.partner(x)
        need(
            kind == "Mod"
            or all(np.broadcast_shapes(a.shape, b.shape) == a.shape for a, b in zip(x.live, y.live, strict=True))
        )
        return g.op(kind, x, y, **({"fmod": 1} if kind == "Mod" else {}))
    if kind in ("Max", "Min", "Sum", "Mean"):
        return g.op(kind, x, *[g.partner(x) for _ in range(g.one(0, 1, 1, 2, 3))])
    return g.either(kind, x, g.partner(x) if g.maybe(0.85) or x.dtype == BOOL else g.number(x, g.one(0, 1, 2, 3)))


@recipe(3)
def cast(g):
    x, dtype = g.pick(), g.one(*FLOATS, *FLOATS, *INTS, BOOL)
    if x.dtype in FLOATS and dtype in INTS:
        limits = np.iinfo(dtype)
        need(all(np.all((array >= limits.min) & (array.astype(F64) < limits.max)) for array in x.live))
    return g.op("Cast", x, to=code(dtype)) if g.maybe(0.8) else g.op("CastLike", x, g.new([], dtype))
