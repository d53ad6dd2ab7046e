"""Float32 weights between volumes of bytes, as a quantised model has them where int8 weights do not serve."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest

from support.guarded import compiled, run_guarded, runnable_machines
from support.random_problems import conv, is_small
from tvm_ops import reference
from tvm_ops.planning.classes import class_of
from tvm_ops.planning.planner import default_plan
from tvm_ops.problem.conv import in_precision
from tvm_ops.problem.fusion import Epilogue, Prologue

MACHINES = list(runnable_machines().values())


def byte_layer(random):
    while (problem := conv(random, "NDHWC")).contraction == "weights" or not is_small(problem):
        pass
    types = random.choice(("float32", "int8", "uint8")), random.choice(("int8", "uint8"))
    x, y = types if problem.contraction == "forward" else reversed(types)
    ending = {"prologue": Prologue(), "epilogue": Epilogue("float32", True)}
    problem = replace(problem, x_dtype=x, y_dtype=y, weight_dtype="float32", **ending)
    return in_precision(problem, random.choice(("single", "single", "half")))


@pytest.mark.parametrize("seed", range(3))
def test_the_result_is_within_one_step(seed):
    problem, machine = byte_layer(Random(seed)), MACHINES[seed % len(MACHINES)]
    x, weight, bias, scale = reference.make_inputs(problem)
    spread = x.std() * weight.std() * (weight.size / len(bias)) ** 0.5
    inputs = [x, weight, bias, np.full_like(scale, 60 / (1e-3 + spread))]
    code = compiled(kind := class_of(problem), default_plan(kind, machine, 2), machine)
    status, (got,) = run_guarded(code, problem, inputs, seed % 2, 2)
    errors = np.abs(got.astype(int) - reference.evaluate(problem, inputs)[0])
    assert status == 0 and errors.max() <= 1
    assert errors.mean() < (0.1 if problem.precision == "half" else 0.005)
