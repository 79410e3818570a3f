"""Quantised networks stay in 8 bits between layers. Scales that are powers of two make results exact, ties too."""

import re

import numpy as np
import pytest
from conftest import CPUS, OPENCL, open_oracle
from graphs import build, ints, noise

SIGNS = {"unsigned": np.uint8, "signed": np.int8}
signs = pytest.mark.parametrize("dtype", SIGNS.values(), ids=SIGNS)


class Network:
    """A model in QDQ form, from the bytes `x` to the bytes `y`. Methods take and return the names of floats."""

    def __init__(self, tenstow, dtype, *shape, factor=1.0):
        self.tenstow, self.dtype, self.factor = tenstow, dtype, factor
        self.body, self.weights, self.random = [], {}, np.random.default_rng(shape)
        self.inputs = {"x": self.bytes(dtype, shape)}
        self.x = self.op("DequantizeLinear", "x", *self.parameters(2**-4, 101))

    def bytes(self, dtype, shape):
        return self.random.integers(0, 256, shape).astype(dtype)

    def constant(self, value):
        self.weights[name := f"c{len(self.weights)}"] = value
        return name

    def parameters(self, scale, zero):
        """The zero point counts from the least byte."""
        zero = np.array(zero + np.iinfo(self.dtype).min, self.dtype)
        return self.constant(np.float32(scale * self.factor)), self.constant(zero)

    def op(self, operator, *inputs):
        self.body.append(f"t{len(self.body)} = {operator}({', '.join(inputs)})")
        return f"t{len(self.body) - 1}"

    def rounded(self, x, scale=2**-4, zero=101):
        parameters = self.parameters(scale, zero)
        return self.op("DequantizeLinear", self.op("QuantizeLinear", x, *parameters), *parameters)

    def filters(self, shape, axis, dtype=np.int8, has_zeros=False):
        scales = np.float32(self.factor / 2 ** self.random.integers(8, 11, shape[axis]))
        zeros = (self.random.integers(-9, 10, shape[axis]) * has_zeros + (dtype == np.uint8) * 128).astype(dtype)
        return self.op(f"DequantizeLinear<axis={axis}>", *map(self.constant, (self.bytes(dtype, shape), scales, zeros)))

    def conv(self, x, shape, attributes="group=1", **weights):
        bias = self.constant(np.float32(self.random.integers(-64, 64, shape[0]) / 32))
        return self.op(f"Conv<{attributes}>", x, self.filters(shape, 0, **weights), bias)

    def finish(self, y, scale=2**-4, zero=101, fixed=False):
        self.body.append(f"y = QuantizeLinear({', '.join((y, *self.parameters(scale, zero)))})")
        self.model = build(self.tenstow.folder, " ".join(self.body), self.inputs, self.weights, fixed=fixed)
        return self

    def launches(self):
        """The kinds of launches. No storage may hold floats."""
        listing = self.tenstow.report("inspect", self.model, "--bytecode")["bytecode"]
        assert "alloc_storage float" not in listing
        return re.findall(r"launch (\S+)", listing)

    def check(self, targets=CPUS):
        self.tenstow.check(self.model, self.inputs, targets=targets)
        return self

    def check_steps(self):
        """Allows a few results to be one step from those of ONNX Runtime, as they are when a sum lands beside a tie."""
        [want] = open_oracle(self.model).run(None, self.inputs)
        for flags, isa in CPUS + OPENCL:
            apart = abs(self.tenstow.run(self.model, self.inputs, *flags, isa=isa)[1]["y"].astype(int) - want)
            assert apart.max() <= 1 and apart.mean() < 2e-3 and len(np.unique(want)) > 30
        return self


CONVOLUTIONS = {
    "photo": ((2, 3, 19, 23), (20, 3, 7, 7), "strides=[2,2], pads=[3,3,3,3]"),
    "one channel": ((1, 1, 300), (9, 1, 11), "pads=[5,4]"),
    "pointwise": ((1, 24, 31, 29), (150, 24, 1, 1), "group=1"),
    "pointwise with a part of a quad": ((1, 7, 5, 9), (33, 7, 1, 1), "group=1"),
    "strided": ((2, 64, 9, 8), (70, 64, 1, 1), "strides=[2,2]"),
    "by taps": ((1, 128, 9, 11), (17, 128, 3, 3), "pads=[1,1,1,1], dilations=[1,2]"),
    "by lines": ((2, 16, 12, 13), (48, 16, 3, 3), "pads=[1,1,0,2]"),
    "groups": ((1, 72, 7, 6), (24, 36, 3, 2), "group=2, pads=[1,0,1,0]"),
    "groups that share their taps": ((1, 80, 7, 6), (80, 16, 3, 3), "group=5, pads=[1,1,1,1]"),
    "volume": ((1, 12, 4, 5, 6), (8, 12, 2, 3, 3), "pads=[1,1,1,0,1,1]"),
    "one pixel": ((1, 40, 3, 3), (70, 40, 3, 3), "group=1"),
}


