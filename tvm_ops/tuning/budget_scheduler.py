"""Divides a budget among passes, so that the network gains most.

A search's gain is taken to be a share of its pass's time in the network, and to level off as
s / (s + HALF_GAIN_SECONDS) after s seconds. The sum is then largest when every search ends on the same slope.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tvm_ops.problem.base import Problem
from tvm_ops.problem.conv import Conv

HALF_GAIN_SECONDS = 2.0
_PLAN_HEADROOM = 0.08  # of the cost model's plan over the best, in the shipped trials
_IDLE_POSITIONS = 2.0  # of a class's tiles and blocks, past the end of an edge


class PassProfile(NamedTuple):
    seconds: float  # of all of the pass's calls
    overhead: float  # of tuning it at all: planning, the last timing and the check
    headroom: float = _PLAN_HEADROOM

    @property
    def weight(self) -> float:
        return self.seconds * self.headroom


def headroom_of(problem: Problem, compiled_for: Problem) -> float:
    """The share of its time that a search may save. A class's kernel wastes more the shorter the edges."""
    if compiled_for == problem or not isinstance(problem, Conv):
        return _PLAN_HEADROOM
    edge = math.prod(axis.out for axis in problem.axes) ** (1 / 3)
    return float(_PLAN_HEADROOM + _IDLE_POSITIONS / (edge + _IDLE_POSITIONS))


def divide_budget(profiles: Sequence[PassProfile], budget: float) -> list[float]:
    """The seconds of search for each pass, heaviest first. One not worth its overhead gets none."""
    best, most = [0.0] * len(profiles), 0.0
    for count in range(1, len(profiles) + 1):
        served = profiles[:count]
        room = budget + sum(HALF_GAIN_SECONDS - profile.overhead for profile in served)
        level = room / sum(math.sqrt(profile.weight) for profile in served)
        seconds = [level * math.sqrt(profile.weight) - HALF_GAIN_SECONDS for profile in served]
        if seconds[-1] <= 0:
            break
        gain = sum(
            profile.weight * s / (s + HALF_GAIN_SECONDS) for profile, s in zip(served, seconds, strict=True)
        )
        if gain > most:
            best[:count], most = seconds, gain
    return best
