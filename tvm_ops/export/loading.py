"""Makes ordinary calls use a bundle's kernels."""

import ctypes
import hashlib
import os

from tvm_ops import dispatch
from tvm_ops.dispatch.choice import Choice, LoadedBundle, bundles
from tvm_ops.export import bundle_manifest as manifests
from tvm_ops.export.bundle_manifest import Manifest, Variant
from tvm_ops.export.earlier_formats import EarlierCode
from tvm_ops.machine.detection import usable_machines
from tvm_ops.problem.base import Problem
from tvm_ops.runtime import launcher, loader, openmp
from tvm_ops.runtime.kernel import Code

_libraries: dict[bytes, ctypes.CDLL] = {}


class Bundle:
    """What `load_bundle` returns. As a context manager, it unloads at the end of the block."""

    def __init__(self, loaded: LoadedBundle) -> None:
        self._loaded = loaded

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
    manifest, content = manifests.read(path)
    loaded = _loaded(os.fspath(path), manifest, content, strict)
    bundles.insert(0, loaded)
    dispatch.forget()
    return Bundle(loaded)


def _loaded(path: str, manifest: Manifest, content: bytes, strict: bool) -> LoadedBundle:
    usable = [machine.name for machine in usable_machines()]
    chosen = [
        next((each.machine for each in f.variants if each.machine in usable), None)
        for f in manifest.functions
    ]
    if None in chosen:
        cap = ", as TVM_OPS_ISA caps it," if os.environ.get("TVM_OPS_ISA") else ""
        raise RuntimeError(
            f"{path} holds kernels for {', '.join(manifest.isas)}, and this CPU{cap} runs only "
            f"{', '.join(usable)}: export it again with that instruction set"
        )
    library = _open(content)

    def choice(variant: Variant, problem: Problem) -> Choice:
        code = Code(library, variant.code.symbol)
        if manifest.format <= 2:
            code = EarlierCode(library, manifest.format, variant, problem)
        return Choice(
            "tvm", variant.code.plan, f"bundle {path} ({variant.machine})", variant.kind or problem, code
        )

    # What a function was exported for comes before what else it can serve.
    asked: list[tuple[str, int, Choice]] = []
    also_served: list[tuple[str, int, Choice]] = []
    for function, machine in zip(manifest.functions, chosen, strict=True):
        for variant in (each for each in function.variants if each.machine == machine):
            main = choice(variant, function.problem)
            asked.append((function.algorithm, variant.least, main))
            also_served += [(family, variant.least, main) for family in ("auto", variant.code.family)]
    loaded = LoadedBundle({}, strict)
    for algorithm, least, each in asked + also_served:
        if manifest.any_size:
            loaded.any_size.setdefault(algorithm, []).append((least, each))
        else:
            loaded.choices.setdefault((each.compiled_for, algorithm), each)
    return loaded


def _open(content: bytes) -> ctypes.CDLL:
    """The bytes that were checked, whatever becomes of their file."""
    digest = hashlib.sha256(content).digest()
    if digest not in _libraries:
        openmp.load()
        _libraries[digest] = loader.load_bytes(content)
        launcher.heed_interrupts(_libraries[digest])
    return _libraries[digest]
