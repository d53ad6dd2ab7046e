"""What we ask of Linux and glibc, on x86-64. system.c does the same for our C.

psutil knows some of this, but no control groups, and a process that runs a bundle need not have it.
"""

import contextlib
import ctypes
import fcntl
import functools
import math
import mmap
import os
import re
import resource
import struct
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

TRIPLE = "x86_64-linux-gnu"
OPENMP, ONEDNN = "libgomp.so.1", "libdnnl.so.3"
LIBRARY_MAGIC = b"\x7fELF\x02\x01"
# Symbols bind inside a library, since every kernel's defines the same names.
LINKER_OPTIONS = (
    "-m", "elf_x86_64", "-shared", "-s", "-Bsymbolic", "-z", "noexecstack", "-z", "relro", "--eh-frame-hdr"
)  # fmt: skip
# Before glibc 2.34, threads and dlsym had libraries of their own.
_LIBRARIES = (
    "libm.so.6", "libc.so.6", "libpthread.so.0", "libdl.so.2", "ld-linux-x86-64.so.2", "libgcc_s.so.1"
)  # fmt: skip
# conda-forge's Pythons are built without os.memfd_create and mmap.MADV_HUGEPAGE.
_libc, _CLOSE_ON_EXEC, _MADV_HUGEPAGE = ctypes.CDLL(None, use_errno=True), 1, 14
_ROOT = Path("/")  # of the control groups' files


def _text(path: str | Path) -> str:
    with contextlib.suppress(OSError):
        return os.fsdecode(Path(path).read_bytes())
    return ""


def lock(file: BinaryIO, shared: bool = False) -> None:
    """Until it is closed, where the file system can: Lustre and some NFS mounts have no locks."""
    with contextlib.suppress(OSError):
        fcntl.flock(file, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)


# The CPU


def cpu_model() -> str | None:
    found = re.search(r"^model name\s*:(.*)", _text("/proc/cpuinfo"), re.MULTILINE)
    return found and found[1].strip()


def waited_and_idle_seconds(cpus: Iterable[int]) -> tuple[float, list[float]]:
    """How long our threads have waited for those CPUs or the hypervisor, and each CPU has been idle."""
    # A thread may have ended, or Linux may keep no such count.
    counts = (_text(f"{thread.path}/schedstat").split() for thread in os.scandir("/proc/self/task"))
    waited, tick = sum(int(each[1]) for each in counts if each) / 1e9, 1 / os.sysconf("SC_CLK_TCK")
    names = {f"cpu{number}" for number in cpus}
    rows = [row for row in map(str.split, _text("/proc/stat").splitlines()) if row[0] in names]
    stolen = sum(int(row[8]) for row in rows) * tick
    return waited + stolen, [(int(row[4]) + int(row[5])) * tick for row in rows]


_libm = ctypes.PyDLL("libm.so.6")
_DEFAULT_ENVIRONMENT, _ENVIRONMENT_BYTES = ctypes.c_void_p(-1), 32  # from fenv.h


@contextlib.contextmanager
def plain_arithmetic() -> Iterator[None]:
    """NumPy converts by the thread's rounding mode, and flushes denormals if the thread does."""
    users = ctypes.create_string_buffer(_ENVIRONMENT_BYTES)
    _libm.fegetenv(users)
    try:
        _libm.fesetenv(_DEFAULT_ENVIRONMENT)
        yield
    finally:
        _libm.fesetenv(users)


# Limits


