"""What tuning achieved, as values and as the rows of a table."""

import statistics
from dataclasses import dataclass


@dataclass(frozen=True)
class TuneResult:
    """One operator pass. Times are the tuner's objective: the run, plus a share of packing the weight."""

    name: str
    winner: str = ""  # an algorithm's name or "dnnl"; empty if nothing was stored
    before_seconds: float | None = None
    after_seconds: float | None = None
    dnnl_seconds: float | None = None
    trials: int = 0  # zero if an earlier run had tuned it, or the budget did not reach it
    failures: tuple[str, ...] = ()  # one for each rejected candidate
    busy: bool = False  # other work spoiled the timings, so nothing was stored
    calls: int = 1  # in the network

    @property
    def failed(self) -> bool:
        return bool(self.failures) and not self.winner and not self.busy

    @property
    def speedup(self) -> float | None:
        return (
            self.before_seconds / self.after_seconds if self.before_seconds and self.after_seconds else None
        )


def heading(width: int) -> str:
    return f"{'':{width}}  before ms   after ms  speed-up  oneDNN ms  trials  winner"


def row(result: TuneResult, width: int) -> str:
    times = (result.before_seconds, result.after_seconds, result.dnnl_seconds)
    before, after, dnnl = (f"{seconds * 1e3:.3f}" if seconds else "-" for seconds in times)
    speedup = f"{result.speedup:.2f}x" if result.speedup else "-"
    winner = (
        result.winner + ("" if result.trials else " (tuned earlier)") if result.winner else "left as it was"
    )
    winner = "failed" if result.failed else winner
    winner = "not tuned: the machine was busy" if result.busy else winner
    line = f"{result.name:{width}}{before:>11}{after:>11}{speedup:>10}{dnnl:>11}{result.trials:8}  {winner}"
    return "\n    rejected ".join([line, *result.failures])


def summary(results: list[TuneResult]) -> str:
    speedups = [result.speedup for result in results if result.speedup and result.winner]
    mean = f", mean speed-up {statistics.geometric_mean(speedups):.2f}x" if speedups else ""
    tuned = sum(bool(result.trials and result.winner) for result in results)
    return f"Tuned {tuned} of {len(results)} passes{mean}"


def total(results: list[TuneResult]) -> str:
    """The network's time: that of each pass, times its calls."""
    before = after = 0.0
    for result in results:
        before += result.calls * (result.before_seconds or result.after_seconds or 0)
        after += result.calls * (result.after_seconds or 0)
    if not after:
        return "No pass was timed."
    untimed = sum(result.after_seconds is None for result in results)
    without = f", without the {untimed} that were not timed" if untimed else ""
    times = f"{before * 1e3:.2f} ms before, {after * 1e3:.2f} ms after"
    return f"All passes{without}: {times} ({before / after:.2f}x)."
