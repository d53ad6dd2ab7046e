"""What a bundle says about itself."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tvm_ops.export import checksummed
from tvm_ops.problem import arguments, sizes
from tvm_ops.problem.base import Problem
from tvm_ops.problem.plan import Plan
from tvm_ops.workloads.layer import problem_of

FORMAT = 3  # earlier_formats.py tells how the others differ
KIND = checksummed.Kind("bundle", b"tvm-ops bundle manifest:", FORMAT)
MAX_FILE_BYTES = 1 << 30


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
    """In a bundle for any size, `kind` is the class that `code` computes, for volumes from `least` on.

    Only formats 1 and 2 have a second kernel, `literal`.
    """

    machine: str
    code: Built
    kind: Problem | None = None
    least: int = 0
    literal: Built | None = None

    def to_json(self) -> dict[str, Any]:
        found = self.code.to_json()
        if not self.kind:
            return found
        layer = self.kind.with_extents([sizes.usual(extent) for extent in self.kind.extents]).to_json()
        extents = [sizes.to_json(extent) for extent in self.kind.extents]
        return found | {"machine": self.machine, "problem": layer, "extents": extents, "least": self.least}

    @staticmethod
    def from_json(machine: str, fields: dict[str, Any]) -> "Variant":
        literal = fields.get("literal")
        found = Variant(machine, Built.from_json(fields), literal=literal and Built.from_json(literal))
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


def read(path: str | os.PathLike[str]) -> tuple[Manifest, bytes]:
    """The manifest and the checked bytes of the library. Raises ValueError for any but a whole bundle."""
    with Path(path).open("rb") as file:
        library = file.read(len(checksummed.ELF_X86_64))
        if library != checksummed.ELF_X86_64 or os.fstat(file.fileno()).st_size > MAX_FILE_BYTES:
            raise ValueError(f"{path} is not a tvm-ops bundle: expected a 64-bit shared library under 1 GiB")
        library += file.read()
    fields = KIND.fields(path, library)
    try:
        return Manifest.from_json(fields), library
    except ValueError as error:
        raise ValueError(
            f"{path} has a manifest that this release cannot read; upgrade tvm-ops: {error}"
        ) from None
