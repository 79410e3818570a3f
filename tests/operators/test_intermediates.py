"""No operator, and no order of a file's nodes, makes a run hold far more than its inputs and outputs."""

import numpy as np
import pytest
from graphs import build, ints, noise


def assert_arena_within(tenstow, body, inputs, most, weights=None, **options):
    """Compares with ONNX Runtime, and requires an arena of no more than `most` bytes."""
    model = build(tenstow.folder, body, inputs, weights, **options)
    tenstow.check(model, inputs, 1e-4, targets=[(["--threads", 1], "")])
    plan = tenstow.report("plan", model, "--inputs", tenstow.save(inputs), "--threads", 1)
    assert plan["devices"][0]["arena_bytes"] <= most


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij,kl,jk->il", [(60, 61), (62, 63), (61, 62)]),
        ("bi,bj,ij->b", [(300, 90), (300, 80), (90, 80)]),
        ("ij,jk,kl->il", [(2000, 8), (8, 1900), (1900, 7)]),
        ("ij,ij->", [(2000, 1), (1, 1900)]),
        ("a,b,c,d,ab,bc,cd,da->", [(40,), (41,), (42,), (43,), (40, 41), (41, 42), (42, 43), (43, 40)]),
    ],
)
def test_einsum_multiplies_in_an_order_that_keeps_products_small(tenstow, equation, shapes):
    inputs = {f"x{index}": noise(*shape) for index, shape in enumerate(shapes)}
    model = build(tenstow.folder, f'y = Einsum<equation="{equation}">({", ".join(inputs)})', inputs, fixed=True)
    want = np.einsum(equation, *(x.astype("f8") for x in inputs.values()), optimize=True)
    np.testing.assert_allclose(tenstow.run(model, inputs)[1]["y"], want, atol=1e-4 * np.abs(want).max())
    assert tenstow.report("plan", model, "--threads", 1)["devices"][0]["arena_bytes"] < 1 << 20


@pytest.mark.parametrize(
    ("shape", "window"),
    [
        ((1, 2, 90, 80), "kernel_shape=[9,9], pads=[4,4,4,4]"),
        ((2, 3, 3000), "kernel_shape=[200]"),
        (
            (1, 2, 20, 21, 22),
            "kernel_shape=[5,4,3], pads=[3,1,2,0,3,1], dilations=[2,3,1], strides=[1,2,2], ceil_mode=1",
        ),
    ],
)
@pytest.mark.parametrize("dtype", ["f4", "u1"])
def test_max_pool_finds_its_indices_without_holding_every_tap(tenstow, shape, window, dtype):
    # Most bytes are zero, which is as low as the padding.
    x = (noise(*shape) - 2).clip(0).round(1).astype(dtype)
    assert_arena_within(tenstow, f"y, at = MaxPool<{window}>(x)", {"x": x}, 48 * x.size, outputs="y, at")


@pytest.mark.parametrize("kernel", [(7, 7), (5, 2), (19, 1)])
def test_a_deformable_convolution_holds_few_taps_at_a_time(tenstow, kernel):
    taps, x = np.prod(kernel), noise(1, 64, 29 + 2 * kernel[0] - 2, 30 + kernel[1] - 1)
    inputs = {"x": x, "moves": noise(1, 4 * taps, 29, 30), "mask": noise(1, 2 * taps, 29, 30)}
    body = "y = DeformConv<offset_group=2, dilations=[2,1]>(x, w, moves, b, mask)"
    weights = {"w": noise(8, 64, *kernel), "b": noise(8)}
    assert_arena_within(tenstow, body, inputs, (max(kernel[1], 4) + 3) * x.nbytes, weights)


