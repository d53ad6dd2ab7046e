"""A model as the C tables of model.h. Whatever comes from its file reaches them only as a string literal."""

import functools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from string import Template
from typing import Any

from tvm_ops.export.linking import c_string
from tvm_ops.export.manifest import Variant
from tvm_ops.graph.open_program import Label, OpenProgram, Port, stored_as
from tvm_ops.machine.table import MACHINES
from tvm_ops.models.packing import MOST_PACKED_BYTES
from tvm_ops.problem.base import ITEM_BYTES
from tvm_ops.problem.sizes import Atom, Extent, is_open
from tvm_ops.runtime.encoding import PARALLEL_FROM_WORK
from tvm_ops.runtime.memory import ALIGNMENT
from tvm_ops.runtime.program import Buffer, Step

_LARGEST = 2**63 - 1


class _Numbers:
    """Gives each extent its place in a list of formulas, in which nothing is worked out twice."""

    def __init__(self, inputs: Sequence[Port]) -> None:
        self.formulas: dict[str, int] = {}
        self._axes = [(number, axis) for number, port in enumerate(inputs) for axis in range(len(port.shape))]
        self.of, self._of_atom = functools.cache(self._extent), functools.cache(self._atom)

    def list_of(self, extents: Iterable[Extent]) -> str:
        return _list(map(self.of, extents))

    def _formula(self, kind: str, first: int, second: int = 0) -> int:
        return self.formulas.setdefault(f"{{{kind}, {first}, {second}}}", len(self.formulas))

    def _extent(self, extent: Extent) -> int:
        if not is_open(extent):
            if abs(extent) > _LARGEST:
                raise ValueError("the model's sizes need more than 64 bits")
            return self._formula("CONSTANT", int(extent))
        terms = []
        for atoms, factor in sorted(extent.terms.items()):
            factors = [*map(self._of_atom, atoms), *([self.of(factor)] if factor != 1 or not atoms else [])]
            terms.append(functools.reduce(functools.partial(self._formula, "PRODUCT"), factors))
        return functools.reduce(functools.partial(self._formula, "SUM"), terms)

    def _atom(self, atom: Atom) -> int:
        if atom.operator == "argument":
            return self._formula("ARGUMENT", *self._axes[atom.operands[0]])
        if atom.operator == "assumed":
            return self.of(atom.operands[0])
        return self._formula(atom.operator.upper(), *map(self.of, atom.operands))


def _array(kind: str, rows: Iterable[Any]) -> str:
    text = ",\n".join(map(str, rows))
    return f"({kind} const[]){{{text}}}" if text else "0"


def _list(items: Iterable[int]) -> str:
    items = list(items)
    return f"{{{len(items)}, (const int[]){{{', '.join(map(str, items)) or 0}}}}}"


def _port(port: Port) -> str:
    sizes = ", ".join(str(size if isinstance(size, int) else -1) for size in port.shape) or 0
    shape = f"{{{len(port.shape)}, {{{sizes}}}}}"
    return f"{{{c_string(port.name)}, {c_string(port.dtype)}, {ITEM_BYTES[stored_as(port.dtype)]}, {shape}}}"


