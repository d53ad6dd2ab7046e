"""The limits of this process's control groups, version 1 or 2. A group's ancestors bind it too."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

_PROCESS = Path("/proc/self")


def cpu_quota() -> float:
    """In CPUs."""
    quotas = [math.inf]
    for folder in _folders("cpu"):
        found = _numbers(folder, "cpu.max") or _numbers(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(found) == 2:
            quotas.append(found[0] / found[1])
    return min(quotas)


def memory_limit() -> float:
    """In bytes."""
    limits = (_numbers(folder, "memory.max", "memory.limit_in_bytes") for folder in _folders("memory"))
    return min((limit for found in limits for limit in found), default=math.inf)


def _numbers(folder: Path, *names: str) -> list[int]:
    """Without the "max" and the -1 that stand for no limit."""
    return [int(word) for name in names for word in _text(folder / name).split() if word.isdecimal()]


def _folders(controller: str) -> Iterator[Path]:
    groups: dict[str, Path] = {}  # by controller; version 2 has one for all, under an empty name
    for line in _lines("cgroup"):
        _, controllers, group = line.split(":", 2)
        groups |= dict.fromkeys(controllers.split(","), Path(group))
    for line in _lines("mountinfo"):
        _, _, _, root, mount, *_, kind, _, options = map(_unescaped, line.split(" "))
        if kind == "cgroup2" or (kind == "cgroup" and controller in options.split(",")):
            group_path = groups.get("" if kind == "cgroup2" else controller)
            # A container mounts its own group as the root.
            if group_path and group_path.is_relative_to(root):
                inside = group_path.relative_to(root)
                yield from (mount / each for each in (inside, *inside.parents))


def _lines(name: str) -> Iterator[str]:
    """A group's name may hold any of the other characters that Python takes for a line's end."""
    return filter(None, _text(_PROCESS / name).split("\n"))


def _unescaped(field: str) -> str:
    """mountinfo writes a space, a tab, a newline and a backslash in octal."""
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field)


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):
        return os.fsdecode(path.read_bytes())
    return ""
