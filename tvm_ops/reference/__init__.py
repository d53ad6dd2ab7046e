"""Every problem in plain float64 NumPy, sharing no code with the kernels. Tests and the tuner check by it.

Arrays here are logical (NCDHW, OIDHW) whatever their operand's layout; `to_memory` and `from_memory` convert.
"""

# ruff: noqa: F401
from tvm_ops.reference import (  # each registers its problems
    channelwise,
    conv,
    copies,
    elementwise,
    grid_sample,
    normalize,
    pool,
    products,
    resample,
    resize,
    sequences,
    window_mean,
)
from tvm_ops.reference.base import evaluate, make_inputs, sample
from tvm_ops.reference.bounds import assert_matches, error_bound, mismatch, rms_mismatch
from tvm_ops.reference.layouts import blank, from_memory, to_memory
