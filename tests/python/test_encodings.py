"""Strings, maps and sequences as the inputs and outputs of a model."""

import numpy as np
import pytest
import tenstow as runtime
from classical import agree, assert_same, model, node, session
from conftest import ROOT
from graphs import noise
from onnx import ValueInfoProto, helper

CLASSES = ["zebra", "", "émeu"]
ROWS = {"x": noise(9, 2)}


def strings(*values):
    return np.array(values, object)


def classifier(**labels):
    weights = {"coefficients": noise(3, 2).ravel().tolist(), "intercepts": [0.0, 0.1, 0.2]}
    return node("LinearClassifier", "x", "label scores", post_transform="SOFTMAX", **weights, **labels)


@pytest.mark.parametrize("labels", [CLASSES, [7, -1, 3]])
def test_labels_and_maps(labels, tmp_path):
    kinds = ("strings", "strings") if labels is CLASSES else ("ints", "int64s")
    own, keys = ({f"classlabels_{kind}": labels} for kind in kinds)
    nodes = [classifier(**own), node("ZipMap", "scores", "maps", **keys)]
    ours = agree(nodes, ROWS, outputs="label maps")
    runtime.compile(model(nodes, ROWS, "label maps"), tmp_path / "model.stow")
    saved = runtime.InferenceSession(tmp_path / "model.stow")
    assert saved.get_outputs() == ours.get_outputs() and saved.get_outputs()[1].shape == []
    assert_same(saved.run(["maps", "label", "maps"], ROWS)[:2], ours.run(None, ROWS)[::-1])
    binding = ours.io_binding()
    binding.bind_cpu_input("x", ROWS["x"]), binding.bind_output("label"), binding.bind_output("maps")
    ours.run_with_iobinding(binding)
    assert_same(binding.copy_outputs_to_cpu(), ours.run(None, ROWS))
    label, maps = ours.run_with_ort_values(None, ROWS)
    assert [label.data_type(), maps.data_type()] == [output.type for output in ours.get_outputs()]
    with pytest.raises(runtime.InvalidInput, match="not a tensor"):
        maps.numpy()
    with pytest.raises(runtime.Unsupported, match=r"'maps' is a seq\(map.*only on the host"):
        ours.run_on_device(["maps"], ROWS)


def test_strings_are_moved_compared_and_encoded():
    nodes = [
        classifier(classlabels_ints=[0, 1, 2]),
        node("ArrayFeatureExtractor", "classes label", "picked"),
        node(":Reshape", "picked column", "reshaped"),
        node(":Cast", "reshaped", "first", to=8),
        node("LabelEncoder", "label", "named", keys_int64s=[0, 2], values_strings=["zebra", "yak"]),
        node(":Reshape", "named column", "second"),
        node(":Constant", "", "other", value=strings("other")),
        node(":Equal", "first second", "same"),
        node(":Where", "same other second", "third"),
        node(":Concat", "first second third", "all", axis=1),
        node(":Split", "all", "left right", axis=1, num_outputs=2),
    ]
    agree(nodes, ROWS, outputs="left right same", classes=strings(*CLASSES), column=np.array([-1, 1]))


def test_a_sequence_of_scores():
    nodes = [classifier(classlabels_ints=[0, 1, 2]), node(":SequenceConstruct", "scores x scores", "all")]
    ours = agree(nodes, {"x": noise(3, 2)}, outputs="label all")
    assert [part.shape for part in ours.run(["all"], ROWS)[0]] == [(9, 3), (9, 2), (9, 3)]


