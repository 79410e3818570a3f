"""Attention, spelt out and as operators."""

import numpy as np

from random_graphs.graph import recipe
from random_graphs.recipes.elementwise import tail
from random_graphs.recipes.patterns import disturbed
from random_graphs.values import BOOL, F16, F32, I32, I64, ONE, SETS, dim, need


def mask(g, dims, dtype):
    """Odd masks: causal or random, with whole rows or blocks hidden, at several depths."""
    hidden = g.one(-np.inf, np.finfo(dtype).min, -1e4, -np.inf, np.finfo(dtype).min, -1e4 if dtype == F16 else -2e30)
    way, empty_row, arrays = g.one("causal", "left", "right", "random", "random", "bias"), g.maybe(0.3), []
    for k in range(SETS):
        shape = tuple(size[k] for size in dims)
        rows, columns = (1, 1, *shape)[-2:]
        row, column = np.ogrid[:rows, :columns]
        hides = {
            "causal": column > row + columns - rows,
            "left": column < columns * 3 // 4,
            "right": column > columns // 4,
        }
        hide = np.array(np.broadcast_to(hides[way], (*shape[:-2], rows, columns))) if way in hides else None
        hide = (
            np.asarray(g.numbers.random(shape) < (0.5 if way == "random" else 0))
            if hide is None
            else hide.reshape(shape)
        )
        if empty_row and len(shape) > 1 and rows and hidden != -1e4:
            hide[..., g.random.randrange(rows), :] = True
        if (dtype == F16 and np.isfinite(hidden) or hidden == -1e4) and hide.size:  # Such a row would be all rounding
            hide[..., 0] = False
        arrays.append(np.where(hide, hidden, g.numbers.standard_normal(shape) * (way == "bias")).astype(dtype))
    return g.const(arrays[0]) if len({array.shape for array in arrays}) == 1 and g.maybe(0.3) else g.given(arrays)


def attention_operator(g, dtype, queries, keys, depth, width):
    size, heads, groups = g.one(ONE, dim(2)), g.one(1, 2), g.one(1, 1, 3)
    q = g.varied([size, heads * groups, queries, depth], dtype, 0.05)
    k, v = (g.varied([size, heads, keys, last], dtype, 0.05) for last in (depth, width))
    dims = g.one([queries, keys], [size, ONE, queries, keys], [ONE, dim(heads * groups), queries, keys])
    bias = g.one(None, mask(g, dims, dtype), g.new(dims, BOOL))
    settings = {"is_causal": g.one(0, 1), "scale": g.one(None, 0.3), "softcap": g.one(None, None, 2.0)}
    return tail(g, g.op("Attention", q, k, v, bias, **settings))


@recipe(6)
def attention(g):
    """Attention as exporters spell it out, with the scale anywhere and operands that broadcast."""
    dtype = g.float
    queries, keys = (
        g.symbol(2, 20, (97, 130, 200, 260)) if g.maybe(g.dynamic) else dim(g.one(1, 3, 4, 17, 200)) for _ in "qk"
    )
    keys = queries if g.maybe(0.4) else keys
    batch = [g.one(ONE, dim(2), dim(3), (2, 3, 1, g.one(0, 2), 2)) for _ in range(g.one(0, 1, 2, 2, 2, 3))]
    depth, width = (g.size(1, 4, 8, 17, 32) if g.maybe(0.2) else dim(g.one(1, 4, 8, 17, 32, 80)) for _ in "dw")
    if g.opset >= 23 and g.maybe(0.4):
        return attention_operator(g, dtype, queries, keys, depth, width)

    def shared():
        return (
            batch
            if g.maybe(0.75)
            else [g.one(size, ONE, tuple(g.one(1, n) for n in size)) for size in batch][g.one(0, 1) :]
        )

    def scaled(x, chance):
        if not g.maybe(chance):
            return x
        factor = g.number(x, g.one(0.25, 0.5, 0.35, -0.5, 2))
        return disturbed(g, g.either("Mul", x, factor) if g.maybe() else g.op("Div", x, factor))

    q = scaled(g.varied(shared() + [queries, depth], dtype, 0.05), 0.3)
    k = q if keys == queries and g.maybe(0.15) else scaled(g.varied(shared() + [keys, depth], dtype, 0.1), 0.2)
    k = scaled(g.op("Transpose", k, perm=[*range(k.rank - 2), k.rank - 1, k.rank - 2]), 0.2)
    scores = scaled(disturbed(g, g.op("MatMul", q, k)), 0.6)
    for _ in range(g.one(0, 1, 1, 1, 1, 2)):
        dims = shared() + [g.one(queries, queries, ONE, tuple(g.one(1, n) for n in queries)), g.one(*[keys] * 9, ONE)]
        if g.maybe(0.15):  # The mask widens the scores
            dims = [dim(g.one(2, 5)) if size == ONE else size for size in [ONE, *dims]]
        dims = dims[-1:] if g.maybe(0.1) else dims
        if g.maybe(0.15):
            scores = g.op("Where", g.new(dims, BOOL), scores, g.number(scores, g.one(-np.inf, np.finfo(dtype).min)))
        else:
            scores = g.either("Add", scores, disturbed(g, mask(g, dims, dtype)))
    weights = g.op(g.one(*["Softmax"] * 15, "LogSoftmax"), scaled(scores, 0.05), axis=g.one(*[-1] * 12, -2))
    if g.maybe(0.3):
        weights = g.op("Where", g.op("IsNaN", weights), g.number(weights, g.one(0, 0, 0, 1)), weights)
    weights = disturbed(g, weights)
    values = g.varied((shared() + [weights.dims[-1], width]) if g.maybe(0.95) else weights.dims[-1:], dtype, 0.1)
    return tail(g, g.op("MatMul", weights, values))


