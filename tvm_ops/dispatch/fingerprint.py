"""What a cached kernel or plan depends on, so that an upgrade never meets a stale one."""

import functools
import hashlib
import os
import re
from pathlib import Path

from tvm_ops import autotune_logs, schedules

# A checkout keeps the schedules outside the package.
_FOLDERS = {schedules.__name__: Path(schedules.__path__[0]), "tvm_ops": Path(__file__).parents[1]}
_IMPORT = re.compile(r"^\s*(?:from|import) (tvm_ops[\w.]*)(?: import (\([^)]*\)|.*))?", re.MULTILINE)
# It imports every algorithm, and a kernel depends only on its own.
_REGISTRY = "tvm_ops.kernels.registry"


def _file_of(module: str) -> Path | None:
    """None for a name inside a module, and for `tvm_ops` itself, which imports the whole API."""
    for package, folder in _FOLDERS.items():
        if module.startswith(f"{package}."):
            stem = folder.joinpath(*module.removeprefix(f"{package}.").split("."))
            return next(filter(Path.is_file, (stem.with_suffix(".py"), stem / "__init__.py")), None)
    return None


def sources(*modules: str) -> set[Path]:
    """The modules' files, those of ours that they import at any point, and the C beside them."""
    found: set[Path] = set()
    waiting = list(modules)
    while waiting:
        module = waiting.pop()
        path = _file_of(module)
        if module == _REGISTRY or path is None or path in found:
            continue
        found.add(path)
        for imported, names in _IMPORT.findall(path.read_text("utf-8")):
            waiting += [imported, *(f"{imported}.{name}" for name in re.findall(r"\w+", names))]
    beside = (path for folder in {path.parent for path in found} for path in folder.iterdir())
    return found | {path for path in beside if path.suffix in (".c", ".h")}


@functools.cache
def of_modules(*modules: str) -> str:
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in sorted(sources(*modules)))).hexdigest()


@functools.cache
def of_package() -> str:
    """Of all our code, the cost model's weights and the shipped records. It is quicker than `of_modules`."""
    digest = hashlib.sha256()
    for root in (*map(str, _FOLDERS.values()), autotune_logs.__path__[0]):
        for folder, folders, names in os.walk(root):
            folders[:] = sorted(set(folders) - {"__pycache__"})
            for name in sorted(names):
                if name.endswith((".py", ".c", ".h", ".json", ".jsonl")) and not name.startswith("."):
                    with open(f"{folder}/{name}", "rb") as file:
                        digest.update(b"%s\0%s\0" % (os.fsencode(file.name), file.read()))
    return digest.hexdigest()


@functools.cache
def version_of(distribution: str) -> str:
    from importlib import metadata  # slow to import, and a bundle does not need it

    return next((found.version for found in metadata.distributions(name=distribution)), "none")
