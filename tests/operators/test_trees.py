"""Ensembles of decision trees."""

import itertools
import zlib

import numpy as np
import onnxruntime
import pytest
import tenstow as runtime
from classical import MODES, POINTS, TRANSFORMS, agree, assert_same, model, node, session, trees
from conftest import CPUS, OPENCL

EDGES = [*POINTS, np.inf, -np.inf, np.nan]


def samples(random, dtype=np.float32, rows=43):
    return {"x": random.choice(EDGES if np.dtype(dtype).kind == "f" else POINTS, (rows, 4)).astype(dtype)}


def regressor(random, width=1, **shape):
    def columns():
        return random.permutation(width)[: random.integers(1, 4)]

    return {"n_targets": width, **trees(random, "target", 4, columns, random.normal, **shape)}


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize("width", [1, 5])
def test_regressors(aggregate, width):
    for seed, (transform, dtype) in enumerate(itertools.product(TRANSFORMS[:4], [np.float32, np.float64])):
        random = np.random.default_rng(seed)
        attributes = regressor(random, width, count=[1, 3, 41][seed % 3], points=EDGES)
        if seed % 3 == 2:
            attributes["base_values"] = random.normal(size=width).tolist()
        settings = {"aggregate_function": aggregate, "post_transform": transform}
        agree([node("TreeEnsembleRegressor", "x", "y", **attributes, **settings)], samples(random, dtype))


@pytest.mark.parametrize("width", [1, 2])
def test_a_leaf_that_votes_twice_for_one_target(width):
    random = np.random.default_rng(0)
    attributes = trees(random, "target", 4, lambda: [0, 0, width - 1], random.normal)
    agree([node("TreeEnsembleRegressor", "x", "y", n_targets=width, **attributes)], samples(random))


def test_doubles_are_compared_as_doubles():
    random = np.random.default_rng(0)
    points = [1 - 1e-12, 1.0, 1 + 1e-12]
    attributes = regressor(random, 2, points=points) | {"base_values": [0.25, 1e-9]}
    for name in ("nodes_values", "target_weights", "base_values"):
        attributes[f"{name}_as_tensor"] = np.array(attributes.pop(name))
    agree([node("TreeEnsembleRegressor", "x", "y", **attributes)], {"x": random.choice(points, (30, 4))}, 0)


@pytest.mark.parametrize("voted", ["first", "second", "all", "any"])
@pytest.mark.parametrize("classes", [2, 4])
def test_classifiers(classes, voted):
    bases = [0, 1, 2] if classes == 2 else [0, classes]
    for seed, (transform, base, low) in enumerate(itertools.product(TRANSFORMS[:4], bases, [0, -0.3])):
        random = np.random.default_rng(seed)

        def columns(random=random):
            return {"first": [0], "second": [1], "all": range(classes), "any": [random.integers(classes)]}[voted]

        # ONNX Runtime then leaves the second score unwritten in some rows.
        if (classes, voted, base) == (2, "any", 1):
            continue
        attributes = trees(random, "class", 4, columns, lambda r=random, low=low: r.uniform(low, 0.3), count=3)
        if base:
            attributes["base_values"] = random.uniform(-0.2, 0.2, base).tolist()
        labels = (
            {"classlabels_strings": list("zyxw"[:classes])}
            if seed % 3
            else {"classlabels_int64s": range(5, 5 + classes)}
        )
        classifier = node("TreeEnsembleClassifier", "x", "y p", post_transform=transform, **attributes, **labels)
        dtype = [np.float32, np.float64, np.int64, np.int32, np.float32][seed % 5]
        agree([classifier], samples(random, dtype))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("aggregate", range(4))
