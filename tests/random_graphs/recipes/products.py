"""Matrix products."""

from random_graphs.graph import recipe
from random_graphs.recipes.elementwise import tail
from random_graphs.recipes.indexing import indices
from random_graphs.values import EMPTY_SET, FLOATS, I32, I64, ONE


@recipe(7)
def product(g):
    dtypes = (*FLOATS, I32, I64) if g.maybe(0.15) else FLOATS
    x = g.pick(dtypes, (1, 2, 2, 3, 3, 4))
    if g.maybe(0.3):
        x = g.varied([g.size(1, 2, 7) for _ in range(g.one(1, 2))] + [g.one(1, 15, 64, 100, 257, 700)], x.dtype, 0.1)
    depth, columns = x.dims[-1], g.size(1, 2, 3, 8, 15, 16, 17, 33, 64, 65, 130, 900)
    how = {"scale": max(depth[0], 1) ** -0.5} if x.dtype in FLOATS else {}
    if x.rank == 2 and x.dtype in FLOATS and g.maybe(0.4):  # Neither oracle is exact for integers
        first, second = g.maybe(0.3), g.maybe()
        depth, rows = x.dims[0 if first else 1], x.dims[1 if first else 0]
        weights = g.varied([columns, depth] if second else [depth, columns], x.dtype, 0.8, **how)
        bias = g.new(g.one([columns], [], [rows, 1], [rows, columns], [1, columns]), x.dtype) if g.maybe(0.8) else None
        factors = {"alpha": g.one(1.0, 1.0, 2.0), "beta": g.one(1.0, 1.0, -1.0)}
        return tail(g, g.op("Gemm", x, weights, bias, transA=int(first), transB=int(second), **factors))
    batch = [g.one(size, size, ONE, tuple(g.one(1, n) for n in size)) for size in x.dims[:-2]] if g.maybe(0.4) else []
    way = g.random.random()
    if way < 0.2 and x.rank > 1:
        return tail(g, g.op("MatMul", g.varied(batch + [columns, x.dims[-2]], x.dtype, 0.8), x))
    weights = g.varied([depth] if way < 0.28 else batch + [depth, columns], x.dtype, 0.8, **how)
    y = tail(g, g.op("MatMul", x, weights))
    if weights.rank == 2 and g.maybe(0.2):  # A tied embedding
        g.op("Gather", weights, indices(g, [g.size()], weights.dims[(axis := g.one(0, 1))]), axis=axis)
    return y


@recipe(1)
def constant_product(g):
    """A product of two weights, which is made as the model loads unless it is much larger than they are."""
    rows, depth, columns = g.one(130, 700), g.one(2, 90), g.one(130, 200)
    right = g.varied([depth, columns], g.float, 1, scale=depth**-0.5)
    table = tail(g, g.op("MatMul", g.varied([rows, depth], right.dtype, 1), right))
    return g.op("MatMul", g.new([g.size(), rows], table.dtype, 0, scale=rows**-0.5), table)


@recipe(2)
def einsum(g):
    letters = {letter: g.size(1, 2, 3, 5) for letter in "abcde"}
    terms = ["".join(g.random.choices("abcde", k=g.one(1, 2, 3))) for _ in range(g.one(1, 2, 2, 3))]
    used = sorted(set("".join(terms)))
    if any(0 in letters[letter] for letter in used):  # ONNX Runtime divides by zero
        g.drop(EMPTY_SET)
    equation = ",".join(terms) + (
        "->" + "".join(g.random.sample(used, g.random.randint(0, len(used)))) if g.maybe(0.8) else ""
    )
    return tail(
        g, g.op("Einsum", *[g.varied([letters[c] for c in term], g.float) for term in terms], equation=equation)
    )
