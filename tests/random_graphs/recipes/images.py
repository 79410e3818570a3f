"""Convolution, pooling, resizing and the other operators on images."""

import math

import numpy as np

from random_graphs.graph import recipe
from random_graphs.recipes.elementwise import tail
from random_graphs.values import F16, F32, F64, I64, U8, need


def image(g, dtype, count):
    """A value with `count` spatial axes."""
    fits = [
        x for x in g.pool if x.dtype == dtype and x.rank == count + 2 and x.fixed(1) and min(x.arrays[0].shape[2:]) > 2
    ]
    if fits and g.maybe(0.7):
        return fits[-1] if g.maybe(0.7) else g.random.choice(fits)
    high = (70, 22, 7)[count - 1]
    sides = [
        g.symbol(3, high, (2 * high + 1, high)) if g.maybe(g.dynamic) else g.random.randint(1, high)
        for _ in range(count)
    ]
    channels = g.one(1, 2, 3, 4, 6, 8, 16, 17, 24, 32, 64, 72)
    x = g.varied([g.size(1, 1, 2) if g.maybe(0.3) else g.one(1, 2), channels, *sides], dtype, 0.03)
    g.pool.append(x)
    return x


def window(g, x, dilated=True):
    """The attributes of a window that slides over `x`."""
    count = x.rank - 2
    kernel = [g.one(1, 2, 3, 3, 3, 4, 5, 7) for _ in range(count)] if g.maybe() else [g.one(1, 3, 3, 3, 5)] * count
    plain = g.maybe(0.45)
    settings = {"kernel_shape": kernel, "strides": [1 if plain else g.one(1, 2, 2, 3) for _ in kernel]}
    if g.maybe(0.15):
        return settings | {"auto_pad": g.one("SAME_UPPER", "SAME_LOWER", "VALID")}
    if dilated and g.maybe(0.3):
        settings["dilations"] = [g.one(1, 2, 3) for _ in kernel]
    return settings | {"pads": [size // 2 if plain else g.random.randrange(size) for size in kernel * 2]}


def has_windows(x, settings):
    """Drops the sets in which no window fits the padded input, where ONNX leaves the result open."""
    count = x.rank - 2
    pads, dilations = settings.get("pads", [0] * 2 * count), settings.get("dilations", [1] * count)
    for k in list(x.graph.alive):
        for axis, size in enumerate(x.arrays[k].shape[2:]):
            reach = (settings["kernel_shape"][axis] - 1) * dilations[axis] + 1
            if (
                not size
                or size + pads[axis] + pads[axis + count] < reach
                and "SAME" not in settings.get("auto_pad", "")
            ):
                need(k > 1)
                x.graph.drop(k)


@recipe(7)
def conv(g):
    x = image(g, F16 if g.float == F16 else F32, g.one(1, 2, 2, 2, 2, 3))
    channels, settings = x.fixed(1), window(g, x)
    groups = g.one(1, 1, 1, channels, g.random.choice([n for n in range(1, channels + 1) if channels % n == 0]))
    each = g.one(1, 1, 2) if groups > 4 else g.one(1, 2, 3, 8, 16, 20, 32, 64, 65)
    scale = (channels // groups * math.prod(settings["kernel_shape"])) ** -0.5
    bias = g.new([groups * each], x.dtype, 0.9) if g.maybe(0.6) else None
    if g.maybe(0.2):
        weights = g.varied([channels, each, *settings["kernel_shape"]], x.dtype, 0.9, scale=scale)
        if g.maybe(0.3):
            settings["output_padding"] = [g.random.randrange(stride) for stride in settings["strides"]]
        return tail(g, g.op("ConvTranspose", x, weights, bias, group=groups, **settings))
    has_windows(x, settings)
    weights = g.varied([groups * each, channels // groups, *settings["kernel_shape"]], x.dtype, 0.9, scale=scale)
    y = g.op("Conv", x, weights, bias, group=groups, **settings)
    return tail(g, batch_norm(g, y) if g.maybe(0.2) else y)


def batch_norm(g, x):
    vectors = [g.new([x.dims[1]], x.dtype, 0.9) for _ in range(3)]
    return g.op("BatchNormalization", x, *vectors, g.new([x.dims[1]], x.dtype, 0.9, low=0.1, high=2))


@recipe(4)
def spatial(g):
    x = image(g, g.one(g.float, F32, F32, U8), g.one(1, 2, 2, 2, 3))
    return g.one(*[pool] * 5, *[resize] * 4, *[channel_norm] * 3, *[plain_layer] * 4, grid_sample, regions)(g, x)


def pool(g, x):
    kind = g.one("MaxPool", "MaxPool", "AveragePool", "AveragePool", "LpPool")
    settings = window(g, x, kind == "MaxPool" or g.opset >= 19)
    has_windows(x, settings)
    need(all(step <= min(size) for step, size in zip(settings.get("dilations", []), x.dims[2:], strict=False)))
    need(
        "auto_pad" not in settings
        or all(s <= k for s, k in zip(settings["strides"], settings["kernel_shape"], strict=True))
    )
    if "pads" in settings and g.maybe(0.3):
        settings["ceil_mode"] = 1
    if kind == "AveragePool":
        settings["count_include_pad"] = g.one(0, 1)
    return g.op(kind, x, **settings, outputs=2 if kind == "MaxPool" and g.maybe(0.2) else 1)


def resize(g, x):
    mode = g.one("nearest", "linear", "cubic") if x.dtype != U8 else "nearest"
    ways = ("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel", "half_pixel_symmetric")
    # Only the reference evaluator resizes float64, and it departs from ONNX Runtime in the last of these.
    settings = {"mode": mode, "coordinate_transformation_mode": g.one(*ways[: 4 + (g.opset >= 19 and x.dtype != F64)])}
    if mode == "nearest":
        settings["nearest_mode"] = g.one("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
    elif g.opset >= 18 and g.maybe(0.2):
        settings["antialias"] = 1
    empty = g.const([], F32) if g.opset < 13 else None
    if g.maybe():
        scales = g.const([1, 1] + [g.one(0.5, 1, 1.5, 2, 2, 3, 0.75, 0.6, 1.7) for _ in range(x.rank - 2)], F32, 0.1)
        return g.op("Resize", x, empty, scales, **settings)
    wanted = g.const([g.random.randint(1, 20) for _ in range(x.rank - 2)], I64)
    return g.op("Resize", x, empty, empty, g.op("Concat", g.length(x, 0), g.length(x, 1), wanted, axis=0), **settings)


def channel_norm(g, x):
    kind = g.one("BatchNormalization", "InstanceNormalization", "GroupNormalization")
    if kind == "BatchNormalization":
        return tail(g, batch_norm(g, x))
    need(kind == "InstanceNormalization" or g.opset >= 21)
    vectors = [g.new([x.dims[1]], x.dtype, 0.9) for _ in range(2)]
    return tail(g, g.op(kind, x, *vectors, num_groups=g.one(1, 2, 4) if kind == "GroupNormalization" else None))


def regions(g, x):
    need(x.rank == 4 and x.dtype == F32 and g.opset >= 16 and all(np.isfinite(array).all() for array in x.live))
    need(all(array.size for array in x.live))
    count, images = g.one(1, 3, 9), min(array.shape[0] for array in x.live)
    corners = np.sort(g.array((count, 2, 2), F32, -2, 25), 1).reshape(count, 4)
    if g.maybe(0.3):
        rois = np.column_stack([g.array((count,), I64, 0, images), corners])
        return g.op("MaxRoiPool", x, g.const(rois, F32, 0.7), pooled_shape=[g.one(1, 2, 7), g.one(1, 3)])
    settings = {"output_height": g.one(1, 2, 7), "output_width": g.one(1, 3), "sampling_ratio": g.one(0, 0, 2)}
    inputs = g.const(corners, data=0.7), g.const(g.array((count,), I64, 0, images), data=0.7)
    return g.op("RoiAlign", x, *inputs, mode=g.one("avg", "avg", "max"), **settings)


def grid_sample(g, x):
    grid = g.varied([x.dims[0], *[g.size(2, 5) for _ in x.dims[2:]], x.rank - 2], x.dtype)
    # The standard leaves such coordinates open.
    need(all(np.isfinite(array).all() for array in grid.live))
    mode = g.one("linear", "nearest", "cubic") if g.opset >= 20 else g.one("bilinear", "nearest", "bicubic")
    padding = g.one("zeros", "border", "reflection")
    return g.op("GridSample", x, grid, mode=mode, padding_mode=padding, align_corners=g.one(0, 1))


def plain_layer(g, x):
    layers = {"GlobalAveragePool": {}, "GlobalMaxPool": {}, "GlobalLpPool": {}, "LRN": {"size": 3}}
    layers |= {"SpaceToDepth": {"blocksize": 2}, "DepthToSpace": {"blocksize": 2, "mode": g.one("DCR", "CRD")}}
    kind = g.one(*layers)
    return g.op(kind, x, **layers[kind])
