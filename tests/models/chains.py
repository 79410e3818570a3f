"""Random networks of the kind that runs in tiles: long or wide inputs through convolutions and their neighbours."""

import random

import numpy as np


class Chain:
    """A network as the arguments of `graphs.build`. Each value is a name and a shape, with its channels second."""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.lines, self.weights, self.count = [], {}, 0
        self.axes = self.one(1, 1, 2, 2, 2, 3)
        sizes = [[self.random.randint(200, 900)], [self.random.randint(40, 90), self.one(1, 7, 24)], [37, 4, 5]]
        shape = (self.one(1, 1, 1, 2, 5), self.one(1, 3, 8), *sizes[self.axes - 1])
        self.inputs = {"x": self.numbers.standard_normal(shape).astype(np.float32)}
        value, results = self.conv(("x", shape), self.one(16, 24, 40), may_shrink=False), []
        layers = [self.conv, self.conv, self.activate, self.residual, self.pool, self.upsample, self.transposed]
        layers += [self.pad, self.skip, self.rows, self.excite, self.positions, self.quantized, self.crop, self.shuffle]
        for _ in range(self.random.randint(1, 7)):
            value = self.one(*layers)(value)
            if self.random.random() < 0.1:
                results.append(self.conv(value, 2))
        results.append(self.one(self.narrow, self.narrow, self.narrow, self.reduce, self.activate)(value))
        self.body, self.outputs = "\n".join(self.lines), ", ".join(name for name, _ in results)

    def one(self, *options):
        return self.random.choice(options)

    def weight(self, array):
        self.weights[f"w{len(self.weights)}"] = np.asarray(array)
        return f"w{len(self.weights) - 1}"

    def noise(self, *shape, scale=1.0):
        return self.weight((self.numbers.standard_normal(shape) * scale).astype(np.float32))

    def node(self, operator, shape, *inputs, **attributes):
        self.count += 1
        settings = ", ".join(f"{key} = {value!r}".replace("'", '"') for key, value in attributes.items())
        names = ", ".join(each if isinstance(each, str) else each[0] for each in inputs)
        self.lines.append(f"v{self.count} = {operator}{f'<{settings}>' if settings else ''}({names})")
        return f"v{self.count}", tuple(shape)

    def window(self, sizes, may_shrink, dilates=True):
        """The attributes of a window, and the sizes that it makes."""
        settings, results = {"kernel_shape": [], "strides": [], "dilations": [], "pads": [0] * 2 * self.axes}, []
        for axis, size in enumerate(sizes):
            taps, dilation = self.one(1, 2, 3, 3, 5), self.one(1, 1, 1, 2, 3) if dilates else 1
            reach = (taps - 1) * dilation
            is_free = may_shrink and size > 24
            stride, before = self.one(1, 1, 2, 3) if is_free else 1, self.random.randint(0, reach)
            after = self.random.randint(0, reach) if is_free else reach - before
            for key, number in (("kernel_shape", taps), ("strides", stride), ("dilations", dilation)):
                settings[key].append(number)
            settings["pads"][axis], settings["pads"][axis + self.axes] = before, after
            results.append((size + before + after - reach - 1) // stride + 1)
        return settings, results

    def conv(self, x, features=None, may_shrink=True):
        batch, channels, *sizes = x[1]
        settings, sizes = self.window(sizes, may_shrink)
        groups = 1 if features else self.one(1, 1, channels)
        features = features or (channels if groups > 1 else self.one(8, 16, 32, 48))
        shape = (features, channels // groups, *settings["kernel_shape"])
        operands = self.noise(*shape, scale=np.prod(shape[1:]) ** -0.5), self.noise(features)
        return self.node("Conv", (batch, features, *sizes), x, *operands, group=groups, **settings)

    def narrow(self, x):
        return self.conv(x, self.one(1, 3))

    def activate(self, x):
        return self.node(self.one("Relu", "LeakyRelu", "Tanh", "Softsign", "Elu"), x[1], x)

    def residual(self, x):
        inner = self.activate(self.conv(x, self.one(8, 48), may_shrink=False))
        return self.node("Add", x[1], x, self.conv(inner, x[1][1], may_shrink=False))

    def pool(self, x):
        settings, sizes = self.window(x[1][2:], True, dilates=False)
        operator = self.one("MaxPool", "AveragePool")
        if operator == "AveragePool":
            settings["count_include_pad"] = self.one(0, 1)
        return self.node(operator, (*x[1][:2], *sizes), x, **settings)

    def upsample(self, x):
        if x[1][2] > 1500:
            return x
        scales = [1, 1, self.one(2, 3), *[1] * (self.axes - 1)]
        mode = self.one("nearest", "linear") if self.axes == 2 else "nearest"
        shape = np.multiply(x[1], scales).tolist()
        return self.node("Resize", shape, x, '""', self.weight(np.float32(scales)), mode=mode)

    def transposed(self, x):
        (batch, channels, size, *others), stride = x[1], self.one(2, 3, 5)
        if size > 1500:
            return x
        taps, crop, ones = stride * self.one(1, 2), self.one(0, 1), [1] * len(others)
        weights, pads = self.noise(channels, 8, taps, *ones, scale=channels**-0.5), [crop, *[0] * len(others)] * 2
        shape = (batch, 8, (size - 1) * stride + taps - 2 * crop, *others)
        return self.node("ConvTranspose", shape, x, weights, strides=[stride, *ones], pads=pads)

    def pad(self, x):
        pads = np.zeros((2, len(x[1])), np.int64)
        pads[:, 2] = np.minimum([self.one(0, 1, 6), self.one(0, 1, 2)], x[1][2] - 1)
        shape, mode = np.add(x[1], pads.sum(0)).tolist(), self.one("constant", "reflect", "edge")
        return self.node("Pad", shape, x, self.weight(pads.ravel()), mode=mode)

    def crop(self, x):
        if x[1][2] < 12:
            return x
        start, step = self.one(0, 3), self.one(1, 1, 2)
        bounds = [self.weight(np.int64([number])) for number in (start, -2, 2, step)]
        return self.node("Slice", (*x[1][:2], len(range(x[1][2])[start:-2:step]), *x[1][3:]), x, *bounds)

    def skip(self, x):
        deep = self.conv(self.activate(self.conv(x, 24, may_shrink=False)), 8, may_shrink=False)
        return self.node("Concat", (x[1][0], x[1][1] + 8, *x[1][2:]), x, deep, axis=1)

    def shuffle(self, x):
        batch, channels, *sizes = x[1]
        if self.axes != 2 or channels % 4 or sizes[0] > 200:
            return x
        shape = (batch, channels // 4, 2 * sizes[0], 2 * sizes[1])
        return self.node("DepthToSpace", shape, x, blocksize=2, mode=self.one("DCR", "CRD"))

    def rows(self, x):
        """A block of a transformer, on the channels of each pixel."""
        batch, channels, *sizes = x[1]
        last = self.node("Transpose", (), x, perm=[0, *range(2, 2 + self.axes), 1])
        normed = self.node("LayerNormalization", (), last, self.noise(channels))
        wide = self.node("MatMul", (), normed, self.noise(channels, 64, scale=channels**-0.5))
        back = self.node(
            "MatMul", (), self.node(self.one("Softmax", "Gelu"), (), wide), self.noise(64, channels, scale=0.2)
        )
        return self.node(
            "Transpose", x[1], self.node("Add", (), last, back), perm=[0, self.axes + 1, *range(1, self.axes + 1)]
        )

    def excite(self, x):
        gate = self.node("Sigmoid", (), self.node("GlobalAveragePool", (), x))
        return self.node("Mul", x[1], x, gate)

    def positions(self, x):
        return self.node("Add", x[1], x, self.noise(*x[1][2:]))

    def quantized(self, x):
        """Through bytes and back. The step is so small that a value which rounds the other way hardly shows."""
        scale, zero = self.weight(np.float32(2**-14)), self.weight(np.uint8(128))
        codes = self.node("QuantizeLinear", (), x, scale, zero)
        return self.node("Add", x[1], x, self.node("DequantizeLinear", (), codes, scale, zero))

    def reduce(self, x):
        axes = self.one(list(range(2, 2 + self.axes)), [2], [0, 2], [1])
        operator = self.one("ReduceMean", "ReduceMax", "ReduceSum", "ReduceMin")
        return self.node(operator, (), x, self.weight(np.int64(axes)))
