"""Code is compiled once, whatever asks for it."""

import dataclasses

import numpy as np
import pytest

import tvm_ops
from support.convolutions import conv
from support.torch_reference import normal
from tvm_ops import dispatch
from tvm_ops.compiler import worker
from tvm_ops.dispatch import compilation
from tvm_ops.dispatch.choice import Choice, code_of
from tvm_ops.machine.detection import host_machine
from tvm_ops.planning import planner
from tvm_ops.planning.classes import class_of
from tvm_ops.problem.base import Axis
from tvm_ops.problem.plan import Plan
from tvm_ops.problem.sizes import argument
from tvm_ops.runtime import cache


@pytest.fixture
def calls(monkeypatch):
    """The names of the functions that workers are asked to call."""
    found, real = [], worker.call_in_worker

    def call(function, *arguments, **options):
        found.append(function.partition(":")[2])
        return real(function, *arguments, **options)

    monkeypatch.setattr(worker, "call_in_worker", call)
    return found


def row(length, **options):
    return conv("forward", 3, 5, (Axis(), Axis(), Axis(length, length - 2, kernel=3)), **options)


def test_classes_with_the_same_code_share_an_entry_and_kernels_share_launches(home, calls):
    machine, few = host_machine(), class_of(row(1000))
    kinds = [few, dataclasses.replace(few, batch=argument(0, 24.0))]  # which is planned for another batch
    plan = planner.default_plan(kinds[0], machine, 1, "direct")
    first, second = (code_of(Choice("tvm", plan, "", kind)) for kind in kinds)
    assert kinds[0] != kinds[1] and first is second and len([*cache.folder().glob("*.so")]) == 1
    launches = calls.count("launch_object")
    assert len({compilation.objects(kind, plan, machine).symbol for kind in kinds}) == 1
    assert calls.count("launch_object") == launches
    other = Plan.of(plan.algorithm, plan.knobs | {"prefetched": int(not plan.knobs["prefetched"])})
    assert code_of(Choice("tvm", other, "", kinds[0])) is not first
    assert launches < calls.count("launch_object") < 2 * launches


def test_kernels_that_differ_only_in_a_number_do_not_share_code(home):
    for divisor in (3, 5):
        y = tvm_ops.avg_pool1d(np.full((1, 1, 4), 15.0), 2, divisor_override=divisor)
        assert y.tolist() == [[[30 / divisor] * 2]]


def test_a_cache_with_no_room_still_serves(home, monkeypatch, calls):
    monkeypatch.setenv("TVM_OPS_CACHE_MB", "0")
    assert tvm_ops.avg_pool1d(np.arange(4.0).reshape(1, 1, 4), 2).tolist() == [[[0.5, 2.5]]]
    assert calls.count("outline") == 1


def test_a_worker_finds_the_plan_that_this_process_would(home, calls, monkeypatch):
    monkeypatch.setattr(dispatch.precompile, "code_of", lambda choice: None)
    (choice,) = dispatch.compile_ahead([(row(1000), "auto")], 2)
    assert calls == ["default_plan"]
    assert choice.plan == planner.default_plan(class_of(row(1000)), host_machine(), 2)


def test_a_refusal_to_plan_keeps_its_type_and_words(home):
    with pytest.raises(ValueError, match=r"^algorithm='winograd' cannot serve this call"):
        tvm_ops.conv1d(normal((1, 3, 9)), normal((5, 3, 1)), algorithm="winograd")


def test_a_subnormal_constant_reaches_the_kernel():
    y = tvm_ops.conv1d(-np.ones((1, 1, 3)), np.ones((1, 1, 1)), activation=("leaky_relu", 1e-320))
    assert y.tolist() == [[[-1e-320] * 3]]
