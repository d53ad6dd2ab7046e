"""Times a command in a process of its own."""

import contextlib
import os
import shlex
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

_SAMPLE_SECONDS = 0.5


class Finished(NamedTuple):
    seconds: float
    peak_mb: float  # the PSS of all its processes together, if it was sampled
    output: str


def run_timed(command: Sequence[str | Path], home: Path | None = None, memory: bool = False) -> Finished:
    """`home` holds its kernel cache and records, in place of the user's. Raises RuntimeError if it fails."""
    environment, peak = os.environ | ({"TVM_OPS_HOME": str(home)} if home else {}), 0
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+", errors="replace") as errors:
        began = time.perf_counter()
        with subprocess.Popen(command, stdout=output, stderr=errors, env=environment) as process:
            while memory and process.poll() is None:
                peak = max(peak, _pss_of(process.pid))
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_SAMPLE_SECONDS)
        seconds = time.perf_counter() - began
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            shown, cause = shlex.join(map(str, command))[:200], errors.read().strip().rpartition("\n")[2]
            raise RuntimeError(f"`{shown}` ended with status {process.returncode}: {cause}")
        return Finished(seconds, peak / 2**20, output.read())


def _pss_of(pid: int) -> int:
    with contextlib.suppress(psutil.Error):  # one of them has just ended
        family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
        return sum(each.memory_full_info().pss for each in family)
    return 0
