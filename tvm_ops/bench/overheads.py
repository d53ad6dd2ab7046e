"""What a call costs beside its kernel, how that grows, and what a bundle and Winograd's guard cost."""

import functools
import statistics
import sys
import time
import timeit
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import tvm_ops
from tvm_ops.bench import SUITE
from tvm_ops.bench.parts import run_parts
from tvm_ops.bench.processes import run_timed
from tvm_ops.tuning.timing import time_interleaved
from tvm_ops.workloads.files import layers_of

_ONE_CALL = """
import sys, numpy as np, tvm_ops
if sys.argv[1:]:
    tvm_ops.load_bundle(sys.argv[1], strict=True)
tvm_ops.conv3d(np.ones((1, 24, 16, 16, 16), np.float32), np.ones((24, 24, 3, 3, 3), np.float32), padding=1)
"""
_ITS_LAYER = {"op": "conv3d", "in_channels": 24, "out_channels": 24, "size": 16, "kernel": 3, "padding": 1}
_GUARDED = ((1, 32, 96, 96, 96), (32, 32, 3, 3, 3))


def _random(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).random(shape, np.float32)


def _first_result(label: str, runs: int, *bundle: Path) -> None:
    seconds = min(run_timed([sys.executable, "-c", _ONE_CALL, *bundle]).seconds for _ in range(runs))
    print(f"process start to first result, {label}: {seconds:.2f} s")


def _resident_mb() -> float:
    return psutil.Process().memory_info().rss / 2**20


def start(folder: Path) -> None:
    _first_result("compiling", 1)
    _first_result("from the cache", 5)


def repeat(folder: Path) -> None:
    x, weight = _random(1, 2, 4, 4, 4), _random(2, 2, 3, 3, 3)
    call = functools.partial(tvm_ops.conv3d, x, weight, padding=1)
    print(f"a repeated tiny conv3d: {time_interleaved([call], 0.5, 5)[0] * 1e6:.1f} microseconds")
    before = _resident_mb()
    timeit.timeit(call, number=1_000_000)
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
        small, large = time_interleaved([functools.partial(call, x) for x in volumes], 0, 5)
        print(f"{name}, ten times the voxels: {large / small:.1f}x the time; scratch {scratch} bytes")


def bundle(folder: Path) -> None:
    path = tvm_ops.export([_ITS_LAYER | {"passes": "forward"}], folder / "libone.so")
    _first_result("from a bundle", 5, path)

    x, weight = _random(1, 32, 32, 32, 32), tvm_ops.constant(_random(32, 32, 3, 3, 3))
    call = functools.partial(tvm_ops.conv3d, x, weight, padding=1)
    with tvm_ops.record() as seen:
        call()
    path, ratios = tvm_ops.export(seen, folder / "libsame.so"), []
    for _ in range(60):
        (cached,) = time_interleaved([call], 0, 7)
        with tvm_ops.load_bundle(path, strict=True):
            ratios.append(time_interleaved([call], 0, 7)[0] / cached)
    print(f"a bundle's time over the cache's: {statistics.median(ratios):.3f}")


def size(folder: Path) -> None:
    layers = [layer.to_json() | {"passes": "forward"} for layer in layers_of(SUITE)[:20]]
    began, path = time.perf_counter(), tvm_ops.export(layers, folder / "libtwenty.so")
    megabytes, seconds = path.stat().st_size / 2**20, time.perf_counter() - began
    print(f"the suite's first 20 layers, forward: {megabytes:.1f} MB, exported in {seconds:.0f} s")


def guard(folder: Path) -> None:
    """All channels hold a scan whose outer half is background."""
    x, weight = (np.random.default_rng(0).standard_normal(each, np.float32) for each in _GUARDED)
    body = np.linalg.norm(np.indices(x.shape[2:]) / x.shape[-1] - 0.5, axis=0) < 0.5
    cases = {
        "normal data": (x, weight),
        "a background of zeros": (np.where(body, x, 0), weight),
        "a background of -1e9": (np.where(body, x, -1e9), weight),
        "weights that count": (x, np.sign(weight)),
    }
    conv = functools.partial(tvm_ops.conv3d, padding=1, algorithm="winograd")
    times = time_interleaved([functools.partial(conv, *each) for each in cases.values()], 0, 7)
    for name, seconds in zip(cases, times, strict=True):
        print(f"conv3d by Winograd, {name}: {seconds * 1e3:.0f} ms, {seconds / times[0]:.2f}x")


def pytorch(folder: Path) -> None:
    import torch
    from torch import nn

    from tvm_ops.torch import optimize

    stages = [each for n in (1, 16) for each in (nn.Conv2d(n, 16, 3), nn.ReLU(), nn.MaxPool2d(2))]
    model, x = nn.Sequential(*stages, nn.Flatten(), nn.Linear(400, 10)).eval(), torch.rand(1, 1, 28, 28)
    with torch.no_grad():
        plain, ours = time_interleaved(
            [functools.partial(each, x) for each in (model, optimize(model))], 2, 5
        )
    print(f"a 2D classifier, left to PyTorch: {plain * 1e6:.0f} µs, and {ours * 1e6:.0f} under optimize")


def dask(folder: Path) -> None:
    from dask import array

    from tvm_ops.dask import conv3d

    x = array.zeros((1, 1, 1024, 1024, 1024), dtype=np.float32, chunks=32)
    seconds = timeit.timeit(lambda: dict(conv3d(x, _random(1, 1, 3, 3, 3), padding=1).dask), number=1)
    print(f"the graph of a conv3d on {x.npartitions:,} chunks: {seconds:.1f} s")


def main(argv: Sequence[str] | None = None) -> None:
    run_parts("overheads", __doc__, (start, repeat, growth, bundle, size, guard, pytorch, dask), argv)


if __name__ == "__main__":
    main()