@signs
@pytest.mark.parametrize(("image", "filters", "attributes"), CONVOLUTIONS.values(), ids=CONVOLUTIONS)
def test_a_convolution_requantises(tenstow, dtype, image, filters, attributes):
    net = Network(tenstow, dtype, *image)
    y = net.op("Clip", net.conv(net.x, filters, attributes), *map(net.constant, np.float32([-5.03, 6])))
    assert net.finish(y).check().launches().count("integer_conv+bias+clamp+quantize") == 1


@signs
@pytest.mark.parametrize("weights", SIGNS.values(), ids=SIGNS)
@pytest.mark.parametrize("name", ["photo", "by taps", "by lines", "pointwise"])
def test_weights_have_zero_points(tenstow, dtype, weights, name):
    image, filters, attributes = CONVOLUTIONS[name]
    net = Network(tenstow, dtype, *image)
    net.finish(net.conv(net.x, filters, attributes, dtype=weights, has_zeros=True)).check().launches()


@signs
@pytest.mark.parametrize(("rows", "k", "columns"), [(1, 130, 70), (2, 64, 16), (50, 77, 300)])
@pytest.mark.usefixtures("unoptimised_kernels")
def test_matmuls_requantise(tenstow, dtype, rows, k, columns):
    net = Network(tenstow, dtype, rows, k)
    hidden = net.rounded(net.op("Relu", net.op("MatMul", net.x, net.filters((k, columns), 1))), zero=0)
    net.finish(net.op("Gemm<transB=1>", hidden, net.filters((21, columns), 0))).check(CPUS + OPENCL)
    assert net.launches() == ["integer_matmul+relu+quantize", "integer_matmul+quantize"]


@signs
@pytest.mark.parametrize(
    ("channels", "size", "stride", "dilation"),
    [(37, 3, 1, 1), (16, 3, 2, 1), (24, 5, 2, 1), (3, 3, 1, 1), (20, 4, 3, 2)],
)
def test_depthwise_convolutions_requantise(tenstow, dtype, channels, size, stride, dilation):
    net = Network(tenstow, dtype, 2, channels, 13, 21)
    attributes = f"group={channels}, pads=[1,2,1,1], strides=[{stride},{stride}], dilations=[1,{dilation}]"
    y = net.op("Relu", net.conv(net.x, (channels, 1, size, size), attributes))
    assert "depthwise+bias+relu+quantize" in net.finish(y, 2**-6, 3).check(CPUS + OPENCL).launches()


@signs
@pytest.mark.parametrize("channels", [2, 37])
@pytest.mark.parametrize(
    "pool",
    [
        "MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>",
        "MaxPool<kernel_shape=[2,2], ceil_mode=1>",
        "AveragePool<kernel_shape=[2,2], pads=[1,1,1,1]>",
        "AveragePool<kernel_shape=[4,2], pads=[1,1,1,1], count_include_pad=1>",
    ],
)
def test_pools_requantise(tenstow, dtype, channels, pool):
    net = Network(tenstow, dtype, 1, channels, 11, 14)
    assert "pool+quantize" in net.finish(net.op(pool, net.x), 2**-3, 77).check(CPUS + OPENCL).launches()


@signs
def test_bytes_are_pooled_as_they_are(tenstow, dtype):
    inputs = {"x": (noise(1, 19, 9, 12) * 99).astype(int).astype(dtype)}
    model = build(tenstow.folder, "y = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)", inputs)
    tenstow.check(model, inputs, targets=CPUS + OPENCL)
    assert "alloc_storage float" not in tenstow.report("inspect", model, "--bytecode")["bytecode"]


@signs
@pytest.mark.parametrize("operator", ["Add", "Mul"])
@pytest.mark.parametrize("other", [(2, 19, 7, 23), (2, 19, 1, 1), (23,), ()])
def test_sums_and_products_of_bytes(tenstow, dtype, operator, other):
    net = Network(tenstow, dtype, 2, 19, 7, 23)
    net.inputs["z"] = net.bytes(dtype, other)
    z = net.op("DequantizeLinear", "z", *net.parameters(2**-6, 128))
    assert net.finish(net.op("Relu", net.op(operator, net.x, z)), 2**-3, 7).check().launches() == ["map"]


