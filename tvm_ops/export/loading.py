"""Makes ordinary calls use a bundle's kernels."""

import ctypes
import os
from collections.abc import Sequence

from tvm_ops import dispatch
from tvm_ops.dispatch.choice import Choice, LoadedBundle, bundles
from tvm_ops.export import reading
from tvm_ops.export.earlier_formats import EarlierCode
from tvm_ops.export.manifest import BundleManifest, Function
from tvm_ops.machine.detection import usable_machines
from tvm_ops.problem.sizes import is_open
from tvm_ops.runtime import executor
from tvm_ops.runtime.kernel import Code


class Bundle:
    """What `load_bundle` returns. As a context manager, it unloads at the end of the block."""

    def __init__(self, loaded: LoadedBundle) -> None:
        self._loaded = loaded
        bundles.insert(0, loaded)
        dispatch.forget()

    def unload(self) -> None:
        """Later calls choose their kernels as if the bundle had never been loaded."""
        bundles[:] = [each for each in bundles if each is not self._loaded]
        dispatch.forget()

    def __enter__(self) -> "Bundle":
        return self

    def __exit__(self, *error: object) -> None:
        self.unload()


def load_bundle(path: str | os.PathLike[str], strict: bool = False) -> Bundle:
    """From now on, a call that the bundle holds runs its kernel. The bundle loaded last comes first.

    With `strict`, a call that no loaded bundle holds raises RuntimeError instead of compiling.
    """
    manifest, _, library = reading.load(path, BundleManifest)
    return serve(os.fspath(path), library, manifest.functions, manifest.format, strict)


def serve(
    path: str,
    library: ctypes.CDLL,
    functions: Sequence[Function],
    format: int = BundleManifest.KIND.format,
    strict: bool = False,
) -> Bundle:
    """Has calls use these functions of a loaded library, whose kernels are as in that format of bundles."""
    executor.offer(library)
    # What a function was exported for comes before what else it can serve.
    asked: list[tuple[str, int, Choice]] = []
    also_served: list[tuple[str, int, Choice]] = []
    for function in functions:
        machine = _best_machine(path, function)
        for variant in (each for each in function.variants if each.machine == machine):
            code = Code(library, variant.symbol)
            if format <= 2:
                code = EarlierCode(library, format, variant, function.problem)
            source, problem = f"bundle {path} ({machine})", variant.kind or function.problem
            choice = Choice("tvm", variant.plan, source, problem, code)
            asked.append((function.algorithm, variant.least, choice))
            also_served += [(family, variant.least, choice) for family in ("auto", variant.family)]
    loaded = LoadedBundle({}, strict)
    for algorithm, least, choice in asked + also_served:
        if any(map(is_open, choice.compiled_for.extents)):
            loaded.any_size.setdefault(algorithm, []).append((least, choice))
        else:
            loaded.choices.setdefault((choice.compiled_for, algorithm), choice)
    return Bundle(loaded)


def _best_machine(path: str, function: Function) -> str:
    usable = [machine.name for machine in usable_machines()]
    held = [each.machine for each in function.variants]
    if found := next(filter(usable.__contains__, held), None):
        return found
    cap = ", as TVM_OPS_ISA caps it," if os.environ.get("TVM_OPS_ISA") else ""
    raise RuntimeError(
        f"{path} holds kernels for {', '.join(dict.fromkeys(held))}, and this CPU{cap} runs only "
        f"{', '.join(usable)}: export it again with that instruction set"
    )
