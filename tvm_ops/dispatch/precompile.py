"""Plans and compiles many kernels at once."""

import contextlib
import functools
import operator
from collections.abc import Iterable
from pathlib import Path

from tvm_ops.dispatch.choice import (
    Choice,
    Unplanned,
    bundles,
    choose,
    choose_for_class,
    code_of,
    is_at_hand,
    without_searching,
)
from tvm_ops.dispatch.compilation import WORKERS_FOR_ONE
from tvm_ops.machine.detection import host_machine
from tvm_ops.problem.base import Problem
from tvm_ops.runtime import cache, launcher
from tvm_ops.runtime.progress import waiting

_expected: set[Path] = set()  # the caches that have been looked at


def expect_compiling(most_workers: int | None = None) -> None:
    """For a front end that is about to need kernels. If the cache has none, the workers start now."""
    if bundles or (folder := cache.folder()) in _expected:
        return
    _expected.add(folder)
    if not cache.has_kernels():
        from tvm_ops.compiler import worker

        worker.start_workers(most_workers)


def compile_ahead(
    problems: Iterable[tuple[Problem, str]],
    threads: int,
    progress: bool = True,
    backend: str = "auto",
    every_size: bool = False,
) -> list[Choice]:
    """The choice for each (problem, algorithm) pair. What the cache lacks is made in parallel.

    If it lacks any, `every_size` adds the kernels that these layers would wait for at another size.
    """
    given = list(problems)
    wanted = list(dict.fromkeys(given))
    workers = min(threads, WORKERS_FOR_ONE + len(wanted) - 1)
    if wanted and backend != "dnnl":
        expect_compiling(workers)
    with contextlib.suppress(Unplanned), without_searching():
        found = {each: choose(each[0], threads, each[1], backend) for each in wanted}
        if all(map(is_at_hand, set(found.values()))):
            return [found[each] for each in given]
    from tvm_ops.compiler import worker

    begun: dict[object, object] = {}

    def prepare(problem: Problem, algorithm: str) -> None:
        chosen = [choose(problem, threads, algorithm, backend)]
        if every_size and chosen[0].backend == "tvm" and not chosen[0].bundled:
            from tvm_ops.planning.classes import classes_of

            with contextlib.suppress(ValueError):  # which is for a call at that size to raise
                chosen += [
                    choose_for_class(kind, host_machine(), threads, algorithm) for kind in classes_of(problem)
                ]
        for each in chosen:
            # No thread waits for a kernel that another has begun, while there is more to begin.
            if (
                each.backend == "tvm"
                and begun.setdefault((each.compiled_for, each.plan), mark := object()) is mark
            ):
                code_of(each)

    with waiting(progress):
        worker.start_workers(workers)
        # Those with a weight take the longest, and so go first.
        wanted.sort(key=lambda each: all(operand.name != "weight" for operand in each[0].inputs))
        jobs = [(launcher.load,), *((functools.partial(prepare, *each),) for each in wanted)]
        worker.in_parallel(operator.call, jobs, threads=workers)
    return [choose(problem, threads, algorithm, backend) for problem, algorithm in given]
