"""What a cached kernel or plan depends on, so that an upgrade never meets a stale one.

No path goes into a digest, so a cache serves wherever the same release is installed.
"""

import functools
import hashlib
import importlib.util
import os
from pathlib import Path

from tvm_ops import autotune_logs, schedules

# See stages/elementary.py.
_WITH_EXPANSIONS = (
    "kernels/conv/moments.py",
    "kernels/elementwise",
    "kernels/grid_sample/taps.py",
    "kernels/winograd_half/quantize.py",
)
# What turns a launch's text into machine code; what writes that text; and what chooses a plan.
COMPILER = ("compiler", "machine", "kernels/stages", "schedules/loops.py", *_WITH_EXPANSIONS)
KERNELS = ("compiler", "machine", "kernels", "schedules", "problem")
PLANNER = ("machine", "kernels", "problem", "planning")
# A checkout keeps these outside the package.
_OUTSIDE = {"schedules": schedules.__path__[0], "autotune_logs": autotune_logs.__path__[0]}


def of(*parts: str) -> str:
    """Of these folders and files of the package."""
    return hashlib.sha256(b"".join(map(_digest, parts))).hexdigest()


@functools.cache
def _digest(part: str) -> bytes:
    first, *rest = part.split("/")
    digest = hashlib.sha256()
    for path in _files(os.path.join(_OUTSIDE.get(first) or Path(__file__).parents[1] / first, *rest)):
        with open(path, "rb") as file:
            digest.update(b"%s\0%s\0" % (os.fsencode(os.path.basename(path)), file.read()))
    return digest.digest()


def _files(root: str) -> list[str]:
    found = [] if os.path.isdir(root) else [root]
    for folder, folders, names in os.walk(root):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        ours = (name for name in names if name.endswith((".py", ".c", ".h", ".json", ".jsonl")))
        found += sorted(f"{folder}/{name}" for name in ours if not name.startswith("."))
    return found


@functools.cache
def of_tvm() -> str:
    """Its file of version numbers, which is quicker to find than its metadata."""
    package = importlib.util.find_spec("tvm")
    return Path(package.origin).with_name("_version.py").read_text() if package and package.origin else ""
