"""Builds whole models into a library."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tvm_ops.compiler import worker
from tvm_ops.export import checksummed, tables
from tvm_ops.export.building import Linkable, build_kernel
from tvm_ops.export.linking import Library, versions
from tvm_ops.export.model_manifest import KIND, Manifest
from tvm_ops.export.variants import LAST_RESORT, Variants
from tvm_ops.graph.open_program import OpenProgram
from tvm_ops.machine.table import MACHINES, Machine
from tvm_ops.problem.base import Problem

KernelJob = tuple[Problem, str, Machine]  # with its algorithm


def write_library(
    source: OpenProgram, library: Library, asked: Sequence[Sequence[Sequence[int]]], progress: bool
) -> None:
    """`asked` are shapes of the inputs to plan for."""
    contents = Contents(library, progress)
    manifest = contents.add_model(library.name, source, asked)
    contents.write(KIND, manifest.to_json())


class Contents:
    """The models of one library, which share the kernels that they have in common."""

    def __init__(self, library: Library, progress: bool) -> None:
        worker.check_installed()
        self._library, self._progress, self._built = library, progress, dict[KernelJob, Linkable]()
        self._models: list[tuple[Manifest, str]] = []  # each with its C tables
        self._kernels, self._weights = dict[str, str](), bytearray()

    def build(self, jobs: Sequence[KernelJob]) -> list[Linkable]:
        """Their kernels, which the library will then hold."""
        missing = [job for job in dict.fromkeys(jobs) if job not in self._built]
        given = [(*job, self._library.threads) for job in missing]
        self._built.update(zip(missing, worker.in_parallel(build_kernel, given, self._progress), strict=True))
        return [self._built[job] for job in jobs]

    def add_model(self, name: str, source: OpenProgram, asked: Sequence[Sequence[Sequence[int]]]) -> Manifest:
        """Its C functions begin with `name`."""
        library = self._library
        variants = Variants(source, [[size for shape in shapes for size in shape] for shapes in asked])
        steps, machines = source.program.steps, [MACHINES[isa] for isa in library.isas]
        # A CPU without AVX2 is slow anyway, and gets one class of volume.
        wanted = [
            (number, variant, (variant.kind, step.algorithm, machine))
            for number, step in enumerate(steps)
            for machine in machines
            for variant in variants.of(step.problem, machine.has_fma)
        ]
        compiled: list[list[tables.Compiled]] = [[] for _ in steps]
        built = self.build([job for *_, job in wanted])
        for (number, variant, job), linkable in zip(wanted, built, strict=True):
            compiled[number].append(tables.Compiled(job[2].name, variant, linkable.built))

        own = tables.Tables(source, compiled)
        described = tuple(
            label._asdict() | {"kernels": list(map(_described, found))}
            for label, found in zip(source.labels, compiled, strict=True)
        )
        about = (library.threads, library.isas, source.inputs, source.outputs, len(own.weights))
        manifest = Manifest(name, versions(), *about, described)
        self._models.append((manifest, own.definitions(name, len(self._weights))))
        self._kernels |= own.kernels
        self._weights += own.weights
        return manifest

    def write(self, kind: checksummed.Kind, manifest: dict[str, Any], exported: Sequence[str] = ()) -> None:
        source = ['#include "model.h"', *self._kernels.values(), *(text for _, text in self._models)]
        self._library.write(
            kind,
            manifest,
            Path(__file__).parents[1] / "models" / "model.c",
            "\n".join(source),
            "\n".join(tables.header(each) for each, _ in self._models),
            {each.built.symbol: each.parts for each in self._built.values()},
            exported,
            self._weights,
        )


def _described(compiled: tables.Compiled) -> dict[str, Any]:
    plan, least = compiled.built.plan, compiled.variant.least
    return {
        "isa": compiled.machine,
        "least": None if least == LAST_RESORT else least,
        "algorithm": plan.algorithm,
        "knobs": plan.knobs,
        "source": compiled.built.source,
    }
