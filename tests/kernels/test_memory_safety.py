"""Every algorithm in every layout against guard pages. tests/long/soak.py runs many more such cases."""

from dataclasses import replace
from random import Random

import pytest

from support.convolutions import conv, plan_of
from support.guarded import check, runnable_machines
from support.random_problems import random_case, shared_case
from tvm_ops.kernels.direct import menu
from tvm_ops.kernels.registry import ALGORITHMS
from tvm_ops.planning.classes import class_of
from tvm_ops.planning.planner import default_plan
from tvm_ops.problem.base import LAYOUTS, Axis
from tvm_ops.problem.channelwise import Reorder

MACHINES = list(runnable_machines().values())
BLOCKED = ("NCDHW8c", "NCDHW16c")
UNSERVED = {
    **dict.fromkeys(
        ("row_take", "separable_resample", "separable_labels", "row_min_max", "row_window_mean"),
        ("NDHWC", *BLOCKED),
    ),
    "block_grid_sample": BLOCKED,
    **dict.fromkeys(("tiled_product", "online_attention"), ("NDHWC", *BLOCKED)),
    **dict.fromkeys(("vector_arange", "row_accumulate"), BLOCKED),
    "pool_strips": ("NCDHW", *BLOCKED),
    "spread_average_gradient": ("NDHWC", *BLOCKED),
    **dict.fromkeys(
        ("vector_elementwise", "tiled_softmax", "tiled_layer_norm", "tiled_argmax", "row_resize"), BLOCKED
    ),
}


@pytest.mark.parametrize(
    ("name", "layout"),
    [(name, layout) for name in ALGORITHMS for layout in LAYOUTS if layout not in UNSERVED.get(name, ())],
)
def test_stays_inside_its_buffers(name, layout):
    turn = list(ALGORITHMS).index(name) + LAYOUTS.index(layout)
    machine = MACHINES[turn % len(MACHINES)]
    case = random_case(
        Random(name + layout), ALGORITHMS[name], layout, machine, turn % 2, opened=turn % 3 > 0
    )
    assert case, f"{name} no longer serves {layout} on {machine.name}"
    problem, plan, sizes = case
    check(problem, plan, machine, sizes=sizes, is_uneven=True)


def test_a_strided_load_of_one_live_lane_reads_no_other():
    """Each row of the source has one cell, and the last lies at the end of its buffer."""
    problem = conv("weights", 4, 9, [Axis(), Axis(1, 1, 2, before=1), Axis(1, 1, stride=2)], "NCDHW", batch=2)
    kind, machine = class_of(problem), runnable_machines()["avx512"]
    knobs = {"block_tiles": 32, "channels": 1, "rows": 6, "run": 4, "prefetched": 1}
    check(kind, plan_of("winograd_phases", kind, machine, **knobs), machine, sizes=[problem])


def of_conv(contraction, kernel):
    """A lone vector of channels would stay fixed."""
    return lambda each: (
        (each.contraction, each.axes[2].kernel) == (contraction, kernel)
        and 16 not in each.extents[7:9]
        and (kernel > 1 or each.filters > 16)
    )


SHARED = {
    "pointwise": ("direct", of_conv("forward", 1)),
    "deconvolution": ("direct", of_conv("data", 2)),
    "its weight gradient": ("direct", of_conv("weights", 2)),
    "stem": ("direct", of_conv("forward", 3)),
    "head": ("direct_rows", of_conv("forward", 3)),
    "depthwise": ("depthwise_strips", of_conv("forward", 3)),
    "pooling": ("pool_strips", lambda problem: not problem.backward),
    "its gradient": ("pool_strips", lambda problem: problem.backward and problem.channels > 16),
}


@pytest.mark.parametrize("layer", SHARED)
def test_one_kernel_serves_many_widths(layer, monkeypatch):
    monkeypatch.setattr(menu, "cpu_name", lambda: "AMD EPYC")  # Intel's has no weight gradient
    (name, wanted), machine = SHARED[layer], MACHINES[list(SHARED).index(layer) % len(MACHINES)]
    if layer in ("its weight gradient", "stem", "head"):
        machine = runnable_machines()["avx512"]  # no other has a menu for these
    general, plan, sizes = shared_case(Random(layer), ALGORITHMS[name], machine, wanted)
    assert len({each.extents[7:9] for each in sizes}) > 1
    check(general, plan, machine, sizes=sizes)


@pytest.mark.filterwarnings("ignore")
def test_the_guards_catch_a_kernel_that_is_one_element_too_long(monkeypatch):
    from support import guarded

    problem, machine = Reorder(1, 1, (1, 1, 32), "NCDHW"), MACHINES[0]
    plan, longer = default_plan(problem, machine, 1), replace(problem, size=(1, 1, 33))
    kernel = guarded.compiled(longer, plan, machine)
    monkeypatch.setattr(guarded, "compiled", lambda *_: kernel)
    with pytest.raises(AssertionError, match="SIGSEGV"):
        check(problem, plan, machine)
