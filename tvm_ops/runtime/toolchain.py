"""The C compiler and its linker.

The linker is run directly, against the C library that this process has loaded. Through gcc a link takes
longer, and through Zig the first takes seconds.
"""

import ctypes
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

from tvm_ops.runtime.cache import built_bytes

Arguments = Sequence[str | os.PathLike[str]]

# Before glibc 2.34, threads and dlsym had libraries of their own.
_SYSTEM_LIBRARIES = (
    "libm.so.6", "libc.so.6", "libpthread.so.0", "libdl.so.2", "ld-linux-x86-64.so.2", "libgcc_s.so.1"
)  # fmt: skip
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
            glibc = (os.confstr("CS_GNU_LIBC_VERSION") or "").rpartition(" ")[2]
            compiler += ["-target", f"x86_64-linux-gnu.{glibc}"]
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
        libraries = [*(f"{folder}/{name}" for name in needs), "--as-needed", *_system_libraries()]
        _link([*options, *objects, *libraries], path)


def _link(arguments: Arguments, path: Path) -> None:
    # Symbols bind inside the library, since every kernel's library defines the same names.
    options = ("-m", "elf_x86_64", "-shared", "-s", "-Bsymbolic", "-z", "noexecstack", "-z", "relro")
    _run([*_linker(*c_compiler()), *options, "--eh-frame-hdr", *arguments, "-o", path])


@functools.cache
def _empty_library(soname: str) -> bytes:
    """Only a name. The linker wants some input."""
    return built_bytes(functools.partial(_link, ["-soname", soname, _system_libraries()[0]]))


@functools.cache
def _linker(*compiler: str) -> list[str]:
    if compiler[0] == _zig():
        return [compiler[0], "ld.lld", "--threads=1"]
    # A wrapper round the compiler may print first.
    return _run([*compiler, "-print-prog-name=ld"]).strip().splitlines()[-1:] or ["ld"]


class _LinkMap(ctypes.Structure):
    """The start of what glibc's dlopen returns."""

    _fields_ = (("address", ctypes.c_size_t), ("path", ctypes.c_char_p))


@functools.cache
def _system_libraries() -> list[str]:
    return [os.fsdecode(_LinkMap.from_address(ctypes.CDLL(name)._handle).path) for name in _SYSTEM_LIBRARIES]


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
