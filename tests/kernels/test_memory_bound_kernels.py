"""Formulas, reductions over channels and resizing, on values and sizes that random problems lack."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import interpolate

from support.default_kernel import run
from support.guarded import check, runnable_machines
from tvm_ops import reference
from tvm_ops.machine.detection import host_machine
from tvm_ops.planning.classes import class_of
from tvm_ops.planning.planner import compiled_for, default_plan
from tvm_ops.problem.across_channels import ArgMax, LayerNorm, Softmax
from tvm_ops.problem.elementwise import Elementwise
from tvm_ops.problem.formula import applied, source
from tvm_ops.problem.normalize import Normalize
from tvm_ops.problem.resize import Resize

SPECIAL = (np.nan, -np.inf, -200.0, -3.0, -1.0, -0.5, 0.0, 0.5, 1.0, 2.0, 200.0, np.inf)
INTERPOLATIONS = {
    ("nearest", None): ("floor", "asymmetric"),
    ("nearest-exact", None): ("round_prefer_ceil", "half_pixel"),
    ("trilinear", False): ("linear", "half_pixel"),
    ("trilinear", True): ("linear", "align_corners"),
}


def special_pairs():
    return np.array(list(itertools.product(SPECIAL, repeat=2)), np.float32).T.reshape(1, 2, 1, 1, -1)


@pytest.mark.parametrize(("operator", "peer"), [("pow", torch.pow), ("max", torch.maximum)])
def test_an_operator_treats_special_values_as_pytorch_does(operator, peer):
    inputs = np.split(special_pairs(), 2, 1)
    problem = Elementwise(1, 1, inputs[0].shape[2:], applied(operator, source(0), source(1)), ("NCDHW",) * 2)
    np.testing.assert_allclose(run(problem, inputs)[0], peer(*map(torch.tensor, inputs)), rtol=2e-5)


def test_gelu_compiles_as_a_formula_of_its_own():
    problem = Elementwise(2, 8, (3, 5, 7), applied("gelu", source(0)))
    inputs = reference.make_inputs(problem)
    reference.assert_matches(problem, inputs, run(problem, inputs))


def test_softmax_and_argmax_treat_special_values_as_pytorch_does():
    x = torch.tensor(special_pairs())
    shape = (1, 2, tuple(x.shape[2:]))
    np.testing.assert_allclose(run(Softmax(*shape, "NCDHW"), [x.numpy()])[0], x.softmax(1), atol=1e-6)
    np.testing.assert_array_equal(run(ArgMax(*shape), [x.numpy()])[0], x.argmax(1, keepdim=True))


def test_layer_normalisation_survives_a_large_mean():
    problem = LayerNorm(2, 24, (3, 5, 7), layout="NDHWC")
    inputs = reference.make_inputs(problem)
    inputs[0] += 1e4
    reference.assert_matches(problem, inputs, run(problem, inputs))


@pytest.mark.parametrize(("mode", "corners"), INTERPOLATIONS)
def test_resizing_picks_the_cells_that_pytorch_picks(mode, corners):
    random = np.random.default_rng(0)
    for size, out in random.integers(1, 48, (25, 2, 3)).tolist():
        out = [cells + (cells == own) for own, cells in zip(size, out, strict=True)]  # one class
        problem = Resize(1, 1, tuple(size), tuple(out), *INTERPOLATIONS[mode, corners], single=True)
        x = torch.tensor(reference.make_inputs(problem)[0], requires_grad=True)
        y = interpolate(x, out, mode=mode, align_corners=corners)
        np.testing.assert_allclose(run(problem, [x.detach().numpy()])[0], y.detach(), atol=2e-5)
        if corners is False or mode == "nearest":
            grad_y = random.standard_normal(y.shape, np.float32)
            (want,) = torch.autograd.grad(y, x, torch.tensor(grad_y))
            (got,) = run(replace(problem, backward=True), [grad_y])
            assert reference.mismatch(got, want.numpy(), 2e-5) is None


def test_a_layer_norm_of_one_channel_passes_no_gradient_back():
    problem = LayerNorm(5, 1, (3, 1, 17), layout="NDHWC", eps=0.1, backward=True)
    assert not run(problem, reference.make_inputs(problem))[0].any()


@pytest.mark.parametrize("channels", [37, 80, 768])
def test_layer_normalisation_of_rows_stays_inside_its_buffers(channels):
    machine = list(runnable_machines().values())[channels % 3 % len(runnable_machines())]
    problem = LayerNorm(2, channels, (1, 3, 13), layout="NDHWC")
    plan = default_plan(problem, machine, 2)
    check(compiled_for(class_of(problem), plan, machine), plan, machine, sizes=[problem])


def test_a_normalised_residual_stays_inside_its_buffers():
    ending = {"slope": 0.1, "residual": "before", "normalizes_residual": True, "layout": "NDHWC"}
    problem, machine = Normalize(2, 24, (3, 5, 7), 4, "given_by_item", **ending), host_machine()
    check(problem, default_plan(problem, machine, 2), machine)


def test_a_formula_may_compute_with_constants_alone():
    problem = Elementwise(1, 5, (1, 1, 1), ("x0", "5.0", "1.0", "sub", "1.0", "max", "div", "1.0", "sub"))
    x = np.arange(5, dtype=np.float32).reshape(1, 5, 1, 1, 1)
    np.testing.assert_array_equal(run(problem, [x])[0], x / 4 - 1)
