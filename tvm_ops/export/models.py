"""Builds whole models into a library."""

import itertools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from string import Template
from typing import Any

from tvm_ops.export import tables
from tvm_ops.export.building import machines_for
from tvm_ops.export.linking import Library
from tvm_ops.export.manifest import ModelManifest, Variant
from tvm_ops.export.size_classes import classes_of_steps
from tvm_ops.graph.open_program import OpenProgram
from tvm_ops.problem.sizes import argument
from tvm_ops.runtime.encoding import EncodedProgram

Shapes = Sequence[Sequence[int]]  # one for each input

_FUNCTIONS = Template("""
static Kept ${name}_kept[$steps];
static const Entry ${name}_entry = {.prefix = "", .argument_count = $arguments, .kept = $kept,$fields
};
const Port *${name}_input(unsigned n) { return n < $inputs ? ${name}_entry.ports + n : 0; }
const Port *${name}_output(unsigned n) { return n < $outputs ? ${name}_entry.ports + $inputs + n : 0; }
int ${name}_measure(const Shape *shapes, int threads, Shape *found, size_t *bytes) {
    return measure_model(&${name}_entry, shapes, threads, found, bytes);
}
int ${name}_profile(const Shape *shapes, const void *const *inputs, void *const *outputs, void *workspace,
                    size_t bytes, int threads, Timing *steps) {
    return run_model(&${name}_entry, shapes, inputs, outputs, workspace, bytes, threads, steps);
}
int ${name}_run(const Shape *shapes, const void *const *inputs, void *const *outputs, void *workspace,
                size_t bytes, int threads) {
    return run_model(&${name}_entry, shapes, inputs, outputs, workspace, bytes, threads, 0);
}
""")


def write_library(
    source: OpenProgram,
    library: Library,
    asked: Sequence[Shapes],
    check: Callable[[Path], None] | None = None,
) -> None:
    """`asked` are shapes to plan for, and `check` is as for `Library.write`."""
    library.write(ModelManifest, add_model(library, library.name, source, asked), check)


def add_model(
    library: Library, name: str, source: OpenProgram, asked: Sequence[Shapes] = ()
) -> dict[str, Any]:
    """Its C functions begin with `name`. Returns its manifest's fields."""
    rows = [[size for shape in shapes for size in shape] for shapes in asked]
    machines = machines_for((step.problem for step in source.program.steps), library.isas)
    classes = classes_of_steps(source, machines, rows)
    variants = library.kernels.variants(
        [(step.algorithm, each) for step, each in zip(source.program.steps, classes, strict=True)]
    )
    fields: dict[str, Any] = library.heading(ModelManifest) | described(source) | {"name": name}
    for step, found in zip(fields["steps"], variants, strict=True):
        step["kernels"] = [each._replace(kind=None).to_json() for each in found]
    words = {"name": name} | {role: len(fields[role]) for role in ("inputs", "outputs", "steps")}
    functions = _FUNCTIONS.substitute(words | _entry(library, name, source, variants))
    library.add("model.c", name, f"{name}_entry", functions, _header(source, words | {"NAME": name.upper()}))
    return fields


def described(source: OpenProgram) -> dict[str, Any]:
    """Those fields of a manifest that do not depend on the kernels."""
    return {
        "inputs": [port._asdict() for port in source.inputs],
        "outputs": [port._asdict() for port in source.outputs],
        "weight_bytes": sum(array.nbytes for array in source.constants.values()),
        "steps": [label._asdict() for label in source.labels],
    }


def _entry(library: Library, name: str, source: OpenProgram, variants: list[list[Variant]]) -> dict[str, Any]:
    """With the shapes and texts that model.c reads."""
    program, slots = source.program, itertools.count()
    stored = {
        buffer: source.constants[value]
        for value, buffer in program.inputs.items()
        if value in source.constants
    }
    stored |= zip((table.buffer for table in program.tables), source.tables(), strict=True)
    shapes = [[argument(next(slots), 1) for _ in port.shape] for port in source.inputs]
    results = [step.problem.outputs[0].shape for step in program.steps]
    texts = [text[:200] for port in source.inputs for text in (ascii(port.name), str(port))]
    texts += [text for label in source.labels for text in label]
    encoded = EncodedProgram(
        program, source.requirements, stored, [*shapes, *source.output_shapes, *results], texts
    )
    ports = [tables.port(port, f"input {port.name:.200}") for port in source.inputs]
    ports += [tables.port(port, f"output {port.name:.200}") for port in source.outputs]
    kept = (
        f"{name}_kept + {at}" if value in source.constants else 0
        for at, value in enumerate(program.weights())
    )
    fields = tables.entry_fields(library, program, encoded, variants, ports)
    return {"arguments": next(slots), "kept": tables.array("Kept *", kept), "fields": fields}


def _header(source: OpenProgram, words: dict[str, Any]) -> str:
    lines = (
        f"   {role} {number}: " + re.sub(r"[^\w\[\]:,.' +-]", "_", str(port))[:200]
        for role, ports in (("Input", source.inputs), ("Output", source.outputs))
        for number, port in enumerate(ports)
    )
    template = Template(Path(__file__).with_name("model.template.h").read_text())
    return template.substitute(words, ports="\n".join(lines))
