"""Random operators: their distributions, and what a seed fixes."""

import numpy as np
import pytest
from graphs import build, floats

COUNT = 40_000


@pytest.fixture
def draw(tenstow):
    def draw(body, x, weights=None, **options):
        return tenstow.run(build(tenstow.folder, body, {"x": x}, weights, **options), {"x": x})[1]

    return draw


def test_distributions(draw):
    body = """uniform = RandomUniformLike<low=-1.0, high=3.0, seed=1.0>(x) coin = Bernoulli<seed=2.0>(x)
              normal = RandomNormal<shape=[40000], mean=2.0, scale=0.5, dtype=11, seed=3.0>()
              logits = Log(chances) classes = Multinomial<sample_size=40000, seed=4.0>(logits)
              dropped, kept = Dropout<seed=5>(x, ratio, training)"""
    weights = {"chances": floats(1, 0, 3).reshape(1, 3), "ratio": np.float32(0.75), "training": np.bool_(True)}
    y = draw(body, np.full(COUNT, 0.3, np.float32), weights, outputs="uniform, coin, normal, classes, dropped, kept")
    close = {"rtol": 0, "atol": 0.03}
    np.testing.assert_allclose(np.quantile(y["uniform"], [0, 0.25, 0.5, 1]), [-1, 0, 1, 3], **close)
    np.testing.assert_allclose(np.quantile(y["normal"], [0.0228, 0.1587, 0.5, 0.9772]), [1, 1.5, 2, 3], **close)
    np.testing.assert_allclose(np.bincount(y["classes"][0]) / COUNT, [0.25, 0, 0.75], **close)
    np.testing.assert_allclose([y["coin"].mean(), y["kept"].mean()], [0.3, 0.25], **close)
    np.testing.assert_allclose(y["dropped"], y["kept"] * 1.2, rtol=1e-6)
    assert (y["normal"].dtype, y["classes"].dtype) == (np.float64, np.int32)


def test_only_a_seed_repeats_a_draw(draw):
    body = "seeded = RandomNormalLike<seed=7.0>(x) free = RandomNormalLike(x) another = RandomNormalLike(x)"
    first, second = (draw(body, np.zeros(9, np.float32), outputs="seeded, free, another", fixed=True) for _ in range(2))
    assert (first["seeded"] == second["seeded"]).all()
    assert (first["free"] != second["free"]).any()
    assert (first["free"] != first["another"]).any()
