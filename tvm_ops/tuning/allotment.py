"""Divides a budget among passes, so that the network gains most.

A search's gain is taken to be in proportion to its pass's time in the network, and to level off as
s / (s + HALF_GAIN_SECONDS) after s seconds. The sum is then largest when every search ends on the same slope.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

HALF_GAIN_SECONDS = 2.0


class Claim(NamedTuple):
    weight: float  # the seconds of all of the pass's calls
    overhead: float  # of tuning it at all: planning, the final and the check


def allot(claims: Sequence[Claim], budget: float) -> list[float]:
    """The seconds of search for each claim, heaviest first. One not worth its overhead gets none."""
    best, most = [0.0] * len(claims), 0.0
    for count in range(1, len(claims) + 1):
        served = claims[:count]
        room = budget + sum(HALF_GAIN_SECONDS - claim.overhead for claim in served)
        level = room / sum(math.sqrt(claim.weight) for claim in served)
        seconds = [level * math.sqrt(claim.weight) - HALF_GAIN_SECONDS for claim in served]
        if seconds[-1] <= 0:
            break
        gain = sum(
            claim.weight * s / (s + HALF_GAIN_SECONDS) for claim, s in zip(served, seconds, strict=True)
        )
        if gain > most:
            best[:count], most = seconds, gain
    return best
