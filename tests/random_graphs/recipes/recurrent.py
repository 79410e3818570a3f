"""Recurrent layers."""

from random_graphs.graph import recipe
from random_graphs.values import EMPTY_SET, F32, I32


@recipe(2)
def recurrent(g):
    kind, direction = g.one("LSTM", "GRU", "RNN"), g.one("forward", "reverse", "bidirectional")
    steps, batch, depth, hidden = g.size(1, 2, 5), g.size(1, 2, 3, 9), g.one(1, 3, 16), g.one(1, 4, 17, 40, 70, 200)
    gates, ways = {"LSTM": 4, "GRU": 3, "RNN": 1}[kind] * hidden, 1 + (direction == "bidirectional")
    if 0 in steps + batch:  # ONNX Runtime crashes on these
        g.drop(EMPTY_SET)
    x = g.varied([steps, batch, depth], F32, 0.05)
    weights = [g.new([ways, gates, last], F32, 0.9, scale=min(0.3, last**-0.5)) for last in (depth, hidden)]
    bias = g.new([ways, 2 * gates], F32, 0.9) if g.maybe() else None
    lengths = (
        g.given([g.array((b,), I32, 1, s + 1) for s, b in zip(steps, batch, strict=True)]) if g.maybe(0.4) else None
    )
    states = [g.new([ways, batch, hidden], F32) if g.maybe() else None for _ in range(1 + (kind == "LSTM"))]
    peepholes = [g.new([ways, 3 * hidden], F32, scale=0.3)] if kind == "LSTM" and g.maybe(0.3) else []
    settings = {
        "hidden_size": hidden,
        "direction": direction,
        "linear_before_reset": g.one(0, 1) if kind == "GRU" else None,
        "clip": g.one(None, None, 0.8),
    }
    if kind != "RNN" and g.maybe(0.3):  # Softsign makes a loop
        names = ["Sigmoid", g.one("Relu", "Sigmoid", "Softsign"), "Tanh"]
        settings["activations"] = names[: 2 + (kind == "LSTM")] * ways
    return g.op(kind, x, *weights, bias, lengths, *states, *peepholes, outputs=1 + len(states), **settings)
