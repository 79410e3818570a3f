"""Masks of attention as exporters spell them, which must become parameters, and near misses, which must stay right."""

import numpy as np
import pytest
import tenstow
from conftest import command, open_oracle
from graphs import build, ints, noise

LOWEST = np.finfo(np.float32).min
BUFFER = 160
CONSTANTS = {
    **{name: np.int64(value) for name, value in {"i0": 0, "i1": 1, "i2": 2, "i3": 3}.items()},
    **{name: np.float32(value) for name, value in {"f0": 0, "f1": 1, "f2": 2, "low": LOWEST, "mild": -3}.items()},
    **{"a0": ints(0), "a1": ints(1), "a2": ints(2), "a3": ints(3), "a12": ints(1, 2), "never": np.float32(-np.inf)},
}
# The scores `s` are [B, H, L, S]. `query` and `key` are positions, and `real` flags the keys that are not padding.
SCORES = """
    qs = Shape(q)  ks = Shape(k)  L = Gather(qs, i2)  S = Gather(ks, i2)  P = Sub(S, L)
    L1 = Unsqueeze(L, a0)  S1 = Unsqueeze(S, a0)  P1 = Unsqueeze(P, a0)  size = Concat<axis=0>(L1, S1)
    key = Range(i0, S, i1)  row = Range(P, S, i1)  query = Unsqueeze(row, a1)  causal = LessOrEqual(key, query)
    pad4 = Unsqueeze(pad, a12)  real = Cast<to=9>(pad4)  kept = Cast<to=1>(pad4)  gone = Sub(f1, kept)
    padding = Mul(gone, low)  ones = Expand(f1, size)  kt = Transpose<perm=[0,1,3,2]>(k)  s = MatMul(q, kt)
"""
SLICED = "rows = Slice(buffer, P1, S1, a2)  part = Slice(rows, a0, S1, a3)  seen = Cast<to=9>(part)"
WINDOW = "first = Sub(query, i3)  near = Greater(key, first)  band = And(causal, near)"
JOINED = """
    both = Concat<axis=0>(L1, L1)  lows = Expand(low, both)  t = Trilu(lows, i1)
    earlier = Concat<axis=0>(L1, P1)  zeros = Expand(f0, earlier)"""
ASSIGNED = """
    at = Range({})  column = Unsqueeze(at, a1)  i = Expand(column, size)  j = Expand(key, size)
    i3d = Unsqueeze(i, a2)  j3d = Unsqueeze(j, a2)  places = Concat<axis=2>(i3d, j3d)
    c = Where(causal, f0, low)  b = ScatterND(ones, places, c)  m = Add(s, b)"""