def band(g, q, k):
    """Flags for the keys near each query, from `Range`, `Trilu` or a constant. Now and then they are no band."""
    zero, one = g.const(0, I64), g.const(1, I64)
    lengths = [g.length(x, 2) for x in (q, k)]
    queries, keys = (g.with_axes("Squeeze", length, [0]) for length in lengths)
    past, way = g.op("Sub", keys, queries), g.one("Range", "Range", "Trilu", "constant")
    if way == "Trilu":
        ones = g.op("Expand", g.const(1, F32), g.op("Concat", *lengths, axis=0))
        lower = g.op("Trilu", disturbed(g, ones), g.one(past, one), upper=g.one(0, 0, 0, 1))
        return g.cast(g.op("Trilu", lower, g.op("Sub", past, g.const(2, I64))) if g.maybe(0.3) else lower, BOOL)
    if way == "constant":
        triangle = np.tri(150, k=g.one(0, 0, 1), dtype=bool) & ~np.tri(150, k=g.one(-150, -150, -3), dtype=bool)
        triangle[3, 1] ^= g.maybe(0.15)
        rows = g.op("Slice", g.const(triangle), g.op("Sub", *lengths[::-1]), lengths[1], g.const([0], I64))
        return g.op("Slice", rows, g.const([0], I64), lengths[1], g.const([1], I64))
    key = g.op("Range", zero, keys, one)
    query = g.with_axes("Unsqueeze", g.op("Range", past, keys, one), [1])
    query = g.op("Mul", query, g.const(g.one(2, -1), I64)) if g.maybe(0.1) else disturbed(g, query)
    seen = g.op(g.one(*["LessOrEqual"] * 6, "Less", "Greater", "Equal"), disturbed(g, key), query)
    if g.maybe(0.4):
        near = g.op("Greater", key, g.op("Sub", query, g.one(g.const(g.one(0, 1, 4), I64), past)))
        seen = g.either(g.one(*["And"] * 6, "Or", "Xor"), seen, near)
    return seen


