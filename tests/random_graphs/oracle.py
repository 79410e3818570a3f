"""The expected values, and their tolerances.

ONNX Runtime evaluates each node as it is added, with no optimisation: once exactly, and twice with a little noise of
either sign. The noise gives each element its own tolerance, and a node that it makes jump is rejected.
"""

import mmap

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from random_graphs.values import F16, F32, F64, NIBBLES, Reject, code, need

# ONNX Runtime has float32 constants in some float64 kernels.
NOISE = {F16: 1e-3, F32: 1e-6, F64: 1e-7}
# The operators that round nothing, and those whose error is relative to each element alone.
EXACT = set(
    """Abs Neg Relu Max Min Clip Floor Ceil Round Sign Where Identity Reshape Transpose Slice Concat Split Squeeze
    Unsqueeze Flatten Expand Tile Gather GatherElements GatherND Pad Trilu TopK ReduceMax ReduceMin MaxPool
    GlobalMaxPool Cast CastLike DepthToSpace SpaceToDepth ConstantOfShape OneHot Compress Unique ReverseSequence
    Hardmax CenterCropPad Dropout ThresholdedRelu""".split()
)
POINTWISE = {"Add", "Sub", "Mul", "Div", "Sqrt", "Reciprocal", "DequantizeLinear", "Pow", "Exp", "LeakyRelu", "PRelu"}

# What the process is doing. Its parent shares this, and so can tell whose fault a crash is.
STAGE = mmap.mmap(-1, 256)


def stage(text):
    STAGE[:] = text.encode()[:256].ljust(256)


def ort_session(model):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level, options.enable_cpu_mem_arena = 1, 4, False
    return ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def make_model(graph, opset):
    opsets = [helper.make_opsetid(*pair) for pair in [("", opset), ("com.microsoft", 1), ("ai.onnx.ml", 3)]]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def finite_scale(array):
    """The root mean square of the elements that are neither infinite nor a mask's huge values."""
    sizes = np.abs(array[np.isfinite(array)].astype(F64))
    sizes = sizes[sizes < 1e30]
    return float(np.sqrt(np.mean(sizes**2))) if sizes.size else 0.0


def evaluator(node, sources, opset):
    """What runs one node: ONNX Runtime, or the reference evaluator for a type that it lacks."""
    inputs = [helper.make_tensor_value_info(x.name, code(x.dtype), None) for x in sources if x.dtype not in NIBBLES]
    weights = [numpy_helper.from_array(x.arrays[0], x.name) for x in sources if x.dtype in NIBBLES]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output]
    model = make_model(helper.make_graph([node], "node", inputs, outputs, weights), opset)
    stage(f"oracle {node.op_type}")
    try:
        return ort_session(model).run
    except Exception as error:
        need("NOT_IMPLEMENTED" in str(error) and not node.domain and node.op_type not in ("If", "Loop", "Scan"))
    try:
        return ReferenceEvaluator(model).run
    except Exception:
        raise Reject from None


def evaluate(graph, run, kind, sources, k):
    """A node's outputs in set `k`: the exact ones, and two versions with noise."""

    def outputs(version):
        given = [x for x in sources if x.dtype not in NIBBLES]
        feed = {x.name: (x.noisy[version] if x.noisy and version is not None else x.arrays)[k] for x in given}
        try:
            return [np.asarray(array) for array in run(None, feed)]
        except Exception:
            raise Reject from None

    exact = outputs(None)
    need(all(array.size <= graph.most and array.ndim <= 7 and array.dtype.kind in "fiub" for array in exact))
    is_noisy = any(x.noisy for x in sources)
    versions = [outputs(version) if is_noisy else list(exact) for version in (0, 1)]
    for index, array in enumerate(exact):
        need(all(version[index].shape == array.shape for version in versions))
        if array.dtype.kind != "f":
            need(all(np.array_equal(version[index], array) for version in versions))
            continue
        if kind not in EXACT or is_noisy and array.dtype == F16 and kind.startswith("Cast"):
            noise = rounding_noise(graph.numbers, kind, array)
            for version, sign in zip(versions, (1, -1), strict=True):
                # Unequal amounts keep the noise of two nodes from cancelling in both versions.
                amount = sign * graph.numbers.uniform(1, 1.5, array.shape)
                noisy = np.where(noise == 0, version[index], version[index] + amount * noise)
                version[index] = np.asarray(noisy).astype(array.dtype)
        need(all(is_near(version[index], array) for version in versions))
        if not graph.specials and all(np.isfinite(x.arrays[k]).all() for x in sources):
            need(np.isfinite(array).all() or graph.maybe(0.3))
    return exact, *versions


def rounding_noise(numbers, kind, array):
    """An error that a correct kernel for the operator `kind` might make."""
    floor = 0 if kind in POINTWISE else max(finite_scale(array), 0.05) * (0.2 if array.dtype == F16 else 1)
    noise = (np.abs(array.astype(F64)) + floor) * NOISE[array.dtype] * numbers.choice([-1, 1], array.shape)
    return np.where(np.isfinite(array) & (np.abs(array) < np.finfo(array.dtype).max / 2), noise, 0)


def is_near(noisy, exact):
    """Whether noise has left a result well-conditioned."""
    noisy, finite = noisy.astype(F64), np.isfinite(exact)
    is_close = np.abs(noisy - exact) <= 0.03 * (np.abs(exact) + finite_scale(exact)) + 1e-4
    return np.array_equal(noisy[~finite], exact[~finite], True) and np.all(is_close[finite])


def tolerance_of(value, k):
    """For each element in set `k`, a multiple of what noise did to it and to most others."""
    exact, spread = value.arrays[k], 0
    if not value.noisy and exact.dtype != F16:
        return 0
    for version in value.noisy or [value.arrays]:
        spread = np.fmax(spread, np.abs(version[k].astype(F64) - exact))
    spread, sizes = (np.where(np.isfinite(each), each, 0) for each in (spread, np.abs(exact, dtype=F64)))
    usual = spread[sizes < 1e30]
    usual = np.quantile(usual[:: 1 + usual.size // 4001], 0.9) if usual.size else 0
    return 8 * spread + 12 * usual + 2 * NOISE[exact.dtype] * sizes + np.finfo(exact.dtype).tiny


def differences(got, value, k, want=None):
    """Where `got` is not `value` in set `k`: a mask, or True for another shape or type."""
    exact = value.arrays[k]
    want = exact if want is None else want
    if (got.shape, got.dtype) != (want.shape, want.dtype) or got.shape != exact.shape:
        return np.array(True)
    if want.dtype.kind != "f":
        return np.asarray(got != want)
    if np.array_equal(got, want):
        return np.array(False)
    if k not in value.tolerances:
        value.tolerances[k] = tolerance_of(value, k)
    tolerance = value.tolerances[k]
    close = np.abs(got.astype(F64) - want) <= tolerance
    return np.asarray(~(close | (got == want) | np.isnan(got) & np.isnan(want)))