def test_ensembles_with_sets(aggregate, dtype):
    random, count = np.random.default_rng(aggregate), 21
    # Three full trees of seven branches.
    first = [
        7 * (at // 7) + 2 * (at % 7) + 1 if at % 7 < 3 else 8 * (at // 7) + 2 * (at % 7 - 3) for at in range(count)
    ]
    modes = random.choice([*range(6), 6, 6, 6], count).astype(np.uint8)
    sets = [[*random.permutation([-2, -1, 0, 1, 2, 3])[: random.integers(1, 6)], np.nan] for _ in modes[modes == 6]]
    ensemble = node(
        "TreeEnsemble",
        "x",
        "y",
        n_targets=3,
        aggregate_function=aggregate,
        tree_roots=[0, 7, 14],
        nodes_modes=modes,
        nodes_featureids=random.integers(4, size=count).tolist(),
        nodes_splits=random.choice(POINTS, count).astype(dtype),
        nodes_missing_value_tracks_true=random.integers(2, size=count).tolist(),
        nodes_truenodeids=first,
        nodes_falsenodeids=[at + 1 for at in first],
        **dict.fromkeys(["nodes_trueleafs", "nodes_falseleafs"], [int(at % 7 >= 3) for at in range(count)]),
        membership_values=np.concatenate(sets).astype(dtype),
        leaf_targetids=random.integers(3, size=24).tolist(),
        leaf_weights=random.normal(size=24).astype(dtype),
    )
    agree([ensemble], {"x": random.integers(-3, 5, (200, 4)).astype(dtype)}, version=5)


@pytest.mark.parametrize("passes_nan", [0, 1])
def test_a_set_holds_exactly_its_members(passes_nan):
    members, inputs = [3, -1, 0.5, 0, np.inf], {"x": np.float32([[*EDGES, 3.5]]).T}
    stump = node(
        "TreeEnsemble",
        "x",
        "y",
        n_targets=1,
        nodes_modes=np.uint8([6]),
        nodes_splits=np.float32([0]),
        nodes_missing_value_tracks_true=[passes_nan],
        membership_values=np.float32([*members, np.nan]),
        leaf_targetids=[0, 0],
        leaf_weights=np.float32([0, 1]),
        **dict.fromkeys(["tree_roots", "nodes_featureids", "nodes_falsenodeids"], [0]),
        **dict.fromkeys(["nodes_truenodeids", "nodes_trueleafs", "nodes_falseleafs"], [1]),
    )
    want = np.where(np.isnan(inputs["x"]), passes_nan, np.isin(inputs["x"], members)).astype(np.float32)
    assert_same(session(runtime, model([stump], inputs, version=5)).run(None, inputs), [want])


@pytest.mark.parametrize("width", [1, 3])
def test_scores_depend_on_neither_threads_nor_rows(width):
    random = np.random.default_rng(width)
    inputs = samples(random, rows=700)
    source = model([node("TreeEnsembleRegressor", "x", "y", **regressor(random, width, count=603, depth=3))], inputs)
    [want] = session(onnxruntime, source).run(None, inputs)
    for threads in (1, 3):
        ours = session(runtime, source, threads)
        for rows in (1, 15, 16, 17, 700):
            assert_same(ours.run(None, {"x": inputs["x"][:rows]}), [want[:rows]])


def test_a_forest_is_planned_and_saved_on_every_device(tenstow):
    random, path = np.random.default_rng(0), tenstow.folder / "model.onnx"
    attributes = trees(random, "class", 4, lambda: range(3), random.random, modes=MODES[:1])
    inputs, turned = {"t": samples(random)["x"].T}, node(":Transpose", "t", "x")
    forest = node("TreeEnsembleClassifier", "x", "y p", classlabels_int64s=[4, 9, 2], **attributes)
    path.write_bytes(model([turned, forest], inputs))
    assert tenstow.check(path, inputs, targets=CPUS[:1] + OPENCL)["exact"]


def test_a_limit_streams_a_large_ensemble_in_parts(tmp_path):
    random, count, path = np.random.default_rng(0), 2200, tmp_path / "model.stow"
    # Each tree is one leaf with a weight for every target.
    weights = random.normal(size=(count, 500)).astype(np.float32)
    leaves = node(
        "TreeEnsembleRegressor",
        "x",
        "y",
        n_targets=500,
        nodes_treeids=range(count),
        nodes_modes=["LEAF"] * count,
        nodes_values=[0.0] * count,
        **{f"nodes_{name}ids": [0] * count for name in ("node", "feature", "truenode", "falsenode")},
    )
    lists = {
        "treeids": np.arange(count).repeat(500),
        "nodeids": np.zeros(weights.size, int),
        "ids": np.tile(range(500), count),
    }
    for name, values in lists.items():
        leaves.attribute.add(name=f"target_{name}", ints=values.tolist())
    leaves.attribute.add(name="target_weights", floats=weights.ravel().tolist())
    inputs = samples(random, rows=2)
    runtime.compile(model([leaves], inputs), path)
    limited = runtime.InferenceSession(path, memory_limit="5MiB")
    assert limited.plan(inputs).devices[0].weight_bytes > 8 << 20
    assert_same(limited.run(None, inputs), [weights.cumsum(0)[[-1, -1]]])


def chain(length, **changes):
    """A tree in which both sides of each branch lead to the next node."""
    following = [*range(1, length), 0]
    attributes = {
        "nodes_treeids": [0] * length,
        "nodes_nodeids": range(length),
        "nodes_featureids": [0] * length,
        "nodes_modes": ["BRANCH_LEQ"] * (length - 1) + ["LEAF"],
        "nodes_values": [0.0] * length,
        "nodes_truenodeids": following,
        "nodes_falsenodeids": following,
        "target_treeids": [0],
        "target_nodeids": [length - 1],
        "target_ids": [0],
        "target_weights": [2.5],
    }
    return node("TreeEnsembleRegressor", "x", "y", **{"n_targets": 1, **attributes, **changes})


def test_node_ids_need_not_count_from_zero():
    inputs, following = {"x": np.zeros((1, 1), np.float32)}, [-4, 7, 0]
    tree = chain(
        3, nodes_nodeids=[90, -4, 7], nodes_truenodeids=following, nodes_falsenodeids=following, target_nodeids=[7]
    )
    assert session(runtime, model([tree], inputs)).run(None, inputs)[0] == 2.5


def test_a_deep_tree_with_shared_branches_is_not_unfolded():
    inputs = {"x": np.zeros((2, 1), np.float32)}
    assert session(runtime, model([chain(50_000)], inputs)).run(None, inputs)[0].tolist() == [[2.5], [2.5]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nodes_truenodeids": [1, 0, 0]}, "its tree 0 has a cycle"),
        ({"nodes_falsenodeids": [0, 2, 0]}, "its tree 0 has a cycle"),
        ({"nodes_truenodeids": [1, 7, 0]}, "its tree 0 has no node 7"),
        ({"nodes_nodeids": [0, 1, 1]}, "has two nodes 1"),
        ({"nodes_featureids": [0, -1, 0]}, "no feature -1"),
        ({"nodes_featureids": [0, 4, 0]}, "its input has 1 features, but its trees need 5"),
        ({"nodes_values": [0.0]}, "nodes_values must have 3 elements, not 1"),
        ({"nodes_modes": ["LEAF", "TWIG", "LEAF"]}, "the mode 'TWIG'"),
        ({"target_ids": [1]}, "no target 1"),
        ({"target_treeids": [3]}, "its tree 3 has no node 2"),
        ({"n_targets": 2**40}, "cannot have 1099511627776 targets"),
        ({"base_values": [1.0, 2.0]}, "2 base_values for 1 scores"),
    ],
)
def test_a_malformed_tree_is_refused(changes, message):
    inputs = {"x": np.zeros((2, 1), np.float32)}
    with pytest.raises(runtime.Error, match=message):
        session(runtime, model([chain(3, **changes)], inputs)).run(None, inputs)


