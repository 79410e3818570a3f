"""The tensors of a random graph."""

import ml_dtypes
import numpy as np
from onnx import helper

# The sets of inputs. In 0 and 1 dynamic axes are ordinary, in 2 some are 1, in 3 some are 0, and in 4 they are long.
SETS = 5
EMPTY_SET = 3
MOST_ELEMENTS = 1 << 18

F16, F32, F64, BOOL = map(np.dtype, ("float16", "float32", "float64", "bool"))
I8, I16, I32, I64, U8, U16, U32, U64 = map(np.dtype, "int8 int16 int32 int64 uint8 uint16 uint32 uint64".split())
# These are only ever weights.
NIBBLES = I4, U4 = np.dtype(ml_dtypes.int4), np.dtype(ml_dtypes.uint4)
FLOATS, INTS = (F32, F16, F64), (I64, I32, U8, I8, I16, U16, U32, U64)


class Reject(Exception):
    """The proposed node is invalid, undefined or ill-conditioned."""


def need(condition):
    if not condition:
        raise Reject


def code(dtype):
    """ONNX's number for a type."""
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def dim(size):
    """A size in each set of inputs."""
    return size if isinstance(size, tuple) else (int(size),) * SETS


ONE = dim(1)


class Value:
    """A tensor, with its array in each set, and two noisy versions of that unless it is exact."""

    def __init__(self, graph, name, arrays, noisy=None):
        self.graph, self.name, self.arrays, self.noisy = graph, name, arrays, noisy
        self.dtype, self.rank, self.tolerances = arrays[0].dtype, arrays[0].ndim, {}

    @property
    def live(self):
        """Its arrays in the sets that the graph can still run on."""
        return [self.arrays[k] for k in self.graph.alive]

    @property
    def dims(self):
        """For each axis, its size in each set."""
        shapes = [self.arrays[k if k in self.graph.alive else 0].shape for k in range(SETS)]
        return [tuple(sizes) for sizes in zip(*shapes, strict=True)]

    def fixed(self, axis):
        """The size of an axis, if every set has the same."""
        sizes = set(self.dims[axis])
        return sizes.pop() if len(sizes) == 1 else None
