"""Operators that combine the elements along some axes."""

import numpy as np

from random_graphs.graph import recipe
from random_graphs.values import F64, FLOATS, I8, I32, I64, U8, need


@recipe(6)
def reduce(g):
    return g.one(*[total] * 4, extreme_index, running_total, softmax)(g, g.pick((*FLOATS, I32, I64, U8, I8)))


def total(g, x):
    kinds = "ReduceSum ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceSumSquare"
    kind = g.one(*(kinds + " ReduceMean ReduceL2 ReduceLogSum ReduceLogSumExp" * (x.dtype in FLOATS)).split())
    if x.dtype not in FLOATS and kind not in ("ReduceMax", "ReduceMin"):
        # ONNX Runtime's integers saturate where Tenstow's wrap.
        largest = max(np.abs(array.astype(F64)).max(initial=0) for array in x.live)
        need(largest < 1e3 and (kind != "ReduceProd" or largest < 12 and max(array.size for array in x.live) < 9))
    return g.with_axes(kind, x, g.axes(x.rank) if g.maybe(0.9) else None, keepdims=g.one(0, 1))


def extreme_index(g, x):
    need(all(array.size and not np.isnan(array).any() for array in x.live))
    from_end = g.one(0, 1) if g.opset > 11 else None
    return g.op(g.one("ArgMax", "ArgMin"), x, axis=g.axis(x), keepdims=g.one(0, 1), select_last_index=from_end)


def running_total(g, x):
    return g.op("CumSum", x, g.ints(g.axis(x)), exclusive=g.one(0, 1), reverse=g.one(0, 1))


def softmax(g, x):
    # The reference evaluator, which may stand in for float64, knows only the axis of opset 13.
    need(g.opset >= 13 or x.dtype != F64)
    return g.op(g.one("Softmax", "LogSoftmax", "Hardmax"), x, axis=g.axis(x))
