"""What tuning achieved, as values and as the rows of a table."""

import statistics
from dataclasses import dataclass


@dataclass(frozen=True)
class TuneResult:
    """One operator pass. Times are the tuner's objective: the run, plus a share of packing the weight."""

    name: str
    winner: str = ""  # an algorithm's name or "dnnl"; empty if no candidate ran or the machine was busy
    before_seconds: float | None = None
    after_seconds: float | None = None
    dnnl_seconds: float | None = None
    trials: int = 0  # zero if an earlier run had tuned it
    failures: tuple[str, ...] = ()  # one for each rejected candidate
    busy: bool = False  # other work spoiled the timings, so nothing was stored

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
    winner = result.winner + ("" if result.trials else " (tuned earlier)") if result.winner else "failed"
    winner = "not tuned: the machine was busy" if result.busy else winner
    line = f"{result.name:{width}}{before:>11}{after:>11}{speedup:>10}{dnnl:>11}{result.trials:8}  {winner}"
    return "\n    rejected ".join([line, *result.failures])


def summary(results: list[TuneResult]) -> str:
    speedups = [result.speedup for result in results if result.speedup]
    mean = f", mean speed-up {statistics.geometric_mean(speedups):.2f}x" if speedups else ""
    tuned = sum(bool(result.trials and result.winner) for result in results)
    return f"Tuned {tuned} of {len(results)} passes{mean}"
