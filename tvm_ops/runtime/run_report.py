"""What `tvm-ops run --report` prints. Each process under the command keeps its totals in a file.

It writes that after every call of a model, since workers often end by a signal or by os._exit.
"""

import collections
import contextlib
import json
import os
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tvm_ops.problem.plan import HALF_WINOGRAD

FOLDER_VARIABLE = "TVM_OPS_REPORT_FOLDER"
_MOST_REASONS = 6
_COUNTED = ("calls", "seconds", "kernels", "half")


class ProcessTotals:
    """By model: its calls, its time, that of our kernels, and that of PyTorch's by reason and operation."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._start()
        os.register_at_fork(after_in_child=self._start)
        self._write()  # which shows that PyTorch was imported

    def _start(self) -> None:
        self._path = os.path.join(self._folder, os.urandom(8).hex())
        self._models: dict[str, dict[str, Any]] = {}
        self._lock = threading.Lock()

    def add(self, model: str, seconds: float, events: Iterable[Any]) -> None:
        with self._lock:
            totals = self._models.setdefault(model, dict.fromkeys(_COUNTED, 0) | {"left": {}})
            totals["calls"] += 1
            totals["seconds"] += seconds
            for event in events:
                if event.algorithms:
                    totals["kernels"] += event.seconds
                    totals["half"] += event.seconds * (HALF_WINOGRAD in event.algorithms)
                elif event.operation != "reorder":  # which is no layer of the model's
                    left = totals["left"].setdefault(event.reason, {})
                    left[event.operation] = left.get(event.operation, 0) + event.seconds
            self._write()

    def _write(self) -> None:
        with contextlib.suppress(OSError):  # a process may outlive the command, and its folder
            Path(self._path).write_text(json.dumps(self._models))
            os.replace(self._path, f"{self._path}.json")


def summary(folder: str) -> str:
    processes = [json.loads(path.read_text()) for path in Path(folder).glob("*.json")]
    models = collections.defaultdict(list)
    for process in processes:
        for name, totals in process.items():
            models[name].append(totals)
    if not processes:
        return "tvm-ops: nothing was accelerated: no Python process loaded both torch and tvm-ops"
    if not models:
        return "tvm-ops: nothing was accelerated: torch was imported, but no model was called"
    accelerated = sum(any(each["kernels"] for each in found) for found in models.values())
    verdict = f"{accelerated} of {_counted(len(models), 'model')} ran on our kernels"
    lines = [f"tvm-ops: {verdict if accelerated else 'nothing was accelerated'}"]
    for name, found in sorted(models.items(), key=lambda item: -sum(each["seconds"] for each in item[1])):
        lines += _model_lines(name, found)
    return "\n".join(lines)


def _model_lines(name: str, processes: list[dict[str, Any]]) -> list[str]:
    calls, seconds, kernels, half = (sum(each[key] for each in processes) for key in _COUNTED)
    where = f" in {len(processes)} processes" if len(processes) > 1 else ""
    ours = f"{_time(kernels)} in our kernels" if kernels else "all in PyTorch"
    ours += f", {_time(half)} of that in half precision" if half else ""
    lines = [f"  {name}: {_counted(calls, 'call')}{where}, {_time(seconds)}, {ours}"]
    left: dict[str, Any] = collections.defaultdict(collections.Counter)
    for each in processes:
        for reason, operations in each["left"].items():
            left[reason].update(operations)
    for reason in sorted(left, key=lambda reason: -left[reason].total())[:_MOST_REASONS]:
        operations = ", ".join(operation for operation, _ in left[reason].most_common())
        operations = "the model" if operations == "model" else operations
        lines.append(f"    PyTorch ran {operations} for {_time(left[reason].total())}: {reason}")
    if len(left) > _MOST_REASONS:
        lines.append(f"    and more, for {_counted(len(left) - _MOST_REASONS, 'other reason')}")
    return lines


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _time(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1e3:.1f} ms"
