"""The C compiler and its linker.

The linker is run directly, against the C library that this process has loaded. Through gcc a link takes
longer, and through Zig the first takes seconds.
"""

import functools
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tvm_ops.machine import system
from tvm_ops.runtime.cache import built_bytes

Arguments = Sequence[str | os.PathLike[str]]

_MESSAGE_CHARACTERS = 2000


def c_compiler() -> list[str]:
    """The command in CC, else gcc, else the compiler in the ziglang package."""
    chosen = shlex.split(os.environ.get("CC", ""))
    command = chosen or ["gcc"]
    if shutil.which(command[0]):
        return command
    if not chosen and (zig := _zig()):
        return [zig, "cc"]
    raise RuntimeError(
        f"this call needs a C compiler, and {command[0]!r} is not on PATH. Install gcc (Debian, Ubuntu: "
        "apt install gcc; Fedora: dnf install gcc) or the extra 'tvm-ops[cc]', name another in CC, or load "
        "an exported bundle"
    )


def build_library(
    sources: Arguments,
    path: Path,
    compiling: Arguments = (),
    needs: Sequence[str] = (),
    linking: Arguments = (),
) -> None:
    """From C and object files. `compiling` and `linking` are options, and `needs` is as for `link`."""
    with tempfile.TemporaryDirectory(prefix="tvm-ops-") as folder:
        compiler = c_compiler()
        if compiler[0] == _zig():  # with its own headers, since the system may have none
            compiler += ["-target", system.zig_target()]
        objects = []
        for number, source in enumerate(map(Path, sources)):
            objects.append(Path(folder, f"{number}.o") if source.suffix == ".c" else source)
            if source.suffix == ".c":
                command = [*compiler, "-c", "-fPIC", "-O1", *compiling, source, "-o", objects[-1]]
                _run(command, ZIG_GLOBAL_CACHE_DIR=folder, ZIG_LOCAL_CACHE_DIR=folder)
        link(objects, path, needs, linking)


def link(objects: Arguments, path: Path, needs: Sequence[str] = (), options: Arguments = ()) -> None:
    """Makes a shared library. `needs` names further libraries to load with it, which need not be at hand."""
    with tempfile.TemporaryDirectory(prefix="tvm-ops-") as folder:
        for name in needs:
            Path(folder, name).write_bytes(_empty_library(name))
        libraries = [*(f"{folder}/{name}" for name in needs), "--as-needed", *system.c_libraries()]
        _link([*options, *objects, *libraries], path)


def _link(arguments: Arguments, path: Path) -> None:
    _run([*_linker(*c_compiler()), *system.LINKER_OPTIONS, *arguments, "-o", path])


@functools.cache
def _empty_library(soname: str) -> bytes:
    """Only a name. The linker wants some input."""
    return built_bytes(functools.partial(_link, ["-soname", soname, system.c_libraries()[0]]))


@functools.cache
def _linker(*compiler: str) -> list[str]:
    if compiler[0] == _zig():
        return [compiler[0], "ld.lld", "--threads=1"]
    # A wrapper round the compiler may print first.
    return _run([*compiler, "-print-prog-name=ld"]).strip().splitlines()[-1:] or ["ld"]


def _zig() -> str | None:
    package = importlib.util.find_spec("ziglang")
    return str(Path(package.origin).with_name("zig")) if package and package.origin else None


def _run(command: Arguments, **variables: str) -> str:
    environment = os.environ | variables | {"LC_ALL": "C"}
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment)
    if done.returncode:
        # The first error is the cause. Warnings come before it, and notes and its consequences after.
        first_error = re.search(r"^.*\berror\b:", done.stderr, re.MULTILINE)
        message = done.stderr[first_error.start() if first_error else 0 :][:_MESSAGE_CHARACTERS]
        raise RuntimeError(f"{command[0]} failed with status {done.returncode}: {message.strip()}")
    return done.stdout
