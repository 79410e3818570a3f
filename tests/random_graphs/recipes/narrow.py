"""Windows with few channels, and products that no packed weight serves."""

import math

from random_graphs.graph import recipe
from random_graphs.recipes.elementwise import tail
from random_graphs.recipes.images import has_windows, pool, window
from random_graphs.values import F32, F64, I64


@recipe(3)
def narrow_window(g):
    """Few channels or features to a group, on planes that are wide enough for vectors of pixels."""
    groups, channels, features = g.one(1, 1, 2, 3, 9, 20), g.one(1, 1, 2, 3, 8), g.one(1, 2, 3, 6, 8, 9)
    sides = g.one([g.symbol(60, 300, (700, 20))], [g.one(4, 9), g.one(15, 16, 45)], [3, 5, 18])
    x = g.varied([g.one(1, 2), groups * channels, *sides], F32, 0)
    if g.maybe(0.4):
        return pool(g, x)
    settings = window(g, x)
    has_windows(x, settings)
    scale = (channels * math.prod(settings["kernel_shape"])) ** -0.5
    weights = g.varied([groups * features, channels, *settings["kernel_shape"]], F32, 0.8, scale=scale)
    return tail(g, g.op("Conv", x, weights, g.new([groups * features], F32, 0.9), group=groups, **settings))


@recipe(1)
def unpacked_product(g):
    """Two factors that are no weights: of wide elements, or one row of `float32`."""
    dtype, depth = g.one(F32, F64, I64), g.one(3, 17, 130)
    rows, columns = 1 if dtype == F32 else g.one(1, 5, 13), g.one(3, 20, 64, 70)
    x, y = (g.varied(shape, dtype, 0, low=-9, high=9) for shape in ([rows, depth], [depth, columns]))
    return tail(g, g.op("MatMul", x, y))
