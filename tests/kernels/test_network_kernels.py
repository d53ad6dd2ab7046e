"""Normalisation and concatenation against the float64 reference."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.default_kernel import run
from tvm_ops import reference
from tvm_ops.problem.base import Problem
from tvm_ops.problem.concat import Concat
from tvm_ops.problem.normalize import Normalize

INSTANCE = Normalize(2, 12, (17, 19, 21), 12, slope=0.01, layout="NDHWC")
PROBLEMS = [
    INSTANCE,
    replace(INSTANCE, backward=True),
    Normalize(2, 6, (3, 5, 7), 2, slope=0.0, residual="before"),
    Normalize(2, 6, (3, 5, 7), 2, slope=0.0, residual="before", backward=True),
    Normalize(3, 16, (4, 4, 4), 16, "batch", residual="after", learnt_slopes=True, layout="NDHWC"),
    Normalize(3, 5, (1, 2, 3), 5, "given", layout="NDHWC", backward=True),
    Normalize(70, 64, (1, 1, 3), 8, dtype="float64"),
    Concat(2, (3, 16, 9), (5, 9, 11)),
    Concat(2, (3, 16, 9), (5, 9, 11), backward=True),
]


@pytest.mark.parametrize("problem", PROBLEMS, ids=lambda problem: problem.op)
def test_matches_the_reference(problem):
    inputs = reference.make_inputs(problem)
    reference.assert_matches(problem, inputs, run(problem, inputs))
    assert Problem.from_json(problem.to_json()) == problem


@settings(max_examples=4)
@given(
    st.integers(1, 3),
    st.integers(1, 5),
    st.integers(1, 7),
    st.integers(8, 3000),
    st.sampled_from(["NDHWC", "NCDHW"]),
    st.sampled_from(["batch", "item", "given"]),
    st.booleans(),
)
def test_normalisation_of_any_shape(batch, groups, members, length, layout, statistics, backward):
    shape = (batch, groups * members, (1, 1, length), groups)
    problem = Normalize(*shape, statistics, slope=0.2, backward=backward, layout=layout)
    inputs = reference.make_inputs(problem)
    reference.assert_matches(problem, inputs, run(problem, inputs))


@pytest.mark.parametrize(("problem", "offset"), [(INSTANCE, 1e3), (PROBLEMS[6], 1e9)])
def test_variance_survives_a_large_mean(problem, offset):
    inputs = reference.make_inputs(problem)
    inputs[0] += offset
    np.testing.assert_allclose(run(problem, inputs)[2], reference.evaluate(problem, inputs)[2], rtol=1e-5)


def test_nan_stays_in_its_own_channel():
    inputs = reference.make_inputs(INSTANCE)
    inputs[0][1, 3, -1, -1, -1] = np.nan
    y = run(INSTANCE, inputs)[0]
    assert np.isnan(y[1, 3]).all() and np.isnan(y).sum() == y[1, 3].size
