"""A bundle's header, and the tables and thin functions that put its kernels behind bundle.c."""

import json
import re
from pathlib import Path
from string import Template
from typing import Any

from tvm_ops.dispatch.solver import PARALLEL_FROM_WORK
from tvm_ops.export.manifest import Function, Variant
from tvm_ops.machine.table import MACHINES
from tvm_ops.problem.base import CHANNEL_BLOCKS, ITEM_BYTES, Operand, Problem
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.pool import Pooling
from tvm_ops.problem.sizes import Extent, argument, evaluator, is_open
from tvm_ops.workloads.layer import Layer
from tvm_ops.workloads.registry import layer_from_json
from tvm_ops.workloads.volume import VolumeLayer

MAX_NAME = 200
_C_TYPES = {"float32": "float", "float64": "double", "float16": "uint16_t", "bfloat16": "uint16_t"}
_SUFFIXES = ("", "_scratch_bytes", "_packed_bytes", "_pack", "_shape")
_WORKSPACE = "void *scratch, size_t scratch_bytes, int threads"
_PASSED = "scratch, scratch_bytes, threads"
C_HELPERS = """
static inline int64_t quotient(int64_t a, int64_t b) { return a / b - (a % b < 0); }
static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
"""


class _C(str):
    """The text of an int64 expression."""

    def __add__(self, other: object) -> "_C":
        return _C(f"({self} + {other})") if other != 0 else self

    def __mul__(self, other: object) -> "_C":  # type: ignore[override]
        return _C(f"({self} * {other})") if other != 1 else self

    __radd__, __rmul__ = __add__, __mul__  # type: ignore[assignment]


class _Arguments(list[_C]):
    def __init__(self, array: str) -> None:
        self.array = array

    def __getitem__(self, slot: Any) -> Any:
        return _C(f"{self.array}[{slot}]")


def c_text(extent: Extent, array: str) -> str:
    """For C_HELPERS, with the arguments in that array."""
    operators = {name: lambda a, b, name=name: _C(f"{name}({a}, {b})") for name in ("quotient", "smaller")}
    return str(evaluator(_Arguments(array), operators)(extent))


def _identifier(name: str) -> str:
    if len(name) > MAX_NAME:
        raise ValueError(f"the name {name[:40]!r}... is longer than {MAX_NAME} characters")
    return "_".join(re.findall("[A-Za-z0-9]+", name))


def library_name(stem: str) -> str:
    name = _identifier(stem)
    return name if name[:1].isalpha() else f"bundle_{name}".rstrip("_")


def name_passes(library: str, layers: list[Layer]) -> dict[str, tuple[Layer, str]]:
    """Each pass by the name of its C function. Raises ValueError if two would share any name."""
    passes = {}
    owners: dict[str, str] = {}
    for number, layer in enumerate(layers, 1):
        label = f"layer {number} ({layer.name!r})"
        for which in layer.problems:
            name = f"{library}_{_identifier(layer.name) or f'{layer.op}_{number}'}_{which}"
            passes[name] = (layer, which)
            for taken in (name + suffix for suffix in _SUFFIXES):
                if taken in owners:
                    raise ValueError(f"{owners[taken]} and {label} clash as the C name {taken}: rename one")
                owners[taken] = label
    return passes


def at_any_size(layer: Layer, which: str) -> tuple[Problem, int]:
    """A pass whose batch and sizes are the elements of a C function's `size`, and how many those are."""
    if isinstance(layer, VolumeLayer):
        return layer.at_any_size().problem(which), 1 + layer.rank
    problem = layer.problem(which)
    if isinstance(problem, Conv | Pooling):  # whose sizes follow each other only through a layer's padding
        raise ValueError(
            f"any_size needs a layer's options, and {layer.name or layer.op!r} is a recorded kernel: "
            "export the model itself"
        )
    sizes = (argument(slot, extent) for slot, extent in enumerate(problem.extents[:4]))
    return problem.with_extents([*sizes, *problem.extents[4:]]), 4


