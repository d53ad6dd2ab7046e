"""Compiles a workload's kernels for each instruction set and links them into one library."""

import errno
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tvm_ops.compiler import worker
from tvm_ops.deploy import c_source
from tvm_ops.deploy import manifest as manifests
from tvm_ops.deploy.building import build_with_literal, machines_for
from tvm_ops.deploy.manifest import Function, Manifest, Variant
from tvm_ops.deploy.size_classes import classes_for
from tvm_ops.dispatch import fingerprint
from tvm_ops.machine.table import ISAS, Machine
from tvm_ops.planning.classes import VOLUMES
from tvm_ops.problem import arguments
from tvm_ops.problem.base import Problem
from tvm_ops.runtime import launcher, openmp, toolchain
from tvm_ops.runtime.folders import write_atomically
from tvm_ops.runtime.threads import MAX_THREADS, get_num_threads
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
    path, layers = Path(path), layers_of(workloads)
    isas = _isas_of(isa)
    threads = get_num_threads() if threads is None else arguments.integer("threads", threads, 1, MAX_THREADS)
    if path.suffix != ".so" or path.stem == "lib" or path.is_dir():
        raise ValueError(f"the output must be a file named like libNAME.so, not {str(path)!r}")
    if not path.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "the output's folder does not exist", str(path.parent))
    if not layers:
        raise ValueError("there is nothing to export: the workloads hold no layer")
    name = c_source.library_name(header_path(path).stem)
    passes = c_source.name_passes(name, layers)
    any_size = arguments.flag("any_size", any_size)
    worker.check_installed()

    wanted = {
        function: [
            (machine, least, kind)
            for machine in machines_for(layer.problem(which), isas)
            for least, kind in (_classes(layer, which, machine) if any_size else [(0, layer.problem(which))])
        ]
        for function, (layer, which) in passes.items()
    }
    jobs = {
        (kind, layer.algorithm_of(which), machine, threads): None
        for function, (layer, which) in passes.items()
        for machine, _, kind in wanted[function]
    }
    built = dict(zip(jobs, worker.in_parallel(build_with_literal, list(jobs), progress), strict=True))
    kernels = {each.built.symbol: each.parts for pair in built.values() for each in pair if each}

    functions = []
    for function, (layer, which) in passes.items():
        algorithm, variants = layer.algorithm_of(which), []
        for machine, least, kind in wanted[function]:
            best, literal = built[kind, algorithm, machine, threads]
            variants.append(
                Variant(
                    machine.name,
                    best.built,
                    literal.built if literal else None,
                    kind if any_size else None,
                    least,
                )
            )
        functions.append(
            Function(function, layer.to_json(), which, layer.problem(which), algorithm, tuple(variants))
        )
    manifest = Manifest(name, _versions(), threads, isas, tuple(functions), any_size)
    library = _link(manifest, kernels, path.name)
    write_atomically(path, library, mode=0o777)
    write_atomically(header_path(path), c_source.header(manifest).encode())
    return path


def header_path(library: Path) -> Path:
    return library.with_name(f"{library.stem.removeprefix('lib')}.h")


def _isas_of(isa: str | Iterable[str] | None) -> tuple[str, ...]:
    given = ISAS if isa is None else isa.split(",") if isinstance(isa, str) else isa
    wanted = {arguments.one_of("isa", each, ISAS) for each in given}
    if not wanted:
        raise ValueError(f"isa must name at least one of {', '.join(ISAS)}")
    return tuple(each for each in ISAS if each in wanted)


def _classes(layer: Layer, which: str, machine: Machine) -> list[tuple[int, Problem]]:
    """A CPU without AVX2 is slow anyway, and gets one class of volume."""
    sized, count = c_source.at_any_size(layer, which)
    return classes_for(sized, count) if machine.has_fma else classes_for(sized, count, [len(VOLUMES) - 2])


def _versions() -> str:
    return f"tvm-ops {fingerprint.version_of('tvm-ops')}, TVM {fingerprint.version_of('apache-tvm')}"


def _link(manifest: Manifest, kernels: dict[str, dict[str, Any]], file_name: str) -> bytes:
    declarations = "#include <stdint.h>\n" + "".join(parts["declarations"] for parts in kernels.values())
    exported = [
        f"{manifest.name}_*",
        "tvm_ops_heed_python",
        *(f"{symbol}_{part}" for symbol in kernels for part in ("measure", "pack", "run")),
    ]
    files = {
        "tables.c": (declarations + c_source.definitions(manifest)).encode(),
        **{
            f"{symbol}_{n}.o": code
            for symbol, parts in kernels.items()
            for n, code in enumerate(parts["objects"])
        },
    }
    with tempfile.TemporaryDirectory(prefix="tvm-ops-") as scratch:
        folder, here = Path(scratch), Path(__file__).parent
        for name, content in files.items():
            (folder / name).write_bytes(content)
        (folder / "exports").write_text(f"{{ global: {'; '.join(exported)}; local: *; }};")
        toolchain.build_library(
            [here / "bundle.c", *launcher.SOURCES, *(folder / name for name in files)],
            folder / "bundle.so",
            compiling=["-I", here, "-I", launcher.FOLDER],
            needs=[openmp.SONAME],
            # It stays loaded, since unloading it could take OpenMP from under its threads.
            linking=["-z", "nodelete", "-soname", file_name, f"--version-script={folder / 'exports'}"],
        )
        return manifests.seal((folder / "bundle.so").read_bytes())
