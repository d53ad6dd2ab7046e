"""Counts what a pass would give a machine of many cores to do. Nothing is compiled or timed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tvm_ops.compiler.worker import call_in_worker
from tvm_ops.dispatch.choice import choose_for
from tvm_ops.dispatch.solver import is_worth_threads
from tvm_ops.kernels.registry import ALGORITHMS
from tvm_ops.machine.table import Machine
from tvm_ops.problem.base import ITEM_BYTES, Problem
from tvm_ops.problem.plan import Plan
from tvm_ops.problem.sizes import Extent, ceil_div, evaluator
from tvm_ops.tuning.jobs import label
from tvm_ops.workloads.layer import Layer


@dataclass(frozen=True)
class Count:
    """Field names are the keys of `--json`."""

    name: str
    which: str
    layout: str
    algorithm: str
    tasks: list[int]  # of each parallel loop
    busy: float  # the share of the cores' time that tasks fill, with each loop weighted by its bytes
    mbytes: float  # of the operands and shared scratch, once for each loop that uses them
    gflop: float


def count(layer: Layer, which: str, machine: Machine, cores: int) -> Count:
    """Of the kernel that a call on that many threads would run."""
    problem = layer.problem(which)
    choice = choose_for(problem, machine, cores, layer.algorithm_of(which))
    loops = call_in_worker(f"{__name__}:loops_of", choice.compiled_for, choice.plan, machine, problem.extents)
    threads, moved = cores if is_worth_threads(problem) else 1, sum(nbytes for _, nbytes in loops)
    longest = sum(nbytes * ceil_div(tasks, threads) / tasks for tasks, nbytes in loops if tasks)
    return Count(
        label(layer), which, getattr(layer, "layout", ""), choice.plan.algorithm,
        [tasks for tasks, _ in loops], moved / cores / longest, moved / 1e6, problem.flops / 1e9,
    )  # fmt: skip


def loops_of(kind: Problem, plan: Plan, machine: Machine, extents: Sequence[int]) -> list[tuple[int, int]]:
    """The tasks and the bytes of each launch, in an ordinary call with these extents. Runs in a worker."""
    from tvm_ops.kernels.stages.axes import OWN

    value, loops = evaluator(extents), []
    for launch in ALGORITHMS[plan.algorithm].build(kind, machine, plan.knobs).run:
        if launch.is_rare:
            continue
        shared = [each for each in launch.memories if not each.op.name.startswith(OWN)]
        loops.append(
            (value(math.prod(launch.task.grid.values())), sum(_bytes(each, value) for each in shared))
        )
    return loops


def _bytes(tensor: Any, value: Callable[[Extent], int]) -> int:
    from tvm import sym, tirx

    from tvm_ops.kernels.stages.markers import SIZE_OF_VARIABLE, index

    total = math.prod(tensor.shape, start=index(ITEM_BYTES[str(tensor.dtype)]))
    analyzer = sym.Analyzer()
    for variable in tirx.analysis.undefined_vars(total):
        analyzer.bind(variable, index(value(SIZE_OF_VARIABLE[variable.name])))
    return int(analyzer.simplify(total))


def table(counts: Sequence[Count], cores: int) -> str:
    titles = [f"{each.name} {each.which} {each.layout}" for each in counts]
    width = max(map(len, titles))
    lines = [f"{'':{width}}{'tasks':>22}{f'busy of {cores}':>13}{'MB':>10}{'flop/byte':>11}  algorithm"]
    for title, each in zip(titles, counts, strict=True):
        figures = f"{each.busy:13.0%}{each.mbytes:10.2f}{1e3 * each.gflop / each.mbytes:11.1f}"
        lines.append(f"{title:{width}}{'+'.join(map(str, each.tasks)):>22}{figures}  {each.algorithm}")
    return "\n".join(lines)
