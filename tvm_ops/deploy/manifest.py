"""A bundle's manifest, which is read from the file's bytes so that none of its code runs.

The library's read-only data holds MARKER, a SHA-256 in hexadecimal, the manifest as JSON, and a zero.
The digest covers the segments that are loaded, so it survives `strip`.
"""

import hashlib
import json
import os
import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tvm_ops.problem import arguments, sizes
from tvm_ops.problem.base import Problem
from tvm_ops.problem.plan import Plan
from tvm_ops.workloads.layer import problem_of

FORMAT = 2  # in format 1, kernels took no extents
MARKER = b"tvm-ops bundle manifest:"
MAX_FILE_BYTES = 1 << 30
_BLANK_DIGEST = b"0" * 64
_ELF_X86_64 = b"\x7fELF\x02\x01"
_ELF_HEADER = struct.Struct("<32xQQ6xHHHH2x")  # where the segment and section tables are, and their sizes
_SEGMENT = struct.Struct("<I4xQ16xQ")  # type, offset, bytes in the file
_LOADED = 1


@dataclass(frozen=True)
class Built:
    """A compiled kernel: <symbol>_measure, _pack and _run, as compiler/build.py describes them."""

    symbol: str
    plan: Plan
    family: str
    source: str

    def to_json(self) -> dict[str, Any]:
        plan = {"algorithm": self.plan.algorithm, "knobs": self.plan.knobs}
        return {"symbol": self.symbol, **plan, "family": self.family, "source": self.source}

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Built":
        words = (arguments.text(key, fields[key]) for key in ("symbol", "algorithm", "family", "source"))
        symbol, algorithm, family, source = words
        return Built(symbol, Plan.of(algorithm, fields["knobs"]), family, source)


@dataclass(frozen=True)
class Variant:
    """`literal` runs instead of `code` when that reports a non-finite value.

    In a bundle for any size, `kind` is the class that they compute, for volumes from `least` on.
    """

    machine: str
    code: Built
    literal: Built | None
    kind: Problem | None = None
    least: int = 0

    def to_json(self) -> dict[str, Any]:
        found = self.code.to_json() | {"literal": self.literal and self.literal.to_json()}
        if not self.kind:
            return found
        layer = self.kind.with_extents([sizes.usual(extent) for extent in self.kind.extents]).to_json()
        extents = [sizes.to_json(extent) for extent in self.kind.extents]
        return found | {"machine": self.machine, "problem": layer, "extents": extents, "least": self.least}

    @staticmethod
    def from_json(machine: str, fields: dict[str, Any]) -> "Variant":
        found = Variant(
            machine, Built.from_json(fields), fields["literal"] and Built.from_json(fields["literal"])
        )
        if "extents" not in fields:
            return found
        kind = problem_of("problem", fields["problem"]).with_extents(
            [*map(sizes.from_json, fields["extents"])]
        )
        return replace(found, kind=kind, least=arguments.integer("least", fields["least"], 0))


@dataclass(frozen=True)
class Function:
    """One pass of one layer. Its variants are listed by machine, best first, and then in the order to try."""

    name: str
    layer: dict[str, Any]
    which: str
    problem: Problem
    algorithm: str
    variants: tuple[Variant, ...]


@dataclass(frozen=True)
class Manifest:
    name: str
    made_by: str
    threads: int  # that the plans were chosen for
    isas: tuple[str, ...]
    functions: tuple[Function, ...]
    any_size: bool = False
    format: int = FORMAT

    def to_json(self) -> dict[str, Any]:
        functions = [
            {
                "name": function.name,
                "layer": function.layer,
                "pass": function.which,
                "problem": function.problem.to_json(),
                "algorithm": function.algorithm,
                "variants": [each.to_json() for each in function.variants]
                if self.any_size
                else {each.machine: each.to_json() for each in function.variants},
            }
            for function in self.functions
        ]
        about = {"name": self.name, "made_by": self.made_by, "threads": self.threads, "isas": self.isas}
        about |= {"any_size": True} if self.any_size else {}
        return {"format": self.format, **about, "functions": functions}

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Manifest":
        """Raises ValueError on anything that to_json would not give."""
        try:
            functions = tuple(_function_of(each) for each in fields["functions"])
            name, made_by = (arguments.text(key, fields[key]) for key in ("name", "made_by"))
            isas = tuple(arguments.text("isas", isa) for isa in fields["isas"])
            threads, any_size = arguments.integer("threads", fields["threads"]), bool(fields.get("any_size"))
            return Manifest(name, made_by, threads, isas, functions, any_size, fields["format"])
        except (AttributeError, LookupError, TypeError) as error:
            raise ValueError(repr(error)) from None