# Each makes the masked scores `m`.
BANDS = {
    "where": "m = Where(causal, s, low)",
    "masked_fill": "later = Greater(key, query)  m = Where(later, never, s)",
    "a mild fill": "both = And(causal, real)  m = Where(both, s, mild)",
    "a mild addend": "both = And(causal, real)  b = Where(both, f0, mild)  m = Add(b, s)",
    "and": "both = And(causal, real)  b = Where(both, f0, low)  m = Add(s, b)",
    "or": "later = Less(query, key)  fake = Not(real)  either = Or(fake, later)  m = Where(either, low, s)",
    "a product": "t = Trilu<upper=0>(ones, P)  u = Mul(t, kept)  w = Sub(f1, u)  b = Mul(w, low)  m = Add(s, b)",
    "a sum": "c = Where(causal, f0, low)  b = Add(c, padding)  m = Add(s, b)",
    "two additions": "c = Where(causal, f0, mild)  t = Add(s, c)  b = Mul(gone, mild)  m = Add(t, b)",
    "two selections": "t = Where(causal, s, low)  m = Where(real, t, low)",
    "a selection and an addition": "t = Where(causal, s, low)  m = Add(t, padding)",
    "an addition and a selection": "c = Where(causal, f0, low)  t = Add(s, c)  m = Where(real, t, low)",
    "triu times a comparison": """
        full = Expand(low, size)  t = Trilu(full, i1)  n = Max(P, i0)  at = Range(i0, L, i1)  now = Add(at, n)
        column = Unsqueeze(now, a1)  later = Greater(key, column)  f = Cast<to=1>(later)  c = Mul(t, f)
        sum = Add(c, kept)  fake = Equal(sum, f0)  b = Where(fake, low, c)  m = Add(s, b)""",
    "a window": WINDOW + "  both = And(band, real)  b = Where(both, f0, low)  m = Add(s, b)",
    "a window on both sides": """
        d = Sub(key, query)  back = Neg(d)  a = Less(d, i2)  b = Less(back, i3)  c = And(a, b)  m = Where(c, s, low)""",
    "only later keys": "later = GreaterOrEqual(key, query)  m = Where(later, s, low)",
    "int32": "a = Cast<to=6>(key)  b = Cast<to=6>(query)  c = Less(b, a)  m = Where(c, low, s)",
    "an offset for each sequence": """
        n = ReduceSum(pad4, a3)  at = Range(i0, L, i1)  column = Unsqueeze(at, a1)  now = Add(column, n)
        end = Sub(now, L)  c = LessOrEqual(key, end)  m = Where(c, s, low)""",
    "a triangular buffer": SLICED + "  t = Where(seen, s, low)  m = Add(t, padding)",
    "a slice of a computed triangle": """
        both = Concat<axis=0>(S1, S1)  all = Expand(f1, both)  t = Trilu<upper=0>(all)  part = Slice(t, P1, S1, a0)
        hidden = Equal(part, f0)  m = Where(hidden, never, s)""",
    "zeros joined to a triangle": JOINED + "  j = Concat<axis=1>(zeros, t)  b = Where(real, j, low)  m = Add(s, b)",
    "an assignment to a whole slice": ASSIGNED.format("i0, L, i1"),
    "softcap": "a = Div(s, f2)  t = Tanh(a)  c = Mul(t, f2)  b = Where(causal, f0, low)  m = Add(c, b)",
}
NEAR_MISSES = {
    "a stride": "twice = Mul(query, i2)  c = LessOrEqual(key, twice)  m = Where(c, s, low)",
    "an antidiagonal": "sum = Add(key, query)  c = Less(sum, S)  m = Where(c, s, low)",
    "a hole": "d = Sub(query, key)  hole = Equal(d, i2)  rest = Not(hole)  c = And(causal, rest)  m = Where(c, s, low)",
    "a window with a sink": WINDOW + "  sink = Equal(key, i0)  c = Or(band, sink)  m = Where(c, s, low)",
    "a prefix": "prefix = Less(key, i3)  c = Or(causal, prefix)  m = Where(c, s, low)",
    "a window of the past": "d = Sub(query, key)  near = Less(d, P)  c = And(causal, near)  m = Where(c, s, low)",
    "positions from data": "at = CumSum(pad4, i3)  c = LessOrEqual(at, query)  m = Where(c, s, low)",
    "two fills": "t = Where(causal, s, never)  m = Where(real, t, low)",
    "two mild fills": "t = Where(causal, s, mild)  b = Mul(gone, mild)  m = Add(t, b)",
    "padding inside the band alone": "b = Mul(gone, f2)  c = Where(causal, b, mild)  m = Add(s, c)",
    "a slope": "d = Sub(key, query)  f = Cast<to=1>(d)  b = Where(causal, f, low)  m = Add(s, b)",
    "a triangle with a flaw": SLICED.replace("buffer", "flawed") + "  m = Where(seen, s, low)",
    "a reshaped triangle": """
        t = Trilu<upper=0>(ones)  turned = Concat<axis=0>(S1, L1)  r = Reshape(t, turned)  u = Transpose(r)
        c = Cast<to=9>(u)  m = Where(c, s, low)""",
    "a triangle joined to zeros": JOINED + "  j = Concat<axis=1>(t, zeros)  m = Add(s, j)",
    "a window joined to zeros": JOINED
    + """
        back = Neg(i3)  old = Trilu<upper=0>(lows, back)  w = Min(t, old)
        j = Concat<axis=1>(zeros, w)  m = Add(s, j)""",
    "an assignment in another order": "end = Sub(L, i1)  back = Neg(i1)" + ASSIGNED.format("end, back, back"),
    "a negative cap": "a = Tanh(s)  c = Mul(a, mild)  m = Where(causal, c, low)",
}