class Tables:
    """`compiled` holds each step's kernels in the order to try them. `weights` go into the library's data,
    and `kernels` are the C, by symbol, that must come before the definitions."""

    def __init__(self, source: OpenProgram, compiled: Sequence[Sequence[Variant]]) -> None:
        self._source, self._compiled = source, compiled
        self._numbers, self.kernels = _Numbers(source.inputs), dict[str, str]()
        self.weights = bytearray()
        program = source.program
        homes = {buffer: f"OUTPUT, {number}" for number, buffer in enumerate(program.outputs)}
        arrays = dict(zip((table.buffer for table in program.tables), source.tables(), strict=True))
        for value, buffer in program.inputs.items():
            if value in source.constants:
                arrays[buffer] = source.constants[value]
            else:
                homes[buffer] = f"INPUT, {value}"
        used = {buffer: None for step in program.steps for buffer in (*step.reads, *step.writes)}
        offsets: dict[bytes, int] = {}
        for buffer in filter(arrays.__contains__, used):
            if (content := arrays[buffer].tobytes()) not in offsets:
                offsets[content] = len(self.weights)
                self.weights += content + bytes(-len(content) % ALIGNMENT)
            homes[buffer] = f"STORED, {offsets[content]}"
        lives = program.working()
        for output in program.outputs:
            written = next(number for number, step in enumerate(program.steps) if output in step.writes)
            lives[output] = (written, len(program.steps) - 1)
        self._places: dict[Buffer, int] = {buffer: number for number, buffer in enumerate(used)}
        self._buffers = [
            "{{{}, {}, {}, {}}}".format(
                homes.get(buffer, "WORKING, 0"),
                self._numbers.of(buffer.operand.nbytes),
                *lives.get(buffer, (0, 0)),
            )
            for buffer in used
        ]

    def _kernel(self, built: Variant, step: Step) -> str:
        packs = any(operand.name == "weight" for operand in step.problem.inputs)
        symbol, count = built.symbol, len(step.reads) + len(step.writes) + packs
        self.kernels[symbol] = f"""
static int {symbol}_spread(void *scratch, int threads, const int64_t *extents, void **operands) {{
    return {symbol}_run(scratch, threads, extents, {", ".join(f"operands[{n}]" for n in range(count))});
}}
static const Kernel {symbol} = {{
    {c_string(built.plan.algorithm)}, {symbol}_measure, {f"{symbol}_pack" if packs else 0}, {symbol}_spread
}};"""
        return f"&{symbol}"

    def _step(self, step: Step, label: Label, compiled: Sequence[Variant]) -> str:
        numbers, problem, variants = self._numbers, step.problem, []
        for each in compiled:
            variants.append(
                f"{{{list(MACHINES).index(each.machine)}, {numbers.list_of(each.conditions)}, {each.least}, "
                f"{self._kernel(each, step)}}}"
            )
        names = [operand.name for operand in problem.inputs]
        by_volume = any(each.least for each in compiled)
        return f"""{{
    .name = {c_string(label.name)}, .operation = {c_string(label.operation)},
    .extents = {numbers.list_of(problem.extents)}, .shape = {numbers.list_of(problem.outputs[0].shape)},
    .operands = {_list(self._places[buffer] for buffer in (*step.reads, *step.writes))},
    .volume = {numbers.of(problem.volume if by_volume else 0)},
    .weight = {names.index("weight") if "weight" in names else -1},
    .variant_count = {len(variants)}, .variants = {_array("Variant", variants)},
}}"""

    def definitions(self, name: str, weights_at: int) -> str:
        """To follow model.h and the kernels in one file."""
        source, numbers = self._source, self._numbers
        steps = list(map(self._step, source.program.steps, source.labels, self._compiled))
        requirements = [
            f"{{{numbers.of(left)}, {numbers.of(right)}, {int(equal)}, {c_string(failure)}}}"
            for left, right, equal, failure in source.requirements
        ]
        shapes = list(map(numbers.list_of, source.output_shapes))
        machines = {list(MACHINES).index(each.machine) for each in self._compiled[0]}
        names, texts = (
            _array("const char *", (c_string(shown(port)[:200]) for port in source.inputs))
            for shown in (lambda port: ascii(port.name), str)
        )
        given = (
            "const Shape *shapes, const void *const *inputs, void *const *outputs, void *room, size_t bytes"
        )
        choose = f"tvm_ops_model_choose(&{name}_model);"
        passed = "shapes, inputs, outputs, room, bytes, threads"
        kernels = (
            f"#ifndef HAS_{symbol}\n#define HAS_{symbol}{text}\n#endif\n"
            for symbol, text in self.kernels.items()
        )
        return f"""
#include "model.h"
{"".join(kernels)}
static Kept {name}_kept[{len(steps)}];
static const Model {name}_model = {{
    .input_count = {len(source.inputs)}, .inputs = {_array("Port", map(_port, source.inputs))},
    .output_count = {len(source.outputs)}, .outputs = {_array("Port", map(_port, source.outputs))},
    .input_names = {names}, .input_texts = {texts}, .output_shapes = {_array("List", shapes)},
    .formula_count = {len(numbers.formulas)}, .formulas = {_array("Formula", numbers.formulas)},
    .requirement_count = {len(requirements)}, .requirements = {_array("Requirement", requirements)},
    .buffer_count = {len(self._buffers)}, .buffers = {_array("Buffer", self._buffers)},
    .step_count = {len(steps)}, .steps = {_array("Step", steps)},
    .machines = {_list(sorted(machines))}, .weights = tvm_ops_data + {weights_at}, .kept = {name}_kept,
    .parallel_from_work = {PARALLEL_FROM_WORK}, .most_kept_bytes = {MOST_PACKED_BYTES},
}};
const Port *{name}_input(unsigned n) {{ return n < {len(source.inputs)} ? {name}_model.inputs + n : 0; }}
const Port *{name}_output(unsigned n) {{ return n < {len(source.outputs)} ? {name}_model.outputs + n : 0; }}
int {name}_measure(const Shape *shapes, int threads, Shape *found, size_t *bytes) {{
    {choose}
    return tvm_ops_model_ask(shapes, threads, found, bytes);
}}
int {name}_run({given}, int threads) {{ {choose} return tvm_ops_model_call({passed}, 0); }}
int {name}_profile({given}, int threads, Timing *steps) {{
    {choose}
    return tvm_ops_model_call({passed}, steps);
}}
const char *{name}_last_error(void) {{ return tvm_ops_model_error(); }}
const char *{name}_isa(void) {{ {choose} return tvm_ops_model_instructions(); }}
"""


def header(name: str, source: OpenProgram) -> str:
    lines = (
        f"   {role} {number}: " + re.sub(r"[^\w\[\]:,.' +-]", "_", str(port))[:200]
        for role, ports in (("Input", source.inputs), ("Output", source.outputs))
        for number, port in enumerate(ports)
    )
    counts = {"inputs": len(source.inputs), "outputs": len(source.outputs), "steps": len(source.labels)}
    template = Template(Path(__file__).with_name("model.template.h").read_text())
    return template.substitute(counts, name=name, NAME=name.upper(), ports="\n".join(lines))
