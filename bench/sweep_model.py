"""Turns a case of the sweep into a model and its inputs.

A case is a node in ONNX's text syntax, or several that end in the outputs `y`, `y1` and so on. Its operands are
written in place:

| Operand | Means |
|---|---|
| `f32[8,16]` | An input of noise. The types are those of `TYPES` |
| `i64[8]~0..5` | The same, uniform from 0 to just under 5 |
| `const f32[8,16]` | A weight of noise |
| `i64=1`, `i64=[1,2]` | A constant with these values |
| `floats(6)`, `count(6)` | In an attribute, so many floats of noise, or the integers from 0 on |
| `trees(target,100,6,1)` | The attributes of 100 whole trees of depth 6, on 32 features, with 1 score; also `class` |

`ms.` is the domain `com.microsoft` and `ml.` is `ai.onnx.ml`. A case that starts with `@9` is of opset 9.
"""

import ast
import json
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
DOMAINS = {"": "", "com.microsoft": "ms.", "ai.onnx.ml": "ml."}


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


def trees(prefix: str, count: int, depth: int, width: int) -> str:
    random, size = np.random.default_rng(0), 2 ** (depth + 1) - 1
    tree, node = np.divmod(np.arange(count * size), size)
    is_leaf = node >= size // 2
    lists = {
        "nodes_treeids": tree,
        "nodes_nodeids": node,
        "nodes_featureids": random.integers(32, size=node.size),
        "nodes_values": random.normal(size=node.size).round(4),
        "nodes_modes": np.where(is_leaf, "LEAF", "BRANCH_LEQ"),
        "nodes_truenodeids": np.where(is_leaf, 0, 2 * node + 1),
        "nodes_falsenodeids": np.where(is_leaf, 0, 2 * node + 2),
        f"{prefix}_treeids": tree[is_leaf],
        f"{prefix}_nodeids": node[is_leaf],
        f"{prefix}_ids": tree[is_leaf] % width,
        f"{prefix}_weights": random.normal(size=is_leaf.sum()).round(4),
    }
    return ", ".join(f"{name}={json.dumps(values.tolist())}" for name, values in lists.items())


def with_lists(body: str) -> str:
    """Writes out the attributes that a case abbreviates."""
    body = re.sub(r"floats\((\d+)\)", lambda n: str(noise("f64", (int(n[1]),), None, 0).round(3).tolist()), body)
    body = re.sub(r"count\((\d+)\)", lambda n: str(list(range(int(n[1])))), body)
    return re.sub(r"trees\((\w+),(\d+),(\d+),(\d+)\)", lambda n: trees(n[1], *map(int, n.groups()[1:])), body)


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
    body = re.sub(r"\bml\.", "ai.onnx.ml.", body)
    outputs = ", ".join(sorted(set(re.findall(r"\by\d?\b", body))))
    classical = 5 if "TreeEnsemble<" in body else 3
    header = (
        f'<ir_version: 10, opset_import: ["": {opset or USUAL_OPSET}, "com.microsoft": 1, "ai.onnx.ml": {classical}]>'
    )
    return onnx.parser.parse_model(f"{header} case () => ({outputs}) {{ {with_lists(body)} }}"), operands


def operators(case: str) -> set[str]:
    """The operators that a case uses, as it writes them."""
    return {DOMAINS[node.domain] + node.op_type for node in nodes(parse(case)[0].graph)}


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
