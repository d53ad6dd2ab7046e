"""Why a problem runs the way it does."""

from dataclasses import dataclass

from tvm_ops.dispatch.choice import why_not_dnnl
from tvm_ops.dispatch.solver import Solver
from tvm_ops.machine.detection import host_machine


@dataclass(frozen=True)
class Explanation:
    """`declined` gives each other candidate's reason. `following` holds a call's further kernels."""

    title: str
    backend: str
    algorithm: str
    knobs: dict[str, int]
    source: str
    scratch_bytes: int
    packed_bytes: int
    declined: dict[str, str]
    following: tuple["Explanation", ...] = ()
    precision: str = "single"  # of the kernel, whatever the call allows

    def __str__(self) -> str:
        rows = {
            "backend": self.backend,
            "algorithm": self.algorithm,
            "precision": self.precision,
            "knobs": " ".join(f"{knob}={value}" for knob, value in self.knobs.items()) or "none",
            "chosen by": self.source,
            "scratch": f"{self.scratch_bytes:,} bytes, and {self.packed_bytes:,} of packed weights",
            **{f"not {candidate}": reason for candidate, reason in self.declined.items()},
        }
        width = max(map(len, rows)) + 1
        lines = [self.title, *(f"  {label + ':':{width}} {value}" for label, value in rows.items())]
        return "\n".join([*lines, *map(str, self.following)])


def explanation(title: str, solver: Solver) -> Explanation:
    from tvm_ops.kernels.registry import ALGORITHMS, algorithms_for

    problem, choice, machine = solver.problem, solver.choice, host_machine()
    algorithm = solver.algorithm
    passed_over = f"could serve, but passed over by {choice.source}"
    declined = {}
    for each in algorithms_for(problem):
        if each.name != choice.plan.algorithm:
            excluded = None if algorithm in ("auto", each.family) else f"excluded by algorithm={algorithm!r}"
            declined[each.name] = each.declines(problem, machine) or excluded or passed_over
    if solver.backend == "tvm":
        declined["dnnl"] = "excluded by backend='tvm'"
    elif choice.bundled:
        declined["dnnl"] = "a bundle's kernel comes first"
    elif choice.backend != "dnnl":
        declined["dnnl"] = why_not_dnnl(problem, algorithm) or "could serve, but has won no tuning race"
    title = f"{title} on {machine.name}, {solver.threads} thread{'s' * (solver.threads > 1)}"
    plan, sizes = choice.plan, (solver.scratch_bytes, solver.packed_bytes)
    precision = ALGORITHMS[plan.algorithm].precision if plan.algorithm in ALGORITHMS else "single"
    return Explanation(
        title, choice.backend, plan.algorithm, plan.knobs, choice.source, *sizes, declined, (), precision
    )
