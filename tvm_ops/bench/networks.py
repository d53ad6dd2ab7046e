"""Time whole PyTorch networks beside torch.compile, ONNX Runtime and OpenVINO, where installed."""

import argparse
import functools
import json
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO

import tvm_ops
from tvm_ops.bench import engines, model_scans, network_zoo
from tvm_ops.bench.engines import ENGINES, Setup
from tvm_ops.bench.network_zoo import NETWORKS
from tvm_ops.bench.report import machine_line
from tvm_ops.problem import arguments
from tvm_ops.problem.conv import PRECISIONS
from tvm_ops.tuning.timing import time_interleaved

_PEERS = [name for name in ENGINES if name not in engines.OURS]


def measure(name: str, setup: Setup, args: argparse.Namespace, folder: Path, table: TextIO) -> list[Any]:
    """A row of `--json` for each engine. They take turns in this process."""
    network = network_zoo.find(name)
    size, names = args.size or network.size, ["tvm_ops", *args.peers]
    setup, shapes = network.save(folder, setup, names, size, any_size=False), network.shapes_at(size)
    arrays, calls = engines.random_inputs(shapes), []
    rows: list[dict[str, Any]] = []
    expected = ENGINES["eager"].prepare(engines.source_of("eager", setup), setup)(*arrays)
    for engine in model_scans.usable(names, setup, table):
        source, began = engines.source_of(engine, setup), time.perf_counter()
        calls.append(functools.partial(ENGINES[engine].prepare(source, setup), *arrays))
        got, first = calls[-1](), time.perf_counter() - began
        error = engines.error_of(engine, got, "eager", expected, setup.autocast or setup.precision == "half")
        row: dict[str, Any] = {"network": name, "training": setup.training, "runner": engine, "scans": None}
        rows.append(row | {"first_run_seconds": first, "error": error, "peak_mb": None})
    print(f"{name:<14}       ms  over ours  first run (s)    error  peak MB", file=table)
    times = time_interleaved(calls, 0, args.rounds)
    for row, seconds in zip(rows, times, strict=True):
        row["ms"], peak = seconds * 1e3, ""
        if args.memory:
            row["peak_mb"] = model_scans.in_new_process(row["runner"], setup, [shapes], folder, None).peak_mb
            peak = f"{row['peak_mb']:9.0f}"
        line = "{runner:<14}{ms:9.2f}{0:10.2f}x{first_run_seconds:15.1f}{error:9.1e}{1}"
        print(line.format(seconds / times[0], peak, **row), file=table, flush=True)
    if not (args.train or args.autocast or args.precision or args.warm):
        sizes = model_scans.calls_around(size, network.step * (min(size) > network.step), network.shapes_at)
        scans = model_scans.compare(["eager", "tvm_ops"], setup, sizes, folder, table)
        for row in rows:
            row["scans"] = scans[row["runner"]]._asdict() if row["runner"] in scans else None
    return rows


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("tvm-ops bench networks", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NETWORK", help=f"{', '.join(NETWORKS)} (default: all)")
    add("--size", type=int, nargs=3, metavar=("D", "H", "W"), help="default: the network's own")
    add("--train", action="store_true", help="time a forward and a backward pass")
    add("--autocast", action="store_true", help="run under PyTorch's bfloat16 autocast")
    add("--precision", choices=PRECISIONS, help="of our kernels")
    add("--peers", nargs="*", metavar="PEER", help=f"{', '.join(_PEERS)} (default: all for that precision)")
    add("--rounds", type=int, default=5, help="timed runs of each (default: 5)")
    add("--threads", type=int, default=tvm_ops.get_num_threads(), help="default: as many as a call would use")
    add("--memory", action="store_true", help="also find each one's peak memory, in a new process")
    add("--warm", action="store_true", help="leave out the first scans, which compile every kernel afresh")
    add("--json", action="store_true", help="print the figures as JSON")
    args = parser.parse_args(argv)
    if args.peers is None:
        args.peers = [peer for peer in _PEERS if (peer in engines.FOR_HALF) == (args.precision == "half")]
    args.peers = [arguments.one_of("--peers", peer, _PEERS) for peer in args.peers]
    for name in args.names:
        network_zoo.find(name)
    arguments.integer("--rounds", args.rounds)
    threads = arguments.integer("--threads", args.threads)
    setup = Setup(threads, training=args.train, autocast=args.autocast, precision=args.precision)
    table, rows = sys.stderr if args.json else sys.stdout, []
    print(machine_line(setup.threads), file=table)
    for name in args.names or NETWORKS:
        print(file=table)
        if not args.names and NETWORKS[name].missing:
            print(f"{name} is left out: pip install {NETWORKS[name].missing}", file=table)
            continue
        with tempfile.TemporaryDirectory(prefix="tvm-ops-") as folder:
            rows += measure(name, setup, args, Path(folder), table)
    if args.json:
        print(json.dumps(rows, indent=1))
