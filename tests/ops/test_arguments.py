"""What calls make of their arguments. No kernel is compiled here."""

import inspect
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ml_dtypes import bfloat16

import tvm_ops
from support.torch_reference import torch_function
from tvm_ops.ops.call import operators, resolved


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


X, WEIGHT = ones(1, 4, 5, 5, 5), ones(6, 4, 3, 3, 3)
GOOD = {
    "conv3d": {"x": X, "weight": WEIGHT},
    "deconv3d": {"x": X, "weight": ones(4, 6, 3, 3, 3)},
    "conv3d_backward_data": {"grad_output": ones(1, 6, 3, 3, 3), "weight": WEIGHT, "input_shape": X.shape},
    "conv3d_backward_weights": {"grad_output": ones(1, 6, 3, 3, 3), "x": X, "weight_shape": WEIGHT.shape},
    "max_pool3d": {"x": X, "kernel_size": 2},
    "max_pool3d_backward": {"grad_output": ones(1, 4, 2, 2, 2), "x": X, "kernel_size": 2},
    "avg_pool3d": {"x": X, "kernel_size": 2},
    "avg_pool3d_backward": {"grad_output": ones(1, 4, 2, 2, 2), "x": X, "kernel_size": 2},
}
QUANTISED = {"x": X.astype(np.uint8), "weight": WEIGHT.astype(np.int8)}
BAD = [
    ("conv3d", {"x": X[0]}, ValueError, r"x has shape \(4, 5, 5, 5\); expected 5 axes"),
    ("conv3d", {"x": None}, TypeError, "x must be a NumPy or DLPack array, not NoneType"),
    ("conv3d", {"x": X.tolist()}, TypeError, "x must be a NumPy or DLPack array, not list"),
    ("conv3d", {"x": torch.ones(X.shape, requires_grad=True)}, TypeError, "x must be a CPU array.*detach"),
    ("conv3d", {"x": X[:, :3]}, ValueError, "x has 3 channels.*expected 4"),
    ("conv3d", {"x": X[:, :, :0]}, ValueError, "only the batch may be empty"),
    ("conv3d", {"x": X[..., :2]}, ValueError, "empty on axis W"),
    ("conv3d", {"x": X.astype(np.complex64)}, TypeError, "x has type complex64"),
    ("conv3d", {"x": X.astype(np.float64)}, TypeError, "weight is float32, x is float64"),
    ("conv3d", {"x": X.astype(bfloat16), "out_dtype": np.float16}, TypeError, "out_dtype is float16"),
    ("conv3d", {"weight": WEIGHT[0]}, ValueError, "weight has shape .*expected 5 axes"),
    ("conv3d", {"weight": WEIGHT.astype(np.int64)}, TypeError, "weight has type int64"),
    ("conv3d", {"weight": WEIGHT.astype(np.int8)}, TypeError, "x has type float32; expected uint8 or int8"),
    ("conv3d", {"bias": ones(5)}, ValueError, r"bias has shape \(5,\); expected \(6,\)"),
    ("conv3d", {"stride": 0}, ValueError, "stride must be from 1 to .*, not 0"),
    ("conv3d", {"stride": 1.0}, TypeError, "stride must be an integer, not 1.0"),
    ("conv3d", {"stride": True}, TypeError, "stride must be an integer, not True"),
    ("conv3d", {"stride": (1, 1)}, ValueError, r"stride must have one value or one per axis \(3\)"),
    ("conv3d", {"padding": -1}, ValueError, "padding must be from 0"),
    ("conv3d", {"padding": "full"}, ValueError, "padding must be one of 'same', 'valid', not 'full'"),
    ("conv3d", {"padding": [(1, 1, 1)] * 3}, ValueError, "padding"),
    ("conv3d", {"padding": 10**6}, MemoryError, "would have shape"),
    ("conv3d", {"dilation": 3046875451, "padding": "same"}, ValueError, "dilation must be from 1 to 65536"),
    ("conv3d", {"groups": 0}, ValueError, "groups must be from 1"),
    ("conv3d", {"groups": 4, "weight": WEIGHT[:, :1]}, ValueError, "groups must divide"),
    ("conv3d", {"layout": "NCWHD"}, ValueError, "layout must be one of"),
    ("conv3d", {"layout": "NCDHW8c"}, ValueError, "expected 6 axes, the last of size 8"),
    ("conv3d", {"weight_layout": "OOIHW"}, ValueError, "weight_layout must be an order of the letters OIDHW"),
    ("conv3d", {"activation": "gelu"}, ValueError, "activation must be None, 'relu' or"),
    ("conv3d", {"activation": ("leaky_relu", np.nan)}, ValueError, "slope of activation must be a finite"),
    ("conv3d", {"algorithm": "fft"}, ValueError, "algorithm must be one of"),
    ("conv3d", {"backend": "cuda"}, ValueError, "backend must be one of"),
    ("conv3d", {"out_dtype": np.int8}, ValueError, "out_dtype must be one of"),
    ("conv3d", {**QUANTISED, "bias": ones(6)}, TypeError, "bias has type float32; expected integers"),
    ("conv3d", {**QUANTISED, "scale": ones(2)}, ValueError, r"scale has shape \(2,\); expected \(6,\)"),
    ("deconv3d", {"output_padding": 1}, ValueError, "output_padding must be smaller than stride"),
    ("deconv3d", {"padding": (0, 4, 0)}, ValueError, "empty on axis H"),
    ("conv3d_backward_data", {"stride": 2}, ValueError, r"grad_output has .*expected \(1, 6, 2, 2, 2\)"),
    ("conv3d_backward_data", {"input_shape": (5, 5, 5)}, ValueError, "input_shape must have 5 axes"),
    ("conv3d_backward_weights", {"weight_shape": 3}, TypeError, "weight_shape must be a sequence"),
    ("max_pool3d", {"kernel_size": 0}, ValueError, "kernel_size must be from 1"),
    ("max_pool3d", {"padding": 2}, ValueError, "padding must be at most half of kernel"),
    ("max_pool3d", {"kernel_size": 2**20, "padding": "same"}, ValueError, "has too many taps"),
    ("max_pool3d", {"ceil_mode": "no"}, TypeError, "ceil_mode must be true or false"),
    ("max_pool3d", {"x": X.astype(np.int16)}, TypeError, "x has type int16"),
    ("max_pool3d", {"algorithm": "winograd"}, ValueError, "algorithm='winograd' cannot serve this call"),
    ("max_pool3d_backward", {"indices": ones(1, 4, 2, 2, 2)}, TypeError, "indices has type float32"),
    ("max_pool3d_backward", {"indices": ones(4, dtype=int)}, ValueError, "indices has shape"),
    ("avg_pool3d", {"divisor_override": 0}, ValueError, "divisor_override"),
    ("avg_pool3d_backward", {"x": ones(8, 9, 10, 7, 1)}, ValueError, "empty on axis W"),
]  # fmt: skip


