"""The interface of an algorithm. Only `build` may import TVM, so that planning never does."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeVar

from tvm_ops.machine.table import Machine
from tvm_ops.problem.base import Problem
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.sizes import Extent, is_open

if TYPE_CHECKING:
    from tvm_ops.kernels.stages.launch import Launch

P = TypeVar("P", bound=Problem)
Choices = dict[str, tuple[int, ...]]

DERIVED = 0  # as a knob's value: the kernel works the count out from its extents

# A plain weight is packed on every call and a constant one only once. One plan serves both, so that
# they give the same bits; this is the share of the packing time that a plan is charged with.
PACKING_SHARE = 0.25


def streamed_if_over(nbytes: Extent, capacity: int) -> tuple[int, ...]:
    """The values of the knob `streamed`, with the usual one first. At an open size the kernel decides."""
    return (1, 0) if is_open(nbytes) or nbytes > capacity else (0, 1)


@dataclass(frozen=True)
class Estimate:
    """A plan's work: how many parallel tasks it makes, and their total cycles by cause.

    `model` names the set of fitted weights that scales the causes, if there is one.
    """

    tasks: Extent
    cycles: dict[str, float]
    model: str = ""


@dataclass(frozen=True)
class Launches:
    """Scheduled launches, in order. `pack` turns the operand "weight" into "packed", which `run` reads."""

    run: Sequence["Launch"]
    pack: Sequence["Launch"] = ()


class Algorithm(ABC, Generic[P]):
    """One way to solve one type of problem: a compute, its schedule and the knobs that size them."""

    name: str
    solves: type[Problem]
    family: str = "direct"  # what the `algorithm=` keyword calls it
    precision: str = "single"  # one in "half" serves only the problems that allow it
    fitted: tuple[str, ...] = ()  # knobs whose best value follows the exact size
    derivable: tuple[str, ...] = ()  # knobs that the kernel works out if one of them is DERIVED
    timed: tuple[str, ...] = ()  # knobs that only timings tell apart; untuned, they keep their first

    def declines(self, problem: P, machine: Machine) -> str | None:
        """Why this algorithm cannot solve the problem, or None if it can."""
        return None

    @abstractmethod
    def choices(self, problem: P, machine: Machine, threads: int) -> Choices:
        """The values of each knob, a sensible one first. Every combination gives a correct kernel."""

    def menu(self, kind: P, machine: Machine, threads: int) -> list[Knobs]:
        """A few plans for a class, whose code other layers share. Untuned, they take a search's place,
        so offer them only where no algorithm without a menu is faster."""
        return []

    def generalized(self, kind: P, machine: Machine, knobs: Knobs) -> P:
        """The problem that a class's plan is compiled for. The more it leaves open, the more share it."""
        return kind

    @abstractmethod
    def estimate(self, problem: P, machine: Machine, knobs: Knobs) -> Estimate | None:
        """The plan's work, or None for a plan that must not be used: too inexact, or too large."""

    @abstractmethod
    def build(self, problem: P, machine: Machine, knobs: Knobs) -> Launches:
        """Writes the compute and schedules it."""