COLUMNS = {"s": strings(["émeu", "b"], ["new", ""], ["zebra", "nan"], ["", "a"])}
ENCODERS = [
    node(":Gather", "s zero", "column", axis=1),
    node("OneHotEncoder", "column", "hot", cats_strings=CLASSES),
    node("LabelEncoder", "s", "codes", keys_strings=["a", "b", "nan", ""], values_floats=[1.0, 2.0, 3.0, 4.0]),
    node("LabelEncoder", "s", "names", keys_strings=["a", "zebra"], values_strings=["A", "Z"], default_string="?"),
    node("CategoryMapper", "s", "numbers", cats_strings=["b", "a"], cats_int64s=[5, 6], default_int64=-3),
    node("CategoryMapper", "numbers", "back", cats_strings=["five"], cats_int64s=[5], default_string="none"),
]
ENCODED = {"outputs": "hot codes names numbers back", "zero": np.array(0)}


def test_columns_of_strings():
    ours = agree(ENCODERS, COLUMNS, **ENCODED)
    assert ours.get_inputs()[0].type == "tensor(string)"
    with_missing = COLUMNS["s"].copy()
    with_missing[2, 1] = np.nan
    for same in (COLUMNS["s"].astype(str), COLUMNS["s"].tolist(), with_missing):
        assert_same(ours.run(None, {"s": same}), ours.run(None, COLUMNS))
    with pytest.raises(runtime.InvalidInput, match="input 's': expected strings, but got the int 1"):
        ours.run(None, {"s": np.ones((2, 2), np.int64)})


def test_the_command_reads_and_writes_strings(tenstow):
    path = tenstow.folder / "model.onnx"
    path.write_bytes(model(ENCODERS, COLUMNS, **ENCODED))
    want = runtime.InferenceSession(path).run(None, COLUMNS)
    for given in (COLUMNS["s"].astype(str), np.asfortranarray(COLUMNS["s"].astype(">U9"))):
        report, outputs = tenstow.run(path, {"s": given})
        assert [array.tolist() for array in outputs.values()] == [array.tolist() for array in want]
    assert (report["outputs"][2]["dtype"], report["outputs"][2]["first_values"][4]) == ("string", "Z")
    numbers = tenstow.save({"s": np.ones((1, 2), np.int64)})
    assert "input 's' must be strings, but it is int64" in tenstow.refusal("run", path, "--inputs", numbers)


def test_a_released_file_keeps_its_strings_and_keys(tenstow):
    fixture = ROOT / "tests/stow/v2/classical.stow"
    report = tenstow.report("inspect", fixture)
    assert [entry["dtype"] for entry in report["inputs"]] == ["float32", "string"]
    assert [entry.get("keys", entry.get("parts")) for entry in report["outputs"]] == [None, CLASSES, [3, 4, 5], [1, 3]]


def returning(string):
    return helper.make_graph(
        [node(":Constant", "", "arm", value=strings(string))], "arm", [], [ValueInfoProto(name="arm")]
    )


BRANCH = [
    node(":ReduceMax", "x", "largest"),
    node(":Cast", "largest", "flag", to=9),
    node(":If", "flag", "y", then_branch=returning("a"), else_branch=returning("b")),
]


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node(":Identity", "s", "y")], "an input's strings cannot be returned"),
        ([node(":Equal", "s s", "y")], "an input's strings can be compared only with the model's own"),
        ([node(":Cast", "s", "y", to=1)], "from a number to a string or back"),
        ([node(":Cast", "x", "y", to=8)], "from a number to a string or back"),
        ([node(":Add", "s s", "y")], "its input 0 cannot be strings"),
        ([node("OneHotEncoder", "s", "y", cats_int64s=[0])], "its input 0 cannot be strings"),
        ([node("OneHotEncoder", "x", "y", cats_strings=["a"])], "its input 0 must be strings"),
        ([node("ZipMap", "x", "m", classlabels_int64s=[0, 1]), node(":Neg", "m", "y")], "can only be an output"),
        (BRANCH, "cannot leave a branch"),
    ],
)
def test_what_strings_and_maps_cannot_do_is_refused_at_load(nodes, message):
    with pytest.raises(runtime.Error, match=message):
        session(runtime, model(nodes, COLUMNS | ROWS))
