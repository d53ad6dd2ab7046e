"""Time a network as a tool meets it: in a new process, and on sizes that it has never seen."""

import argparse
import functools
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np

import tvm_ops
from tvm_ops.bench import engines
from tvm_ops.bench.engines import ENGINES, Setup
from tvm_ops.bench.processes import run_timed
from tvm_ops.bench.report import machine_line
from tvm_ops.problem import arguments

Shapes = Sequence[Sequence[int]]  # of one call's inputs

_STEPS = ((0, 0, 0), (1, 0, -1), (-1, 1, 1), (0, -1, -1), (0, 1, -1), (1, -1, 0), (-1, 0, 1), (1, 1, -1))
_FILLING = 4  # of those fill the cache in one process, and a second is timed on the rest


class Scans(NamedTuple):
    """Field names are the keys of `--json`."""

    start_seconds: float  # from the process's start to its first result
    first_seconds: float  # the same, but from when PyTorch has loaded the model, if it does
    new_size_seconds: float  # the median first call on each further size
    repeat_seconds: float  # the median second call
    peak_mb: float
    cold_seconds: float = 0.0  # as `first_seconds`, with an empty kernel cache


def calls_around(size: Sequence[int], step: int, shapes_at: Callable[[list[int]], Shapes]) -> list[Shapes]:
    step = arguments.integer("--step", step, 0, min(size) - 1)
    return [shapes_at((np.array(each) * step + size).tolist()) for each in _STEPS]


def in_new_process(
    engine: str, setup: Setup, calls: Sequence[Shapes], folder: Path, home: Path | None
) -> Scans:
    """It leaves a sample of its results in FOLDER/ENGINE.npy."""
    given = json.dumps([engine, setup, calls, f"{folder}/{engine}.npy", time.time()])
    output = run_timed([sys.executable, "-P", engines.__file__, given], home).output
    return Scans(*json.loads(output.splitlines()[-1]))


def usable(names: Iterable[str], setup: Setup, table: TextIO) -> list[str]:
    reasons = {name: engines.why_not(name, setup) for name in names}
    for name in filter(reasons.get, reasons):
        print(f"{name} is left out: {reasons[name]}", file=table)
    return [name for name in reasons if not reasons[name]]


def compare(
    names: Sequence[str], setup: Setup, calls: Sequence[Shapes], folder: Path, table: TextIO
) -> dict[str, Scans]:
    """Each engine starts with an empty cache. Results are checked against the first engine's."""
    filling, timed = calls[:_FILLING], calls[_FILLING:]
    print("new process   start (s)  first (s)  new size (s)  repeat (s)  peak MB  cold (s)", file=table)
    found = {}
    for name in names:
        home = folder / f"{name}-home"
        cold = in_new_process(name, setup, filling, folder, home) if name in engines.OURS else None
        warm = in_new_process(name, setup, timed, folder, home)
        engines.error_of(name, np.load(folder / f"{name}.npy"), names[0], np.load(folder / f"{names[0]}.npy"))
        found[name] = warm._replace(cold_seconds=(cold or warm).first_seconds)
        row = "{:14}{:9.2f}{:11.2f}{:14.3f}{:12.3f}{:9.0f}{:10.2f}".format(name, *found[name])
        print(row, file=table, flush=True)
    return found


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("tvm-ops bench scans", description=__doc__)
    add = parser.add_argument
    add("model", metavar="MODEL", help="an ONNX file, or a network of `tvm-ops bench networks`")
    add("library", metavar="libNAME.so", nargs="?", default="", help="its export, to time too")
    add(
        "--size", type=int, nargs=3, metavar=("D", "H", "W"), help="a typical scan's (default: the network's)"
    )
    add("--step", type=int, help="between the sizes that the model takes (default: the network's, or 16)")
    add("--engines", nargs="+", choices=ENGINES, metavar="ENGINE", help=", ".join(ENGINES))
    add("--threads", type=int, default=tvm_ops.get_num_threads())
    args = parser.parse_args(argv)
    threads = arguments.integer("--threads", args.threads)
    is_file = Path(args.model).is_file() or Path(args.model).suffix
    usual = ["openvino", "onnx"] if is_file else ["eager", "openvino", "tvm_ops", "onnx"]
    names = args.engines or [*usual, *["library"] * bool(args.library)]
    print(machine_line(threads))
    with tempfile.TemporaryDirectory(prefix="tvm-ops-") as name:
        folder = Path(name)
        shapes_at: Callable[[list[int]], Shapes]
        if is_file:
            from tvm_ops.onnx import layers, reading

            if not args.size:
                raise ValueError("an ONNX file needs --size D H W")
            setup, size = Setup(threads, onnx=args.model), args.size
            step = 16 if args.step is None else args.step
            shapes_at = functools.partial(layers.shapes_at, reading.read_model(args.model))
        else:
            from tvm_ops.bench import network_zoo

            network = network_zoo.find(args.model)
            size, shapes_at = args.size or network.size, network.shapes_at
            takes_any = network.exports_open or all(ENGINES[each].file == "module" for each in names)
            step = network.step * takes_any if args.step is None else args.step
            setup = network.save(folder, Setup(threads), names, size, any_size=step != 0)
        calls = calls_around(size, step, shapes_at)
        names = usable(names, setup, sys.stdout)
        if "library" in names:
            setup = setup._replace(library=args.library or _exported(setup.onnx, folder))
        compare(names, setup, calls, folder, sys.stdout)


def _exported(model: str, folder: Path) -> str:
    """The model's library, compiled from an empty cache."""
    library = folder / "libnetwork.so"
    command = [sys.executable, "-m", "tvm_ops.cli", "export", model, "-o", str(library)]
    seconds, megabytes = run_timed(command, folder / "export-home").seconds, library.stat().st_size / 2**20
    print(f"exported in {seconds:.0f} s: {megabytes:.1f} MB")
    return str(library)


if __name__ == "__main__":
    main()
