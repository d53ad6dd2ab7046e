"""The SystemDS adapter, dense and sparse."""

import numpy as np
import pytest
from scipy import sparse

from tvm_ops import reference
from tvm_ops.compat import systemds
from tvm_ops.problem.base import Axis
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.fusion import Epilogue

N, C, H, W, K, R, S = 35, 2, 9, 8, 3, 3, 2
GEOMETRY = (C, H, W, K, R, S, (2, 1), (1, 0))
AXES = (Axis(), Axis(H, 5, R, 2, before=1), Axis(W, 7, S))


def mostly_zeros(rows, columns):
    rng = np.random.default_rng(columns)
    return rng.standard_normal((rows, columns)) * (rng.random((rows, columns)) < 0.1)


INPUT, DOUT = mostly_zeros(N, C * H * W), mostly_zeros(N, K * 5 * 7)
INPUT[:, : H * W] = 0  # an empty channel, so that the filter's gradient has zeros too
FILTER = np.random.default_rng(0).standard_normal((K, C * R * S))


def check(found, contraction, *matrices, dtype="float64"):
    problem = Conv(contraction, N, C, K, AXES, epilogue=Epilogue("float64" if len(matrices) == 3 else None))
    inputs = [matrix.reshape(each.shape) for matrix, each in zip(matrices, problem.inputs, strict=True)]
    (want,) = reference.evaluate(problem, inputs)
    result, non_zeros = found
    assert result.dtype == dtype and result.flags.c_contiguous
    assert (
        reference.mismatch(result, want.reshape(len(want), -1), 1e-12 if dtype == "float64" else 2e-5) is None
    )
    assert non_zeros == np.count_nonzero(want) < want.size


def test_conv2d_with_a_bias_column():
    bias = np.array([[0.5], [0.0], [-1.0]])
    check(systemds.conv2d(INPUT, FILTER, *GEOMETRY, bias=bias), "forward", INPUT, FILTER, bias)


def test_backward_data_in_float32():
    found = systemds.conv2d_backward_data(FILTER.astype("float32"), DOUT.astype("float32"), *GEOMETRY)
    check(found, "data", DOUT, FILTER, dtype="float32")


def test_backward_filter():
    check(systemds.conv2d_backward_filter(INPUT, DOUT, *GEOMETRY), "weights", INPUT, DOUT)


@pytest.mark.parametrize("kind", [sparse.csr_matrix, sparse.csr_array])
def test_sparse_input_is_expanded_a_few_rows_at_a_time(kind, monkeypatch):
    expanded, toarray = [], kind.toarray
    monkeypatch.setattr(kind, "toarray", lambda matrix: expanded.append(matrix.shape[0]) or toarray(matrix))
    check(systemds.conv2d(kind(INPUT), FILTER, *GEOMETRY), "forward", INPUT, FILTER)
    check(systemds.conv2d_backward_filter(kind(INPUT), DOUT, *GEOMETRY), "weights", INPUT, DOUT)
    assert expanded == [16, 16, 3] * 2


@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_array])
def test_no_rows(kind):
    output, non_zeros = systemds.conv2d(kind(INPUT[:0]), FILTER, *GEOMETRY)
    assert (output.shape, non_zeros) == ((0, DOUT.shape[1]), 0)
    gradient, non_zeros = systemds.conv2d_backward_filter(kind(INPUT[:0]), DOUT[:0], *GEOMETRY)
    assert (gradient.shape, non_zeros) == (FILTER.shape, 0)


@pytest.mark.parametrize(
    ("name", "matrices", "options", "message"),
    [
        ("conv2d", (INPUT[:, 1:], FILTER), {}, r"input has shape \(35, 143\); expected \(N, 144\)"),
        (
            "conv2d",
            (sparse.csr_array(INPUT.T), FILTER),
            {},
            r"input has shape \(144, 35\); expected \(N, 144\)",
        ),
        ("conv2d", (INPUT[0], FILTER), {}, r"input has shape \(144,\); expected \(N, 144\)"),
        ("conv2d", (INPUT, FILTER[1:]), {}, r"filter has shape \(2, 12\); expected \(3, 12\)"),
        ("conv2d", (INPUT, FILTER), {"bias": np.ones(4)}, r"bias has shape \(4,\); expected K = 3"),
        ("conv2d_backward_data", (FILTER, INPUT), {}, r"dout has shape \(35, 144\); expected \(N, 105\)"),
        ("conv2d_backward_filter", (INPUT, DOUT[1:]), {}, "dout has 34 rows; expected N = 35"),
    ],
)
def test_errors_give_expected_and_actual(name, matrices, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(systemds, name)(*matrices, *GEOMETRY, **options)


def test_only_float_filters():
    with pytest.raises(TypeError, match="filter has type int64; expected float64 or float32"):
        systemds.conv2d(INPUT, FILTER.astype("int64"), *GEOMETRY)
