"""The stopwatches of the benchmark and the tuner.

Calls take turns, so that a change in the machine's load meets them all.
"""

import math
import time
import timeit
from collections.abc import Callable, Sequence

import numpy as np

Call = Callable[[], object]
Clock = Callable[[], float]

_TURN_SECONDS = 0.01  # short enough that a turn often escapes interruption
_PAIRED_TURN_SECONDS = 0.003
_HOPELESS, _CHANCES = 1.6, 3  # a call this far behind the leader, after that many rounds, drops out


def race(calls: Sequence[Call], seconds: float, rounds: int, clock: Clock = time.perf_counter) -> list[float]:
    """The best time of each call. It lasts `seconds` and at least `rounds`."""
    best = [math.inf] * len(calls)
    deadline, done = clock() + seconds, 0
    while done < rounds or clock() < deadline:
        for index, call in enumerate(calls):
            repeats = max(1, round(_TURN_SECONDS / best[index]))
            best[index] = min(
                best[index], max(timeit.timeit(call, timer=clock, number=repeats) / repeats, 1e-9)
            )
        done += 1
    return best


def paired_race(
    calls: Sequence[Call], seconds: float, rounds: int, clock: Clock = time.perf_counter
) -> list[float]:
    """Each call's time in the calmest round, from its median ratio to the others within a round.

    A shared host's speed swings by more than good plans differ, so best times would rank them by luck.
    """
    logs: list[np.ndarray] = []
    best, deadline = np.full(len(calls), math.inf), clock() + seconds
    while len(logs) < rounds or clock() < deadline:
        times = np.full(len(calls), math.nan)
        for index, call in enumerate(calls):
            if len(logs) < _CHANCES or best[index] <= _HOPELESS * best.min():
                repeats = max(1, round(_PAIRED_TURN_SECONDS / best[index]))
                times[index] = max(timeit.timeit(call, timer=clock, number=repeats) / repeats, 1e-9)
        best = np.fmin(best, times)
        logs.append(np.log(times))
    levels = np.nanmedian(logs - np.nanmedian(logs, axis=0), axis=1, keepdims=True)
    return np.exp(np.nanmedian(logs - levels, axis=0) + levels.min()).tolist()
