"""Winograd's kernels that layers of many widths share, under guard pages."""

from dataclasses import replace

import pytest

from support.convolutions import HOST, conv, plan_of
from support.guarded import check, runnable_machines
from tvm_ops.kernels.winograd import menu
from tvm_ops.kernels.winograd.tiling import TILE_KNOBS, WinogradTiling
from tvm_ops.machine.table import ISAS, MACHINES
from tvm_ops.planning.classes import class_of, classes_of
from tvm_ops.planning.planner import compiled_for, shared_plan
from tvm_ops.problem.base import Axis
from tvm_ops.problem.fusion import Activation, Epilogue, Normalization, Part, Prologue


def layer(contraction, channels, filters, outs, stride=1, batch=1):
    axes = [Axis(out * stride, out, 3, stride, before=1) for out in outs]
    return conv(contraction, channels, filters, axes, batch=batch)


def decoder(skipped, normalised, filters, outs, batch=1, members=1):
    norm = Normalization(normalised // members)
    parts = (Part(skipped), Part(normalised, norm, Activation("leaky_relu", 0.01)))
    problem = layer("forward", skipped + normalised, filters, outs, batch=batch)
    return replace(problem, prologue=Prologue(parts), epilogue=Epilogue(moment_groups=filters // members))


def code_of(kind, machine, threads=2):
    plan = shared_plan(kind, machine, threads, "winograd")
    return compiled_for(kind, plan, machine), plan


@pytest.mark.parametrize("machine", MACHINES.values(), ids=MACHINES)
@pytest.mark.parametrize(
    ("contraction", "stride", "count"),
    [("forward", 1, 2), ("forward", 2, 2), ("data", 1, 2), ("weights", 1, 2), ("weights", 2, 1)],
)
def test_wide_layers_need_few_kernels_and_the_first_size_finds_all(machine, contraction, stride, count):
    def layers(edges):
        widths = (64, 128, 192, 320)
        return [
            layer(contraction, c, k, [edge] * 3, stride) for c in widths for k in widths for edge in edges
        ]

    first = {code_of(kind, machine) for problem in layers([10]) for kind in classes_of(problem)}
    assert len(first) == count
    assert {code_of(class_of(problem), machine) for problem in layers([2, 8, 9, 64])} == first


@pytest.mark.parametrize("cpu", ["AMD EPYC", "Intel(R) Xeon(R)"])
@pytest.mark.parametrize(
    ("contraction", "stride", "edge", "tile"),
    [
        ("forward", 1, 10, (2, 2, 2)),
        ("forward", 1, 11, (4, 4, 4)),
        ("forward", 2, 6, (2, 2, 1)),
        ("forward", 2, 7, (2, 2, 2)),
        ("weights", 2, 20, (2, 2, 1)),
    ],
)
def test_few_positions_take_tiles_with_light_weights(monkeypatch, cpu, contraction, stride, edge, tile):
    monkeypatch.setattr(menu, "cpu_name", lambda: cpu)
    _, plan = code_of(class_of(layer(contraction, 256, 320, [edge] * 3, stride)), MACHINES["avx512"])
    assert tuple(plan.knobs[knob] for knob in TILE_KNOBS) == tile


@pytest.mark.parametrize("contraction", ["forward", "data", "weights"])
def test_the_kernel_of_deep_strided_layers_takes_any_width(contraction):
    general, plan = code_of(class_of(layer(contraction, 256, 320, (4, 4, 4), 2)), HOST)
    sizes = [layer(contraction, 32, 64, (3, 5, 2), 2, batch=2), layer(contraction, 96, 128, (2, 3, 7), 2)]
    check(general, plan, HOST, sizes=sizes, is_uneven=True)


def test_one_kernel_takes_any_parts_groups_and_blocks():
    general, plan = code_of(class_of(decoder(64, 64, 64, (20, 20, 20))), HOST)
    sizes = [
        decoder(16, 16, 32, (9, 13, 14), members=4),
        decoder(32, 80, 160, (3, 5, 6)),
        decoder(48, 16, 96, (2, 3, 21), batch=3, members=16),
    ]
    assert all(map(general.holds, sizes))
    check(general, plan, HOST, sizes=sizes[::2])
    check(general, plan, HOST, sizes=sizes[1:2], is_uneven=True)


@pytest.mark.parametrize(("contraction", "stride", "turn"), [("data", 2, 1), ("weights", 1, 2)])
def test_one_kernel_takes_the_gradients_of_any_width(contraction, stride, turn):
    machines = list(runnable_machines().values())
    machine = machines[-turn % len(machines)]
    general, plan = code_of(class_of(layer(contraction, 64, 64, (20, 20, 20), stride)), machine, threads=8)
    shapes = [(32, 64, (5, 6, 9)), (160, 64, (2, 3, 2)), (64, 192, (3, 2, 5))]
    sizes = [layer(contraction, *shape, stride, batch=2) for shape in shapes]
    assert all(map(general.holds, sizes))
    check(general, plan, machine, sizes=sizes)


@pytest.mark.parametrize("threads", [2, 8, 32])
@pytest.mark.parametrize(("width", "edge"), [(64, 40), (128, 20), (128, 16), (512, 12), (320, 8)])
def test_derived_blocks_leave_few_threads_idle(width, edge, threads):
    problem, machine = layer("forward", width, width, [edge] * 3), MACHINES["avx512"]
    _, plan = code_of(class_of(problem), machine, threads)
    tiling = WinogradTiling(problem, machine, plan.knobs, False)
    assert tiling.blocks * tiling.chunks >= threads


@pytest.mark.parametrize(
    ("contraction", "channels", "filters", "outs", "stride"),
    [("data", 32, 48, (9, 10, 13), 2), ("weights", 48, 96, (9, 13, 14), 1)],
)
def test_narrow_layers_need_no_search_with_avx512(contraction, channels, filters, outs, stride):
    """The input gradient is large enough to be written past the caches, and the sum has several blocks."""
    problem, machine = layer(contraction, channels, filters, outs, stride), MACHINES["avx512"]
    general, plan = code_of(class_of(problem), machine)
    assert general.holds(problem)
    if HOST.isa == machine.isa:
        check(general, plan, machine, sizes=[problem])


@pytest.mark.parametrize("isa", [isa for isa in ISAS if isa in runnable_machines()])
def test_parts_that_share_a_line_keep_to_their_own_lanes(isa):
    """A sigmoid is not zero where its part has no channel."""
    parts = (
        Part(5, Normalization(5), Activation("sigmoid")),
        Part(14, upsampling=(2, 1, 2)),
        Part(3, Normalization(1)),
    )
    problem = replace(layer("forward", 22, 16, (4, 3, 6)), prologue=Prologue(parts))
    machine = runnable_machines()[isa]
    check(problem, plan_of("winograd", problem, machine), machine)
