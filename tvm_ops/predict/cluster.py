"""Spreads cases over a Dask cluster whose workers see the same files."""

import contextlib
import threading
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from tvm_ops.predict.cases import Case
from tvm_ops.predict.pipeline import Outcomes, Pipeline
from tvm_ops.predict.progress import progress_bar
from tvm_ops.predict.scans import read_scan
from tvm_ops.runtime.threads import get_num_threads, set_num_threads

_turn = threading.Lock()  # one scan takes all of a worker's threads
_held: dict[str, Any] = {}  # by run, the one model that a worker holds


def segment_on_cluster(address: str, pipeline: Pipeline, cases: Sequence[Case], progress: bool) -> Outcomes:
    try:
        import distributed
    except ModuleNotFoundError:
        raise ImportError("a scheduler needs the distributed package: pip install distributed") from None

    run, pipeline, waiting = (
        uuid.uuid4().hex,
        pipeline._replace(model=pipeline.model.absolute()),
        list(cases)[::-1],
    )
    with (
        distributed.Client(address, set_as_default=False) as client,
        progress_bar(progress, desc="Scans", total=len(cases), unit="scan") as bar,
    ):
        running: dict[Any, tuple[Case, str | None]] = {}
        finished = distributed.as_completed(loop=client.loop)
        try:
            while waiting or running:
                # One scan for each worker: Dask would give it one for each thread. With none, one waits.
                busy = {worker for _, worker in running.values()}
                idle = [worker for worker in client.nthreads() if worker not in busy]
                for worker in (idle or ([] if running else [None]))[: len(waiting)]:
                    case = waiting.pop()
                    place = {"workers": [worker], "allow_other_workers": True} if worker else {}
                    future = client.submit(_segment_case, run, pipeline, _absolute(case), pure=False, **place)
                    running[future] = case, worker
                    finished.add(future)
                case, _ = running.pop(future := next(finished))
                try:
                    failure = future.result()
                except distributed.KilledWorker:
                    failure = f"{case.channels[0]}: its workers died, perhaps for lack of memory"
                yield case, failure
                bar.update()
        finally:
            if client.status == "running" and not running:
                client.run(_release, run, on_error="ignore")


def _absolute(case: Case) -> Case:
    channels = tuple(path.absolute() for path in case.channels)
    return Case(channels, case.previous and case.previous.absolute(), case.mask.absolute())


def _segment_case(run: str, pipeline: Pipeline, case: Case) -> str | None:
    """Runs in a worker. A fault of the model is raised, and one of the case returned."""
    with _turn, _on_all_threads():
        trained, loaded = _held.get(run) or (pipeline.open_model(), None)
        try:
            scan = read_scan(case, trained.plans.reader)
        except ValueError as error:
            return str(error)
        if not loaded:
            for other in list(_held):
                _held.pop(other)[0].close()
            _held[run] = trained, None
            _held[run] = trained, (loaded := pipeline.load(trained, progress=False))
        recipe, networks = loaded
        return pipeline.run(case, scan, recipe, networks, progress=False)


@contextlib.contextmanager
def _on_all_threads() -> Iterator[None]:
    """Dask sets OMP_NUM_THREADS to 1, since it expects a task on each of a worker's threads."""
    from distributed import get_worker

    before = get_num_threads()
    set_num_threads(get_worker().state.nthreads)
    try:
        yield
    finally:
        set_num_threads(before)


def _release(run: str) -> None:
    if held := _held.pop(run, None):
        held[0].close()
