"""Fourier transforms so long that their tables count towards the limit."""

import numpy as np
import pytest
import tenstow
from graphs import build, noise


@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize("length", [1 << 17, 3**11, 65_537, 2 * 65_539, 131_101, 11 * 13 * 17 * 31, 7**6])
def test_a_long_transform_is_right_and_its_tables_are_planned(tmp_path, length, parts):
    model = build(tmp_path, "y = DFT(x)", inputs := {"x": noise(1, length, parts)})
    session, signal = tenstow.InferenceSession(model), inputs["x"][0].astype(np.float64) @ [1, 1j][:parts]
    np.testing.assert_allclose(session.run(None, inputs)[0][0] @ [1, 1j], np.fft.fft(signal), atol=1e-3)
    assert session.plan(inputs).devices[0].arena_bytes > 4 * 16 * length
