"""Small ONNX models, written in ONNX's text syntax."""

import numpy as np
import onnx

TYPES = {"float32": "float", "float64": "double"}


def noise(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def ints(*values):
    return np.array(values, np.int64)


def floats(*values):
    return np.array(values, np.float32)


def build(folder, body, inputs, weights=None, *, outputs="y", opset=20, fixed=False, functions="", **saving):
    """Writes a model whose nodes are `body`, and returns its path. Every input axis is dynamic unless `fixed`."""

    def declare(name, value):
        axes = ",".join(str(size) if fixed else "?" for size in value.shape)
        return f"{TYPES.get(value.dtype.name, value.dtype.name)}{f'[{axes}]' if axes else ''} {name}"

    signature = ", ".join(declare(name, value) for name, value in inputs.items())
    header = f'<ir_version: 9, opset_import: ["" : {opset}, "custom" : 3, "com.microsoft" : 1]>'
    model = onnx.parser.parse_model(f"{header} test ({signature}) => ({outputs}) {{ {body} }} {functions}")
    for name, value in (weights or {}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    onnx.save(model, folder / "model.onnx", **saving)
    return folder / "model.onnx"
