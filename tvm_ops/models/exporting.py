"""`tvm_ops.export`, and the library that it makes of a whole model."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tvm_ops.compiler import worker
from tvm_ops.deploy import exporting as bundles
from tvm_ops.deploy.building import build_kernel
from tvm_ops.deploy.linking import Library, versions
from tvm_ops.graph.exactness import with_algorithm
from tvm_ops.graph.open_program import OpenProgram
from tvm_ops.machine.table import MACHINES
from tvm_ops.models import tables
from tvm_ops.models.layers import is_onnx, shapes_at
from tvm_ops.models.manifest import KIND, Manifest
from tvm_ops.models.variants import LAST_RESORT, Variants
from tvm_ops.workloads.files import Workloads


def export(
    workloads: Workloads,
    path: str | os.PathLike[str],
    *,
    isa: str | Iterable[str] | None = None,
    threads: int | None = None,
    any_size: bool = False,
    size: Sequence[int] | None = None,
    algorithm: str = "auto",
    progress: bool = True,
) -> Path:
    """Builds an ONNX model, or every pass of some workloads, into `path` (libNAME.so) and NAME.h.

    `isa` narrows the instruction sets, and `threads` is the count that plans are chosen for. With `any_size`
    the workloads' kernels take the batch and the spatial sizes as arguments. A model's always do, and `size`
    is a spatial size of its input to plan for beside the usual ones. With `algorithm="direct"` none of a
    model's layers takes Winograd's. Returns the library's path.
    """
    if not isinstance(workloads, str | os.PathLike) or not is_onnx(workloads):
        if size is not None:
            raise ValueError("size goes with an ONNX model; workloads have sizes of their own")
        if algorithm != "auto":
            raise ValueError("algorithm goes with an ONNX model; each workload has one of its own")
        return bundles.export(workloads, path, isa=isa, threads=threads, any_size=any_size, progress=progress)
    from tvm_ops.onnx.reading import read_model

    library = Library(path, isa, threads)
    source = with_algorithm(read_model(workloads), algorithm)
    write_library(source, library, [] if size is None else [shapes_at(source, size)], progress)
    return library.path


def write_library(
    source: OpenProgram, library: Library, asked: Sequence[Sequence[Sequence[int]]], progress: bool
) -> None:
    """`asked` are shapes of the inputs to plan for."""
    worker.check_installed()
    variants = Variants(source, [[size for shape in shapes for size in shape] for shapes in asked])
    steps, machines = source.program.steps, [MACHINES[isa] for isa in library.isas]
    # A CPU without AVX2 is slow anyway, and gets one class of volume.
    wanted = [
        [(machine, each) for machine in machines for each in variants.of(step.problem, machine.has_fma)]
        for step in steps
    ]
    jobs = {
        (variant.kind, step.algorithm, machine, library.threads): None
        for step, pairs in zip(steps, wanted, strict=True)
        for machine, variant in pairs
    }
    built = dict(zip(jobs, worker.in_parallel(build_kernel, list(jobs), progress), strict=True))
    compiled = [
        [
            tables.Compiled(
                machine.name, each, built[each.kind, step.algorithm, machine, library.threads].built
            )
            for machine, each in pairs
        ]
        for step, pairs in zip(steps, wanted, strict=True)
    ]

    source_tables = tables.Tables(source, compiled)
    described = tuple(
        label._asdict() | {"kernels": list(map(_described, found))}
        for label, found in zip(source.labels, compiled, strict=True)
    )
    manifest = Manifest(
        library.name, versions(), library.threads, library.isas, source.inputs, source.outputs,
        len(source_tables.weights), described,
    )  # fmt: skip
    library.write(
        KIND,
        manifest.to_json(),
        Path(__file__).with_name("model.c"),
        source_tables.definitions(library.name),
        tables.header(manifest),
        {each.built.symbol: each.parts for each in built.values()},
        data=source_tables.weights,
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
