"""From layers to the distinct problems to tune."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from tvm_ops.planning.records import essence
from tvm_ops.problem.base import Problem
from tvm_ops.workloads.layer import Layer
from tvm_ops.workloads.volume import VolumeLayer


@dataclass(frozen=True)
class Job:
    name: str
    problem: Problem
    family: str
    calls: int = 1  # in the network


def label(layer: Layer) -> str:
    if layer.name or not isinstance(layer, VolumeLayer):
        return layer.name or layer.op
    channels = (
        f"{layer.in_channels}>{layer.out_channels}" if hasattr(layer, "out_channels") else layer.in_channels
    )
    return f"{layer.op} {channels} {'x'.join(map(str, layer.size))}"


def in_layouts(layers: Iterable[Layer], layouts: Iterable[str] | None) -> list[Layer]:
    """Each layer in each layout, or as it is if there are none."""
    return [
        dataclasses.replace(layer, layout=layout) if layout and isinstance(layer, VolumeLayer) else layer
        for layer in layers
        for layout in layouts or [""]
    ]


def jobs_of(layers: Iterable[Layer], calls: Mapping[Problem, int] | None = None) -> list[Job]:
    """One for each set of problems that a single record serves. A pass that `calls` lacks runs once."""
    jobs: dict[tuple[Problem, str], Job] = {}
    uncounted = dict(calls or {})
    for layer in layers:
        for which, problem in layer.problems.items():
            name = " ".join([label(layer), which, getattr(layer, "layout", "")]).strip()
            family = layer.algorithm_of(which)
            job = jobs.get(key := (essence(problem), family), Job(name, problem, family, 0))
            jobs[key] = dataclasses.replace(job, calls=job.calls + uncounted.pop(problem, 1))
    return list(jobs.values())
