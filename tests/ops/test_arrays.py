"""Every form of array that a call accepts, and what it does with `out` and `constant`."""

import copy
import pickle

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16
from numpy.testing import assert_array_equal

import tvm_ops
from support.torch_reference import channels_last, expected, integers
from tvm_ops.ops.call import resolved
from tvm_ops.runtime.arrays import as_array

X, WEIGHT, BIAS = integers((2, 3, 4, 5, 6)), integers((4, 3, 2, 2, 2), 1), integers(4, 2)
Y = expected("conv3d", X, WEIGHT, BIAS).astype(np.float32)


def conv(x=X, weight=WEIGHT, bias=BIAS, **options):
    return tvm_ops.conv3d(x, weight, bias, algorithm="direct", **options)


def at_offset(array, offset):
    moved = np.ndarray(array.shape, array.dtype, np.zeros(array.nbytes + offset, np.uint8), offset)
    moved[...] = array
    return moved


FORMS = {
    "read-only": lambda array: np.broadcast_to(array, array.shape),
    "Fortran": np.asfortranarray,
    "sliced": lambda array: np.repeat(array, 2, -1)[..., ::2],
    "reversed": lambda array: np.flip(np.flip(array).copy()),
    "big-endian": lambda array: array.astype(">f4"),
    "one element off": lambda array: at_offset(array, 4),
    "one byte off": lambda array: at_offset(array, 1),
    "DLPack": lambda array: torch.from_numpy(array.copy()),
}


@pytest.mark.parametrize("form", FORMS)
def test_input_forms(form):
    arrays = [FORMS[form](array) for array in (X, WEIGHT, BIAS)]
    y = conv(*arrays)
    assert type(y) is np.ndarray and y.flags.c_contiguous and y.flags.writeable
    assert_array_equal(y, Y, strict=True)
    for array, original in zip(arrays, (X, WEIGHT, BIAS), strict=True):
        assert_array_equal(array, original)


def test_memory_mapped_broadcast_and_integer_inputs(tmp_path):
    np.save(tmp_path / "x.npy", X)
    assert_array_equal(conv(np.load(tmp_path / "x.npy", mmap_mode="r")), Y)
    assert_array_equal(conv(np.broadcast_to(X[:1], X.shape)), Y[[0, 0]])
    assert_array_equal(conv(X.astype(np.int16)), Y, strict=True)


def test_bfloat16_crosses_dlpack():
    tensor = torch.from_numpy(X).bfloat16()
    assert_array_equal(as_array("x", tensor), X.astype(bfloat16), strict=True)


def test_an_empty_batch():
    assert conv(X[:0]).shape == Y[:0].shape
    grad_x, grad_weight, grad_bias = tvm_ops.conv3d_backward(Y[:0], X[:0], WEIGHT)
    assert grad_x.shape == X[:0].shape
    assert_array_equal(grad_weight, np.zeros_like(WEIGHT), strict=True)
    assert_array_equal(grad_bias, np.zeros_like(BIAS), strict=True)
    assert [each.shape for each in tvm_ops.max_pool3d(X[:0], 2, return_indices=True)] == [(0, 3, 2, 2, 3)] * 2


def test_channels_last_costs_no_copy_and_carries_over():
    x = channels_last(X)
    (request,), _ = resolved(conv, x)
    assert request.inputs["x"].holds(x)
    y = conv(x)
    assert y.strides == channels_last(Y).strides
    assert_array_equal(y, Y)


@pytest.mark.parametrize("shape", [(2, 1, 4, 5, 6), (2, 3, 1, 1, 1)])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last_3d])
def test_where_both_orders_hold_the_strides_decide_as_in_pytorch(shape, memory_format):
    x, weight = torch.empty(shape, memory_format=memory_format).zero_(), torch.ones(shape[1], 4, 2, 2, 2)
    (request,), _ = resolved("deconv3d", x, weight)
    assert request.outputs[0].strides == torch.conv_transpose3d(x, weight).numpy().strides


@pytest.mark.parametrize("arrange", [np.array, channels_last, lambda array: at_offset(array, 4)])
def test_out_is_filled(arrange):
    out = arrange(np.full_like(Y, np.nan))
    assert conv(out=out) is out
    assert_array_equal(out, Y)


@pytest.mark.parametrize(
    ("out", "error", "message"),
    [
        (Y[:1].copy(), ValueError, r"out has shape \(1, 4, 3, 4, 5\); expected \(2, 4, 3, 4, 5\)"),
        (Y.astype(np.float64), TypeError, "out has type float64; expected float32"),
        (Y.astype(">f4"), TypeError, "out has type >f4"),
        (FORMS["read-only"](Y), ValueError, "out is read-only"),
        (np.asfortranarray(Y), ValueError, "out has the wrong memory order"),
        (FORMS["sliced"](Y), ValueError, "out has the wrong memory order"),
        (at_offset(Y, 1), ValueError, "out is not aligned"),
        ([0], TypeError, "out must be a NumPy or DLPack array"),
    ],
)
def test_a_wrong_out_is_refused(out, error, message):
    with pytest.raises(error, match=message):
        conv(out=out)


def test_an_out_that_overlaps_an_input_is_refused_even_after_one_that_did_not():
    memory = np.concatenate([X.ravel(), Y.ravel()])
    x = memory[: X.size].reshape(X.shape)
    assert_array_equal(conv(x, out=memory[X.size :].reshape(Y.shape)), Y)
    with pytest.raises(ValueError, match="out overlaps x"):
        conv(x, out=memory[X.size - 1 : -1].reshape(Y.shape))
    assert_array_equal(x, X)


def test_a_plain_weight_follows_edits_and_a_constant_does_not():
    weight = WEIGHT.copy()
    held = tvm_ops.constant(weight)
    for each in (weight, held):
        assert_array_equal(conv(weight=each), Y)
    weight *= -1
    assert_array_equal(conv(weight=weight), expected("conv3d", X, weight, BIAS))
    for each in (held, copy.deepcopy(held), pickle.loads(pickle.dumps(held)), tvm_ops.constant(held)):
        assert_array_equal(conv(weight=each), Y)
        assert_array_equal(conv(channels_last(X), each), Y)
    with pytest.raises(ValueError, match="read-only"):
        np.asarray(held)[...] = 0
