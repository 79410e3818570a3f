"""Models of `ai.onnx.ml`, and their comparison with ONNX Runtime."""

import itertools

import numpy as np
import onnxruntime
import tenstow
from onnx import helper, numpy_helper

MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
# Features and thresholds are drawn from these, so that they are often equal.
POINTS = [-2.0, -1.0, -0.0, 0.0, 0.5, 1.0, 2.0, 3.0]


def node(kind, inputs, outputs, **attributes):
    """A node of `ai.onnx.ml`, or of `ai.onnx` if its kind starts with a colon. An array is a tensor attribute."""
    attributes = {
        name: numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        for name, value in attributes.items()
    }
    domain = "" if kind[0] == ":" else "ai.onnx.ml"
    return helper.make_node(kind.lstrip(":"), inputs.split(), outputs.split(), domain=domain, **attributes)


def model(nodes, inputs, outputs=None, version=3, **weights):
    """The bytes of a model whose inputs have dynamic axes. It returns `outputs`, or else those of its last node."""
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), [None] * value.ndim)
        for name, value in inputs.items()
    ]
    results = map(helper.make_empty_tensor_value_info, outputs.split() if outputs else nodes[-1].output)
    constants = [numpy_helper.from_array(value, name) for name, value in weights.items()]
    opsets = [helper.make_opsetid(*pair) for pair in [("", 19), ("ai.onnx.ml", version)]]
    graph = helper.make_graph(nodes, "classical", declared, list(results), constants)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def session(runtime, source, threads=1):
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    return runtime.InferenceSession(source, options)


def assert_same(got, want, tolerance=0):
    assert type(got) is type(want)
    if isinstance(want, dict):
        assert list(got) == list(want)
        assert_same(list(got.values()), list(want.values()), tolerance)
    elif isinstance(want, list):
        for pair in zip(got, want, strict=True):
            assert_same(*pair, tolerance)
    elif np.asarray(want).dtype.kind == "f":
        np.testing.assert_allclose(got, want, tolerance, tolerance, strict=True)
    else:
        np.testing.assert_array_equal(got, want, strict=True)


def agree(nodes, inputs, tolerance=1e-5, **options):
    """Compares with ONNX Runtime, also on one row; and runs no rows. Returns the session."""
    source = model(nodes, inputs, **options)
    ours, theirs = session(tenstow, source), session(onnxruntime, source)
    assert [output.type for output in ours.get_outputs()] == [output.type for output in theirs.get_outputs()]
    are_rows = all(value.ndim > 1 for value in inputs.values())
    for rows in [None, 1] if are_rows else [None]:
        given = {name: value[:rows] for name, value in inputs.items()}
        assert_same(ours.run(None, given), theirs.run(None, given), tolerance)
    if are_rows:
        assert len(ours.run(None, {name: value[:0] for name, value in inputs.items()})[0]) == 0
    return ours


def trees(random, prefix, features, columns, weights, count=5, depth=4, modes=MODES, points=POINTS):
    """The attributes of random trees. `columns()` gives those that a leaf votes for, and `weights()` each weight."""
    nodes, votes = [], []

    def grow(tree, ids, depth):
        position, own = len(nodes), next(ids)
        nodes.append((tree, own, 0, "LEAF", 0.0, 0, 0, 0))
        if depth and random.random() < 0.85:
            test = (int(random.integers(features)), str(random.choice(modes)), float(random.choice(points)))
            children = [grow(tree, ids, depth - 1) for _ in range(2)]
            nodes[position] = (tree, own, *test, int(random.integers(2)), *random.permutation(children).tolist())
        else:
            votes.extend((tree, own, int(column), float(weights())) for column in columns())
        return own

    for tree in range(count):
        grow(2 * tree, itertools.count(), depth)
    names = "treeids nodeids featureids modes values missing_value_tracks_true truenodeids falsenodeids".split()
    names = [f"nodes_{name}" for name in names] + [f"{prefix}_{name}" for name in "treeids nodeids ids weights".split()]
    return dict(zip(names, map(list, [*zip(*nodes, strict=True), *zip(*votes, strict=True)]), strict=True))
