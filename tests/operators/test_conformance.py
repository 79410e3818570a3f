"""ONNX's own node tests, as far as their inputs and outputs are tensors that NumPy has a type for.

Each must pass, unless `node_exceptions.toml` lists it. `TENSTOW_TEST_DEVICE=opencl` runs them there, slowly.
"""

import re
import tomllib
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
from conftest import OPENCL, ROOT, TARGETS, command
from onnx.backend.test.loader import load_model_tests

EXCEPTIONS = tomllib.loads((ROOT / "tests/operators/node_exceptions.toml").read_text())
FLAGS = OPENCL[0][0] if TARGETS == OPENCL else ["--threads", 1]
TYPES = {onnx.helper.np_dtype_to_tensor_dtype(np.dtype(code)) for code in "?bBhHiIlLefd"}


def is_in_scope(case):
    graph = case.model.graph
    needs_numpy_s_generator = case.name.startswith(("test_bernoulli", "test_training_dropout"))
    return (
        not needs_numpy_s_generator
        and all(opset.domain in ("", "ai.onnx.ml") for opset in case.model.opset_import)
        and all(value.type.tensor_type.elem_type in TYPES for value in [*graph.input, *graph.output])
    )


def by_name(declared, values):
    arrays = (onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value for value in values)
    return {value.name: np.asarray(array) for value, array in zip(declared, arrays, strict=False)}


def verdict(case, folder):
    """`passed`, `refused`, `imprecise`, or what went wrong."""
    model, inputs, out = (folder / f"{case.name}{suffix}" for suffix in (".onnx", "_in.npz", "_out.npz"))
    given, wanted = case.data_sets[0]
    onnx.save(case.model, model)
    np.savez(inputs, **by_name(case.model.graph.input, given))
    done = command("run", model, "--inputs", inputs, "-o", out, *FLAGS)
    if done.returncode:
        return "refused" if done.returncode == 1 and "error:" in done.stderr else f"crashed: {done.stderr}"
    results, outcome = np.load(out), "passed"
    for name, want in by_name(case.model.graph.output, wanted).items():
        got = results[name]
        if (got.dtype, got.shape) != (want.dtype, want.shape):
            return f"{name} is {got.dtype}{got.shape}, not {want.dtype}{want.shape}"
        if not np.allclose(got, want, case.rtol, case.atol, equal_nan=True):
            if want.dtype.kind != "f" or not np.allclose(got, want, 1e-2, 1e-3, equal_nan=True):
                return f"{name} is {got}, not {want}"
            outcome = "imprecise"
    return outcome


def test_every_case_passes_or_is_a_known_exception(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        cases = list(filter(is_in_scope, load_model_tests(kind="node")))
    with ThreadPoolExecutor(2) as pool:
        verdicts = dict(pool.map(lambda case: (case.name.removeprefix("test_"), verdict(case, tmp_path)), cases))
    assert len(verdicts) == 1929
    # Whether a borderline case rounds to within its tolerance depends on the instruction set.
    for name in EXCEPTIONS["imprecise"]:
        assert verdicts.pop(name) in ("imprecise", "passed"), name
    failures = {name: outcome for name, outcome in verdicts.items() if outcome != "passed"}
    assert failures == dict.fromkeys(EXCEPTIONS["refused"], "refused")


def test_the_manual_accounts_for_every_operator_and_version():
    page = (ROOT / "docs" / "operators.md").read_text().partition("## com.microsoft")[0]
    listed = {
        name: (int(first), int(last or first))
        for name, first, last in re.findall(r"\| (\w+) \| (\d+)(?: to (\d+))?", page)
    }
    missing = re.findall(r"`(\w+)`", page.partition("Not supported:")[2])
    versions = {}
    for schema in onnx.defs.get_all_schemas_with_history():
        if schema.domain == "" and schema.name not in missing:
            versions.setdefault(schema.name, []).append(schema.since_version)
    # These are in ONNX's domain too: one that ONNX Runtime's optimiser writes, and those that were once experimental.
    experimental = "Affine Crop DynamicSlice ImageScaler MeanVarianceNormalization ParametricSoftplus Scale ScaledTanh"
    for name in ["SimplifiedLayerNormalization", "ConstantFill", "ThresholdedRelu", *experimental.split()]:
        versions[name] = [1]
    assert listed == {name: (min(known), onnx.defs.onnx_opset_version()) for name, known in versions.items()}
