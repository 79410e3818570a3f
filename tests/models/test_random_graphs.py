"""A few hundred random graphs. CONTRIBUTING.md says how to run more."""

import re
import subprocess
import sys

import pytest
from conftest import BINARY, ROOT

COUNT = 50
# The operators that only tests of their own cover. A new operator gets a recipe instead of a place here.
WITHOUT_A_RECIPE = """
AffineGrid Bernoulli BitCast BlackmanWindow CausalConvWithState Col2Im Constant CumProd DFT
DeformConv Det DynamicQuantizeMatMul EmbedLayerNormalization ExpandDims Expm1 EyeLike FusedConv FusedGemm FusedMatMul
GeGLU GroupedMatMul HammingWindow HannWindow LinearAttention Log1p LogCumSumExp MatMulIntegerToFloat MaxUnpool
MeanVarianceNormalization MelWeightMatrix Multinomial NegativeLogLikelihoodLoss NonMaxSuppression Optional
OptionalGetElement OptionalHasElement Pack QGemm QLinearAdd QLinearAveragePool QLinearConcat QLinearConv
QLinearGlobalAveragePool QLinearLeakyRelu QLinearMatMul QLinearMul QLinearSigmoid QLinearSoftmax QLinearWhere
RandomNormal RandomNormalLike RandomUniform RandomUniformLike STFT Scatter
SkipSimplifiedLayerNormalization SoftmaxCrossEntropyLoss
SwiGLU Swish TensorScatter TfIdfVectorizer TransposeMatMul TreeEnsemble Unpack Upsample
""".split()
# ONNX Runtime evaluates each node of a random graph. It does not load the opset of the first of these,
# and in the second it rounds the state to bytes at every step.
WITHOUT_AN_ORACLE = ["DequantizePacked", "DynamicQuantizeLSTM"]
# It has these only in opsets that are older than any graph's.
WITHOUT_AN_ORACLE += "Affine ConstantFill Crop DynamicSlice ImageScaler ParametricSoftplus Scale ScaledTanh".split()
# Random graphs hold only tensors of numbers.
WITHOUT_AN_ORACLE += ["CategoryMapper", "ZipMap"]
# It runs these only on GPUs.
WITHOUT_AN_ORACLE += "BiasAdd BiasSplitGelu GemmFastGelu GroupNorm NhwcConv SkipGroupNorm".split()


@pytest.mark.parametrize("seed", range(0, 5 * COUNT, COUNT))
def test_no_graph_gives_a_wrong_answer(seed):
    arguments = ["--seed", seed, "--count", COUNT, "--binary", BINARY, "--strict"]
    command = [sys.executable, "-m", "random_graphs", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT / "tests")
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"'graphs': (\d+)", done.stdout)[1]) >= 0.9 * COUNT


def test_every_operator_has_a_recipe_or_is_a_known_exception():
    operators = set(re.findall(r"^\| (\w+) \| \d", (ROOT / "docs/operators.md").read_text(), re.MULTILINE))
    sources = "".join(path.read_text() for path in (ROOT / "tests/random_graphs/recipes").glob("*.py"))
    assert operators - set(re.findall(r"\w+", sources)) == {*WITHOUT_A_RECIPE, *WITHOUT_AN_ORACLE}
