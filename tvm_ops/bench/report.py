"""What the benchmarks print: the machine, and the table and chart of single layers."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tvm_ops.machine.detection import cpu_name, host_machine

PEERS = {"over_onednn": "oneDNN", "over_torch": "PyTorch"}


@dataclass(frozen=True)
class Row:
    """Field names are the keys of `--json`."""

    name: str
    family: str
    which: str
    layout: str
    algorithm: str
    ms: float  # with a constant weight and a ready output
    plain_ms: float  # packing the weight and allocating the output too
    gflops: float
    gbytes: float
    bound: str  # "arithmetic" or "memory", whichever would take longer by itself
    limit_ms: float  # that time
    share_of_limit: float
    share_of_peak: float  # by the direct definition and main memory
    over_onednn: float | None
    over_torch: float | None

    @property
    def title(self) -> str:
        return f"{self.name} {self.which} {self.layout}"


def machine_line(threads: int) -> str:
    return f"{cpu_name()}, {host_machine().isa}, {threads} threads"


def heading(width: int) -> str:
    return f"{'':{width}}{'ms':>10}{'rate':>16}{'of limit':>9}{'oneDNN':>9}{'PyTorch':>9}  algorithm"


def line(row: Row, width: int) -> str:
    rate = f"{row.gflops:.1f} GFLOP/s" if row.bound == "arithmetic" else f"{row.gbytes:.1f} GB/s   "
    figures = f"{row.ms:10.3f}{rate:>16}{row.share_of_limit:9.0%}{_ratios([row])}"
    return f"{row.title:{width}}{figures}  {row.algorithm}"


def means(rows: list[Row], width: int) -> Iterator[str]:
    """For each layout: of each pass of a family, of the family, and of all."""
    groups: dict[tuple[str, ...], list[Row]] = {}
    for row in rows:
        for name in ((row.family, row.which), (row.family,), ("all",)) if row.family else (("all",),):
            groups.setdefault((row.layout, *name), []).append(row)
    for (layout, *names), members in sorted(groups.items()):
        yield f"{' '.join(['mean of', *names, layout]):{width + 35}}{_ratios(members)}"


def _ratios(rows: list[Row]) -> str:
    known = ([ratio for row in rows if (ratio := getattr(row, peer))] for peer in PEERS)
    return "".join(f"{statistics.geometric_mean(each):8.2f}x" if each else f"{'-':>9}" for each in known)


def plot(rows: list[Row], caption: str, path: Path) -> None:
    """The speed over each peer, or the share of its limit where there is no peer."""
    from matplotlib.figure import Figure

    series = {field: name for field, name in PEERS.items() if any(getattr(row, field) for row in rows)}
    figure = Figure(figsize=(9, 1.5 + 0.2 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for field, name in (series or {"share_of_limit": "its limit"}).items():
        axes.plot([getattr(row, field) for row in rows], range(len(rows)), "o", label=f"speed over {name}")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(rows)), [row.title for row in rows], parse_math=False, fontsize=8)
    axes.set_ylim(len(rows), -1)
    axes.set_title(caption, parse_math=False, fontsize=10)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=2)
    figure.savefig(path)
