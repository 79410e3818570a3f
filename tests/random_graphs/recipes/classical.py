"""Classical machine learning."""

from classical import trees

from random_graphs.graph import recipe
from random_graphs.values import F32, I64


@recipe(1)
def tree_ensemble(g):
    features, width = g.one(1, 3, 20), g.one(1, 1, 2, 5)
    x = g.varied([g.size(1, 2, 15, 16, 70), features], F32, 0.05)
    shape = {"count": g.one(1, 7, 40), "depth": g.one(1, 3)}
    if width > 1 and g.maybe():
        forest = trees(g.numbers, "class", features, lambda: range(width), g.numbers.normal, **shape)
        settings = {"classlabels_int64s": range(3, 3 + width), "post_transform": g.one("NONE", "SOFTMAX", "LOGISTIC")}
        return g.op("ml:TreeEnsembleClassifier", x, outputs=2, **forest, **settings)
    forest = trees(g.numbers, "target", features, lambda: [g.numbers.integers(width)], g.numbers.normal, **shape)
    aggregate = g.one("SUM", "AVERAGE", "MIN", "MAX")
    return g.op("ml:TreeEnsembleRegressor", x, n_targets=width, aggregate_function=aggregate, **forest)


def preprocessed(g, x, features, numbers):
    match g.random.randrange(7):
        case 0:
            return g.op("ml:Scaler", x, offset=numbers(features), scale=numbers(features))
        case 1:
            return g.op("ml:Normalizer", x, norm=g.one("L1", "L2"))
        case 2:
            return g.op("ml:Binarizer", x, threshold=0.25)
        case 3:
            return g.op("ml:Imputer", x, imputed_value_floats=numbers(features), replaced_value_float=float("nan"))
        case 4:
            return g.op("ml:ArrayFeatureExtractor", x, g.ints(g.random.sample(range(features), features)))
        case 5:
            return g.op("ml:FeatureVectorizer", x, inputdimensions=[features])
    return x


@recipe(1)
def classical_model(g):
    features, classes, kind = g.one(1, 4, 17), g.one(2, 3, 4), g.one("linear", "machine", "categories")
    rows, pairs = g.size(1, 2, 9), classes * (classes - 1) // 2

    def numbers(count):
        return (g.numbers.normal(size=count) * 0.5).tolist()

    if kind == "categories":
        keys = g.random.sample([-3, 0, 1, 2, 5, g.one(4, 1000)], classes)
        x = g.new([rows, features], I64, 0.05, low=-4, high=7)
        if g.maybe():
            return g.op("ml:OneHotEncoder", x, cats_int64s=keys)
        return g.op("ml:LabelEncoder", x, keys_int64s=keys, values_floats=numbers(classes))
    x = g.varied([rows, features], F32, 0.05)
    x = preprocessed(g, x, features, numbers)
    if kind == "linear":
        weights = {"coefficients": numbers(classes * features), "intercepts": numbers(classes)}
        if g.maybe():
            return g.op("ml:LinearClassifier", x, outputs=2, classlabels_ints=range(classes), **weights)
        return g.op("ml:LinearRegressor", x, targets=classes, post_transform=g.one("NONE", "SOFTMAX"), **weights)
    machine = {
        "kernel_type": g.one("LINEAR", "POLY", "RBF", "SIGMOID"),
        "kernel_params": [0.2, 0.5, 2.0],
    }
    if g.maybe(0.3):
        machine |= {"support_vectors": numbers(3 * features), "coefficients": numbers(3), "rho": numbers(1)}
        return g.op("ml:SVMRegressor", x, n_supports=3, **machine)
    machine |= {
        "vectors_per_class": [3] * classes,
        "support_vectors": numbers(3 * classes * features),
        "coefficients": numbers(3 * classes * (classes - 1)),
        "rho": numbers(pairs),
    }
    if g.maybe():
        machine |= {"prob_a": numbers(pairs), "prob_b": numbers(pairs)}
    return g.op("ml:SVMClassifier", x, outputs=2, classlabels_ints=range(classes), **machine)
