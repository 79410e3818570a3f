"""Turns a case of the sweep into a model and its inputs.

A case is a node in ONNX's text syntax, or several that end in the outputs `y`, `y1` and so on. Its operands are
written in place:

| Operand | Means |
|---|---|
| `f32[8,16]` | An input of noise. The types are those of `TYPES` |
| `i64[8]~0..5` | The same, uniform from 0 to just under 5 |
| `const f32[8,16]` | A weight of noise |
| `i64=1`, `i64=[1,2]` | A constant with these values |

`ms.` is the domain `com.microsoft`, and a case that starts with `@9` is of opset 9.
"""

import ast
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

Array = NDArray[Any]

TYPES = {"b8": "bool", "f16": "float16", "f32": "float32", "f64": "float64"}
TYPES |= {f"{kind[0]}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
OPERAND = re.compile(
    rf"(?P<weight>const )?\b(?P<type>{'|'.join(TYPES)})"
    r"(?:\[(?P<shape>[\d,]*)\](?:~(?P<range>[-\d.]+))?|=(?P<values>\[[^]]*\]|[-\d.]+))"
)
USUAL_OPSET = 21


def element_type(name: str) -> int:
    """ONNX's code for one of `TYPES`."""
    return int(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(TYPES[name])))


@lru_cache(maxsize=32)
def noise(name: str, shape: tuple[int, ...], bounds: str | None, seed: int) -> Array:
    random, dtype = np.random.default_rng(seed), np.dtype(TYPES[name])
    if dtype.kind == "f":
        least, most = map(float, (bounds or "0..0").split(".."))
        return np.asarray(random.uniform(least, most, shape) if bounds else random.normal(size=shape), dtype)
    low, high = map(int, (bounds or {"b": "0..2", "i": "-100..100", "u": "0..200"}[dtype.kind]).split(".."))
    return np.asarray(random.integers(low, high, shape), dtype)


def nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes(attribute.g)


def parse(case: str) -> tuple[onnx.ModelProto, list[re.Match[str]]]:
    """The model with no inputs or weights yet, and the operands that its nodes call `x0`, `x1` and so on."""
    operands: list[re.Match[str]] = []

    def name(operand: re.Match[str]) -> str:
        operands.append(operand)
        return f"x{len(operands) - 1}"

    opset, body = case[1:].split(" ", 1) if case.startswith("@") else ("", case)
    body = re.sub(r"\bms\.", "com.microsoft.", OPERAND.sub(name, body if " = " in body else f"y = {body}"))
    outputs = ", ".join(sorted(set(re.findall(r"\by\d?\b", body))))
    header = f'<ir_version: 10, opset_import: ["": {opset or USUAL_OPSET}, "com.microsoft": 1]>'
    return onnx.parser.parse_model(f"{header} case () => ({outputs}) {{ {body} }}"), operands


def operators(case: str) -> set[str]:
    """The operators that a case uses, as it writes them."""
    return {"ms." * bool(node.domain) + node.op_type for node in nodes(parse(case)[0].graph)}


def build(case: str, dynamic: bool = False) -> tuple[bytes, dict[str, Array]]:
    """The model's file and its inputs, of which every axis is `dynamic` or none is."""
    model, operands = parse(case)
    inputs = {}
    for index, operand in enumerate(operands):
        name = f"x{index}"
        if operand["values"]:
            value = np.array(ast.literal_eval(operand["values"]), TYPES[operand["type"]])
        else:
            shape = tuple(int(size) for size in operand["shape"].split(",") if size)
            value = noise(operand["type"], shape, operand["range"], index)
        if operand["values"] or operand["weight"]:
            model.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
        else:
            sizes = [None if dynamic else size for size in value.shape]
            model.graph.input.append(onnx.helper.make_tensor_value_info(name, element_type(operand["type"]), sizes))
            inputs[name] = value
    return model.SerializeToString(), inputs
