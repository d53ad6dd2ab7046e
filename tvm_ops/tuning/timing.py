"""The one timer of the tuner and the benchmarks."""

import math
import time
import timeit
from collections.abc import Callable, Sequence

import numpy as np

_TURN_SECONDS = 0.003  # short enough that a turn often escapes interruption
_FAR_BEHIND, _LEAST_ROUNDS = 1.6, 3  # a call this much slower than the best may stop after that many rounds


def time_interleaved(
    calls: Sequence[Callable[[], object]],
    seconds: float,
    rounds: int,
    clock: Callable[[], float] = time.perf_counter,
    drop_slow: bool = False,
) -> list[float]:
    """Each call's time in the calmest round, from its median ratio to the others within a round.

    Calls take turns for `seconds` and at least `rounds`, so that a change in the machine's load meets them
    all. A shared host's speed swings by more than good plans differ, so best times would rank them by luck.
    """
    logs: list[np.ndarray] = []
    best, deadline = np.full(len(calls), math.inf), clock() + seconds
    while len(logs) < rounds or clock() < deadline:
        times = np.full(len(calls), math.nan)
        for index, call in enumerate(calls):
            if not drop_slow or len(logs) < _LEAST_ROUNDS or best[index] <= _FAR_BEHIND * best.min():
                repeats = max(1, round(_TURN_SECONDS / best[index]))
                times[index] = max(timeit.timeit(call, timer=clock, number=repeats) / repeats, 1e-9)
        best = np.fmin(best, times)
        logs.append(np.log(times))
    levels = np.nanmedian(logs - np.nanmedian(logs, axis=0), axis=1, keepdims=True)
    return np.exp(np.nanmedian(logs - levels, axis=0) + levels.min()).tolist()
