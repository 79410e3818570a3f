"""Weights that are stored in fewer bits than they are used in."""

import ml_dtypes
import numpy as np

from random_graphs.graph import recipe
from random_graphs.recipes.elementwise import tail
from random_graphs.recipes.images import has_windows, window
from random_graphs.recipes.indexing import indices
from random_graphs.recipes.patterns import disturbed
from random_graphs.values import F16, F32, I4, I8, I64, U4, U8, dim, need


@recipe(5)
def quantized(g):
    """`rows` are the leading axes of a left factor, and its right factor is `depth` by `columns`."""
    depth, columns = g.one(1, 3, 4, 16, 33, 64, 300), g.one(1, 5, 16, 33, 64, 70)
    rows = [g.size(1, 2, 7) for _ in range(g.one(1, 2))]
    if g.maybe(0.35):
        return g.one(quantized_conv, quantized_conv, quantized_conv, round_trip)(g)
    products = [dequantized_product, integer_product] * 3 + [narrow_embedding, block_quantized_product, four_bit_floats]
    return tail(g, g.one(*products)(g, rows, depth, columns))


@recipe(2)
def quantized_blocks(g):
    """A matrix that is too large to be folded, with a scale for each block along either axis."""
    need(g.opset >= 21)
    dtype, axis, block = g.one(I4, I4, U4, I8, U8), g.one(0, 1), g.one(16, 32, 32, 128)
    dims, rows = [g.one(128, 131, 160), g.one(144, 129, 256)], [g.size(1, 2, 7) for _ in range(g.one(1, 2))]
    counts = [-(-size // block) if index == axis else size for index, size in enumerate(dims)]
    values, zeros = codes(g, dims, dtype), codes(g, counts, dtype) if g.maybe() else None
    scales = g.new(counts, g.one(F32, F32, F16), 0.9, low=0.005, high=0.03)
    if dtype != I8 and g.maybe(0.25):
        along = 0 if dtype == U8 else g.one(0, 1)
        settings = {"bits": 8 if dtype == U8 else 4, "block_size": block, "gather_axis": along, "quantize_axis": axis}
        picked = indices(g, rows, dim(dims[along] + 1))
        return tail(g, g.op("ms:GatherBlockQuantized", values, picked, scales, zeros, **settings))
    matrix = disturbed(g, g.op("DequantizeLinear", values, scales, zeros, axis=axis, block_size=block))
    # Blocks that run along the rows of a right factor do not fuse.
    if g.maybe(0.8 if axis else 0.2):
        matrix = g.op("Transpose", matrix)
    if g.maybe(0.35):
        along = g.one(0, 1)
        return tail(g, g.op("Gather", matrix, indices(g, rows, matrix.dims[along]), axis=along))
    return tail(g, g.op("MatMul", g.varied([*rows, matrix.dims[0]], matrix.dtype, 0.05), matrix))


@recipe(3)
def quantized_layers(g):
    """Layers between quantisations, which go from bytes to bytes unless something else needs their floats."""
    dtype, sides = g.one(U8, I8), [g.symbol(3, 8) if g.maybe(g.dynamic) else 5 for _ in range(g.one(1, 2, 2))]

    def settings():
        scale, zero = g.random.uniform(0.02, 0.06), g.random.randrange(90, 160) + np.iinfo(dtype).min
        return g.const(scale, F32), g.const(zero, dtype)

    def rounded(floats, both):
        return g.op("DequantizeLinear", g.op("QuantizeLinear", disturbed(g, floats, 0.1), *both), *both)

    def conv(x, channels, groups):
        has_windows(x, attributes := window(g, x))
        weights = raw(g, [channels, channels // groups, *attributes["kernel_shape"]], I8, 0.95)
        weights = g.op("DequantizeLinear", weights, g.const(g.random.uniform(1e-3, 3e-3), F32))
        return g.op("Conv", x, weights, g.new([channels], F32), group=groups, **attributes)

    def pool(x):
        has_windows(x, attributes := window(g, x, dilated=False))
        need("auto_pad" not in attributes)
        return g.op(g.one("MaxPool", "AveragePool"), x, **attributes)

    channels, both = g.one(2, 8, 18, 32), settings()
    x = g.op("DequantizeLinear", raw(g, [1, channels, *sides], dtype, 0.05), *both)
    layers = [
        lambda: conv(x, channels, g.one(1, 1, 2, channels)),
        lambda: g.op("Relu", conv(x, channels, g.one(1, channels))),
        lambda: pool(x),
        lambda: g.op("GlobalAveragePool", x),
        lambda: g.op(g.one("Add", "Mul"), x, rounded(g.op("Sigmoid", x), settings())),
        lambda: g.op("Slice", g.op("Concat", x, x, axis=1), g.ints([1]), g.ints([1 + channels]), g.ints([1])),
    ]
    for _ in range(g.one(1, 2, 3)):
        x = rounded(g.one(*layers)(), both := both if g.maybe(0.3) else settings())
    return x


def codes(g, shape, dtype):
    limits = ml_dtypes.iinfo(dtype)
    return g.const(g.numbers.integers(limits.min, limits.max + 1, shape).astype(dtype))


def parameters(g, dtype, dims=()):
    """A scale and a zero point."""
    zero = g.new(dims, dtype, 0.9, **({"low": 100, "high": 150} if dtype == U8 else {"low": -20, "high": 20}))
    return g.new(dims, F32, 0.9, low=0.005, high=0.03), zero


def raw(g, dims, dtype, weight):
    limits = np.iinfo(dtype)
    return g.varied(dims, dtype, weight, low=limits.min, high=limits.max + 1)


def dequantized(g, dims, weight):
    dtype, axis = g.one(U8, I8), g.random.randrange(len(dims))
    if g.opset >= 13 and g.maybe(0.6 if weight > 0.5 else 0.1):
        return g.op("DequantizeLinear", raw(g, dims, dtype, weight), *parameters(g, dtype, [dims[axis]]), axis=axis)
    return g.op("DequantizeLinear", raw(g, dims, dtype, weight), *parameters(g, dtype)[: g.one(1, 2, 2)])


def dequantized_product(g, rows, depth, columns):
    x = dequantized(g, [*rows, depth], 0.05) if g.maybe(0.6) else g.varied([*rows, depth], F32, 0.05)
    if g.maybe(0.7):
        weights = dequantized(g, [depth, columns], 0.9)
    else:
        weights = g.op("Transpose", dequantized(g, [columns, depth], 0.9))
    return g.op("MatMul", disturbed(g, x), disturbed(g, weights))


def integer_product(g, rows, depth, columns):
    left, right = g.one(U8, U8, I8), g.one(U8, I8)
    if g.maybe(0.4):
        x, scale, zero = g.op("DynamicQuantizeLinear", g.new([*rows, depth], F32, 0), outputs=3)
    else:
        x, (scale, zero) = raw(g, [*rows, depth], left, 0.05), parameters(g, left)
    scales, zeros = parameters(g, right, g.one([], [columns]))
    sums = g.op("MatMulInteger", x, raw(g, [depth, columns], right, 0.8), zero, zeros if g.maybe(0.8) else None)
    floats = disturbed(g, g.cast(disturbed(g, sums), F32))
    return g.either("Mul", floats, g.op("Mul", scale, scales) if g.maybe(0.7) else g.partner(floats))


def narrow_embedding(g, rows, _depth, columns):
    table = dequantized(g, [40, columns], 0.95) if g.maybe() else g.cast(g.new([40, columns], F16, 0.95), F32)
    table, axis = disturbed(g, table, 0.3), g.one(0, 0, 1)
    return g.op("Gather", table, indices(g, rows, table.dims[axis]), axis=axis)


def block_quantized_product(g, rows, depth, columns):
    block, bits = g.one(16, 32, 128), g.one(4, 4, 8)
    blocks = -(-depth // block)
    packed = g.new([columns, blocks, block * bits // 8], U8, 1, low=0, high=256)
    scales = g.new([columns * blocks], F32, 1, low=0.01, high=0.03)
    zeros = g.new([columns * -(-blocks * bits // 8)], U8, 1, low=0, high=256) if g.maybe() else None
    x = g.varied([*rows, depth], F32, 0.05)
    settings = {"K": depth, "N": columns, "bits": bits, "block_size": block}
    if g.maybe():
        # Signs lose nothing in 8 bits, so no rounding can fall on the other side of a tie.
        x, settings["accuracy_level"] = g.op("Sign", x), 4
    return g.op("ms:MatMulNBits", x, packed, scales, zeros, **settings)


@recipe(1)
def tied_blocks(g):
    """A look-up and a product that read the same block-quantised weights."""
    count, blocks, bits = g.one(1, 17, 70), g.one(1, 2, 5), g.one(4, 4, 8)
    packed = g.new([count, blocks, 4 * bits], U8, 1, low=0, high=256)
    scales = g.new([count, blocks], F32, 1, low=0.01, high=0.03)
    zeros = g.new([count, -(-blocks * bits // 8)], U8, 1, low=0, high=256) if g.maybe() else None
    table, settings = g.op("Reshape", packed, g.const([count, -1], I64)), {"bits": bits, "block_size": 32}
    x = g.op("ms:GatherBlockQuantized", table, indices(g, [g.size(1, 2, 7)], dim(count)), scales, zeros, **settings)
    if g.maybe():
        x, settings["accuracy_level"] = g.op("Sign", x), 4
    return g.op("ms:MatMulNBits", x, packed, scales, zeros, K=32 * blocks, N=count, **settings)


def quantized_conv(g):
    groups, channels, is_integer = g.one(1, 1, 2, 8), g.one(1, 3, 4, 16), g.maybe(0.4)
    sides = [g.symbol(5, 12) if g.maybe(g.dynamic) else 7 for _ in range(g.one(1, 2, 2))]
    dims = [g.one(1, 2), groups * channels, *sides]
    x = raw(g, dims, U8, 0.05) if is_integer else dequantized(g, dims, 0.05)
    has_windows(x, settings := window(g, x))
    dims = [groups * g.one(1, 2, 17), channels, *settings["kernel_shape"]]
    if not is_integer:
        bias = g.new(dims[:1], F32) if g.maybe() else None
        return tail(g, g.op("Conv", x, dequantized(g, dims, 0.9), bias, group=groups, **settings))
    zeros = [parameters(g, U8)[1] for _ in range(2)]
    floats = g.cast(g.op("ConvInteger", x, raw(g, dims, U8, 0.9), *zeros, group=groups, **settings), F32)
    return tail(g, g.either("Mul", floats, g.partner(floats)))


def round_trip(g):
    x = g.pick([F32])
    need(all(np.isfinite(array).all() for array in x.live))
    scale, zero = g.const(g.one(0.5, 0.03125), F32), parameters(g, g.one(U8, I8))[1]
    return g.op("DequantizeLinear", g.op("QuantizeLinear", x, scale, zero), scale, zero)


def four_bit_floats(g, rows, depth, columns):
    block, count = g.one(16, 64), depth * columns
    weights, scales = codes(g, [-(-count // 2)], U8), g.new([-(-count // block)], F32, 0.9, low=0.05, high=0.3)
    settings = {"K": depth, "N": columns, "block_size": block, "quant_type": g.one(0, 1)}
    return g.op("ms:MatMulBnb4", g.varied([*rows, depth], F32, 0.05), weights, scales, **settings)
