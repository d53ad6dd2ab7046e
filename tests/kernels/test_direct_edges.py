"""Where the direct kernels transpose, step back or read in place: tails of each, at open sizes."""

from dataclasses import replace

import pytest

from support.convolutions import axis, conv, plan_of
from support.guarded import check, runnable_machines
from tvm_ops.kernels.registry import ALGORITHMS
from tvm_ops.planning.classes import class_of
from tvm_ops.planning.planner import compiled_for, shared_plan
from tvm_ops.problem.fusion import Epilogue, Part, Prologue

AVX512, AVX2, GENERIC = map(runnable_machines().get, ("avx512", "avx2", "generic"))


def pointwise(width):
    return [axis(2, 1), axis(3, 1), axis(width, 1)]


def check_menu(sizes, machine):
    plan = shared_plan(kind := class_of(sizes[0]), machine, 2)
    general = compiled_for(kind, plan, machine)
    assert all(map(general.holds, sizes))
    check(general, plan, machine, sizes=sizes)
    return plan


@pytest.mark.parametrize(
    ("problem", "parts", "machine"),
    [
        (conv("weights", 150, 70, pointwise(5)), 1, AVX512),
        (conv("weights", 21, 19, [axis(6, 2, 2, before=0)] * 3), 2, AVX2),
        (
            conv("weights", 12, 10, [axis(5), axis(4, 2), axis(6)], groups=2, weight_layout="ODHWI"),
            2,
            GENERIC,
        ),
    ],
)
def test_a_weight_gradient_is_transposed_as_its_parts_are_merged(problem, parts, machine):
    plan = plan_of("direct", problem, machine, parts=parts, swapped=0, block_h=1)
    _, merging, _ = ALGORITHMS["direct"].build(problem, machine, plan.knobs).run
    assert "place" in merging.results[0].axes
    check(problem, plan, machine, is_uneven=True)


def test_packing_transposes_any_whole_lines_of_channels():
    check_menu([conv("forward", *each, pointwise(7)) for each in ((96, 64), (32, 48), (272, 80))], AVX2)


def test_uneven_channels_get_a_tile_that_holds_all_filters():
    fused = {"prologue": Prologue((Part(24), Part(16))), "epilogue": Epilogue("float32", residual="before")}
    plan = check_menu([conv("forward", 40, 72, pointwise(width), **fused) for width in (2, 29)], AVX512)
    assert plan.knobs["columns"] == 5


@pytest.mark.parametrize("contraction", ["forward", "weights"])
def test_a_strided_stem_with_a_short_window_needs_no_search(contraction):
    sizes = [conv(contraction, 1, 32, [axis(edge, 4, 2, before=1)] * 3) for edge in (6, 14)]
    assert check_menu(sizes, AVX512).algorithm == "direct"


@pytest.mark.parametrize(
    ("contraction", "kernel", "machine"), [("forward", 1, AVX512), ("forward", 3, AVX2), ("data", 1, GENERIC)]
)
def test_a_head_reads_its_rows_where_they_lie(contraction, kernel, machine):
    windows = ([axis(4, 1), axis(5, kernel, before=0), axis(width, kernel, before=0)] for width in (37, 4))
    sizes = [conv(contraction, 10, 6, axes, "NCDHW", 2, groups=2) for axes in windows]
    plan = plan_of("direct_rows", kind := class_of(sizes[0]), machine, staged=0, prefetched=1, unrolled=0)
    assert 0 in ALGORITHMS["direct_rows"].choices(kind, machine, 2)["staged"]
    check(kind, plan, machine, sizes=[each for each in sizes if kind.holds(each)])


def test_a_last_vector_that_steps_back_counts_once_in_the_moments():
    sizes = [conv("forward", 22, 22, [axis(edge, 3, 2)] * 3, groups=22) for edge in (11, 3)]
    check_menu([replace(each, epilogue=Epilogue(moment_groups=22)) for each in sizes], AVX512)
