"""Model files as exporters and downloads leave them, and the limits on what one may ask for."""

import os

import numpy as np
import onnx
import pytest
from graphs import build, ints, noise
from onnx import TensorProto, helper, numpy_helper

EXTERNAL = {"save_as_external_data": True, "size_threshold": 0}


def edited(path, edit):
    model = onnx.load(path, load_external_data=False)
    edit(model.graph)
    path.write_bytes(model.SerializeToString())
    return path


def result(tenstow, model, inputs, **options):
    return tenstow.run(model, inputs, **options)[1]["y"]


def test_annotations_never_cause_a_refusal(tenstow, tmp_path):
    def annotate(graph):
        axes = graph.input[0].type.tensor_type.shape.dim
        axes[0].dim_value, axes[1].dim_param, axes[3].dim_param, axes[4].dim_param = -1, "?", "p2o.Dim.0", "p2o.Dim.0"
        graph.output[0].CopyFrom(helper.make_tensor_value_info("y", TensorProto.INT8, ["p2o.Dim.0", 7]))
        graph.value_info.append(helper.make_tensor_value_info("a", TensorProto.FLOAT, [1]))

    inputs = {"x": noise(1, 2, 3, 4, 5)}
    model = edited(build(tmp_path, "a = Abs(x) y = Neg(a)", inputs), annotate)
    np.testing.assert_array_equal(result(tenstow, model, inputs), -abs(inputs["x"]))


def test_subgraphs_may_be_out_of_order_but_not_in_a_cycle(tenstow, tmp_path):
    arms = 'then_branch = t () => (b) { b = Neg(a) a = Clip(late, "", top) }, else_branch = e () => (late) {}'
    inputs, weights = {"x": noise(9), "c": np.array(True)}, {"top": np.float32(0.5)}
    model = build(tmp_path, f"y = If(c) <{arms}> late = Abs(x)", inputs, weights)
    np.testing.assert_array_equal(result(tenstow, model, inputs), -abs(inputs["x"]).clip(max=0.5))
    refusal = tenstow.refusal("inspect", build(tmp_path, f"y = If(c) <{arms}> late = Abs(y)", inputs, weights))
    assert "cycle through If node for 'y', Abs node for 'late'" in refusal


def test_a_weight_that_is_listed_as_an_input(tenstow, tmp_path):
    inputs = {"x": noise(3), "w": np.zeros(3, "f")}
    model = build(tmp_path, "y = Add(x, w)", inputs, {"w": np.ones(3, "f")})
    np.testing.assert_array_equal(result(tenstow, model, {"x": inputs["x"]}), inputs["x"] + 1)
    np.testing.assert_array_equal(tenstow.run(model, inputs)[1]["y"], inputs["x"])


def sparse(values, coordinates):
    where = np.argwhere(values)[::-1] if coordinates else np.flatnonzero(values)
    kept = values[tuple(where.T)] if coordinates else values.ravel()[where]
    return helper.make_sparse_tensor(numpy_helper.from_array(kept, "w"), numpy_helper.from_array(where), values.shape)


def constant(**value):
    return lambda graph: graph.node.append(helper.make_node("Constant", [], ["w"], **value))


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "i4", "i8", "u8"])
def test_every_way_to_store_a_tensor_gives_the_same_result(tenstow, tmp_path, dtype):
    values = (noise(300, 301) * 3).clip(0).astype(dtype)
    inputs = {"x": np.ones(1, dtype)}
    raw = numpy_helper.from_array(values, "w")
    typed = helper.make_tensor("w", raw.data_type, values.shape, values)

    def shifted(by):
        def edit(graph):
            graph.name = "g" * by
            graph.initializer.append(raw)

        return edit

    ways = [shifted(1), shifted(2), lambda graph: graph.initializer.append(typed), constant(value=typed)]
    ways += [
        lambda graph: graph.sparse_initializer.append(sparse(values, True)),
        constant(sparse_value=sparse(values, False)),
    ]
    for edit in ways:
        model = edited(build(tmp_path, "y = Add(w, x)", inputs), edit)
        np.testing.assert_array_equal(result(tenstow, model, inputs), values + 1, strict=True)


def test_a_sparse_index_must_lie_inside(tenstow, tmp_path):
    tensor = sparse(np.eye(3, dtype="f"), False)
    tensor.dims[0] = 2
    model = edited(build(tmp_path, "y = Neg(w)", {}), lambda graph: graph.sparse_initializer.append(tensor))
    assert "tensor 'w': its index 8 lies outside its shape [2, 3]" in tenstow.refusal("inspect", model)


