"""Operators that only move elements."""

from random_graphs.graph import recipe
from random_graphs.recipes.sizes import size_formula
from random_graphs.values import I64, need


@recipe(12)
def move(g, x=None):
    moves = [transpose] * 2 + [reshape] * 3 + [slice_] * 3 + [concat, pad] * 2
    moves += [reshape_by_formula, split, squeeze, unsqueeze, flatten, expand, tile, triangle, crop]
    return g.one(*moves)(g, x or g.pick())


def transpose(g, x):
    need(x.rank > 1)
    return g.op("Transpose", x, perm=g.random.sample(range(x.rank), x.rank))


def reshape(g, x):
    """Shuffles, merges or splits axes, whose sizes are constants or come from `Shape`."""
    way = g.random.random()
    if way < 0.25:
        shape = g.one([-1], [0, -1], [0, 0, -1], [-1, 2], [2, -1], [0, -1, 2], [1, -1], [0, 2, -1])
        return g.op("Reshape", x, g.ints(shape))
    need(x.rank)
    sizes = [
        g.const([x.fixed(axis)], I64) if x.fixed(axis) and g.maybe(0.7) else g.length(x, axis) for axis in range(x.rank)
    ]
    at = g.random.randrange(x.rank)
    if way < 0.45:
        g.random.shuffle(sizes)
    elif way < 0.7 and at:
        sizes[at - 1 : at + 1] = [g.op("Mul", sizes[at - 1], sizes[at])]
    else:
        part = g.const([g.one(1, 2, 2, 3, 4)], I64)
        sizes[at : at + 1] = g.random.sample([part, g.op("Div", sizes[at], part)], 2)
    allows_zero = g.one(0, 1) if g.opset >= 14 else None
    if g.maybe(0.3):
        sizes[g.random.randrange(len(sizes))], allows_zero = g.const([-1], I64), None
    return g.op("Reshape", x, g.op("Concat", *sizes, axis=0), allowzero=allows_zero)


def reshape_by_formula(g, x):
    """A shape in which a computed size is 0 or -1 for some inputs."""
    need(x.rank)
    sizes, at = [g.length(x, axis) for axis in range(x.rank)], g.axis(x)
    condition = g.op("Less", g.length(x, g.axis(x)), g.const([g.one(3, 5, 8)], I64))
    sizes[at] = g.op("Where", condition, g.const([g.one(0, -1)], I64), g.one(sizes[at], g.const([0], I64)))
    return g.op("Reshape", x, g.op("Concat", *sizes, axis=0))


def slice_(g, x):
    axes = g.axes(x.rank)[:2]
    steps = [g.one(1, 1, 1, 2, 3, -1, -1, -2, g.one(2**63 - 1, 1 - 2**63)) for _ in axes]
    low, high = (0, 0, 1, 2, -3, -100, -(2**63)), (-1, -2, 3, 5, 100, 2**63 - 1, 2**31 - 1)
    starts = [g.one(*(low if step > 0 else high)) for step in steps]
    ends = [g.one(*(high if step > 0 else low)) for step in steps]
    if g.maybe(0.65):
        return g.op("Slice", x, *(g.const(part, I64, data=0.15) for part in (starts, ends, axes, steps)))
    operands = [g.ints(part[:1]) for part in (starts, ends, axes, steps)]
    operands[g.one(0, 1, 1)] = size_formula(g, x)
    return g.op("Slice", x, *operands)


def concat(g, x):
    axis, parts = g.axis(x), [x]
    for _ in range(g.one(0, 1, 1, 2, 3)):
        dims = x.dims
        alike = [each for each in g.pool if each.dtype == x.dtype and each.dims == dims]
        dims[axis] = g.size(0, 1, 2, 3, 16)
        parts.append(g.one(*alike) if alike and g.maybe(0.6) else g.varied(dims, x.dtype))
    return g.op("Concat", *g.random.sample(parts, len(parts)), axis=axis)


def split(g, x):
    axis, count = g.axis(x), g.one(2, 2, 3)
    if g.opset >= 13 and g.maybe():
        first = g.const([g.one(0, 1, 2)], I64)
        sizes = g.op("Concat", first, g.op("Sub", g.length(x, axis), first), axis=0)
        return g.one(*g.op("Split", x, sizes, axis=axis, outputs=2))
    return g.one(*g.op("Split", x, axis=axis, outputs=count, num_outputs=count if g.opset >= 18 else None))


def squeeze(g, x):
    ones = [axis for axis in range(x.rank) if x.fixed(axis) == 1]
    need(ones)
    return g.with_axes("Squeeze", x, [g.one(*ones)])


def unsqueeze(g, x):
    return g.with_axes("Unsqueeze", x, [g.random.randint(-x.rank - 1, x.rank)])


def flatten(g, x):
    return g.op("Flatten", x, axis=g.random.randint(-x.rank, x.rank))


def expand(g, x):
    source, target = g.random.sample([x, g.partner(x)], 2)
    return g.op("Expand", source, g.op("Shape", target))


def tile(g, x):
    need(x.rank)
    return g.op("Tile", x, g.ints([g.one(1, 1, 1, 2, 2, 3) for _ in range(x.rank)]))


def triangle(g, x):
    need(x.rank > 1)
    return g.op("Trilu", x, g.ints(g.random.randint(-3, 3)) if g.maybe() else None, upper=g.one(0, 1))


def crop(g, x):
    return g.op("CenterCropPad", x, g.const([g.one(1, 2, 5, 8)], I64), axes=[g.axis(x)])


def pad(g, x):
    need(x.rank)
    mode = g.one("constant", "constant", "edge", "reflect", "wrap" if g.opset >= 19 else "edge")
    pads = [g.one(0, 0, 0, 1, 2, -1 if mode == "constant" else 1) for _ in range(2 * x.rank)]
    padded = [size for axis, size in enumerate(x.dims) if pads[axis] or pads[axis + x.rank]]
    need(mode == "constant" or all(min(size) > 2 for size in padded))
    return g.op("Pad", x, g.ints(pads), g.new([], x.dtype) if mode == "constant" and g.maybe() else None, mode=mode)