def _function_of(fields: dict[str, Any]) -> Function:
    stored = fields["variants"]
    by_machine = stored.items() if isinstance(stored, dict) else ((each["machine"], each) for each in stored)
    variants = tuple(Variant.from_json(*each) for each in by_machine)
    name, which, algorithm = (arguments.text(key, fields[key]) for key in ("name", "pass", "algorithm"))
    problem = problem_of("problem", fields["problem"])
    return Function(name, dict(fields["layer"]), which, problem, algorithm, variants)


def unsealed(manifest: Manifest) -> bytes:
    """What to link into a library, which `seal` then completes."""
    return MARKER + _BLANK_DIGEST + json.dumps(manifest.to_json()).encode() + b"\0"


def seal(library: bytes) -> bytes:
    start = library.index(MARKER) + len(MARKER)
    end = start + len(_BLANK_DIGEST)
    blank = library[:start] + _BLANK_DIGEST + library[end:]
    digest = hashlib.sha256()
    for first, last in _loaded_spans(blank):
        digest.update(blank[max(first, _ELF_HEADER.size) : last])  # `strip` rewrites the header
    return library[:start] + digest.hexdigest().encode() + library[end:]


def _loaded_spans(library: bytes) -> list[tuple[int, int]]:
    """Raises EOFError if the file ends before its segments or sections do."""
    try:
        segments, sections, step, count, section_step, section_count = _ELF_HEADER.unpack_from(library)
        rows = [_SEGMENT.unpack_from(library, segments + index * step) for index in range(count)]
    except (struct.error, OverflowError):
        raise EOFError from None
    spans = [(offset, offset + size) for kind, offset, size in rows if kind == _LOADED]
    if max([sections + section_step * section_count, *(last for _, last in spans)]) > len(library):
        raise EOFError
    return spans


def read(path: str | os.PathLike[str]) -> tuple[Manifest, bytes]:
    """The manifest and the checked bytes of the library. Raises ValueError for any but a whole bundle."""
    with Path(path).open("rb") as file:
        library = file.read(len(_ELF_X86_64))
        if library != _ELF_X86_64 or os.fstat(file.fileno()).st_size > MAX_FILE_BYTES:
            raise ValueError(f"{path} is not a tvm-ops bundle: expected a 64-bit shared library under 1 GiB")
        library += file.read()
    try:
        _loaded_spans(library)
    except EOFError:
        raise ValueError(f"{path} is cut short, at {len(library)} bytes: copy or export it again") from None
    if MARKER not in library:
        raise ValueError(f"{path} is not a tvm-ops bundle: it is a library with no manifest")
    damaged = f"{path} is damaged or was altered after its export: copy or export it again"
    try:
        fields = json.loads(library.partition(MARKER)[2][len(_BLANK_DIGEST) :].partition(b"\0")[0])
        version = arguments.integer("format", fields["format"])
    except (LookupError, RecursionError, TypeError, ValueError):
        raise ValueError(damaged) from None
    if version > FORMAT:
        raise ValueError(
            f"{path} has bundle format {version}, newer than the format {FORMAT} that this release of "
            "tvm-ops reads: upgrade tvm-ops"
        )
    if seal(library) != library:
        raise ValueError(damaged)
    try:
        return Manifest.from_json(fields), library
    except ValueError as error:
        raise ValueError(
            f"{path} has a manifest that this release cannot read; upgrade tvm-ops: {error}"
        ) from None
