"""Each module registers the readers of some operators."""

from tvm_ops.onnx.operators import (  # noqa: F401
    activations,
    arithmetic,
    constants,
    dense,
    joining,
    normalization,
    reductions,
    repeating,
    reshaping,
    size_arithmetic,
    slicing,
    windows,
)