def inputs_for(batch, queries, keys, padding=0):
    pad = np.ones((batch, keys), np.int64)
    pad[0, :padding] = 0
    return {"q": noise(batch, 2, queries, 4), "k": noise(batch, 2, keys, 4), "v": noise(batch, 2, keys, 3), "pad": pad}


def spelt_out(folder, masking, inputs, **options):
    triangle = np.tril(np.ones((1, 1, BUFFER, BUFFER), np.uint8))
    flawed = triangle.copy()
    flawed[..., 5, 2] = 0
    weights = CONSTANTS | {name: x for name, x in {"buffer": triangle, "flawed": flawed}.items() if name in masking}
    return build(folder, f"{SCORES} {masking}  p = Softmax(m)  y = MatMul(p, v)", inputs, weights, **options)


def compare(model, *cases):
    oracle, session = open_oracle(model), tenstow.InferenceSession(model)
    for inputs in cases:
        for got, want in zip(session.run(None, inputs), oracle.run(None, inputs), strict=True):
            np.testing.assert_allclose(got, want, 0, 2e-5, err_msg=str([x.shape for x in inputs.values()]), strict=True)


def need(model, inputs):
    return tenstow.plan(model, {name: x.shape for name, x in inputs.items()}).minimum_limit_bytes


# Padding on the left hides every key from the first queries.
CASES = [inputs_for(*sizes) for sizes in [(1, 1, 1), (2, 7, 7, 3), (2, 1, 9, 2), (2, 5, 11, 8), (1, 140, 150, 110)]]


@pytest.mark.parametrize("masking", BANDS.values(), ids=BANDS)
def test_a_band_is_a_parameter(tenstow, masking):
    model = spelt_out(tenstow.folder, masking, CASES[1])
    compare(model, *CASES)
    if "buffer" in masking:
        assert (
            tenstow.report("plan", model, "--inputs", tenstow.save(CASES[1]))["devices"][0]["weight_bytes"] < BUFFER**2
        )
    else:
        assert need(model, inputs_for(1, 8192, 8192)) < 8192**2 / 8


@pytest.mark.parametrize("masking", NEAR_MISSES.values(), ids=NEAR_MISSES)
def test_what_is_no_band_stays_right(tmp_path, masking):
    compare(spelt_out(tmp_path, masking, CASES[1]), *CASES)


@pytest.mark.parametrize("name", ["and", "a window", "a product", "a triangular buffer"])
@pytest.mark.parametrize("sizes", [(2, 5, 11, 8), (1, 140, 150, 110)])
def test_a_mask_of_fixed_sizes_is_a_band_too(tenstow, name, sizes):
    inputs = inputs_for(*sizes)
    model = spelt_out(tenstow.folder, BANDS[name], inputs, fixed=True)
    compare(model, inputs)
    assert f"{sizes[1]}, {sizes[2]}]" not in command("inspect", model, "--bytecode").stdout


@pytest.mark.parametrize("band", ["c = Trilu<upper=0>(all)", "t = Trilu<upper=0>(all)  n = Neg(i3)  c = Trilu(t, n)"])
def test_a_square_mask_is_broadcast_over_the_past_of_a_single_query(tmp_path, band):
    square = "both = Concat<axis=0>(L1, L1)  all = Expand(f1, both)"
    masking = f"{square}  {band}  seen = Cast<to=9>(c)  flags = And(seen, real)  m = Where(flags, s, low)"
    compare(spelt_out(tmp_path, masking, CASES[1]), *CASES[:3])


