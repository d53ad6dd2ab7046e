"""Builds whole models into a library."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tvm_ops.export import tables
from tvm_ops.export.linking import Library
from tvm_ops.export.manifest import ModelManifest
from tvm_ops.export.size_classes import classes_of_steps
from tvm_ops.graph.open_program import OpenProgram
from tvm_ops.machine.table import MACHINES

FRONT = Path(__file__).parents[1] / "models" / "model.c"
Shapes = Sequence[Sequence[int]]  # one for each input


def write_library(
    source: OpenProgram,
    library: Library,
    asked: Sequence[Shapes],
    check: Callable[[Path], None] | None = None,
) -> None:
    """`asked` are shapes to plan for, and `check` is as for `Library.write`."""
    library.write(add_model(library, library.name, source, asked), ModelManifest, FRONT, check)


def add_model(
    library: Library, name: str, source: OpenProgram, asked: Sequence[Shapes] = ()
) -> dict[str, Any]:
    """Its C functions begin with `name`. Returns its manifest's fields."""
    rows = [[size for shape in shapes for size in shape] for shapes in asked]
    classes = classes_of_steps(source, [MACHINES[isa] for isa in library.isas], rows)
    variants = library.kernels.variants(
        [(step.algorithm, each) for step, each in zip(source.program.steps, classes, strict=True)]
    )
    own = tables.Tables(source, variants)
    library.add(own.definitions(name, len(library.data)), tables.header(name, source))
    library.data += own.weights
    fields: dict[str, Any] = library.heading(ModelManifest) | described(source) | {"name": name}
    for step, found in zip(fields["steps"], variants, strict=True):
        step["kernels"] = [each._replace(kind=None).to_json() for each in found]
    return fields


def described(source: OpenProgram) -> dict[str, Any]:
    """Those fields of a manifest that do not depend on the kernels."""
    return {
        "inputs": [port._asdict() for port in source.inputs],
        "outputs": [port._asdict() for port in source.outputs],
        "weight_bytes": sum(array.nbytes for array in source.constants.values()),
        "steps": [label._asdict() for label in source.labels],
    }
