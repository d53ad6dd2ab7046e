"""The convolution algorithms."""

from tvm_ops.algorithms.direct import Depthwise, Direct, DirectRows, Literal

CONV_ALGORITHMS = (Direct(), DirectRows(), Depthwise(), Literal())
