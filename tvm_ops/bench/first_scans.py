"""Times a network as a tool meets it: in a new process, and on sizes that it has never seen."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from tvm_ops.bench.network_zoo import TOLERANCE, build

_PROCESS = Path(__file__).with_name("scanning_process.py")
# By how many quarters each axis is cut. The first process fills the cache, and the second has other sizes.
_CUTS = ([(0, 0, 0), (1, 1, 0), (0, 1, 1), (1, 1, 1)], [(0, 0, 1), (0, 1, 0), (1, 0, 0), (1, 0, 1)])


@dataclass(frozen=True)
class Scans:
    """Seconds count from when PyTorch has loaded the model, and so include our import."""

    cold_seconds: float  # the first scan with an empty kernel cache
    first_seconds: float  # the first scan of a later process
    new_size_seconds: float  # the median of its further scans
    peak_mb: float


def _scan(folder: str, runner: str, threads: int, shapes: list[list[int]]) -> tuple[list[float], float]:
    done = subprocess.run(
        [sys.executable, "-P", _PROCESS, json.dumps([runner, threads, shapes])],
        cwd=folder,
        env=os.environ | {"TVM_OPS_HOME": folder},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise RuntimeError(
            f"the process that runs {runner} ended with status {done.returncode}: {done.stderr}"
        )
    seconds, peak_mb = json.loads(done.stdout.splitlines()[-1])
    return seconds, peak_mb


def first_scans(network: str) -> dict[str, Scans]:
    """For "eager" and "tvm_ops". Raises rather than time a wrong result."""
    (model, x), threads, found = build(network, False), torch.get_num_threads(), {}
    filling, timed = (
        [
            [*x.shape[:2], *(n - n // 4 * cut for n, cut in zip(x.shape[2:], each, strict=True))]
            for each in cuts
        ]
        for cuts in _CUTS
    )
    with tempfile.TemporaryDirectory(prefix="tvm-ops-") as folder:
        if isinstance(model, torch.jit.ScriptModule):
            model.save(f"{folder}/script.pt")
        else:
            torch.save(model, f"{folder}/module.pt")
        (cold, *_), _ = _scan(folder, "tvm_ops", threads, filling)
        for runner in ("tvm_ops", "eager"):
            (first, *further), peak_mb = _scan(folder, runner, threads, timed)
            found[runner] = Scans(
                cold if runner == "tvm_ops" else first, first, float(np.median(further)), peak_mb
            )
        got, expected = (np.load(f"{folder}/{runner}.npy") for runner in found)
    if not (error := np.abs(got - expected).max() / np.abs(expected).max()) <= TOLERANCE:
        raise RuntimeError(f"{network} differs from PyTorch by {error:.2g} of its largest output")
    return found
