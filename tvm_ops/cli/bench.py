"""Time layers, networks or whole commands beside their peers. Every figure in the docs comes from here."""

import argparse
import dataclasses
import importlib.util
import json
import sys
from pathlib import Path
from typing import TextIO

from tvm_ops import dispatch, dnnl, get_num_threads, set_num_threads
from tvm_ops.bench import cores, report
from tvm_ops.bench.layers import measure, passes_of
from tvm_ops.bench.peak import measure_peak
from tvm_ops.cli.layers import add_layer_arguments, chosen_layers
from tvm_ops.compiler.worker import in_parallel
from tvm_ops.machine.detection import cpu_name, host_machine
from tvm_ops.problem import arguments
from tvm_ops.tuning.jobs import label
from tvm_ops.tuning.test_inputs import check_room
from tvm_ops.workloads.files import layers_of
from tvm_ops.workloads.layer import Layer

_MOST_CORES = 1024
# Beside that of single layers. Each module's `main` takes the arguments after its name.
_BENCHMARKS = {
    "networks": "bench.networks",
    "scans": "bench.model_scans",
    "segment": "bench.segment",
    "volumes": "bench.volumes",
    "overheads": "bench.overheads",
    "sizes": "bench.new_sizes",
    "tuner": "bench.control",
    "retime": "bench.retime",
    "fit": "tuning.fit",
}


def configure(parser: argparse.ArgumentParser) -> None:
    """argparse has no default subcommand, so `run` parses all that follows, even --help."""
    parser.prefix_chars = "\0"
    parser.add_argument("arguments", nargs="*")


def run(args: argparse.Namespace) -> None:
    name, *rest = args.arguments or [""]
    if name in _BENCHMARKS:
        return importlib.import_module(f"tvm_ops.{_BENCHMARKS[name]}").main(rest)
    _time_layers(_layers_parser().parse_args(args.arguments))


def _layers_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "tvm-ops bench",
        description="Time single layers beside their limits, oneDNN and PyTorch.",
        epilog=f"Other benchmarks, named in place of FILE: {', '.join(_BENCHMARKS)}",
    )
    add_layer_arguments(parser)
    add = parser.add_argument
    add("--no-peers", action="store_true", help="leave out oneDNN and PyTorch")
    add("--cores", type=int, metavar="N", help="time nothing, but count tasks and bytes on N cores")
    add("--json", nargs="?", const="-", metavar="PATH", help="write JSON (default: to standard output)")
    add("--plot", nargs="?", const="bench.png", metavar="PATH", help="save a chart (default: bench.png)")
    return parser


def _time_layers(args: argparse.Namespace) -> None:
    passes = [(layer, which) for layer in chosen_layers(args) for which in passes_of(layer)]
    _check_outputs(args)
    table = sys.stderr if args.json == "-" else sys.stdout
    if args.cores is not None:
        return _count(args, passes, table)
    for layer, which in passes:
        check_room(layer.problem(which), f"timing {label(layer)} {which}")
    if args.threads is not None:
        set_num_threads(args.threads)
    machine, threads = host_machine(), get_num_threads()
    dispatch.compile_ahead(
        [(layer.problem(which), layer.algorithm_of(which)) for layer, which in passes], threads, progress=True
    )
    peak = measure_peak(machine, threads)
    onednn = None if args.no_peers else dnnl.version()
    caption = f"{report.machine_line(threads)}: {peak.gflops:.0f} GFLOP/s, {peak.gbytes:.0f} GB/s"
    caption += f". oneDNN {onednn}" if onednn else ""
    width = max(len(f"{label(layer)} {which} {getattr(layer, 'layout', '')}") for layer, which in passes)
    print(caption, report.heading(width), sep="\n", file=table)
    rows = []
    for layer, which in passes:
        rows.append(measure(layer, which, threads, peak, not args.no_peers))
        print(report.line(rows[-1], width), file=table, flush=True)
    if not args.no_peers:
        print(*report.means(rows, width), sep="\n", file=table)
    _write_json(
        args.json, cpu=cpu_name(), isa=machine.isa, threads=threads, peak=peak, onednn=onednn, rows=rows
    )
    if args.plot:
        report.plot(rows, caption, Path(args.plot))


def _count(args: argparse.Namespace, passes: list[tuple[Layer, str]], table: TextIO) -> None:
    if args.plot or args.threads is not None:
        raise ValueError("--cores times nothing, so it takes neither --plot nor --threads")
    machine, threads = host_machine(), arguments.integer("--cores", args.cores, 1, _MOST_CORES)
    rows = in_parallel(cores.count, [(layer, which, machine, threads) for layer, which in passes], False)
    print(cores.table(rows, threads), file=table)
    _write_json(args.json, isa=machine.isa, threads=threads, rows=rows)


def _write_json(path: str | None, **figures: object) -> None:
    if path:
        text = json.dumps(figures, default=dataclasses.asdict, indent=1)
        print(text) if path == "-" else Path(path).write_text(text + "\n")


def _check_outputs(args: argparse.Namespace) -> None:
    """Before minutes of timing, not after."""
    for path in map(Path, {args.json, args.plot} - {None, "-"}):
        if path.is_dir() or not path.parent.is_dir():
            raise ValueError(f"cannot write {path}: expected a file in a folder that exists")
        if path.is_file() and _is_workload(path):
            raise ValueError(f"{path} is a workload file; put FILE before --json and --plot")
    if args.plot:
        if not importlib.util.find_spec("matplotlib"):
            raise ImportError("--plot needs matplotlib: pip install 'tvm-ops[plot]'")
        if Path(args.plot).suffix.lower() not in (".png", ".svg", ".pdf"):
            raise ValueError(f"--plot must end in .png, .svg or .pdf, not {args.plot!r}")


def _is_workload(path: Path) -> bool:
    try:
        return bool(layers_of(path))
    except ValueError:
        return False