@signs
@pytest.mark.parametrize("function", ["Sigmoid", "HardSwish", "Tanh", "LeakyRelu<alpha=0.13>"])
def test_a_function_of_bytes(tenstow, dtype, function):
    net = Network(tenstow, dtype, 3, 7, 11, 13, factor=0.61)
    assert net.finish(net.op(function, net.x), 2**-5).check_steps().launches() == ["map"]


@signs
@pytest.mark.usefixtures("unoptimised_kernels")
def test_parts_are_joined_and_moved_as_bytes(tenstow, dtype):
    net = Network(tenstow, dtype, 1, 16, 6, 7)
    same, other = net.rounded(net.conv(net.x, (24, 16, 1, 1))), net.rounded(net.conv(net.x, (8, 16, 1, 1)), 2**-3, 90)
    joined = net.rounded(net.op("Concat<axis=1>", same, other, net.x))
    padded = net.rounded(net.op("Pad", joined, net.constant(ints(0, 0, 1, 2, 0, 0, 1, 0))))
    part = net.rounded(net.op("Slice", padded, *map(net.constant, (ints(5), ints(40), ints(1)))))
    net.finish(net.op("Flatten", net.rounded(net.op("Transpose<perm=[0,3,1,2]>", part)))).check(
        CPUS + OPENCL
    ).launches()


@signs
@pytest.mark.parametrize("channels", [16, 70])
@pytest.mark.usefixtures("unoptimised_kernels")
def test_a_residual_is_added_as_bytes(tenstow, dtype, channels):
    net = Network(tenstow, dtype, 2, channels, 5, 7)
    hidden = net.rounded(net.conv(net.x, (channels, channels, 1, 1)), 2**-3, 120)
    y = net.op("Relu", net.op("Add", net.conv(hidden, (channels, channels, 1, 1)), hidden))
    assert "integer_conv+bias+residual+relu+quantize" in net.finish(y, 2**-2, 3).check(CPUS + OPENCL).launches()


@signs
@pytest.mark.parametrize("mean", ["GlobalAveragePool({})", "ReduceMean<keepdims=0>({}, axes)"])
@pytest.mark.parametrize("is_planar", [False, True])
def test_images_of_a_fixed_size_are_averaged_as_bytes(tenstow, dtype, mean, is_planar):
    net = Network(tenstow, dtype, 2, 16, 8, 16)
    net.body.append("mean = " + mean.format(net.x if is_planar else net.rounded(net.conv(net.x, (69, 16, 1, 1)))))
    net.weights["axes"] = ints(2, 3)
    assert "pool+quantize" in net.finish("mean", 2**-6, fixed=True).check(CPUS + OPENCL).launches()


@signs
def test_an_inverted_residual_block(tenstow, dtype):
    net = Network(tenstow, dtype, 1, 16, 12, 12)
    wide = net.rounded(net.op("Relu", net.conv(net.x, (48, 16, 1, 1))), zero=0)
    mixed = net.rounded(net.conv(wide, (48, 1, 3, 3), "group=48, pads=[1,1,1,1]"), 2**-6)
    gated = net.rounded(net.op("Mul", mixed, net.rounded(net.op("HardSigmoid<alpha=0.25>", mixed), 2**-8, 0)), 2**-6)
    net.finish(net.op("Add", net.rounded(net.conv(gated, (16, 48, 1, 1))), net.x)).check(CPUS + OPENCL).launches()


@signs
@pytest.mark.parametrize(("filters", "attributes"), [((40, 32, 3, 3), "group=1"), ((32, 1, 3, 3), "group=32")])
def test_scales_need_not_be_powers_of_two(tenstow, dtype, filters, attributes):
    net = Network(tenstow, dtype, 1, 32, 14, 15, factor=0.737)
    net.finish(net.conv(net.x, filters, attributes)).check_steps()


@signs
@pytest.mark.parametrize("shape", [(2, 5, 9, 11), (2, 3, 9000), (4, 5, 3)])
def test_each_channel_has_a_scale_of_its_own(check, dtype, shape):
    inputs, zeros = {"x": noise(*shape) * 20}, np.arange(shape[1]).astype(dtype) * 9
    inputs["x"].flat[:3] = np.inf, -np.inf, 1e30
    body = "y = QuantizeLinear<axis=1>(x, s, z) w = DequantizeLinear<axis=1>(y, s, z)"
    check(body, inputs, {"s": abs(noise(shape[1])) / 9 + 0.1, "z": zeros}, tolerance=0, outputs="y, w")


def test_a_result_that_is_needed_as_floats_is_kept(tenstow):
    net = Network(tenstow, np.uint8, 1, 16, 5, 5)
    floats = net.conv(net.x, (16, 16, 1, 1))
    net.finish(net.op("Add", net.rounded(floats, 1.0), floats)).check()
