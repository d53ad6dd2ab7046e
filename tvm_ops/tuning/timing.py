"""The stopwatch that the tuner and the benchmark share."""

import math
import time
import timeit
from collections.abc import Callable, Sequence

_TURN_SECONDS = 0.01  # short enough that a turn often escapes interruption
_SURE_SECONDS = 0.05  # a call this long is not slow from cold caches alone


def race(
    calls: Sequence[Callable[[], object]],
    seconds: float,
    rounds: int,
    hopeless: float = math.inf,
) -> list[float]:
    """The best time of each call. They take turns, so that a change in the machine's load meets them all.

    It lasts `seconds` and at least `rounds`. A call `hopeless` times slower than the leader drops out.
    """
    best = [math.inf] * len(calls)
    running = list(range(len(calls)))
    deadline, done = time.perf_counter() + seconds, 0
    while running and (done < rounds or time.perf_counter() < deadline):
        for index in running:
            repeats = max(1, round(_TURN_SECONDS / best[index]))
            best[index] = min(best[index], timeit.timeit(calls[index], number=repeats) / repeats)
        done += 1
        limit = max(hopeless * min(best), _SURE_SECONDS if done == 1 else 0.0)
        running = [index for index in running if best[index] <= limit]
    return best
