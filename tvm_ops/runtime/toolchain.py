"""The C compiler, which links every kernel."""

import os
import shlex
import shutil
import subprocess


def c_compiler() -> list[str]:
    """The command in CC, else gcc."""
    command = shlex.split(os.environ.get("CC", "")) or ["gcc"]
    if not shutil.which(command[0]):
        raise RuntimeError(
            f"this call needs a C compiler, and {command[0]!r} is not on PATH. Install gcc (Debian, Ubuntu: "
            "apt install gcc; Fedora: dnf install gcc), name another in CC, or load an exported bundle"
        )
    return command


def run_c_compiler(*arguments: str | os.PathLike[str]) -> None:
    command = [*c_compiler(), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(
            f"{command[0]} failed with status {done.returncode}: {done.stderr[-2000:].strip()}"
        )
