"""`scripts/gpu-audit` on small models: those that fill a card pass, and each rule can fail."""

import os
import subprocess
import sys

import numpy as np
import pytest
from conftest import BINARY, ROOT
from graphs import build, ints, noise

sys.path.append(str(ROOT / "scripts"))
from audit import kernels, rules


def random_bytes(*shape, dtype=np.uint8):
    return np.random.default_rng(shape).integers(0, 256, shape).astype(dtype)


def four_bits(rows, zero_points=False):
    weights = {"w": random_bytes(1100, 24, 16), "s": noise(1100 * 24), "z": random_bytes(1100 * 12)}
    node = f"y = com.microsoft.MatMulNBits<K=768, N=1100, bits=4, block_size=32>(x, w, s{', z' * zero_points})"
    return node, {"x": noise(rows, 768)}, weights


MODELS = {
    "convolutions": (
        "a = Conv<pads=[1,1,1,1]>(x, w) b = Relu(a) y = Conv<pads=[1,1,1,1], strides=[2,2]>(b, w)",
        {"x": noise(1, 64, 36, 36)},
        {"w": noise(64, 64, 3, 3)},
    ),
    "int8": (
        "q, s, z = DynamicQuantizeLinear(x) p = MatMulInteger(q, w, z) f = Cast<to=1>(p) y = Mul(f, s)",
        {"x": noise(200, 512)},
        {"w": random_bytes(512, 640, dtype=np.int8)},
    ),
    "stem": ("y = Conv<pads=[3,3,3,3], strides=[2,2]>(x, w)", {"x": noise(1, 3, 192, 192)}, {"w": noise(64, 3, 7, 7)}),
    "depthwise": ("y = Conv<pads=[2,2,2,2], group=96>(x, w)", {"x": noise(1, 96, 32, 32)}, {"w": noise(96, 1, 5, 5)}),
    "4-bit token": four_bits(1),
    "4-bit token with zero points": four_bits(1, zero_points=True),
    "4-bit prompt": four_bits(100),
    "sum and ArgMax": ("a = ArgMax(x) b = Cast<to=1>(a) c = ReduceSum(x) y = Add(b, c)", {"x": noise(128_256)}, {}),
}


@pytest.fixture
def audit(tenstow):
    def audit(body, inputs, weights=None, *flags, **settings):
        """The rows by their headings, and the verdict."""
        model = build(tenstow.folder, body, inputs, weights, opset=23)
        command = [ROOT / "scripts/gpu-audit", model, tenstow.save(inputs), *flags]
        environment = {**os.environ, "TENSTOW_BIN": str(BINARY), **settings}
        done = subprocess.run(command, capture_output=True, text=True, env=environment)
        assert not done.stderr
        headings, *rows, verdict = done.stdout.splitlines()
        assert done.returncode == verdict.startswith("FAIL")
        return [dict(zip(headings.split(), row.split(), strict=False)) for row in rows], verdict

    return audit


@pytest.mark.parametrize("name", MODELS)
def test_a_model_of_each_kind_passes(audit, name):
    rows, verdict = audit(*MODELS[name])
    assert verdict.startswith("PASS") and rows, rows


def test_a_transformer_layer_of_half_floats_leaves_its_products_to_cublas(audit):
    body = "q = MatMul(x, w) a = Attention<q_num_heads=6, kv_num_heads=6>(q, x, x) y = MatMul(a, w)"
    _, verdict = audit(body, {"x": noise(2, 100, 288, dtype="f2")}, {"w": noise(288, 288, dtype="f2") / 17})
    assert verdict.startswith("PASS") and "2 calls of cuBLAS" in verdict


def test_the_mobile_family_fits_64_registers_and_does_not_fill_a_card(audit):
    body = "a = Conv<pads=[1,1,1,1]>(x, w) b = Conv<group=16>(a, d) y = MatMul(b, m)"
    weights = {"w": noise(16, 8, 3, 3), "d": noise(16, 1, 3, 3), "m": noise(10, 24)}
    rows, verdict = audit(body, {"x": noise(1, 8, 12, 12)}, weights, "--no-cublas", TENSTOW_GPU_KERNELS="mobile")
    assert {"conv", "sliding", "matmul"} <= {row["kernel"] for row in rows}
    assert all(int(row["registers"]) <= 64 and row["spills"] == "0" for row in rows), rows
    assert "under 66 blocks" in verdict and "under 60% multiply-adds" in verdict


@pytest.mark.parametrize(("step", "share"), [(1, "100%"), (2, "50%"), (8, "12%")])
def test_a_warp_that_skips_elements_uses_that_share_of_its_bytes(audit, step, share):
    weights = {"start": ints(0), "end": ints(1 << 20), "axis": ints(0), "step": ints(step)}
    [row], verdict = audit("a = Slice(x, start, end, axis, step) y = Neg(a)", {"x": noise(step << 16)}, weights)
    assert row["bytes-used"] == share and ("under 80% of their bytes" in verdict) == (step > 1)


def test_a_fallback_and_its_waits_fail(audit):
    _, verdict = audit("a = Neg(x) b = Det(a) y = Neg(b)", {"x": noise(4, 3, 3)})
    assert "1 launches on the CPU" in verdict and "2 waits" in verdict


def test_a_spill_and_a_long_loop_fail():
    kernel = kernels.Kernel("gemv", {"BITS": "4", "ITEM_COLUMNS": "2", "ROWS": "1"}, 64, 8, kernels.Loop(257, 64))
    launch = rules.Launch(1, kernel, 132, 64, 32, 32, 0, 0)
    assert list(rules.faults(launch, True)) == ["spilling", "over 4 instructions a weight"]


@pytest.mark.usefixtures("cuda_driver")
@pytest.mark.parametrize("device", ["cuda", "opencl"])
def test_a_product_is_rounded_before_it_is_added_to(tenstow, monkeypatch, tmp_path, device):
    monkeypatch.setenv("TENSTOW_CACHE_DIR", str(tmp_path))
    a, b = noise(1000), noise(1, 1000)[0]
    inputs = {"a": a, "b": b, "c": -(a * b)}
    model = build(tmp_path, "m = Mul(a, b) y = Add(m, c)", inputs)
    assert not tenstow.run(model, inputs, "--device", device)[1]["y"].any()
    # The stand-in runs the source, so only the machine code shows what a card would do.
    for entry in tmp_path.glob("*.kernel") if device == "cuda" else []:
        listing = kernels.disassemble(b"\x7fELF" + entry.read_bytes().split(b"\x7fELF", 1)[1])
        assert "FMUL" in listing and "FFMA" not in listing
