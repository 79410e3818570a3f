"""Attention, spelt out and as operators."""

import numpy as np

from random_graphs.graph import recipe
from random_graphs.recipes.elementwise import tail
from random_graphs.recipes.patterns import disturbed
from random_graphs.values import BOOL, F16, F32, I32, I64, ONE, SETS, dim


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
