"""Compiles a workload's kernels for each instruction set and links them into one library."""

import os
from collections.abc import Iterable
from pathlib import Path

from tvm_ops.compiler import worker
from tvm_ops.export import bundle_manifest as manifests
from tvm_ops.export import c_source
from tvm_ops.export.building import build_kernel, machines_for
from tvm_ops.export.bundle_manifest import Function, Manifest, Variant
from tvm_ops.export.linking import Library, versions
from tvm_ops.export.size_classes import classes_for
from tvm_ops.machine.table import Machine
from tvm_ops.planning.classes import VOLUMES
from tvm_ops.problem import arguments
from tvm_ops.problem.base import Problem
from tvm_ops.workloads.files import Workloads, layers_of
from tvm_ops.workloads.layer import Layer


def export(
    workloads: Workloads,
    path: str | os.PathLike[str],
    *,
    isa: str | Iterable[str] | None = None,
    threads: int | None = None,
    any_size: bool = False,
    progress: bool = True,
) -> Path:
    """Builds every pass of the workloads, each with its best plan, into `path` (libNAME.so) and NAME.h.

    `isa` narrows the instruction sets, and `threads` is the count that plans are chosen for. With `any_size`
    the kernels take the batch and the spatial sizes as arguments. Returns the library's path.
    """
    layers, library = layers_of(workloads), Library(path, isa, threads)
    name, isas, threads = library.name, library.isas, library.threads
    if not layers:
        raise ValueError("there is nothing to export: the workloads hold no layer")
    passes = c_source.name_passes(name, layers)
    any_size = arguments.flag("any_size", any_size)
    worker.check_installed()

    wanted = {
        function: [
            (machine, least, kind)
            for machine in machines_for(layer.problem(which), isas)
            for least, kind in (
                classes_of(layer, which, machine) if any_size else [(0, layer.problem(which))]
            )
        ]
        for function, (layer, which) in passes.items()
    }
    jobs = {
        (kind, layer.algorithm_of(which), machine, threads): None
        for function, (layer, which) in passes.items()
        for machine, _, kind in wanted[function]
    }
    built = dict(zip(jobs, worker.in_parallel(build_kernel, list(jobs), progress), strict=True))
    kernels = {each.built.symbol: each.parts for each in built.values()}

    functions = []
    for function, (layer, which) in passes.items():
        algorithm, variants = layer.algorithm_of(which), []
        for machine, least, kind in wanted[function]:
            code = built[kind, algorithm, machine, threads].built
            variants.append(Variant(machine.name, code, kind if any_size else None, least))
        functions.append(
            Function(function, layer.to_json(), which, layer.problem(which), algorithm, tuple(variants))
        )
    manifest = Manifest(name, versions(), threads, isas, tuple(functions), any_size)
    library.write(
        manifests.KIND,
        manifest.to_json(),
        Path(__file__).with_name("bundle.c"),
        c_source.definitions(manifest),
        c_source.header(manifest),
        kernels,
        exported=[f"{symbol}_{part}" for symbol in kernels for part in ("measure", "pack", "run")],
    )
    return library.path


def classes_of(layer: Layer, which: str, machine: Machine) -> list[tuple[int, Problem]]:
    """A CPU without AVX2 is slow anyway, and gets one class of volume."""
    sized, count = c_source.at_any_size(layer, which)
    levels = range(len(VOLUMES)) if machine.has_fma else [len(VOLUMES) - 2]
    try:
        return classes_for(sized, count, levels, layer.problem(which))
    except ValueError as error:
        raise ValueError(f"{layer.name or layer.op!r} cannot take any size, since {error}") from None