def test_external_data_in_several_files_and_past_four_gibibytes(tenstow, tmp_path):
    inputs, weights = {"x": noise(2, 30)}, {"v": noise(30, 20), "w": noise(20, 10)}
    (folder := tmp_path / "a model é").mkdir()
    model = build(
        folder, "p = MatMul(x, v) y = MatMul(p, w)", inputs, weights, all_tensors_to_one_file=False, **EXTERNAL
    )
    far = (4 << 30) + 1
    with open(folder / "w", "wb") as file:
        file.seek(far)
        file.write(weights["w"].tobytes())

    def move(graph):
        next(entry for entry in graph.initializer[1].external_data if entry.key == "offset").value = str(far)

    edited(model, move)
    for path, cwd in [(model, "/"), ("model.onnx", folder), (f"{folder.name}/model.onnx", tmp_path)]:
        got = result(tenstow, path, inputs, cwd=cwd)
        np.testing.assert_allclose(got, inputs["x"] @ weights["v"] @ weights["w"], atol=1e-3)


def test_links_work_in_a_model_cache_but_cannot_lead_elsewhere(tenstow, tmp_path):
    inputs, snapshot, blobs = {"x": noise(4)}, tmp_path / "cache/snapshots/abc", tmp_path / "cache/blobs"
    snapshot.mkdir(parents=True)
    blobs.mkdir()
    model, data = (
        build(snapshot, "y = Add(x, w)", inputs, {"w": noise(4)}, location="data", **EXTERNAL),
        snapshot / "data",
    )
    for name in ("data", "model.onnx"):
        (snapshot / name).rename(blobs / f"{name}-hash")
        (snapshot / name).symlink_to(f"../../blobs/{name}-hash")
        np.testing.assert_array_equal(result(tenstow, model, inputs), 2 * noise(4))
    (tmp_path / "private").write_bytes(bytes(16))
    data.unlink()
    data.symlink_to(tmp_path / "private")
    assert "'data' lies outside the model's folder" in tenstow.refusal("inspect", model)
    data.unlink()
    os.mkfifo(data)
    assert "is not a file" in tenstow.refusal("inspect", model)


def test_an_impossible_reshape_names_its_node(tenstow, tmp_path):
    inputs = {"x": noise(2, 3)}
    refusal = tenstow.refusal("inspect", build(tmp_path, "y = Reshape(x, s)", inputs, {"s": ints(4)}, fixed=True))
    assert "Reshape node for 'y': cannot reshape [2, 3] to [4]" in refusal
    for model, given in [({"s": ints(4)}, inputs), ({}, {**inputs, "s": ints(4)})]:
        model = build(tmp_path, "y = Reshape(x, s)", given, model, fixed=not model)
        refusal = tenstow.refusal("run", model, "--inputs", tenstow.save(given))
        assert "'x' [2, 3]" in refusal and "Reshape node for 'y': cannot reshape [2, 3] to [4]" in refusal


def function(name, signature, body):
    return f'<domain: "custom", opset_import: ["" : 20, "custom" : 3]> {name} {signature} {{ {body} }} '


def test_local_functions(check):
    leak = function(
        "Leak", "<slope: float = 0.5> (v, top) => (r)", 'a = LeakyRelu<alpha: float = @slope>(v) r = Clip(a, "", top)'
    )
    arms = (
        "then_branch = t () => (a) { a = custom.Leak<slope: float = @by>(p) }, else_branch = e () => (b) { b = Neg(p) }"
    )
    twice = function("Twice", "<by> (v, c) => (r, p)", f"p = custom.Leak(v) r = If(c) <{arms}>")
    body = "a, p = custom.Twice<by=0.1>(x, c) y = custom.Leak<slope=3.0>(a, top)"
    check(body, {"x": noise(20), "c": np.array(True)}, {"top": np.float32(0.2)}, outputs="y, p", functions=leak + twice)


def test_a_weight_in_a_function_is_held_once(tenstow, tmp_path):
    inputs = {"x": noise(1, 64)}
    layer = function("Layer", "(v) => (r)", f"w = Constant<value=float[64, 64]{{{'1,' * 4095}1}}>() r = MatMul(v, w)")
    model = build(tmp_path, "a = custom.Layer(x) y = custom.Layer(a)", inputs, functions=layer)
    assert tenstow.report("plan", model, "--shape", "x=1x64")["devices"][0]["weight_bytes"] == 64 * 64 * 4


def nested_branches(depth):
    graph = helper.make_graph([helper.make_node("Neg", ["x"], ["v0"])], "g", [], [onnx.ValueInfoProto(name="v0")])
    other = helper.make_graph([], "g", [], [onnx.ValueInfoProto(name="x")])
    for level in range(1, depth + 1):
        outer = helper.make_graph([], "g", [], [onnx.ValueInfoProto(name=f"v{level}")])
        node = outer.node.add(op_type="If", input=[f"c{level % 2}"], output=[f"v{level}"])
        node.attribute.add(name="then_branch").g.CopyFrom(graph)
        node.attribute.add(name="else_branch").g.CopyFrom(other)
        graph = outer

    def edit(top):
        top.node.extend(graph.node)
        top.node[0].input[0] = f"v{depth}"

    return edit


