"""Winograd's algorithm on channels-last copies of NCDHW operands."""

from dataclasses import replace

import pytest

from support.convolutions import CONTRACTIONS, HOST, axis, conv, plan_of
from support.guarded import check, compiled, runnable_machines
from tvm_ops.compiler.build import outline
from tvm_ops.kernels.conv.reordering import MOST_COPIED_BYTES
from tvm_ops.kernels.registry import ALGORITHMS
from tvm_ops.machine.table import MACHINES
from tvm_ops.planning.classes import class_of
from tvm_ops.planning.planner import compiled_for, shared_plan
from tvm_ops.problem.conv import in_precision
from tvm_ops.problem.fusion import Activation, Epilogue

MACHINE = HOST if HOST.has_fma else runnable_machines()["avx512"]


def layer(contraction, channels, filters, size, stride=1, layout="NCDHW", **fields):
    return conv(contraction, channels, filters, [axis(edge, 3, stride) for edge in size], layout, **fields)


@pytest.mark.parametrize("contraction", CONTRACTIONS)
def test_a_class_is_right_at_every_size(contraction):
    """One size is shorter than a vector, and uneven inputs are summed term by term from the copies."""
    sizes = [layer(contraction, 64, 128, (9, 7, 11), batch=2), layer(contraction, 64, 128, (2, 3, 2))]
    plan = shared_plan(kind := class_of(sizes[0]), MACHINE, 2)
    assert plan.knobs["reordered"]
    check(compiled_for(kind, plan, MACHINE), plan, MACHINE, sizes=sizes, is_uneven=True)


def test_channels_need_not_fill_lines_and_an_epilogue_applies():
    epilogue = Epilogue(bias_dtype="float32", activation=Activation("relu"))
    problem = layer("forward", 21, 38, (7, 10, 9), 2, batch=2, epilogue=epilogue)
    check(problem, plan_of("winograd", problem, MACHINE, reordered=1, streamed=0), MACHINE)


def test_half_precision_takes_the_same_way():
    problem = in_precision(layer("forward", 64, 64, (6, 9, 8)), "half")
    offered = ALGORITHMS["winograd_half"].menu(class_of(problem), MACHINE, 2)
    assert [knobs["reordered"] for knobs in offered] == [1]
    check(problem, plan_of("winograd_half", problem, MACHINE, reordered=1), MACHINE)


def test_the_launches_between_the_copies_are_those_of_channels_last():
    def launches(problem):
        plan = shared_plan(kind := class_of(problem), MACHINE, 2)
        return set(outline(compiled_for(kind, plan, MACHINE), plan, MACHINE)[1])

    last, planar = (
        layer("forward", 64, 64, (20, 20, 20), layout="NDHWC"),
        layer("forward", 128, 64, (14, 14, 14)),
    )
    assert len(launches(planar) - launches(last)) == 2


@pytest.mark.parametrize(("channels", "edge", "stride"), [(32, 33, 1), (96, 32, 1), (32, 64, 2), (1, 65, 1)])
def test_a_class_whose_copies_could_pass_their_limit_makes_none(channels, edge, stride):
    kind = class_of(layer("forward", channels, channels, [edge] * 3, stride))
    assert ALGORITHMS["winograd"].choices(kind, MACHINES["avx512"], 2)["reordered"] == (0,)


def test_the_copies_of_the_largest_size_in_a_class_are_under_their_limit():
    plan = shared_plan(kind := class_of(problem := layer("forward", 64, 64, [32] * 3)), MACHINE, 2)
    shared_bytes = compiled(kind, plan, MACHINE).at(problem.extents).sizes[1]
    assert problem.x.nbytes + problem.y.nbytes <= shared_bytes < MOST_COPIED_BYTES


def test_a_residual_is_read_where_it_lies():
    problem = layer("forward", 32, 32, (8, 8, 8))
    problem = replace(problem, epilogue=Epilogue(residual="before"))
    assert ALGORITHMS["winograd"].choices(problem, MACHINES["avx512"], 2)["reordered"] == (0,)
