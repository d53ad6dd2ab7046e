"""Small convolution problems and their plans."""

from tvm_ops.kernels.registry import ALGORITHMS
from tvm_ops.machine.detection import host_machine
from tvm_ops.planning.planner import best_plan_of
from tvm_ops.problem.base import Axis
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.plan import Plan

CONTRACTIONS = ("forward", "data", "weights")


HOST = host_machine()


def axis(size, kernel=3, stride=1, dilation=1, before=None):
    reach = (kernel - 1) * dilation + 1
    before = reach // 2 if before is None else before
    return Axis(size, (size + 2 * before - reach) // stride + 1, kernel, stride, dilation, before)


def conv(contraction, channels, filters, axes, layout="NDHWC", batch=1, **fields):
    return Conv(
        contraction, batch, channels, filters, tuple(axes), x_layout=layout, y_layout=layout, **fields
    )


def plan_of(name, problem, machine=HOST, **knobs):
    return Plan.of(name, best_plan_of(ALGORITHMS[name], problem, machine, 2).knobs | knobs)
