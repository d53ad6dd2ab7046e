"""Runs an algorithm on copies of NCDHW operands whose channels lie last.

On NCDHW itself a task transposes each cell once for every tile that reads it, and a short row leaves its
block partly empty. A copy transposes each cell once, and the layer then shares the plans and the code of
channels last. Scratch must not grow with the volume, so only small volumes are copied.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

from tvm_ops.kernels.algorithm import Algorithm, Choices, Estimate, Launches
from tvm_ops.machine.table import Machine
from tvm_ops.problem.base import Operand
from tvm_ops.problem.channelwise import Reorder
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.sizes import CLASS_SPREAD, is_open

if TYPE_CHECKING:
    from tvm_ops.kernels.stages.launch import Launch

MOST_COPIED_BYTES = 20 << 20  # about as much as two threads' tiles may take
_MOST_OPEN_POSITIONS = 262144  # the class above that has no end
_BYTES_A_CYCLE = 3
_COPIES = {"x": "x_copy", "y": "y_copy"}


def _is_planar(problem: Conv) -> bool:
    return problem.x_layout == problem.y_layout == "NCDHW"


def _channels_last(problem: Conv) -> Conv:
    return replace(problem, x_layout="NDHWC", y_layout="NDHWC")


def _copied_bytes(problem: Conv) -> float:
    return float(problem.x.nbytes + problem.y.nbytes)


def _may_copy(problem: Conv, machine: Machine) -> bool:
    """A library's generic code has one class for all volumes."""
    if not _is_planar(problem) or problem.epilogue.residual or not machine.has_fma:
        return False
    if is_open(problem.volume):
        is_bounded = float(problem.volume) <= _MOST_OPEN_POSITIONS
        return is_bounded and _copied_bytes(problem) * CLASS_SPREAD <= MOST_COPIED_BYTES
    return _copied_bytes(problem) <= MOST_COPIED_BYTES


class Reordering(Algorithm[Conv]):
    """Gives another algorithm the knob `reordered`, for a problem in NCDHW."""

    def __init__(self, inner: Algorithm[Conv]) -> None:
        self._inner, self.name, self.solves = inner, inner.name, inner.solves
        self.family, self.precision = inner.family, inner.precision
        self.fitted, self.derivable, self.timed = inner.fitted, inner.derivable, inner.timed

    def declines(self, problem: Conv, machine: Machine) -> str | None:
        return self._inner.declines(problem, machine)

    def _may_reorder(self, problem: Conv, machine: Machine) -> bool:
        is_float = problem.x_dtype == problem.y_dtype == "float32"
        return (
            is_float and _may_copy(problem, machine) and not self.declines(_channels_last(problem), machine)
        )

    def choices(self, problem: Conv, machine: Machine, threads: int) -> Choices:
        found = self._inner.choices(problem, machine, threads)
        if not _is_planar(problem):
            return found
        if not self._may_reorder(problem, machine):
            return found | {"reordered": (0,)}
        last = self._inner.choices(_channels_last(problem), machine, threads)
        return {knob: tuple(dict.fromkeys(found[knob] + last[knob])) for knob in found} | {
            "reordered": (0, 1)
        }

    def menu(self, kind: Conv, machine: Machine, threads: int) -> list[Knobs]:
        if not self._may_reorder(kind, machine):
            return self._inner.menu(kind, machine, threads)
        return [
            {**knobs, "reordered": 1} for knobs in self._inner.menu(_channels_last(kind), machine, threads)
        ]

    def generalized(self, kind: Conv, machine: Machine, knobs: Knobs) -> Conv:
        """The copies need their channels. The launches between them are shared all the same."""
        return kind if knobs.get("reordered") else self._inner.generalized(kind, machine, knobs)

    def estimate(self, problem: Conv, machine: Machine, knobs: Knobs) -> Estimate | None:
        if not knobs.get("reordered"):
            return self._inner.estimate(problem, machine, knobs)
        found = self._inner.estimate(_channels_last(problem), machine, knobs)
        return found and replace(
            found, cycles=found.cycles | {"reorders": _copied_bytes(problem) / _BYTES_A_CYCLE}
        )

    def build(self, problem: Conv, machine: Machine, knobs: Knobs) -> Launches:
        if not knobs.get("reordered"):
            return self._inner.build(problem, machine, knobs)
        last = _channels_last(problem)
        if is_open(problem.volume):
            last = self._inner.generalized(last, machine, knobs)
        inner, run = self._inner.build(last, machine, knobs), []
        for operand in problem.inputs:
            if operand.name in _COPIES:
                run += _copying(
                    operand, replace(operand, name=_COPIES[operand.name], layout="NDHWC"), machine
                )
        run += [each.binding(_COPIES) for each in inner.run]
        if (result := problem.outputs[0]).name in _COPIES:
            run += _copying(replace(result, name=_COPIES[result.name], layout="NDHWC"), result, machine)
        return replace(inner, run=run)


def _copying(source: Operand, target: Operand, machine: Machine) -> list["Launch"]:
    from tvm_ops.kernels.copies.reorder import reorder

    batch, channels, depth, height, width = source.shape
    problem = Reorder(batch, channels, (depth, height, width), target.layout, layout=source.layout)
    knobs = {"positions": 64, "channels": 16 if channels % 32 else 32}
    return [each.binding({"x": source.name, "y": target.name}) for each in reorder(problem, machine, knobs)]