@pytest.mark.parametrize(
    ("op", "changes", "error", "message"), BAD, ids=[f"{row[0]}-{'-'.join(row[1])}" for row in BAD]
)
def test_a_bad_argument_is_named(op, changes, error, message):
    resolved(op, **GOOD[op])  # so that the memo of a good call cannot let a bad one through
    with pytest.raises(error, match=message):
        getattr(tvm_ops, op)(**GOOD[op] | changes)


def test_every_spelling_of_an_option_is_the_same_problem():
    spellings = [
        2,
        np.int64(2),
        (2, 2, 2),
        [2, np.int8(2), 2],
        np.array([2, 2, 2]),
        np.array(2),
        [2],
        torch.Size([2] * 3),
    ]
    assert len({resolved("conv3d", X, WEIGHT, stride=each)[0][0].layer for each in spellings}) == 1


@given(
    st.sampled_from(["conv1d", "deconv1d", "max_pool1d"]), st.integers(1, 12), st.integers(1, 5),
    st.integers(1, 4), st.integers(1, 3), st.integers(0, 2), st.integers(0, 3),
)  # fmt: skip
def test_shapes_and_refusals_are_pytorchs(op, size, kernel, stride, dilation, padding, extra):
    arrays, options = [ones(1, 1, size)], {"stride": stride, "padding": padding, "dilation": dilation}
    if op == "max_pool1d":
        options |= {"kernel_size": kernel, "ceil_mode": extra > 1, "padding": min(padding, kernel // 2)}
    else:
        arrays.append(ones(1, 1, kernel))
        options |= {"output_padding": extra} if op == "deconv1d" else {}
    try:
        want = torch_function(op)(*(torch.from_numpy(array).double() for array in arrays), **options).shape
    except RuntimeError:
        with pytest.raises(ValueError):
            resolved(op, *arrays, **options)
    else:
        assert resolved(op, *arrays, **options)[0][0].outputs[0].shape == want


def test_operators_show_their_signatures_and_pickle():
    assert list(inspect.signature(tvm_ops.conv3d).parameters)[:4] == ["x", "weight", "bias", "stride"]
    for name, operator in operators.items():
        assert pickle.loads(pickle.dumps(operator)) is getattr(tvm_ops, name)
        assert operator.__doc__
