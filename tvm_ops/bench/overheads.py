"""What a call costs beside its kernel, how that grows, and what a bundle costs.

Run `python -m tvm_ops.bench.overheads [PART ...]`. docs/runtime.md and docs/deployment.md give the figures.
"""

import argparse
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import tvm_ops
from tvm_ops.bench import SUITE
from tvm_ops.workloads.files import layers_of

_ONE_CALL = """
import sys, numpy as np, tvm_ops
if sys.argv[1:]:
    tvm_ops.load_bundle(sys.argv[1], strict=True)
tvm_ops.conv3d(np.ones((1, 24, 16, 16, 16), np.float32), np.ones((24, 24, 3, 3, 3), np.float32), padding=1)
"""
_ITS_LAYER = {"op": "conv3d", "in_channels": 24, "out_channels": 24, "size": 16, "kernel": 3, "padding": 1}


def _random(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).random(shape, np.float32)


def _seconds(call: Callable[[], Any], number: int = 1, repeat: int = 7) -> float:
    return min(timeit.repeat(call, number=number, repeat=repeat)) / number


def _process(*arguments: Any, **environment: str) -> None:
    subprocess.run([sys.executable, "-c", _ONE_CALL, *arguments], env=os.environ | environment, check=True)


def _resident_mb() -> float:
    return psutil.Process().memory_info().rss / 2**20


def start(folder: Path) -> None:
    for label in ("compiling", "from the cache"):
        seconds = _seconds(functools.partial(_process, TVM_OPS_HOME=str(folder)), repeat=1)
        print(f"process start to first result, {label}: {seconds:.2f} s")


def repeat(folder: Path) -> None:
    x, weight = _random(1, 2, 4, 4, 4), _random(2, 2, 3, 3, 3)
    call = functools.partial(tvm_ops.conv3d, x, weight, padding=1)
    print(f"a repeated tiny conv3d: {_seconds(call, 5000) * 1e6:.1f} microseconds")
    before = _resident_mb()
    _seconds(call, 1_000_000, 1)
    print(f"resident memory over a million calls: {before:.1f} to {_resident_mb():.1f} MB")


def growth(folder: Path) -> None:
    weight = _random(32, 32, 3, 3, 3)
    calls: dict[str, Callable[[np.ndarray], Any]] = {
        "conv3d": lambda x: tvm_ops.conv3d(x, weight, padding=1),
        "its weight gradient": lambda x: tvm_ops.conv3d_backward_weights(x, x, weight.shape, padding=1),
        "max_pool3d": lambda x: tvm_ops.max_pool3d(x, 2),
    }
    volumes = [_random(1, 32, *size) for size in ((64, 64, 64), (160, 128, 128))]
    for name, call in calls.items():
        scratch = [tvm_ops.explain(call, x).scratch_bytes for x in volumes]
        small, large = (_seconds(functools.partial(call, x), repeat=4) for x in volumes)
        print(f"{name}, ten times the voxels: {large / small:.1f}x the time; scratch {scratch} bytes")


def bundle(folder: Path) -> None:
    path = tvm_ops.export([_ITS_LAYER | {"passes": "forward"}], folder / "libone.so")
    print(f"process start to first result, from a bundle: {_seconds(lambda: _process(path)):.2f} s")

    x, weight = _random(1, 32, 32, 32, 32), tvm_ops.constant(_random(32, 32, 3, 3, 3))
    call = functools.partial(tvm_ops.conv3d, x, weight, padding=1)
    with tvm_ops.record() as seen:
        call()
    path, ratios = tvm_ops.export(seen, folder / "libsame.so"), []
    for _ in range(60):
        cached = _seconds(call)
        with tvm_ops.load_bundle(path, strict=True):
            ratios.append(_seconds(call) / cached)
    print(f"a bundle's time over the cache's: {statistics.median(ratios):.3f}")


def size(folder: Path) -> None:
    layers = [layer.to_json() | {"passes": "forward"} for layer in layers_of(SUITE)[:20]]
    began, path = time.perf_counter(), tvm_ops.export(layers, folder / "libtwenty.so")
    megabytes, seconds = path.stat().st_size / 2**20, time.perf_counter() - began
    print(f"the suite's first 20 layers, forward: {megabytes:.1f} MB, exported in {seconds:.0f} s")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (start, repeat, growth, bundle, size)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=[*parts, []], metavar="PART", help=", ".join(parts))
    with tempfile.TemporaryDirectory() as scratch_folder:
        for part_name in parser.parse_args().parts or parts:
            parts[part_name](Path(scratch_folder))