@recipe(3)
def masked_attention(g):
    """A decoder's attention as PyTorch spells it: a cache, repeated heads, and a band with or without padding."""
    need(g.opset >= 14)
    batch, heads, groups, width = g.one(ONE, dim(2), (2, 3, 1, 2, 2)), g.one(1, 2), g.one(1, 2, 3), g.one(4, 8)
    new, past = g.one(dim(5), (2, 7, 1, 3, 40)), g.one(dim(0), dim(3), (4, 1, 1, 0, 100))

    def cache():
        rows = g.op("Concat", *(g.varied([batch, heads, length, width], F32, 0) for length in (past, new)), axis=2)
        axis, times = g.one(2, 2, 2, 1), [1] * 4
        times.insert(axis, groups)
        repeated = g.op("Expand", g.with_axes("Unsqueeze", rows, [axis]), g.const(times, I64))
        shape = [g.length(rows, 0), g.const([heads * groups], I64), g.length(rows, 2), g.const([width], I64)]
        return g.op("Reshape", repeated, g.op("Concat", *shape, axis=0))

    q, k, v = g.varied([batch, heads * groups, new, width], F32, 0), cache(), cache()
    turned = g.op("Transpose", k, perm=[0, 1, 3, 2])
    scores = g.op("MatMul", q, g.op("Mul", turned, g.number(k, 0.5)) if g.maybe() else turned)
    if g.maybe(0.2):
        capped = g.op("Tanh", g.op("Div", scores, g.number(scores, 2)))
        scores = g.op("Mul", disturbed(g, capped), g.number(scores, g.one(2, 2, 3, -2)))
    conditions = [band(g, q, k), *[g.new([batch, ONE, ONE, k.dims[2]], BOOL)][: g.one(0, 1, 1)]]
    if len(conditions) == 2 and g.maybe():
        conditions = [g.either(g.one(*["And"] * 6, "Or"), *conditions)]
    fills = [-np.inf, np.finfo(F32).min, -3]
    fill, bias = g.random.choice(fills), None
    for seen in g.random.sample(conditions, len(conditions)):
        hidden = g.number(scores, fill if g.maybe(0.7) else g.random.choice(fills))
        if g.maybe(0.4):
            scores = (
                g.op("Where", seen, scores, hidden) if g.maybe() else g.op("Where", g.op("Not", seen), hidden, scores)
            )
        elif bias and g.maybe():
            bias = g.either("Add", bias, g.op("Where", seen, g.number(scores, 0), hidden))
        else:
            bias = g.op("Where", seen, bias or g.number(scores, g.one(0, 0, 0, 1)), hidden)
    weights = g.op("Softmax", g.either("Add", scores, bias) if bias else scores, axis=-1)
    return tail(g, g.op("MatMul", weights, v))


@recipe(2)
def decoder(g):
    """The attention operators with a cache, and rotary embeddings."""
    batch, heads, groups, width = g.one(ONE, dim(2), (2, 3, 1, 2, 2)), g.one(1, 2), g.one(1, 1, 3), g.one(8, 16, 32)
    new, past = g.one(ONE, dim(5), (2, 7, 1, 3, 40)), g.one(dim(3), (4, 1, 1, 0, 130), (0, 9, 2, 0, 100))
    kind = g.one("Attention", "ms:MultiHeadAttention", "ms:GroupQueryAttention", "RotaryEmbedding")
    if kind == "RotaryEmbedding":
        tables = [g.new([50, width // (part := g.one(2, 4))], F32)]
        tables.append(g.new(tables[0].dims, F32))
        x, at = g.varied([batch, heads, new, width], F32, 0), g.new([batch, new], I64, low=0, high=50)
        return g.op(kind, x, *tables, at, interleaved=g.one(0, 1), rotary_embedding_dim=2 * width // part)
    groups, total = 1 if "Multi" in kind else groups, tuple(a + b for a, b in zip(new, past, strict=True))
    q, k, v = (g.varied([batch, new, count * width], F32, 0) for count in (heads * groups, heads, heads))
    cache = [g.varied([batch, heads, past, width], F32, 0) for _ in "kv"]
    if kind == "Attention":
        bias = g.one(None, mask(g, [new, total], F32), g.new([batch, 1, new, total], BOOL))
        return g.op(
            kind,
            q,
            k,
            v,
            bias,
            *cache,
            q_num_heads=heads * groups,
            kv_num_heads=heads,
            is_causal=g.one(0, 1),
            outputs=3,
        )
    if "Multi" in kind:
        bias = g.new([3 * heads * width], F32) if g.maybe() else None
        padding = g.given(
            [np.maximum(g.array((b, n), I32, 0, 2), np.arange(n) == 0) for b, n in zip(batch, total, strict=True)]
        )
        added = g.new([g.one(ONE, batch), g.one(1, heads), new, total], F32) if g.maybe() else None
        cache = [bias, g.one(None, padding), added, *cache]
        return g.op(kind, q, k, v, *cache, num_heads=heads, unidirectional=g.one(0, 1), outputs=3)
    lengths, whole = (
        g.given([np.full(b, n - 1, I32) for b, n in zip(batch, total, strict=True)]),
        g.given([np.int32(n) for n in total]),
    )
    tables = [g.new([200, width // 2], F32) for _ in range(g.one(0, 2))]
    settings = {"do_rotary": len(tables) // 2, "rotary_interleaved": g.one(0, 1), "local_window_size": g.one(-1, -1, 3)}
    return g.op(
        kind,
        q,
        k,
        v,
        *cache,
        lengths,
        whole,
        *tables,
        num_heads=heads * groups,
        kv_num_heads=heads,
        outputs=3,
        **settings,
    )
