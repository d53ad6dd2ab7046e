"""A kernel's object files, and its shared library. This needs no TVM."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from tvm_ops.runtime import launcher, toolchain


@dataclass(frozen=True)
class CompiledKernel:
    """Object files to link in this order with the launcher, and the C declarations of what they export.

    `symbol` and the objects' names are digests of their code, so a library needs only one of each name.
    """

    symbol: str
    objects: dict[str, bytes]
    declarations: str

    def with_objects(self, objects: dict[str, bytes]) -> "CompiledKernel":
        return replace(self, objects=self.objects | objects)


def link(kernel: CompiledKernel, path: Path) -> None:
    """Makes a shared library that needs only libc, libm and the launcher."""
    roles = [role for role in ("measure", "pack", "run") if f"{kernel.symbol}_{role}(" in kernel.declarations]
    names = [f"--defsym=tvm_ops_{role}={kernel.symbol}_{role}" for role in roles]
    with tempfile.TemporaryDirectory() as folder:
        files = {Path(folder, f"{name}.o"): code for name, code in kernel.objects.items()}
        for file, content in files.items():
            file.write_bytes(content)
        toolchain.link([*files], path, needs=[launcher.SONAME], options=names)