def test_damaged_tables_give_an_error_or_some_scores(tmp_path):
    """The checksums are made anew, so the kernel meets cycles and indices out of range."""
    random, path, errors = np.random.default_rng(0), tmp_path / "model.stow", 0
    inputs = samples(random)
    runtime.compile(model([node("TreeEnsembleRegressor", "x", "y", **regressor(random, 3, count=2))], inputs), path)
    whole, weights = path.read_bytes(), []
    # Each weight starts at a multiple of 64, and has one checksum at the end of the file.
    start, checksums = 4096, np.frombuffer(whole, "<u4")[-int.from_bytes(whole[32:40], "little") :]
    for checksum in checksums:
        end = next(end for end in range(start + 4, len(whole), 4) if zlib.crc32(whole[start:end]) == checksum)
        weights.append(slice(start, end))
        start = end + -end % 64
    for trial in range(150):
        damaged = bytearray(whole)
        for weight in weights:
            words = np.frombuffer(memoryview(damaged)[weight], np.uint32)
            places = np.flatnonzero(random.random(words.size) < 0.03)
            words[places] = random.choice([0, 1, 2, 3, 9, 20, 2**31, 2**32 - 1], places.size)
        damaged[-checksums.nbytes :] = np.uint32([zlib.crc32(damaged[weight]) for weight in weights]).tobytes()
        try:
            session(runtime, damaged).run(None, {"x": inputs["x"][: [3, 43][trial % 2]]})
        except runtime.Error as error:
            assert "the tables of its trees are damaged" in str(error)
            errors += 1
    assert 0 < errors < 150
