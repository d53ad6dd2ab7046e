"""Links kernels and the C that calls them into one self-contained library, with a header beside it."""

import errno
import functools
import json
import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tvm_ops.deploy import sealed
from tvm_ops.deploy.c_source import library_name
from tvm_ops.dispatch import fingerprint
from tvm_ops.machine.table import ISAS, MACHINES
from tvm_ops.problem import arguments
from tvm_ops.runtime import launcher, openmp, toolchain
from tvm_ops.runtime.folders import write_atomically
from tvm_ops.runtime.threads import MAX_THREADS, get_num_threads

_FOLDER = Path(__file__).parent
_SOURCES = (_FOLDER / "cpu.c", _FOLDER / "quota.c")


class Library:
    """One that is to be exported. Its options are checked before anything compiles."""

    def __init__(
        self, path: str | os.PathLike[str], isa: str | Iterable[str] | None, threads: int | None
    ) -> None:
        self.path, self.isas = Path(path), _isas_of(isa)
        self.threads = (
            get_num_threads() if threads is None else arguments.integer("threads", threads, 1, MAX_THREADS)
        )
        if self.path.suffix != ".so" or self.path.stem == "lib" or self.path.is_dir():
            raise ValueError(f"the output must be a file named like libNAME.so, not {str(path)!r}")
        if not self.path.parent.is_dir():
            raise FileNotFoundError(errno.ENOENT, "the output's folder does not exist", str(self.path.parent))
        self.name = library_name(header_path(self.path).stem)

    def write(
        self,
        kind: sealed.Kind,
        manifest: dict[str, Any],
        runner: Path,
        tables: str,
        header: str,
        kernels: Mapping[str, dict[str, Any]],
        exported: Sequence[str] = (),
        data: bytes | bytearray = b"",
    ) -> None:
        """`runner` is a C file, and `tables` the C that it needs. That sees the kernels' declarations, and
        `data` as tvm_ops_data. The library exports what begins with its name, and `exported`."""
        declarations = "".join(parts["declarations"] for parts in kernels.values())
        objects = {
            f"{symbol}_{number}.o": code
            for symbol, parts in kernels.items()
            for number, code in enumerate(parts["objects"])
        }
        names = "; ".join([f"{self.name}_*", "tvm_ops_heed_python", *exported])
        with tempfile.TemporaryDirectory(prefix="tvm-ops-") as scratch:
            folder = Path(scratch)
            # Large data has a section of its own, past all that code reaches by 32-bit offsets.
            included = _included(folder / "manifest", ".rodata") + _included(folder / "data", ".lrodata")
            source = f"#include <stdint.h>\n{included}{_machine_tables(self.isas)}{declarations}{tables}"
            compiled = {"tables.c": source.encode(), **objects}
            exports = f"{{ global: {names}; local: *; }};".encode()
            others = {"manifest": kind.unsealed(manifest), "data": data, "exports": exports}
            for name, content in (compiled | others).items():
                (folder / name).write_bytes(content)
            toolchain.build_library(
                [runner, *_SOURCES, *launcher.SOURCES, *(folder / name for name in compiled)],
                folder / "library.so",
                compiling=["-I", runner.parent, "-I", _FOLDER, "-I", launcher.FOLDER],
                needs=[openmp.SONAME],
                # It stays loaded, since unloading it could take OpenMP from under its threads.
                linking=["-z", "nodelete", "-soname", self.path.name, f"--version-script={folder}/exports"],
            )
            library = bytearray((folder / "library.so").read_bytes())
        kind.seal(library)
        # Neither file is replaced unless both could be written.
        write_header = functools.partial(write_atomically, header_path(self.path), header.encode())
        write_atomically(self.path, library, mode=0o777, when_written=write_header)


def header_path(library: Path) -> Path:
    return library.with_name(f"{library.stem.removeprefix('lib')}.h")


def versions() -> str:
    return f"tvm-ops {fingerprint.version_of('tvm-ops')}, TVM {fingerprint.version_of('apache-tvm')}"


def c_string(text: str | bytes) -> str:
    """A literal for C or the assembler, in which nothing but letters and digits stands for itself."""
    raw = text if isinstance(text, bytes) else text.encode(errors="backslashreplace")
    return '"' + "".join(chr(byte) if bytes([byte]).isalnum() else f"\\{byte:03o}" for byte in raw) + '"'


def _included(file: Path, section: str) -> str:
    symbol = f"tvm_ops_{file.name}"
    lines = (
        f'.pushsection {section}, "a"', ".balign 64", f".globl {symbol}", f".hidden {symbol}", f"{symbol}:",
        f".incbin {c_string(os.fsencode(file))}", ".popsection", "",
    )  # fmt: skip
    return f"__asm__({c_string(chr(10).join(lines))});\nextern const char {symbol}[];\n"


def _isas_of(isa: str | Iterable[str] | None) -> tuple[str, ...]:
    given = ISAS if isa is None else isa.split(",") if isinstance(isa, str) else isa
    wanted = {arguments.one_of("isa", each, ISAS) for each in given}
    if not wanted:
        raise ValueError(f"isa must name at least one of {', '.join(ISAS)}")
    return tuple(each for each in ISAS if each in wanted)


def _machine_tables(isas: Sequence[str]) -> str:
    rows = []
    for machine in MACHINES.values():
        flags = " | ".join(f"CPU_{flag.upper()}" for flag in sorted(machine.cpu_flags))
        rows.append(f"{{{ISAS.index(machine.isa)}, {flags or 0}}}")
    return f"""
#include "cpu.h"
const Machine cpu_machines[] = {{{", ".join(rows)}}};
const char *const cpu_isas[] = {{{", ".join(map(json.dumps, ISAS))}, 0}};
const char cpu_isas_held[] = {json.dumps(", ".join(isas))};
"""
