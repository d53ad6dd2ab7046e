"""Finds the record that serves a problem."""

import functools
import math
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from tvm_ops import autotune_logs
from tvm_ops.kernels.registry import ALGORITHMS
from tvm_ops.machine.detection import cpu_name, is_intel
from tvm_ops.machine.table import MACHINES, Machine
from tvm_ops.planning import planner
from tvm_ops.planning.classes import class_of
from tvm_ops.planning.records.files import read
from tvm_ops.planning.records.record import Record, essence
from tvm_ops.problem.base import Problem
from tvm_ops.problem.conv import SIZE_EXTENTS, Conv
from tvm_ops.problem.fusion import Epilogue, Prologue
from tvm_ops.problem.plan import Plan
from tvm_ops.problem.sizes import Extent
from tvm_ops.runtime.folders import records_file

_SHIPPED, _NEAR_OCTAVES = "shipped", 4
_Index = dict[tuple[Problem, str], list[tuple[int, Record]]]


@dataclass(frozen=True)
class Match:
    plan: Plan
    prefers_dnnl: bool
    source: str


def user_file() -> Path:
    return records_file()


@functools.cache
def shipped_file(isa: str) -> Path:
    return Path(autotune_logs.__path__[0], f"{isa}.jsonl")


def find(
    problem: Problem, machine: Machine, threads: int, family: str = "auto", cpu: str | None = None
) -> Match | None:
    """The closest record of this very size whose plan suits: the user's own first, then those shipped."""
    cpu = cpu or cpu_name()
    for source, record in _closest(problem, machine, threads, family, cpu):
        if essence(record.problem) != essence(problem):
            continue
        plan = _usable_plan(source, record, problem, machine)
        if plan and (record.threads == threads or planner.keeps_busy(problem, plan, machine, threads)):
            # A plan carries over to another CPU, but the outcome of a race with oneDNN does not.
            won_here = record.backend == "dnnl" and (record.cpu, record.machine) == (cpu, machine.name)
            return Match(plan, won_here and family == "auto", source)
    return None


def guide(kind: Problem, machine: Machine, threads: int, family: str = "auto") -> Match | None:
    """The closest record of any size in the class `kind`, with any prologue and epilogue.

    One that is shipped must be of about the typical volume, and is not worth giving up a shared kernel for.
    """
    wanted = _unfused(kind)
    for source, record in _closest(kind, machine, threads, family, cpu_name()):
        if source.startswith(_SHIPPED) and (
            _octaves_apart(record.problem, kind) > _NEAR_OCTAVES
            or planner.shared_plan(kind, machine, threads, family)
        ):
            continue
        if _unfused(class_of(record.problem)) != wanted:
            continue
        if plan := _usable_plan(source, record, record.problem, machine):
            return Match(plan, False, source)
    return None


def recorded_extents(machine: Machine) -> set[tuple[object, ...]]:
    """`find` has nothing for a problem with any others."""
    indices = (_index(path, _version_of(path)) for _, path in _files(machine))
    return {tuple(each.problem.extents) for index in indices for layer in index.values() for _, each in layer}


def _files(machine: Machine) -> tuple[tuple[str, Path], ...]:
    return ("user", user_file()), (_SHIPPED, shipped_file(machine.isa))


def _unfused(problem: Problem) -> Problem:
    if isinstance(problem, Conv):
        return essence(replace(problem, prologue=Prologue(), epilogue=Epilogue()))
    return problem


def _layer_of(problem: Problem) -> Problem:
    return _unfused(problem).with_extents([1] * len(_sizes_of(problem)))


def _sizes_of(problem: Problem) -> tuple[Extent, ...]:
    """The extents that a class may leave open."""
    return problem.extents[: SIZE_EXTENTS + 1] if isinstance(problem, Conv) else problem.extents


def _octaves_apart(first: Problem, second: Problem) -> int:
    return round(abs(math.log2(float(first.volume) / float(second.volume))))


def _closest(
    problem: Problem, machine: Machine, threads: int, family: str, cpu: str
) -> Iterator[tuple[str, Record]]:
    """The layer's records at every size, each with where it stands."""

    def closeness(entry: tuple[int, Record]) -> tuple[int, ...]:
        line, record = entry
        alike = record.problem.with_extents(_sizes_of(problem)) == problem
        kin = record.cpu == cpu, is_intel(record.cpu) == is_intel(cpu), record.machine == machine.name
        return *kin, -abs(record.threads - threads), -_octaves_apart(record.problem, problem), alike, line

    for origin, path in _files(machine):
        entries = _index(path, _version_of(path)).get((_layer_of(problem), machine.isa), [])
        for line, record in sorted(entries, key=closeness, reverse=True):
            if _answers(record, family):
                yield f"{origin} record, {path} line {line}", record


@functools.lru_cache(4096)
def _usable_plan(source: str, record: Record, problem: Problem, machine: Machine) -> Plan | None:
    plan = planner.completed(problem, record.plan, machine, record.threads)
    if reason := planner.objection(problem, plan, machine, record.threads):
        _warn_once(source, record, reason)
    return None if reason else plan


@functools.cache
def _warn_once(source: str, record: Record, reason: str) -> None:
    warnings.warn(f"{source} cannot be used, since {reason}. Tune that layer again.", stacklevel=1)


def _answers(record: Record, family: str) -> bool:
    """The best plan of all is the best of its family too, but not the other way round."""
    algorithm = ALGORITHMS.get(record.plan.algorithm)
    return family in (record.among, algorithm and algorithm.family)


def _version_of(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError as error:
        if not isinstance(error, FileNotFoundError | NotADirectoryError):
            _warn_unread(path, error)
        return None
    return status.st_mtime_ns, status.st_size


def _warn_unread(path: Path, error: OSError) -> None:
    warnings.warn(f"going on without the tuning records in {path}: {error.strerror}", stacklevel=1)


@functools.lru_cache(maxsize=8)
def _index(path: Path, version: tuple[int, int] | None) -> _Index:
    index: _Index = defaultdict(list)
    try:
        found = read(path) if version else {}
    except OSError as error:
        _warn_unread(path, error)
        return index
    for line, record in found.items():
        if machine := MACHINES.get(record.machine):
            index[_layer_of(record.problem), machine.isa].append((line, record))
        else:
            _warn_once(f"{path} line {line}", record, f"this release knows no machine {record.machine!r:.40}")
    return index
