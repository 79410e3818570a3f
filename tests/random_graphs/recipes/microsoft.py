"""The rarer operators of `com.microsoft`."""

import numpy as np

from random_graphs.graph import recipe
from random_graphs.recipes.elementwise import tail
from random_graphs.recipes.images import has_windows, image, window
from random_graphs.recipes.quantized import codes, parameters, raw
from random_graphs.values import F32, I8, I32, I64, U8, need


@recipe(2)
def microsoft(g):
    makers = [distances, inverse, short_product, unfold, byte_pool, transposed, crops, byte_attention, byte_embedding]
    y = g.one(*makers)(g)
    return tail(g, y) if y.dtype == F32 else y


def distances(g):
    width = g.size(1, 3, 17)
    return g.op("ms:CDist", *(g.varied([g.size(), width], F32) for _ in range(2)), metric="sqeuclidean")


def inverse(g):
    side = g.one(1, 2, 5)
    # Rows of a matrix with a large diagonal, in any order, need pivots and are far from singular.
    large = g.const(g.numbers.permutation(np.eye(side)) * 2 * side, F32)
    return g.op("ms:Inverse", g.op("Add", g.new([g.one(1, 3), side, side], F32, low=-1, high=1), large))


def short_product(g):
    depth = g.one(1, 5, 33)
    factors = [g.op("Cast", raw(g, dims, I8, 0.3), to=5) for dims in ([g.one(1, 7), depth], [depth, g.one(1, 17)])]
    return g.op("ms:MatMulInteger16", *factors)


def unfold(g):
    x = image(g, F32, g.one(1, 2))
    need(all(array.size for array in x.live))
    return g.op("ms:UnfoldTensor", x, dim=g.one(1, 2, -1), size=g.one(1, 2, 3), step=g.one(1, 2, 4))


def byte_pool(g):
    x = image(g, U8, 2)
    has_windows(x, settings := window(g, x, dilated=False))
    need("pads" in settings)
    return g.op("ms:NhwcMaxPool", g.op("Transpose", x, perm=[0, 2, 3, 1]), **settings)


def transposed(g):
    x = image(g, F32, 2)
    weights, pads = g.varied([x.dims[1], g.one(1, 4), 3, 3], F32, 0.8, scale=0.2), g.array((4,), I64, 0, 2)
    return g.op("ms:ConvTransposeWithDynamicPads", x, weights, g.const(pads, data=0.7), strides=[g.one(1, 2), 2])


def crops(g):
    x, count = image(g, F32, 2), g.one(1, 4)
    need(all(array.size and np.isfinite(array).all() for array in x.live))
    rois, images = g.array((count, 4), F32, -0.1, 1.1), g.array((count,), I32, 0, min(len(each) for each in x.live))
    return g.op("ms:CropAndResize", x, g.const(rois, data=0.7), g.const(images), g.const([g.one(1, 3), 4], I32))


def byte_attention(g):
    depth, heads = g.one(5, 32), g.one(1, 2, 4)
    x, (scale, zero) = raw(g, [g.one(1, 2), g.size(1, 5), depth], U8, 0.05), parameters(g, U8)
    need(all(array.size for array in x.live))
    operands = x, codes(g, [depth, 24], U8), g.new([24], F32, 0.9), scale, g.const(1e-3, F32), None, zero
    return g.op("ms:QAttention", *operands, g.const(128, U8), num_heads=heads, unidirectional=g.one(0, 1))


def byte_embedding(g):
    width, tokens = g.one(8, 33), g.varied([g.one(1, 2), g.size(1, 5)], I32, 0.05, low=0, high=600)
    words, places, gain, shift = (codes(g, shape, U8) for shape in ([600, width], [40, width], [width], [width]))
    scales, zeros = ([*each[:2], None, *each[2:]] for each in zip(*(parameters(g, U8) for _ in range(4)), strict=True))
    operands = tokens, None, words, places, None, gain, shift, None, *scales, *zeros
    return g.op("ms:QEmbedLayerNormalization", *operands, outputs=2)[0]
