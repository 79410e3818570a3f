"""The operators of `ai.onnx.ml`, other than trees."""

import itertools

import numpy as np
import pytest
import tenstow as runtime
from classical import TRANSFORMS, agree, model, node, session
from conftest import CPUS, OPENCL
from graphs import noise

TYPES = [np.float32, np.float64, np.int64, np.int32]


def numbers(*shape):
    return noise(*shape).ravel().tolist()


def features(dtype=np.float32):
    return {"x": (noise(23, 4) * 2).astype(dtype)}


@pytest.mark.parametrize("transform", TRANSFORMS[:4])
def test_linear_models(transform):
    for (rows, classes), dtype in zip([(1, 2), (2, 2), (3, 3), (5, 5)], TYPES, strict=True):
        weights = {"coefficients": numbers(rows, 4), "intercepts": numbers(rows), "post_transform": transform}
        agree(
            [node("LinearClassifier", "x", "y p", classlabels_ints=range(9, 9 - classes, -1), **weights)],
            features(dtype),
        )
        agree([node("LinearRegressor", "x", "y", targets=rows, **weights)], features())
    agree([node("LinearRegressor", "x", "y", coefficients=numbers(4))], {"x": noise(4)})


def test_probit():
    shares = {"x": np.linspace(0.01, 0.99, 40, dtype=np.float32).reshape(-1, 2)}
    identity = {"targets": 2, "coefficients": [1.0, 0.0, 0.0, 1.0]}
    agree([node("LinearRegressor", "x", "y", post_transform="PROBIT", **identity)], shares, 2e-4)


def machine(kernel, counts, has_probabilities, **settings):
    classes, total = len(counts), sum(counts)
    pairs = classes * (classes - 1) // 2
    return node(
        "SVMClassifier",
        "x",
        "y p",
        kernel_type=kernel,
        kernel_params=[0.1, 0.5, 3.0],
        vectors_per_class=counts,
        support_vectors=numbers(total, 4),
        coefficients=numbers(classes - 1, total),
        rho=numbers(pairs),
        classlabels_ints=range(3, 3 + classes),
        **({"prob_a": numbers(pairs, 1), "prob_b": numbers(1, pairs)} if has_probabilities else {}),
        **settings,
    )


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
def test_support_vector_machines(kernel):
    cases = itertools.product([[3, 2], [2, 1, 4], [1, 2, 0, 3, 2]], [False, True])
    for (counts, has_probabilities), transform in zip(cases, ["NONE", "NONE", "SOFTMAX"] * 2, strict=True):
        agree([machine(kernel, counts, has_probabilities, post_transform=transform)], features(), 1e-4)
    agree([machine(kernel, [2, 2], False, post_transform="LOGISTIC")], features(np.float64), 1e-4)
    vectors = {"n_supports": 5, "support_vectors": numbers(5, 4), "coefficients": numbers(5), "rho": [0.1]}
    for one_class in (0, 1):
        settings = {"kernel_type": kernel, "kernel_params": [0.1, 0.5, 2.0], "one_class": one_class}
        agree([node("SVMRegressor", "x", "y", **vectors, **settings)], features(), 1e-4)


@pytest.mark.parametrize("classes", [2, 3])
def test_machines_without_support_vectors(classes):
    settings = {"rho": [0.2], "kernel_params": [0.0, 0.0, 0.0]}
    for weights in (numbers(classes, 4), np.abs(numbers(classes, 4)).tolist()):
        labels = list("abc"[:classes])
        agree(
            [node("SVMClassifier", "x", "y p", coefficients=weights, classlabels_strings=labels, **settings)],
            features(),
        )
    agree([node("SVMRegressor", "x", "y", coefficients=numbers(4), n_supports=0, **settings)], features())


def test_distances_to_far_support_vectors_keep_their_precision():
    vectors, inputs = noise(5, 4) + 3000, {"x": noise(9, 4) + 3000}
    settings = {"n_supports": 5, "coefficients": [1.0] * 5, "rho": [0.0], "kernel_params": [0.5, 0.0, 0.0]}
    regressor = node("SVMRegressor", "x", "y", kernel_type="RBF", support_vectors=vectors.ravel().tolist(), **settings)
    want = np.exp(-0.5 * ((inputs["x"][:, None] - vectors) ** 2).sum(2)).sum(1, keepdims=True)
    np.testing.assert_allclose(session(runtime, model([regressor], inputs)).run(None, inputs)[0], want, 1e-5)


