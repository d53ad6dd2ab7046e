"""Compiles a workload's kernels for each instruction set and links them into one library."""

import errno
import hashlib
import os
import pickle
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tvm_ops.compiler import worker
from tvm_ops.deploy import c_source
from tvm_ops.deploy import manifest as manifests
from tvm_ops.deploy.manifest import Code, Function, Manifest, Variant
from tvm_ops.dispatch import fingerprint
from tvm_ops.dispatch.choice import LITERAL, choose_for, kernel_key
from tvm_ops.dispatch.solver import reads_indices
from tvm_ops.kernels.registry import ALGORITHMS
from tvm_ops.machine.table import ISAS, MACHINES, Machine
from tvm_ops.problem import arguments
from tvm_ops.problem.base import Problem
from tvm_ops.problem.conv import Conv
from tvm_ops.runtime import cache, launcher, openmp, toolchain
from tvm_ops.runtime.folders import write_atomically
from tvm_ops.runtime.threads import MAX_THREADS, get_num_threads
from tvm_ops.workloads.files import Workloads, layers_of

# The machines whose extra instructions a convolution in that type can use.
_EXTRA_MACHINES = {"int8": ("avx512_vnni", "avx2_vnni"), "bfloat16": ("avx512_bf16",)}


@dataclass(frozen=True)
class _Built:
    code: Code
    parts: dict[str, Any]  # the fields of a CompiledKernel


def export(
    workloads: Workloads,
    path: str | os.PathLike[str],
    *,
    isa: str | Iterable[str] | None = None,
    threads: int | None = None,
    progress: bool = True,
) -> Path:
    """Builds every pass of the workloads, each with its best plan, into `path` (libNAME.so) and NAME.h.

    `isa` narrows the instruction sets, and `threads` is the count that plans are chosen for. Returns the
    library's path.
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
    worker.check_installed()

    wanted = dict.fromkeys(
        (layer.problem(which), layer.algorithm_of(which)) for layer, which in passes.values()
    )
    jobs = [(*each, machine, threads) for each in wanted for machine in _machines_for(each[0], isas)]
    variants: dict[tuple[Problem, str], list[Variant]] = {each: [] for each in wanted}
    kernels: dict[str, dict[str, Any]] = {}
    for job, built in zip(jobs, worker.in_parallel(_build_variant, jobs, progress), strict=True):
        literal = built[1].code if len(built) > 1 else None
        variants[job[:2]].append(Variant(job[2].name, built[0].code, literal))
        kernels |= {each.code.symbol: each.parts for each in built}

    functions = []
    for function_name, (layer, which) in passes.items():
        key = (layer.problem(which), layer.algorithm_of(which))
        functions.append(Function(function_name, layer.to_json(), which, *key, tuple(variants[key])))
    manifest = Manifest(name, _versions(), threads, isas, tuple(functions))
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


def _machines_for(problem: Problem, isas: tuple[str, ...]) -> list[Machine]:
    dtypes = {operand.dtype for operand in problem.inputs} if isinstance(problem, Conv) else set()
    names = {*ISAS, *(name for dtype in dtypes for name in _EXTRA_MACHINES.get(dtype, ()))}
    return [machine for machine in MACHINES.values() if machine.name in names and machine.isa in isas]


def _build_variant(problem: Problem, algorithm: str, machine: Machine, threads: int) -> list[_Built]:
    """The best kernel, and after it the literal one if the best may ask for that."""
    best = _build(problem, algorithm, machine, threads)
    if best.parts["reports_non_finite"] and not reads_indices(problem):
        return [best, _build(problem, LITERAL, machine, threads)]
    return [best]


def _build(problem: Problem, algorithm: str, machine: Machine, threads: int) -> _Built:
    choice = choose_for(problem, machine, threads, algorithm)
    key = kernel_key(problem, choice.plan, machine)
    symbol = "tvm_ops_" + hashlib.sha256(key.encode()).hexdigest()[:16]
    if found := cache.read(key, ".objects"):
        parts = pickle.loads(found[1])
    else:
        parts = worker.call_in_worker(
            f"{worker.__name__}:kernel_parts", problem, choice.plan, machine, symbol
        )
        cache.write(key, ".objects", pickle.dumps(parts))
    source = choice.source.partition(",")[0]  # a record's path means nothing on another machine
    return _Built(Code(symbol, choice.plan, ALGORITHMS[choice.plan.algorithm].family, source), parts)


def _versions() -> str:
    return f"tvm-ops {fingerprint.version_of('tvm-ops')}, TVM {fingerprint.version_of('apache-tvm')}"


def _link(manifest: Manifest, kernels: dict[str, dict[str, Any]], file_name: str) -> bytes:
    declarations = "#include <stdint.h>\n" + "".join(parts["declarations"] for parts in kernels.values())
    exported = [
        f"{manifest.name}_*",
        "tvm_ops_heed_python",
        *(f"{symbol}_{part}" for symbol in kernels for part in ("sizes", "pack", "run")),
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