def test_nesting_has_a_limit(tenstow, tmp_path):
    inputs = {"x": noise(2), "c0": np.array(True), "c1": np.array(True)}
    model = edited(build(tmp_path, "y = Identity(x)", inputs), nested_branches(30))
    np.testing.assert_array_equal(result(tenstow, model, inputs), -inputs["x"])
    model = edited(build(tmp_path, "y = Identity(x)", inputs), nested_branches(31))
    assert "nest more than 30 deep" in tenstow.refusal("inspect", model)


DOUBLING = "".join(function(f"F{n}", "(v) => (r)", f"a = custom.F{n + 1}(v) r = custom.F{n + 1}(a)") for n in range(25))
SLICES = "".join(f"v{n + 1} = Slice(v{n}, a, b) " for n in range(2000))


@pytest.mark.parametrize(
    ("body", "weights", "functions", "message"),
    [
        ("y = custom.F0(x)", {}, DOUBLING, "more than 2097152 nodes"),
        ("y = custom.F(x)", {}, function("F", "(v) => (r)", "r = custom.F(v)"), "function 'F' calls itself"),
        ("y = Unsqueeze(x, a)", {"a": np.arange(64)}, "", "rank 65, but the limit is 64"),
        ("y = ConstantOfShape(s)", {"s": ints(1 << 40, 1 << 40)}, "", "overflows"),
        (f"v0 = Identity(x) {SLICES} y = Identity(v2000)", {"a": ints(1), "b": ints(-1)}, "", "400 operations deep"),
    ],
    ids=range(5),
)
def test_limits_are_refused_by_name(tenstow, tmp_path, body, weights, functions, message):
    assert message in tenstow.refusal("inspect", build(tmp_path, body, {"x": noise(2)}, weights, functions=functions))


def test_a_tensor_that_no_device_can_hold_is_refused(tenstow, tmp_path):
    inputs = {"x": noise(1)}
    model = build(tmp_path, "y = Expand(x, s)", inputs, {"s": ints(1 << 25, 1 << 25)})
    assert "its largest allocation is" in tenstow.refusal("run", model, "--inputs", tenstow.save(inputs))


@pytest.mark.parametrize(
    "weight",
    [
        "w = Concat<axis=1>(a, b)",
        "p, q = Split<axis=0, num_outputs=2>(a) s = Concat<axis=0>(q, p) t = Mul(s, gain) w = Concat<axis=1>(b, t)",
        "r = Slice(b, start, end, axes, steps) p = Pad(r, pads) w = Tanh(p)",
    ],
)
def test_weights_that_are_made_from_others_cost_a_run_nothing(check, weight):
    weights = {"a": noise(400, 301), "b": noise(400, 503), "gain": noise(301), "pads": ints(0, 3, 0, 1)}
    weights |= {"start": ints(-2), "end": ints(4), "axes": ints(1), "steps": ints(-2)}
    assert check(f"{weight} y = MatMul(x, w)", {"x": noise(3, 400)}, weights)["devices"][0]["launches"] == 1


@pytest.mark.parametrize(
    ("operator", "rank", "count"), [("Unsqueeze", 5, 64), ("Squeeze", 60, 30), ("ReduceSum", 11, 1)]
)
def test_very_many_axes_that_are_data_are_refused_at_once(tenstow, tmp_path, operator, rank, count):
    inputs = {"x": noise(*[1] * rank), "axes": ints(*range(count))}
    refusal = tenstow.refusal("inspect", build(tmp_path, f"y = {operator}(x, axes)", inputs, fixed=True))
    assert f"{operator} node" in refusal and "known only at run time, which allows a rank of 10" in refusal


@pytest.mark.parametrize(
    ("start", "kind"),
    [
        (b"\x14\0\0\0ORTM", "an ORT-format file"),
        (b"\x1f\x8b\x08", "a gzip archive"),
        (b"model.onnx".ljust(257, b"\0") + b"ustar", "a tar archive"),
        (b"\x89HDF\r\n", "a Keras model"),
        (b'{"architectures": []}', "JSON"),
        (b'<?xml version="1.0"?><net name="m">', "an OpenVINO model"),
        (b"<ir_version: 9> g () => () {}", "ONNX as text"),
        (b"\n\x10\n\x01x\x12\x0bPlaceholder", "a TensorFlow graph"),
    ],
)
def test_another_format_is_named(tenstow, tmp_path, start, kind):
    (tmp_path / "model").write_bytes(start + bytes(32))
    assert kind in tenstow.refusal("inspect", tmp_path / "model")


@pytest.mark.parametrize(
    "name", ["INT4", "UINT2", "STRING", "COMPLEX128", "FLOAT8E5M2FNUZ", "FLOAT4E2M1", "FLOAT6E3M2"]
)
def test_a_refused_element_type_is_named(tenstow, tmp_path, name):
    model = build(tmp_path, f"y = Cast<to={getattr(TensorProto, name)}>(x)", {"x": noise(2)})
    assert f" {name.lower()} " in tenstow.refusal("inspect", model)