def cpu_quota() -> float:
    """Of the control groups, in CPUs."""
    found = _cgroup_numbers("cpu", "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min((each[0] / each[1] for each in found if len(each) == 2), default=math.inf)


def memory_bytes() -> int:
    """The most that the machine and the control groups let be in use at once, with swap."""
    sizes = dict(re.findall(r"(MemTotal|SwapTotal): *(\d+) kB", Path("/proc/meminfo").read_text()))
    limits = [each[0] for each in _cgroup_numbers("memory", "memory.max", "memory.limit_in_bytes") if each]
    return min([int(sizes["MemTotal"]) << 10, *limits]) + (int(sizes["SwapTotal"]) << 10)


def _cgroup_numbers(controller: str, *names: str) -> Iterator[list[int]]:
    """Those in the named files, for our group and each ancestor. "max" and -1 are no limit, and left out."""
    for controllers, group in re.findall(r"^\d+:(.*?):(.*)", _text(_ROOT / "proc/self/cgroup"), re.MULTILINE):
        if controllers and controller not in controllers.split(","):
            continue
        # Version 2 has one tree for all controllers.
        mount, parts = _ROOT / "sys/fs/cgroup" / (controllers and controller), group.split("/")[1:]
        # A container mounts its own group as the root, which hides the start of the path.
        while parts and not os.path.isdir(mount.joinpath(*parts)):
            del parts[0]
        for depth in range(len(parts) + 1):
            words = " ".join(_text(mount.joinpath(*parts[:depth], name)) for name in names).split()
            yield [int(word) for word in words if word.isdecimal()]


def spare_address_space() -> float:
    """The bytes that `ulimit -v` and `ulimit -d` let this process map beyond what it has."""
    mapped, _, _, _, _, data, _ = map(int, Path("/proc/self/statm").read_text().split())
    spare = math.inf
    for kind, pages in ((resource.RLIMIT_AS, mapped), (resource.RLIMIT_DATA, data)):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            spare = min(spare, max(limit - pages * mmap.PAGESIZE, 0))
    return spare


def stack_bytes() -> int:
    """At most what a new thread maps."""
    return max(resource.getrlimit(resource.RLIMIT_STACK)[0], 8 << 20)


# Memory


def advise_huge_pages(address: int, nbytes: int) -> None:
    _libc.madvise(ctypes.c_void_p(address & -mmap.PAGESIZE), ctypes.c_size_t(nbytes), _MADV_HUGEPAGE)


def map_pages(nbytes: int) -> mmap.mmap:
    """Huge ones, if there are any."""
    mapped = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        mapped.madvise(_MADV_HUGEPAGE)
    return mapped


# Code and libraries


def memory_file(name: str) -> int:
    """The descriptor of a file in memory, for code that no folder may allow. The name shows only in /proc."""
    descriptor: int = _libc.memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        error = ctypes.get_errno()
        raise OSError(error, f"cannot create a file in memory: {os.strerror(error)}")
    return descriptor


@functools.cache
def function_of(machine_code: bytes) -> Callable[..., int]:
    with open(memory_file("tvm-ops code"), "wb", buffering=0) as file:
        file.write(machine_code)
        pages = np.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ | mmap.PROT_EXEC), np.uint8)
    function = ctypes.CFUNCTYPE(ctypes.c_uint32)(pages.ctypes.data)
    function.pages = pages  # type: ignore[attr-defined]  # keeps them mapped
    return function


def forbids_running(path: str | os.PathLike[str]) -> bool:
    return bool(os.statvfs(path).f_flag & os.ST_NOEXEC)


def new_path_of(file: BinaryIO) -> str:
    """The loader knows a library by its path, and a descriptor's number is used again. So each call spells
    the path in its own way, which needs no folder to write in."""
    spelling = f"{int.from_bytes(os.urandom(8)):b}".replace("0", "/").replace("1", "./")
    return f"/proc/self/fd/{spelling}{file.fileno()}"


def loaded_libraries(pattern: str) -> set[str]:
    """The paths of those whose name, without "lib" and any version, matches."""
    return set(re.findall(rf" (/(?:.*/)?lib{pattern}[-.][\w.]+)$", _text("/proc/self/maps"), re.MULTILINE))


_ELF_HEADER = struct.Struct("<32xQQ6xHHHH2x")  # where the segment and section tables are, and their sizes
_SEGMENT, _LOADED = struct.Struct("<I4xQ16xQ"), 1  # type, offset, bytes in the file; PT_LOAD


def loaded_spans(content: Any) -> list[tuple[int, int]]:
    """The parts of a library's file that are loaded, without the header, which `strip` rewrites.

    Raises EOFError if the file ends before its segments or sections do.
    """
    try:
        segments, sections, step, count, section_step, section_count = _ELF_HEADER.unpack_from(content)
        rows = [_SEGMENT.unpack_from(content, segments + index * step) for index in range(count)]
    except (struct.error, OverflowError):
        raise EOFError from None
    spans = [(max(offset, _ELF_HEADER.size), offset + size) for kind, offset, size in rows if kind == _LOADED]
    if max([sections + section_step * section_count, *(last for _, last in spans)]) > len(content):
        raise EOFError
    return spans


class _LinkMap(ctypes.Structure):
    """The start of what dlopen returns."""

    _fields_ = (("address", ctypes.c_size_t), ("path", ctypes.c_char_p))


@functools.cache
def c_libraries() -> list[str]:
    """The paths of those that this process uses, to link against."""
    return [os.fsdecode(_LinkMap.from_address(ctypes.CDLL(name)._handle).path) for name in _LIBRARIES]


def zig_target() -> str:
    return f"{TRIPLE}.{(os.confstr('CS_GNU_LIBC_VERSION') or '').rpartition(' ')[2]}"
