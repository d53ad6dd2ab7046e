"""The benchmark's table and chart."""

import statistics
from collections.abc import Iterator
from pathlib import Path

from tvm_ops.bench.measure import Row

PEERS = {"over_onednn": "oneDNN", "over_torch": "PyTorch"}


def title(row: Row) -> str:
    return f"{row.name} {row.which} {row.layout}"


def heading(width: int) -> str:
    return f"{'':{width}}{'ms':>10}{'rate':>16}{'of peak':>9}{'oneDNN':>9}{'PyTorch':>9}  algorithm"


def line(row: Row, width: int) -> str:
    rate = f"{row.gflops:.1f} GFLOP/s" if row.bound == "arithmetic" else f"{row.gbytes:.1f} GB/s   "
    figures = f"{row.ms:10.3f}{rate:>16}{row.share_of_peak:9.0%}{_ratios([row])}"
    return f"{title(row):{width}}{figures}  {row.algorithm}"


def means(rows: list[Row], width: int) -> Iterator[str]:
    families = dict.fromkeys(row.family for row in rows if row.family)
    groups = {f"mean of {family}": [row for row in rows if row.family == family] for family in families}
    for name, members in (groups | {"mean of all": rows}).items():
        yield f"{name:{width + 35}}{_ratios(members)}"


def _ratios(rows: list[Row]) -> str:
    known = ([ratio for row in rows if (ratio := getattr(row, peer))] for peer in PEERS)
    return "".join(f"{statistics.geometric_mean(each):8.2f}x" if each else f"{'-':>9}" for each in known)


def plot(rows: list[Row], caption: str, path: Path) -> None:
    """The speed over each peer, or the share of peak where there is no peer."""
    from matplotlib.figure import Figure

    series = {field: name for field, name in PEERS.items() if any(getattr(row, field) for row in rows)}
    figure = Figure(figsize=(9, 1.5 + 0.2 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for field, name in (series or {"share_of_peak": "the machine's peak"}).items():
        axes.plot([getattr(row, field) for row in rows], range(len(rows)), "o", label=f"speed over {name}")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(rows)), map(title, rows), parse_math=False, fontsize=8)
    axes.set_ylim(len(rows), -1)
    axes.set_title(caption, parse_math=False, fontsize=10)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=2)
    figure.savefig(path)
