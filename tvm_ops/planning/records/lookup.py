"""Finds the record that serves a problem."""

import functools
import warnings
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from tvm_ops import autotune_logs
from tvm_ops.kernels.registry import ALGORITHMS
from tvm_ops.machine.detection import cpu_name
from tvm_ops.machine.table import MACHINES, Machine
from tvm_ops.planning import planner
from tvm_ops.planning.records.files import read
from tvm_ops.planning.records.record import Record, essence
from tvm_ops.problem.base import Problem
from tvm_ops.problem.plan import Plan
from tvm_ops.runtime.folders import data_folder

_Index = dict[tuple[Problem, str], list[tuple[int, Record]]]


@dataclass(frozen=True)
class Match:
    plan: Plan
    prefers_dnnl: bool
    source: str


def user_file() -> Path:
    return data_folder() / "records.jsonl"


def shipped_file(isa: str) -> Path:
    return Path(autotune_logs.__path__[0], f"{isa}.jsonl")


def find(
    problem: Problem, machine: Machine, threads: int, family: str = "auto", cpu: str | None = None
) -> Match | None:
    """The closest record whose plan suits: the user's own first, then those shipped."""
    cpu = cpu or cpu_name()

    def closeness(entry: tuple[int, Record]) -> tuple[int, ...]:
        line, record = entry
        return (
            record.cpu == cpu,
            record.machine == machine.name,
            -abs(record.threads - threads),
            record.problem == problem,
            line,
        )

    for origin, path in (("user", user_file()), ("shipped", shipped_file(machine.isa))):
        entries = _index(path).get((essence(problem), machine.isa), [])
        for line, record in sorted(entries, key=closeness, reverse=True):
            plan = record.plan
            if _answers(record, family) and planner.suits(problem, plan, machine, threads):
                # A plan carries over to another CPU, but the outcome of a race with oneDNN does not.
                won_here = record.backend == "dnnl" and (record.cpu, record.machine) == (cpu, machine.name)
                return Match(plan, won_here and family == "auto", f"{origin} record, {path} line {line}")
    return None


def _answers(record: Record, family: str) -> bool:
    """The best plan of all is the best of its family too, but not the other way round."""
    algorithm = ALGORITHMS.get(record.plan.algorithm)
    return algorithm is not None and family in (record.among, algorithm.family)


def _index(path: Path) -> _Index:
    try:
        status = path.stat()
        return _index_of_version(path, status.st_mtime_ns, status.st_size)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        warnings.warn(f"going on without the tuning records in {path}: {error.strerror}", stacklevel=1)
        return {}


@functools.lru_cache(maxsize=8)
def _index_of_version(path: Path, *version: int) -> _Index:
    index: _Index = defaultdict(list)
    for line, record in read(path).items():
        if machine := MACHINES.get(record.machine):
            index[essence(record.problem), machine.isa].append((line, record))
    return index
