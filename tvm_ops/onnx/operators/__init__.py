"""Each module registers the readers of some operators."""

from tvm_ops.onnx.operators import (  # noqa: F401
    across_channels,
    activations,
    arithmetic,
    constants,
    dense,
    joining,
    normalization,
    padding,
    reductions,
    reshaping,
    resizing,
    size_arithmetic,
    slicing,
    windows,
)
