"""Collects the layers that a program runs."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from tvm_ops.problem.base import Problem
from tvm_ops.runtime.folders import write_atomically
from tvm_ops.workloads.layer import Layer


class Recording:
    """The distinct layers that ran, in order. `tune` and `export` take it in place of a file."""

    def __init__(self) -> None:
        self._seen: Counter[tuple[Layer, str]] = Counter()

    def calls(self) -> Counter[Problem]:
        """How often each problem ran."""
        found: Counter[Problem] = Counter()
        for (layer, which), count in list(self._seen.items()):
            found[layer.problem(which)] += count
        return found

    def __iter__(self) -> Iterator[Layer]:
        entries: list[tuple[Layer, set[str]]] = []
        # A gradient's call knows nothing of the bias or activation, so match passes by what they compute.
        served: dict[tuple[Any, ...], set[str]] = {}
        for layer, which in list(self._seen):
            keys = {each: (layer.op, layer.algorithm, each, layer.problem(each)) for each in layer.all_passes}
            if keys[which] not in served:
                entries.append((layer, set()))
                served = dict.fromkeys(keys.values(), entries[-1][1]) | served
            served[keys[which]].add(which)
        for number, (layer, passes) in enumerate(entries, 1):
            yield replace(layer, name=layer.name or f"{layer.op}_{number}", passes=tuple(passes))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a workload file."""
        from tvm_ops.workloads.files import to_text

        write_atomically(Path(path), to_text(self).encode())


open_recordings: list[Recording] = []


def recording() -> bool:
    return bool(open_recordings)


def note(layer: Layer, which: str) -> None:
    for each in open_recordings[:]:
        each._seen[layer, which] += 1


@contextlib.contextmanager
def record() -> Iterator[Recording]:
    """Collects the calls that any thread makes inside the `with` block."""
    seen = Recording()
    open_recordings.append(seen)
    try:
        yield seen
    finally:
        open_recordings.remove(seen)
