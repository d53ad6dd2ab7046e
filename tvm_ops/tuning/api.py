"""The public `tune`."""

import contextlib
import math
import os
import warnings
from collections.abc import Iterable
from pathlib import Path

from tvm_ops import dispatch
from tvm_ops.compiler.worker import check_installed
from tvm_ops.dispatch.recorder import Recording
from tvm_ops.planning.records import append, user_file
from tvm_ops.problem import arguments
from tvm_ops.runtime.threads import get_num_threads
from tvm_ops.tuning import report
from tvm_ops.tuning.jobs import in_layouts, jobs_of
from tvm_ops.tuning.test_inputs import check_room
from tvm_ops.workloads.files import Workloads, layers_of

_MOST_THREADS = 1024
_SECONDS = 20.0


def tune(
    workloads: Workloads,
    *,
    seconds: float | None = None,
    budget: float | None = None,
    trials: int | None = None,
    layouts: str | Iterable[str] | None = None,
    threads: int | None = None,
    dnnl: bool = True,
    again: bool = False,
    records: str | os.PathLike[str] | None = None,
    trial_log: str | os.PathLike[str] | None = None,
    rpc: str | None = None,
    key: str | None = None,
    progress: bool = True,
) -> list[report.TuneResult]:
    """Finds, checks and stores the fastest plan for each pass of each layer. Later calls use them.

    Args:
        workloads: A workload file's path, its entries, or what `record` collected.
        seconds: How long to search for each pass. By default 20, or what the budget allows.
        budget: Seconds for all passes together, spent on those where the network has most to gain.
        trials: The most candidates to try for each pass.
        layouts: Tune each layer in each of these, in place of its own.
        threads: Threads to time with. By default, as many as a call on the measuring machine would use.
        dnnl: Whether oneDNN is a candidate, where it is installed.
        again: Also tune the passes that `records` already holds for this CPU and thread count.
        records: The file to append to. By default the user's own, which calls read.
        trial_log: A file to append every timed trial to, in the format of records.
        rpc: HOST:PORT of a TVM RPC tracker, to measure on its workers registered under `key`.
        progress: Whether to show a progress bar and the before/after table.

    Each record is stored as soon as it is found, so an interrupted run resumes where it stopped.
    Raises MemoryError at once if some pass cannot fit, and RuntimeError at the end if one had no candidate
    that ran. A pass that other work disturbs is left untuned, with a warning.
    """
    for name, value in {"seconds": seconds, "budget": budget}.items():
        if value is not None and not arguments.real(name, value) > 0:
            raise ValueError(f"{name} must be above 0, not {value}")
    if budget == math.inf:
        raise ValueError("budget must be finite")
    seconds = seconds or (math.inf if budget else _SECONDS)
    trials = None if trials is None else arguments.integer("trials", trials)
    threads = None if threads is None else arguments.integer("threads", threads, 1, _MOST_THREADS)
    if (rpc is None) != (key is None):
        raise ValueError("rpc and key go together: the tracker's HOST:PORT, and the key of its workers")
    layers = in_layouts(
        layers_of(workloads), [layouts] if isinstance(layouts, str) else layouts and [*layouts]
    )
    jobs = jobs_of(layers, workloads.calls() if isinstance(workloads, Recording) and not layouts else None)
    if rpc is None:
        threads = threads or get_num_threads()
        for job in jobs:
            check_room(job.problem, f"tuning {job.name}")
    check_installed()
    records, trial_log = Path(records or user_file()), Path(trial_log) if trial_log else None
    for path in filter(None, (records, trial_log)):
        append(path, [])  # fails now, rather than after the first search

    from tqdm import tqdm

    from tvm_ops.tuning.measurer import WHEN_BUSY
    from tvm_ops.tuning.task_scheduler import TaskScheduler
    from tvm_ops.tuning.trials import SearchOptions

    options = SearchOptions(seconds, trials, compilers=None if rpc else threads)
    scheduler = TaskScheduler(options, budget, threads, dnnl, again, records, trial_log, rpc, key)
    width = max((len(job.name) for job in jobs), default=0)
    show = tqdm.write if progress else lambda text: None
    results = []
    show(report.heading(width))
    try:
        with contextlib.closing(scheduler.run(jobs)) as finished:
            for result in tqdm(
                finished, "tuning", len(jobs), leave=False, disable=None if progress else True
            ):
                results.append(result)
                show(report.row(result, width))
    finally:
        dispatch.forget()
    show(f"{report.summary(results)}. The records are in {records}\n{report.total(results)}")
    if busy := sum(result.busy for result in results):
        warnings.warn(
            f"the machine was too busy to time {busy} of {len(results)} passes, and nothing was stored for "
            f"them. Tune again when it is idle, or set {WHEN_BUSY}=1",
            RuntimeWarning,
            stacklevel=2,
        )
    if failed := [result for result in results if result.failed]:
        raise RuntimeError(f"no candidate ran for {failed[0].name}: {failed[0].failures[0]}")
    return results
