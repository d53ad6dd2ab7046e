"""The reference against a sum written out term by term, and its helpers."""

import dataclasses
import itertools

import numpy as np
import pytest

from tvm_ops import reference
from tvm_ops.problem.base import Axis, Operand
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.fusion import Activation, Epilogue

CONTRACTIONS = ("forward", "data", "weights")


def random_conv(seed, contraction):
    pick = np.random.default_rng(seed).integers
    ranges = [(2, 6), (1, 4), (1, 4), (1, 3), (1, 3), (-1, 3)]
    axes = tuple(Axis(*(int(pick(*limits)) for limits in ranges)) for _ in range(3))
    groups = int(pick(1, 3))
    return Conv(contraction, 2, 2 * groups, 3 * groups, axes, groups)


@np.errstate(invalid="ignore")
def term_by_term(problem, inputs):
    arrays = {operand.name: np.zeros(operand.shape) for operand in problem.outputs}
    arrays |= {
        operand.name: array.astype(float) for operand, array in zip(problem.inputs, inputs, strict=True)
    }
    x, y, weight = arrays["x"], arrays["y"], arrays["weight"]
    for (k, c, *tap), out in itertools.product(np.ndindex(weight.shape), np.ndindex(y.shape[2:])):
        cell = [
            o * a.stride + t * a.dilation - a.before for o, t, a in zip(out, tap, problem.axes, strict=True)
        ]
        if all(0 <= index < axis.size for index, axis in zip(cell, problem.axes, strict=True)):
            channel = k // (problem.filters // problem.groups) * weight.shape[1] + c
            if problem.contraction == "forward":
                y[:, k, *out] += x[:, channel, *cell] * weight[k, c, *tap]
            elif problem.contraction == "data":
                x[:, channel, *cell] += y[:, k, *out] * weight[k, c, *tap]
            else:
                weight[k, c, *tap] += (x[:, channel, *cell] * y[:, k, *out]).sum()
    return arrays[problem.outputs[0].name]


@pytest.mark.parametrize("contraction", CONTRACTIONS)
@pytest.mark.parametrize("seed", range(12))
def test_conv_is_the_literal_sum_non_finite_values_included(seed, contraction):
    problem = random_conv(seed, contraction)
    inputs = reference.make_inputs(problem, seed, small_integers=True)
    inputs[0].flat[seed], inputs[1].flat[0] = np.nan, np.inf
    np.testing.assert_array_equal(reference.evaluate(problem, inputs)[0], term_by_term(problem, inputs))


@pytest.mark.parametrize("contraction", CONTRACTIONS)
def test_a_sample_is_a_part_of_the_whole(contraction):
    problem = Conv(contraction, 2, 16, 18, (Axis(), Axis(25, 13, 3, 2, 1, 1), Axis(14, 14, 3, 1, 2, 2)), 2)
    inputs = reference.make_inputs(problem, small_integers=True)
    ((index, values),), (whole,) = reference.sample(problem, inputs), reference.evaluate(problem, inputs)
    assert values.size < whole.size
    np.testing.assert_array_equal(values, whole[index])


def test_integer_results_are_scaled_rounded_to_even_and_saturated():
    problem = Conv(
        "forward", 1, 1, 1, (Axis(), Axis(), Axis(5, 5)),
        x_dtype="int8", y_dtype="int8", weight_dtype="int8", epilogue=Epilogue("float32", True),
    )  # fmt: skip
    x = np.int8([1, 3, -3, 127, -128]).reshape(problem.x.shape)
    inputs = [x, np.full(problem.weight.shape, 3, np.int8), np.float32([1]), np.float32([0.5])]
    assert reference.evaluate(problem, inputs)[0].ravel().tolist() == [2, 6, -4, 127, -128]
    with_relu = dataclasses.replace(problem, epilogue=Epilogue("float32", True, Activation("relu")))
    assert reference.evaluate(with_relu, inputs)[0].ravel().tolist() == [2, 6, 0, 127, 0]


@pytest.mark.parametrize("layout", ["", "NCDHW", "NDHWC", "NCDHW8c", "NCDHW16c", "DHWIO"])
def test_layouts_round_trip(layout):
    operand = Operand("x", (2, 11, 3, 4, 5), "float32", layout)
    logical = np.arange(np.prod(operand.shape), dtype=np.float32).reshape(operand.shape)
    memory = reference.to_memory(operand, logical)
    assert memory.shape == operand.memory_shape and memory.flags.c_contiguous
    np.testing.assert_array_equal(reference.from_memory(operand, memory), logical)


@pytest.mark.parametrize("got", [[100.01, 1, np.inf], [100, np.nan, np.inf], [100, 1, -np.inf], [100, 1]])
def test_mismatch_sees_errors_and_misplaced_non_finite_values(got):
    want = np.array([100, 1, np.inf])
    assert reference.mismatch(np.array(got), want, 2e-5)
    assert reference.mismatch(want + 1e-3, want, 2e-5) is None


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_seeded_inputs_do_not_saturate_a_bounded_activation(dtype):
    epilogue = Epilogue(activation=Activation("tanh"))
    problem = Conv("forward", 1, 64, 8, (Axis(5, 3, 3),) * 3, weight_dtype=dtype, epilogue=epilogue)
    inputs = reference.make_inputs(problem)
    assert inputs[1].dtype.name == dtype
    assert 0.2 < np.median(np.abs(reference.evaluate(problem, inputs)[0])) < 0.9
