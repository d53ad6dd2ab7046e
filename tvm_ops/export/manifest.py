"""What an exported library says about itself. Its keys and the library's C header are the stored format."""

import os
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from tvm_ops.export.checksummed import Kind
from tvm_ops.problem import arguments, sizes
from tvm_ops.problem.base import Problem
from tvm_ops.problem.plan import Plan
from tvm_ops.workloads.layer import problem_of

if TYPE_CHECKING:
    from tvm_ops.graph.options import Options


class Variant(NamedTuple):
    """A kernel for one machine: <symbol>_measure, _pack and _run, as compiler/build.py describes them.

    If it takes sizes, `kind`, `least` and `conditions` are those of its SizeClass; the last are not stored.
    Only bundles of formats 1 and 2 have a second kernel, whose symbol is `literal`.
    """

    machine: str
    symbol: str
    plan: Plan
    family: str
    source: str
    kind: Problem | None = None
    least: int = 0
    literal: str | None = None
    conditions: tuple[sizes.Extent, ...] = ()
    precision: str = "single"

    def to_json(self) -> dict[str, Any]:
        found = {key: getattr(self, key) for key in ("machine", "symbol", "family", "source", "least")}
        found |= {"algorithm": self.plan.algorithm, "knobs": self.plan.knobs}
        if self.precision != "single":
            found["precision"] = self.precision
        if self.kind:
            found["problem"] = self.kind.with_extents([*map(sizes.usual, self.kind.extents)]).to_json()
            found["extents"] = [*map(sizes.to_json, self.kind.extents)]
        return found

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Variant":
        machine, symbol, algorithm, family, source = _texts(
            fields, "machine", "symbol", "algorithm", "family", "source"
        )
        plan, kind = Plan.of(algorithm, fields["knobs"]), None
        least = arguments.integer("least", fields.get("least", 0), 0)
        if "extents" in fields:
            extents = [*map(sizes.from_json, fields["extents"])]
            kind = problem_of("problem", fields["problem"]).with_extents(extents)
        literal = fields.get("literal") and fields["literal"]["symbol"]
        precision = arguments.text("precision", fields.get("precision", "single"))
        return Variant(machine, symbol, plan, family, source, kind, least, literal, precision=precision)


class Function(NamedTuple):
    """One pass of one layer. Its variants are listed by machine, best first, and then in the order to try."""

    name: str
    layer: dict[str, Any]
    which: str
    problem: Problem
    algorithm: str
    variants: list[Variant]

    def to_json(self) -> dict[str, Any]:
        found = {"name": self.name, "layer": self.layer, "pass": self.which, "algorithm": self.algorithm}
        return found | {
            "problem": self.problem.to_json(),
            "variants": [each.to_json() for each in self.variants],
        }

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Function":
        if isinstance(variants := fields["variants"], dict):  # until format 3, for fixed sizes
            variants = [each | {"machine": machine} for machine, each in variants.items()]
        name, which, algorithm = _texts(fields, "name", "pass", "algorithm")
        problem = problem_of("problem", fields["problem"])
        return Function(
            name, dict(fields["layer"]), which, problem, algorithm, [*map(Variant.from_json, variants)]
        )


class Manifest:
    """What every library has. `name` begins its C functions, and `threads` is what plans are chosen for."""

    KIND: ClassVar[Kind]

    def __init__(self, fields: dict[str, Any]) -> None:
        self.fields, self.format, self.threads = fields, fields["format"], fields["threads"]
        self.name, self.made_by = _texts(fields, "name", "made_by")
        self.isas = tuple(arguments.text("isas", isa) for isa in fields["isas"])


class BundleManifest(Manifest):
    KIND = Kind("bundle", b"tvm-ops bundle manifest:", 3)  # earlier_formats.py tells how the others differ

    def __init__(self, fields: dict[str, Any]) -> None:
        super().__init__(fields)
        self.functions = [*map(Function.from_json, fields["functions"])]


class ModelManifest(Manifest):
    """Each of its `steps` has its node's `name`, its `operation`, and its `kernels` as variants in JSON."""

    # No name in a model can hold the first byte, and the weights come after the manifest.
    KIND = Kind("model library", b"\xfftvm-ops model manifest:", 2)

    def __init__(self, fields: dict[str, Any]) -> None:
        from tvm_ops.graph.open_program import Port  # late, since running a bundle needs no graph

        super().__init__(fields)
        self.inputs, self.outputs = (
            tuple(Port(each["name"], each["dtype"], tuple(each["shape"])) for each in fields[role])
            for role in ("inputs", "outputs")
        )
        self.steps: list[dict[str, Any]] = fields["steps"]
        kernels = [kernel for step in self.steps for kernel in step["kernels"]]
        for kernel in kernels if self.format == 1 else ():
            is_winograd = kernel["algorithm"] in ("winograd", "winograd_phases")
            kernel |= {"machine": kernel["isa"], "family": "winograd" if is_winograd else "direct"}
        self.families = {kernel["family"] for kernel in kernels}  # as `algorithm=` calls them
        self.has_half = any(kernel.get("precision") == "half" for kernel in kernels)

    def check(self, path: str | os.PathLike[str], options: "Options") -> None:
        """Raises ValueError if the model holds a kernel that the options exclude."""
        if options.algorithm == "direct" and "winograd" in self.families:
            raise ValueError(f"{path} holds Winograd's kernels: export it again with algorithm='direct'")
        if options.precision == "single" and self.has_half:
            raise ValueError(f"{path} holds half-precision kernels: export it again with precision='single'")


def _texts(fields: dict[str, Any], *keys: str) -> list[str]:
    return [arguments.text(key, fields[key]) for key in keys]
