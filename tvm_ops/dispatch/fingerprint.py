"""What a cached kernel or plan depends on, so that an upgrade never meets a stale one."""

import functools
import hashlib
import re
from pathlib import Path

_ROOT = Path(__file__).parents[2]
_IMPORT = re.compile(r"^\s*(?:from|import) (tvm_ops[\w.]*)(?: import (\([^)]*\)|.*))?", re.MULTILINE)
# It imports every algorithm, and a kernel depends only on its own.
_REGISTRY = "tvm_ops.algorithms.registry"


def sources(*modules: str) -> set[Path]:
    """The modules' files, those of ours that they import at any point, and the C beside them."""
    found: set[Path] = set()
    waiting = list(modules)
    while waiting:
        module = waiting.pop()
        path = _ROOT / f"{module.replace('.', '/')}.py"
        if module == _REGISTRY or path in found or not path.is_file():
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
def version_of(distribution: str) -> str:
    from importlib import metadata  # slow to import, and a bundle does not need it

    return next((found.version for found in metadata.distributions(name=distribution)), "none")