def test_a_causal_mask_of_one_row_for_several_queries_is_refused(tmp_path):
    masking = """
        n = Size(other)  at = Range(i0, n, i1)  column = Unsqueeze(at, a1)  c = LessOrEqual(key, column)
        m = Where(c, s, low)"""
    inputs = CASES[1] | {"other": noise(7)}
    model = spelt_out(tmp_path, masking, inputs)
    compare(model, inputs)
    with pytest.raises(Exception, match="its causal mask has a single row or column"):
        tenstow.InferenceSession(model).run(None, inputs | {"other": noise(1)})


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("mask", ["real", "band", "both", "added"])
def test_the_attention_operator_needs_no_tensor_for_a_mask_that_is_computed(tmp_path, mask, causal):
    masks = f"{WINDOW}  both = And(band, real)  added = Where(both, f0, never)  wide = Expand({mask}, size)"
    body = f"{SCORES} {masks}  y = Attention<is_causal={causal}>(q, k, v, wide)"
    model = build(tmp_path, body, CASES[1], CONSTANTS, opset=23)
    compare(model, CASES[0], CASES[1], inputs_for(1, 140, 140, 110))
    # A window whose place is not provably that of the causal mask stays a tensor.
    assert need(model, inputs_for(1, 8192, 8192)) < 8192**2 / 8 or causal and mask != "real"


@pytest.mark.parametrize(
    "body",
    [
        "y = Attention<is_causal=1, q_num_heads=2, kv_num_heads=2, softcap=2.0>(x, x, x)",
        "y = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>(x, x, x, , pad)",
        "y = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>(x, other, other)",
        "y = com.microsoft.Attention<num_heads=2, unidirectional=1>(x, w, b, pad)",
        "y = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=2, local_window_size=3>(x, x, x, , , i, n)",
    ],
)
def test_an_operator_holds_nothing_of_length_squared(tmp_path, body):
    inputs = {"x": noise(1, 8192, 16), "other": noise(1, 8192, 16), "pad": np.ones((1, 8192), np.int32)}
    weights = {"w": noise(16, 48), "b": noise(48), "i": np.int32([8191]), "n": np.int32(8192)}
    assert need(build(tmp_path, body, inputs, weights, opset=23), inputs) < 8192**2 / 8


@pytest.mark.parametrize("dtype", ["f4", "f2"])
@pytest.mark.parametrize("axis", [1, 2], ids=["tiled", "repeated"])
def test_grouped_heads_are_read_from_the_cache(tenstow, dtype, axis):
    inputs = {
        "q": noise(2, 6, 3, 8, dtype=dtype),
        "past": noise(2, 2, 5, 8, dtype=dtype),
        "new": noise(2, 2, 3, 8, dtype=dtype),
    }
    weights = {"axis": ints(axis), "times": np.insert(ints(1, 1, 1, 1), axis, 3), "heads": ints(2, 6, 8, 8)}
    body = """
        cache = Concat<axis=2>(past, new)  u = Unsqueeze(cache, axis)  e = Expand(u, times)  k = Reshape(e, heads)
        t = Transpose<perm=[0,1,3,2]>(k)  a = Mul(q, half)  b = Mul(t, half)  s = MatMul(a, b)  p = Softmax(s)
        y = MatMul(p, k)"""
    weights["half"] = np.array(0.5, dtype)
    model = build(tenstow.folder, body, inputs, weights, outputs="y, cache", fixed=True)
    tenstow.check(model, inputs, 2e-5 if dtype == "f4" else 5e-3)
    assert command("inspect", model, "--bytecode").stdout.count("launch") == (3 if dtype == "f4" else 5)


def test_a_mask_is_applied_to_the_heads_of_a_flattened_batch(tmp_path):
    body = f"""{SCORES.replace("Shape(k)", "Shape(q)")}
        heads = Slice(qs, a0, a2)  B = Slice(qs, a0, a1)  H = Slice(qs, a1, a2)  all = Mul(B, H)
        rows = Concat<axis=0>(all, L1, depth)  q3 = Reshape<allowzero=1>(q, rows)  k3 = Transpose<perm=[0,2,1]>(q3)
        s3 = MatMul(q3, k3)  shape = Concat<axis=0>(heads, size)  s4 = Reshape<allowzero=1>(s3, shape)
        both = And(causal, real)
        b = Where(both, f0, low)  m = Add(s4, b)  flat = Shape(s3)  m3 = Reshape<allowzero=1>(m, flat)  p = Softmax(m3)
        y = MatMul(p, q3)"""
    model = build(tmp_path, body, CASES[1], CONSTANTS | {"depth": ints(4)})
    compare(model, CASES[0], CASES[1], inputs_for(3, 140, 140, 110))
    assert need(model, inputs_for(2, 8192, 8192)) < 8192**2 / 8