class _Source:
    """The C of one function. In a bundle for any size, each of its forms takes `size` first."""

    def __init__(self, function: Function, any_size: bool) -> None:
        layer = layer_from_json(function.layer)
        self.function, self.name, self.any_size = function, function.name, any_size
        self.problem, self.size_count = (
            at_any_size(layer, function.which) if any_size else (function.problem, 0)
        )
        operands = (*self.problem.inputs, *self.problem.outputs)
        self.operands = dict(zip(layer.operand_names(function.which), operands, strict=True))

    def _forms(self) -> dict[str, tuple[str, str]]:
        """The prototype and the call of each, by suffix."""
        name, size, given = (
            self.name,
            ["const int64_t *size"] * self.any_size,
            "size" if self.any_size else "0",
        )
        parameters = {
            role: f"{'const ' * (index < len(self.problem.inputs))}{_c_type(each)} *{role}"
            for index, (role, each) in enumerate(self.operands.items())
        }
        forms = {"_scratch_bytes": ("size_t", ["int threads"], "threads")}
        if self.any_size:
            forms["_shape"] = ("int", ["const char *tensor", "int64_t shape[6]"], "tensor, shape")
        if "weight" in parameters:
            forms["_packed_bytes"] = ("size_t", [], "")
            forms["_pack"] = (
                "int",
                [parameters["weight"], "void *packed", _WORKSPACE],
                f"weight, packed, {_PASSED}",
            )
            parameters["weight"] = "const void *packed"
        addresses = ", ".join(f"(void *){each.rpartition('*')[2]}" for each in parameters.values())
        ordered = sorted(parameters, key=lambda role: role != "grad_y")  # first, as in Python
        forms[""] = (
            "int",
            [*map(parameters.__getitem__, ordered), _WORKSPACE],
            f"(void *[]){{{addresses}}}, {_PASSED}",
        )
        return {
            suffix: (
                f"{result} {name}{suffix}({', '.join(size + own) or 'void'})",
                f"bundle{suffix or '_run'}({', '.join(filter(None, (f'&{name}_table', given, passed)))})",
            )
            for suffix, (result, own, passed) in forms.items()
        }

    def declaration(self) -> str:
        hidden = ("name", "family", "passes", *(("batch", "size") if self.any_size else ()))
        options = {key: value for key, value in self.function.layer.items() if key not in hidden}
        lines = [re.sub(r"[^\w\[\]{}:,. +-]", "", json.dumps(options))]
        if self.any_size:
            lines.append(f"size: the batch and x's {self.size_count - 1} spatial sizes")
        for role, operand in self.operands.items():
            shape = "".join("[]" if is_open(extent) else f"[{extent}]" for extent in operand.memory_shape)
            lines.append(f"{role}: {operand.dtype} {shape}")
        comment = "/* " + "\n   ".join(lines) + " */\n"
        return comment + "".join(f"{prototype};\n" for prototype, _ in self._forms().values())

    def definition(self) -> str:
        name, problem, operands = self.name, self.problem, self.operands
        has_weight = "_pack" in self._forms()
        spread = ", ".join(f"operands[{index}]" for index in range(len(operands) + has_weight))
        callers: list[str] = []

        def kernel(built: Variant) -> str:
            caller = f"{name}_caller{len(callers)}"
            callers.append(
                f"static int {caller}(void *scratch, int threads, const int64_t *extents, void **operands) "
                f"{{ return {built.symbol}_run(scratch, threads, extents, {spread}); }}\n"
            )
            return f"{{{built.symbol}_measure, {f'{built.symbol}_pack' if has_weight else 0}, {caller}}}"

        variants = ", ".join(
            f"{{{list(MACHINES).index(each.machine)}, {kernel(each)}}}" for each in self.function.variants
        )
        extents = [
            f"extents[{slot}] = {c_text(extent, 'size')};" for slot, extent in enumerate(problem.extents)
        ]
        extents += [
            f"shapes[{number}][{axis}] = {c_text(extent, 'size')};"
            for number, operand in enumerate(operands.values())
            for axis, extent in enumerate(operand.memory_shape)
        ]
        tests = [
            f"case {number}: return "
            + " && ".join(
                f"{c_text(room, 'size')} >= 0" for room in (*each.conditions, problem.volume - each.least)
            )
            + ";"
            for number, each in enumerate(self.function.variants)
            if each.kind
        ]
        table = f"""
static void {name}_describe(const int64_t *size, int64_t *extents, int64_t (*shapes)[MAX_RANK]) {{
    {" ".join(extents)}
}}
static int {name}_serves(int variant, const int64_t *size) {{
    switch (variant) {{ {" ".join(tests)} }}
    return 1;
}}
static const Function {name}_table = {{
    .name = "{name}", .inputs = {len(problem.inputs)}, .operand_count = {len(operands)},
    .weight = {list(operands).index("weight") if has_weight else -1},
    .size_count = {self.size_count}, .extent_count = {len(problem.extents)},
    .describe = {name}_describe, .serves = {name}_serves,
    .operands = (const Operand[]){{{", ".join(_operand_row(*each) for each in operands.items())}}},
    .variant_count = {len(self.function.variants)}, .variants = (const Variant[]){{{variants}}},
}};
"""
        entries = (f"{prototype} {{ return {call}; }}\n" for prototype, call in self._forms().values())
        return "".join([*callers, table, *entries])


def _c_type(operand: Operand) -> str:
    return _C_TYPES.get(operand.dtype, f"{operand.dtype}_t")


def _operand_row(role: str, operand: Operand) -> str:
    block = CHANNEL_BLOCKS.get(operand.layout)
    fill = -operand.shape[1] % block if block else 0
    return f'{{"{role}", {ITEM_BYTES[operand.dtype]}, {len(operand.memory_shape)}, {fill}}}'


def header(name: str, functions: list[Function], any_size: bool) -> str:
    declared = "\n".join(_Source(each, any_size).declaration() for each in functions)
    template = Template(Path(__file__).with_name("bundle.template.h").read_text())
    sizes = Path(__file__).with_name("any_size.template.h").read_text() if any_size else ""
    return template.substitute(name=name, NAME=name.upper(), functions=sizes + declared)


def definitions(name: str, functions: list[Function], any_size: bool) -> str:
    """To follow the kernels' declarations in one file."""
    return f"""
#include "bundle.h"
{C_HELPERS}
const int64_t bundle_parallel_from_work = {PARALLEL_FROM_WORK};
{"".join(_Source(each, any_size).definition() for each in functions)}
const char *{name}_last_error(void) {{ return bundle_last_error(); }}
const char *{name}_isa(void) {{ return bundle_isa(&{functions[0].name}_table); }}
"""
