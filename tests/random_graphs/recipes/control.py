"""Branches, loops and scans."""

import numpy as np
from onnx import helper

from random_graphs.graph import reads, recipe
from random_graphs.recipes.sizes import size_formula
from random_graphs.values import F32, I64, SETS, Value, code, need


def subgraph(g, arguments, body):
    """The graph of the nodes that `body` adds, and the values that it reads from outside."""
    need(g.depth < 2)
    nodes, pool, made = len(g.nodes), len(g.pool), len(g.made)
    g.depth += 1
    g.pool += arguments
    results = []
    for result in body():
        is_own = result in g.made[made:] and result not in results
        results.append(result if is_own else g.op("Identity", result))
    g.depth -= 1
    inner = g.nodes[nodes:]
    del g.nodes[nodes:], g.pool[pool:], g.made[made:]
    inputs = [helper.make_tensor_value_info(x.name, code(x.dtype), [None] * x.rank) for x in arguments]
    outputs = [helper.make_tensor_value_info(x.name, code(x.dtype), None) for x in results]
    read = set().union(*map(reads, inner))
    outside = [*g.made, *g.weights, *(x for x, _ in g.inputs), *g.pool]
    return helper.make_graph(inner, g.name("g"), inputs, outputs), [x for x in outside if x.name in read]


def successor(g, x, same_shape):
    """Something computed, of the type and rank of `x`."""
    start = len(g.pool)
    g.pool.append(x)
    g.grow(["unary", "binary", "move", "move", "product", "reduce", "norm", "control", "index"], g.one(0, 1, 2, 3))
    fits = [
        y for y in g.pool[start:] if (y.dtype, y.rank) == (x.dtype, x.rank) and (not same_shape or y.dims == x.dims)
    ]
    return fits[-1] if g.maybe(0.8) else g.random.choice(fits)


@recipe(5)
def control(g):
    return g.one(*[branch] * 3, scan, *[loop] * 3)(g, [g.pick() for _ in range(g.one(1, 1, 2, 3))])


@recipe(1)
def chosen_constant(g):
    """A branch between two constants, which are large enough to be viewed rather than copied."""
    condition, width = any_condition(g, g.pick()), g.one(16, 33)
    tables = [g.const(g.array((g.one(2, 40, 70), width), F32)) for _ in "ab"]
    (then, a), (otherwise, b) = (subgraph(g, [], lambda table=table: [table]) for table in tables)
    return g.op("If", condition, then_branch=then, else_branch=otherwise, captured=a + b)


def any_condition(g, x):
    if g.maybe():
        return g.given([np.array(g.maybe()) for _ in range(SETS)])
    return g.op("Greater", size_formula(g, x, 1), g.const([g.one(1, 3, 5)], I64))


def branch(g, state):
    condition = any_condition(g, state[0])
    (then, a), (otherwise, b) = (subgraph(g, [], lambda: [successor(g, x, False) for x in state]) for _ in "ab")
    return g.op("If", condition, then_branch=then, else_branch=otherwise, outputs=len(state), captured=a + b)


def parameters_like(g, state):
    return [Value(g, g.name("s"), x.arrays, x.noisy) for x in state]


def step(g, before, rows, may_grow):
    """The next state, in which two tensors may swap places, and then so many `rows` to stack."""
    after = [successor(g, x, not may_grow) for x in before]
    if len(before) > 1 and (before[0].dims, before[0].dtype) == (before[1].dims, before[1].dtype) and g.maybe():
        after[:2] = after[1], g.one(after[0], before[0])
    return after + [g.one(*after, *before) for _ in range(rows)]


def scan(g, state):
    parameters, rows, x = parameters_like(g, state), g.one(0, 1, 2), g.pick(ranks=(1, 2, 3))
    need(all(len(array) for array in x.live))
    row = Value(g, g.name("s"), [array[0] if len(array) else array.sum(0) for array in x.arrays])
    body, captured = subgraph(
        g, [*parameters, row], lambda: [*step(g, parameters, rows, False), successor(g, row, False)]
    )
    settings = {"num_scan_inputs": 1, "scan_input_directions": [g.one(0, 1)]}
    return g.op("Scan", *state, x, body=body, outputs=len(state) + rows + 1, captured=captured, **settings)


def loop(g, state):
    parameters, may_grow = parameters_like(g, state), g.maybe(0.25)
    rows = 0 if may_grow else g.one(0, 1, 2)
    counter, going = (Value(g, g.name("s"), [np.array(first)] * SETS) for first in (np.int64(0), True))

    def iteration():
        goes_on = g.op("Less", counter, g.const(g.one(0, 2), I64)) if g.maybe(0.3) else going
        return [goes_on, *step(g, parameters, rows, may_grow)]

    body, captured = subgraph(g, [counter, going, *parameters], iteration)
    least = min(rows, 1)  # ONNX Runtime guesses the shape of no rows
    counts = [np.int64(g.random.randint(least, 4)) for _ in range(SETS)]
    trips = g.ints(counts[0]) if g.maybe() else g.given(counts)
    condition = g.const(True) if g.maybe(0.7) else None
    return g.op("Loop", trips, condition, *state, body=body, outputs=len(state) + rows, captured=captured)
