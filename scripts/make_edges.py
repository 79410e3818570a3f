"""Writes the edge detector in examples/edges: a Sobel filter of each colour, and the strongest response nearby."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

FOLDER = Path(__file__).resolve().parent.parent / "examples" / "edges"


def main() -> None:
    across = np.outer([1, 2, 1], [-1, 0, 1]) / 4
    # Two features, the change across and down, each summed over the three colours.
    filters = np.stack([np.stack([across] * 3), np.stack([across.T] * 3)]).astype(np.float32)
    nodes = [
        helper.make_node("Conv", ["picture", "filters"], ["slopes"], name="sobel"),
        helper.make_node("Abs", ["slopes"], ["strengths"], name="abs"),
        helper.make_node("MaxPool", ["strengths"], ["edges"], name="pool", kernel_shape=[2, 2], strides=[2, 2]),
    ]
    graph = helper.make_graph(
        nodes,
        "edges",
        [helper.make_tensor_value_info("picture", TensorProto.FLOAT, ["batch", 3, "height", "width"])],
        [helper.make_tensor_value_info("edges", TensorProto.FLOAT, ["batch", 2, "rows", "columns"])],
        [numpy_helper.from_array(filters, "filters")],
    )
    model = helper.make_model(graph, producer_name="tenstow", ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, FOLDER / "model.onnx")


if __name__ == "__main__":
    main()
