"""Floats of 8 bits, as weights and between nodes."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from conftest import OPENCL, TARGETS
from graphs import build, floats, noise

FORMATS = [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2, ml_dtypes.float8_e5m2fnuz]


def code(dtype):
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


@pytest.mark.parametrize("dtype", FORMATS)
def test_casts_round_every_tie_and_its_neighbours(tenstow, dtype):
    every = np.arange(256, dtype=np.uint8).view(dtype)
    values = np.sort(every.astype(np.float32))
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2, values * 2, floats(1e30, -np.inf, 1e-30)])
    x = np.concatenate([points, np.nextafter(points, np.float32(0)), np.nextafter(points, 2 * points)])
    body = f"""a = Cast<to={code(dtype)}>(x) held = Cast<to=1>(a) b = Cast<to={code(dtype)}, saturate=0>(x)
               free = Cast<to=1>(b) stored = Cast<to=1>(every)"""
    model = build(tenstow.folder, body, {"x": x}, {"every": every}, outputs="held, free, stored", opset=24)
    largest = float(ml_dtypes.finfo(dtype).max)
    want = {"held": x.clip(-largest, largest).astype(dtype), "free": x.astype(dtype), "stored": every}
    for flags, isa in TARGETS[:1] + OPENCL * (dtype == ml_dtypes.float8_e5m2fnuz):
        for name, got in tenstow.run(model, {"x": x}, *flags, isa=isa)[1].items():
            np.testing.assert_array_equal(got, want[name].astype(np.float32), name, strict=True)


@pytest.mark.parametrize("dtype", FORMATS[::2])
def test_a_layer_between_quantisations(tenstow, dtype):
    body = """q = QuantizeLinear(x, step, zero) t = Transpose(q) a = DequantizeLinear(t, step, zero)
              b = DequantizeLinear<axis=1>(w, steps) y = MatMul(a, b)"""
    inputs = {"x": noise(150, 3)}
    weights = {"step": np.float32(0.005), "zero": np.zeros((), dtype), "w": noise(150, 120).astype(dtype)}
    model = build(tenstow.folder, body, inputs, weights | {"steps": np.abs(noise(120))}, opset=21)
    tenstow.check(model, inputs, targets=TARGETS[:1])