def test_ngrams_are_not_compared_with_the_whole_pool(tenstow):
    random = np.random.default_rng(1)
    grams = [np.unique(random.integers(-3, 15, (3000, length)), axis=0) for length in (1, 2, 3)]
    grams = [random.permutation(some)[: len(some) * 3 // 4] for some in grams]
    count, starts = sum(map(len, grams)), np.cumsum([0] + [some.size for some in grams[:-1]]).tolist()
    pool = np.concatenate([some.ravel() for some in grams]).tolist()
    body = f"""y = TfIdfVectorizer<mode="TFIDF", min_gram_length=1, max_gram_length=3, max_skip_count=2,
        ngram_counts={starts}, ngram_indexes={random.permutation(count).tolist()}, pool_int64s={pool},
        weights={[2.5] * count}>(x)"""
    for shape in [(3, 400), (2, 2), (5,)]:
        assert_arena_within(tenstow, body, {"x": random.integers(-3, 17, shape).astype("i4")}, 1 << 20)


BRANCHES = 12
# Each of the large tensors is 256 KiB.
X, LARGE = {"x": noise(256, 16)}, 256 * 256 * 4
WEIGHTS = {f"w{n}": noise(16, 256) * (n + 1) / 30 for n in range(BRANCHES)} | {"axes": ints(1)}


def each(line):
    return " ".join(line.format(n=n, next=n + 1) for n in range(BRANCHES))


def all_of(name):
    return ", ".join(f"{name}{n}" for n in range(BRANCHES))


PRODUCTS = each("a{n} = MatMul(x, w{n})")
ORDERS = {
    "reduced afterwards": f"{PRODUCTS} {each('r{n} = ReduceMax(a{n}, axes)')} y = Concat<axis=1>({all_of('r')})",
    "long before their use": f"""{PRODUCTS} s0 = MatMul(x, w0) {each("t{n} = Mul(s{n}, a{n}) s{next} = Softmax(t{n})")}
        y = ReduceMax(s{BRANCHES}, axes)""",
    "read in three ways": f"""{PRODUCTS} {each("e{n} = Exp(a{n})")} {each("n{n} = Neg(a{n})")}
        {each("p{n} = ReduceMax(e{n}, axes) q{n} = ReduceMax(n{n}, axes) r{n} = ReduceMean(a{n}, axes)")}
        y = Concat<axis=1>({all_of("p")}, {all_of("q")}, {all_of("r")})""",
}


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize("order", ORDERS)
def test_large_tensors_are_not_all_held_because_the_file_makes_them_first(tenstow, order, fixed):
    assert_arena_within(tenstow, ORDERS[order], X, 3 * LARGE, WEIGHTS, fixed=fixed)


def test_the_arms_of_a_branch_are_ordered_too(tenstow):
    arm = ORDERS["reduced afterwards"].replace("y =", "z =")
    body = f"y = If(c) <then_branch = t () => (z) {{ {arm} }}, else_branch = e () => (u) {{ u = Neg(x) }}>"
    assert_arena_within(tenstow, body, X | {"c": np.array(True)}, 3 * LARGE, WEIGHTS)


def test_the_order_of_nodes_changes_no_seeded_draw(tenstow):
    draws, sums = "a{n} = RandomUniform<shape=[256,256], seed={n}.0>()", "r{n} = ReduceSum(a{n}, axes)"
    bodies = [f"{lines} y = Concat<axis=1>({all_of('r')})" for lines in (each(draws) + each(sums), each(draws + sums))]
    first, second = (tenstow.run(build(tenstow.folder, body, {}, {"axes": ints(1)}), {})[1]["y"] for body in bodies)
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("length", [0, 1, 2, 50])
@pytest.mark.parametrize("fixed", [False, True])
def test_unique_compares_neighbours_where_they_lie(tenstow, length, fixed):
    x = np.random.default_rng(length).integers(0, 9, length)
    model = build(
        tenstow.folder, "y, at, back, counts = Unique(x)", {"x": x}, outputs="y, at, back, counts", fixed=fixed
    )
    for got, want in zip(tenstow.run(model, {"x": x})[1].values(), np.unique(x, True, True, True), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)
