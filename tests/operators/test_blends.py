"""Resizing and sampling at the sizes and layouts that choose each way to blend."""

import numpy as np
import pytest
from conftest import TARGETS
from graphs import build, floats, ints, noise


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("channels", [1, 3, 6, 70])
def test_resize_in_both_layouts(check, mode, channels):
    sizes = {"small": (11, 14), "mixed": (9, 601), "large": (47, 90), "line": (5, 1)}
    body, outputs = "t = Transpose<perm=[0,3,1,2]>(last)", []
    for name in sizes:
        for source in ("x", "t"):
            outputs.append(f"{source}_{name}")
            body += f' {outputs[-1]} = Resize<mode="{mode}">({source}, , , {name})'
    inputs = {"x": noise(2, channels, 23, 37), "last": noise(2, 23, 37, channels)}
    weights = {name: ints(2, channels, *size) for name, size in sizes.items()}
    check(body, inputs, weights, 1e-4, outputs=", ".join(outputs))


@pytest.mark.parametrize("channels", [1, 3, 70])
@pytest.mark.parametrize("settings", ['mode="linear"', 'mode="cubic"', 'mode="linear", antialias=1'])
def test_bytes_are_resized_as_floats_and_rounded(tenstow, channels, settings):
    scales = {"down": floats(1, 1, 0.3, 0.5), "up": floats(1, 1, 1.5, 2), "rows": floats(1, 1, 0.5, 1)}
    body = "t = Transpose<perm=[0,3,1,2]>(last) "
    body += " ".join(f"{of}_{name} = Resize<{settings}>({of}, , {name})" for name in scales for of in "xt")
    outputs = ", ".join(f"{of}_{name}" for name in scales for of in "xt")
    wide = {"x": noise(2, channels, 24, 38), "last": noise(2, 24, 38, channels)}
    wide = {name: (array * 60 + 128).clip(0, 255).round() for name, array in wide.items()}
    model = build(tenstow.folder, body, wide, scales, outputs=outputs)
    tenstow.check(model, wide, 1e-4, TARGETS[:1])
    expected = tenstow.run(model, wide)[1]
    inputs = {name: array.astype(np.uint8) for name, array in wide.items()}
    model = build(tenstow.folder, body, inputs, scales, outputs=outputs)
    for flags, isa in TARGETS:
        for name, got in tenstow.run(model, inputs, *flags, isa=isa)[1].items():
            assert got.dtype == np.uint8 and abs(got - expected[name].clip(0, 255)).max() < 0.501, name


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize(("channels", "dtype"), [(3, np.float32), (85, np.float32), (5, np.float64)])
def test_regions_of_very_different_sizes(check, mode, channels, dtype):
    regions = np.array([[1, 2, 3, 3], [0, 0, 59, 39], [-9, -9, 5, 70], [7, 7, 7, 7], [50, 30, 80, 45]], dtype)
    inputs = {"x": noise(2, channels, 40, 60, dtype=dtype), "regions": regions, "images": ints(1, 0, 1, 1, 0)}
    check(f'y = RoiAlign<output_height=3, output_width=2, mode="{mode}">(x, regions, images)', inputs)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_a_long_grid_over_few_channels(check, mode):
    check(f'y = GridSample<mode="{mode}">(x, grid)', {"x": noise(2, 6, 9, 11), "grid": noise(2, 30, 40, 2) * 0.7})