@pytest.mark.parametrize("dtype", TYPES)
def test_preprocessing(dtype):
    inputs = features(dtype)
    inputs["x"][3] = 0
    for count in (1, 4):
        agree([node("Scaler", "x", "y", offset=numbers(count), scale=numbers(count, 1))], inputs)
    for norm in ("MAX", "L1", "L2"):
        agree([node("Normalizer", "x", "y", norm=norm)], inputs)
    for indices in ([2], [[3, 0], [0, 1]]):
        agree([node("ArrayFeatureExtractor", "x i", "y")], inputs, i=np.array(indices))
    agree([node("ArrayFeatureExtractor", "x i", "y")], {"x": inputs["x"][0], "i": np.array([1, 1, 0])})
    agree([node("FeatureVectorizer", "x x x", "y", inputdimensions=[2, 4, 7])], inputs)


def test_thresholds_and_missing_values():
    inputs = {"x": np.float32([[np.nan, 1, 0.5], [2, np.nan, 1]])}
    agree([node("Binarizer", "x", "y", threshold=0.5)], {"x": np.nan_to_num(inputs["x"])})
    for missing, values in [(np.nan, [7.0, 8.0, 9.0]), (1.0, [5.0])]:
        agree([node("Imputer", "x", "y", replaced_value_float=missing, imputed_value_floats=values)], inputs)
    integers = {"x": np.array([[2**60, 2**60 + 1]])}
    agree([node("Imputer", "x", "y", replaced_value_int64=2**60, imputed_value_int64s=[3, 4])], integers)


KEYS = {
    "dense": [3, 5, 4, -1],
    "sparse": [2**63 - 1, -(2**63), 2**60, 2**60 + 1, 7, 0, 1000],
    "one": [4],
}


@pytest.mark.parametrize("keys", KEYS.values(), ids=KEYS)
def test_integer_categories(keys):
    inputs = {"x": np.array([[*keys, 6, -2, 2**60 + 2, -(2**63), 2**63 - 1]]).T}
    agree([node("OneHotEncoder", "x", "y", cats_int64s=keys)], inputs)
    for values in ({"values_floats": numbers(len(keys))}, {"values_int64s": keys[::-1], "default_int64": 12}):
        agree([node("LabelEncoder", "x", "y", keys_int64s=keys, **values)], inputs)


def test_float_categories():
    inputs = {"x": np.float32([[1.5, -0.0, np.nan, 2.9, np.inf, -7]]).T}
    keys, values = [np.inf, 0.0, np.nan, 1.5], [1, 2, 3, 4]
    agree([node("LabelEncoder", "x", "y", keys_floats=keys, values_int64s=values)], inputs, version=4)
    tensors = {"keys_tensor": np.array(keys), "values_tensor": np.array(values), "default_tensor": np.array([9])}
    agree([node("LabelEncoder", "x", "y", **tensors)], {"x": inputs["x"].astype(np.float64)}, version=4)
    agree([node("OneHotEncoder", "x", "y", cats_int64s=[2, 0, 1])], {"x": inputs["x"][[0, 1, 3, 5]]})


def test_an_unknown_category_can_be_an_error():
    encoder = agree([node("OneHotEncoder", "x", "y", cats_int64s=[2, 7], zeros=0)], {"x": np.array([[7], [2]])})
    with pytest.raises(runtime.InvalidInput, match="unknown category"):
        encoder.run(None, {"x": np.array([[7], [3]])})


def test_a_pipeline_is_planned_and_saved_on_every_device(tenstow):
    inputs, path = {"raw": noise(23, 4)}, tenstow.folder / "model.onnx"
    scaler = node("Scaler", "raw", "x", offset=numbers(4), scale=[0.5] * 4)
    path.write_bytes(model([scaler, machine("RBF", [2, 1, 4], True)], inputs))
    assert tenstow.check(path, inputs, targets=CPUS[:1] + OPENCL)["exact"]


@pytest.mark.parametrize(
    ("refused", "message"),
    [
        (node("Scaler", "x", "y", offset=[0.0] * 3, scale=[1.0] * 3), "its input has 4 features, but its offset has 3"),
        (node("LinearRegressor", "x", "y", coefficients=[1.0] * 5), "its input has 4 features, but it needs 5"),
        (node("LinearRegressor", "x", "y", coefficients=[1.0] * 5, targets=2), "5 coefficients do not make 2 equal"),
        (node("LinearClassifier", "x", "y p", coefficients=[1.0] * 4), "it has no classlabels"),
        (machine("CUBIC", [1, 1], False), "its kernel_type is 'CUBIC'"),
        (machine("RBF", [1, 1], False, post_transform="SQUARE"), "its post_transform is 'SQUARE'"),
        (node("LabelEncoder", "x", "y", keys_floats=[1.0], values_int64s=[1, 2]), "1 keys, but 2 values"),
    ],
)
def test_a_malformed_node_is_refused(refused, message):
    with pytest.raises(runtime.Error, match=message):
        session(runtime, model([refused], features())).run(None, features())
