"""One tuning result, and its line of JSON."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

import tvm_ops.kernels.registry  # noqa: F401  (defines every type of problem that a line may name)
from tvm_ops.kernels.algorithm import PACKING_SHARE
from tvm_ops.planning.records.migrations import VERSION, migrated
from tvm_ops.problem.base import Problem
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.fusion import Epilogue
from tvm_ops.problem.plan import Plan
from tvm_ops.workloads.layer import problem_of

_LONGEST_SECONDS = 1e9

Subject = tuple[Problem, str, str, str, int]


def essence(problem: Problem) -> Problem:
    """The problem without what has no bearing on the best plan."""
    if isinstance(problem, Conv):
        epilogue = Epilogue(moment_groups=problem.epilogue.moment_groups)
        return dataclasses.replace(problem, epilogue=epilogue, weight_layout="OIDHW")
    return problem


@dataclass(frozen=True)
class Record:
    """Our best plan for a problem on one CPU. Where oneDNN won, the plan serves machines that lack it."""

    problem: Problem
    cpu: str
    machine: str  # a name in MACHINES
    threads: int
    plan: Plan
    seconds: float
    pack_seconds: float = 0.0
    backend: str = "tvm"  # the winner
    dnnl_seconds: float | None = None  # with its share of packing
    among: str = "auto"  # the family of algorithms that was searched
    name: str = ""  # a label for people

    @property
    def subject(self) -> Subject:
        """What was measured. A later record with the same subject replaces an earlier one."""
        return essence(self.problem), self.among, self.cpu, self.machine, self.threads

    @property
    def cost(self) -> float:
        return self.seconds + PACKING_SHARE * self.pack_seconds

    def to_line(self) -> str:
        fields = {
            "version": VERSION,
            "name": self.name,
            "algorithm": self.plan.algorithm,
            "knobs": self.plan.knobs,
            "seconds": _rounded(self.seconds),
            "pack_seconds": _rounded(self.pack_seconds),
            "backend": self.backend,
            **({} if self.dnnl_seconds is None else {"dnnl_seconds": _rounded(self.dnnl_seconds)}),
            **({} if self.among == "auto" else {"among": self.among}),
            "cpu": self.cpu,
            "machine": self.machine,
            "threads": self.threads,
            "problem": self.problem.to_json(),
        }
        return json.dumps(fields)

    @staticmethod
    def from_line(line: bytes) -> "Record":
        """Raises ValueError, with the cause, on anything but a whole record of a known version."""
        if not line.strip():
            raise ValueError("it is blank")
        try:
            fields = json.loads(line.decode("utf-8-sig"))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"it is cut or is not JSON ({error})") from None
        if not isinstance(fields, dict):
            raise ValueError("it is not a JSON object")
        if not 1 <= (version := _field(fields, "version", int)) <= VERSION:
            raise ValueError(f"its version is {version}, and this release reads versions 1 to {VERSION}")
        knobs = _field(fields, "knobs", dict)
        plan = Plan.of(_field(fields, "algorithm", str), {knob: _field(knobs, knob, int) for knob in knobs})
        fields = _OPTIONAL | fields
        return Record(
            _problem(_field(fields, "problem", dict)),
            _field(fields, "cpu", str),
            _field(fields, "machine", str),
            _field(fields, "threads", int),
            migrated(plan, version),
            _seconds(fields, "seconds"),
            _seconds(fields, "pack_seconds"),
            _field(fields, "backend", str),
            None if fields["dnnl_seconds"] is None else _seconds(fields, "dnnl_seconds"),
            _field(fields, "among", str),
            _field(fields, "name", str),
        )


_OPTIONAL = {
    field.name: field.default
    for field in dataclasses.fields(Record)
    if field.default is not dataclasses.MISSING
}


def _rounded(seconds: float) -> float:
    return float(f"{seconds:.4g}")


def _field(fields: dict[str, Any], name: str, *types: type) -> Any:
    if name not in fields:
        raise ValueError(f"it lacks {name!r}")
    if type(fields[name]) not in types:
        raise ValueError(f"{name!r:.40} is {fields[name]!r:.40}, expected {types[0].__name__}")
    return fields[name]


def _seconds(fields: dict[str, Any], name: str) -> float:
    seconds = _field(fields, name, float, int)
    if not 0 <= seconds < _LONGEST_SECONDS:
        raise ValueError(f"{name!r} is {seconds!r:.40}, expected a time")
    return seconds


def _problem(fields: dict[str, Any]) -> Problem:
    try:
        return problem_of("it", fields)
    except ValueError as error:
        raise ValueError(f"this release does not know its problem ({error!s:.100})") from None
