"""A bundle's header, and the tables and thin functions that put its kernels behind bundle.c."""

import json
import math
import re
from pathlib import Path
from string import Template

from tvm_ops.deploy.manifest import Code, Function, Manifest, unsealed
from tvm_ops.dispatch.solver import is_worth_threads, reads_indices
from tvm_ops.machine.table import ISAS, MACHINES
from tvm_ops.problem.base import CHANNEL_BLOCKS, ITEM_BYTES, Operand
from tvm_ops.workloads.layer import Layer

MAX_NAME = 200
_C_TYPES = {"float32": "float", "float64": "double", "float16": "uint16_t", "bfloat16": "uint16_t"}
_SUFFIXES = ("", "_scratch_bytes", "_packed_bytes", "_pack")
_WORKSPACE = "void *scratch, size_t scratch_bytes, int threads"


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


def _operands(function: Function) -> dict[str, Operand]:
    """By their names in C, in the kernel's order."""
    names = Layer.from_json(function.layer).operand_names(function.which)
    return dict(zip(names, (*function.problem.inputs, *function.problem.outputs), strict=True))


def _c_type(operand: Operand) -> str:
    return _C_TYPES.get(operand.dtype, f"{operand.dtype}_t")


def _prototypes(function: Function) -> dict[str, str]:
    """By suffix."""
    name, operands = function.name, _operands(function)
    parameters = {
        role: f"{'const ' * (index < len(function.problem.inputs))}{_c_type(operand)} *{role}"
        for index, (role, operand) in enumerate(operands.items())
    }
    found = {"_scratch_bytes": f"size_t {name}_scratch_bytes(int threads)"}
    if "weight" in operands:
        found["_packed_bytes"] = f"size_t {name}_packed_bytes(void)"
        found["_pack"] = f"int {name}_pack({parameters['weight']}, void *packed, {_WORKSPACE})"
        parameters["weight"] = "const void *packed"
    ordered = sorted(parameters, key=lambda role: role != "grad_y")  # first, as in Python
    return found | {"": f"int {name}({', '.join(parameters[role] for role in ordered)}, {_WORKSPACE})"}


def header(manifest: Manifest) -> str:
    blocks = []
    for function in manifest.functions:
        options = {
            key: value for key, value in function.layer.items() if key not in ("name", "family", "passes")
        }
        lines = [re.sub(r"[^\w\[\]{}:,. +-]", "", json.dumps(options))]
        for role, operand in _operands(function).items():
            lines.append(
                f"{role}: {operand.dtype} {''.join(f'[{extent}]' for extent in operand.memory_shape)}"
            )
        comment = "/* " + "\n   ".join(lines) + " */\n"
        blocks.append(comment + "".join(f"{prototype};\n" for prototype in _prototypes(function).values()))
    template = Template(Path(__file__).with_name("header.template.h").read_text())
    return template.substitute(name=manifest.name, NAME=manifest.name.upper(), functions="\n".join(blocks))


def definitions(manifest: Manifest) -> str:
    """To follow the kernels' declarations in one file."""
    name = manifest.name
    usable = "".join(
        f"    {{{json.dumps(machine.name)}, {ISAS.index(machine.isa)}, "
        f"{' | '.join(f'CPU_{flag.upper()}' for flag in sorted(machine.cpu_flags)) or 0}}},\n"
        for machine in MACHINES.values()
    )
    return f"""
#include "bundle.h"
__attribute__((used)) static const char manifest[] = {{{",".join(map(str, unsealed(manifest)))}}};
const Machine bundle_machines[] = {{
{usable}}};
const char *const bundle_isas[] = {{{", ".join(map(json.dumps, ISAS))}, 0}};
const char bundle_held[] = {json.dumps(", ".join(manifest.isas))};
{"".join(map(_definition, manifest.functions))}
const char *{name}_last_error(void) {{ return bundle_last_error(); }}
const char *{name}_isa(void) {{ return bundle_isa(&{manifest.functions[0].name}_table); }}
"""


def _definition(function: Function) -> str:
    name, problem, operands = function.name, function.problem, _operands(function)
    has_weight = "weight" in operands
    spread = ", ".join(f"operands[{index}]" for index in range(len(operands)))
    callers: list[str] = []

    def kernel(code: Code | None) -> str:
        if not code:
            return "{0}"
        caller = f"{name}_caller{len(callers)}"
        callers.append(
            f"static int {caller}(void *scratch, int threads, void **operands) "
            f"{{ return {code.symbol}_run(scratch, threads, {spread}); }}\n"
        )
        return f"{{{code.symbol}_sizes, {f'{code.symbol}_pack' if has_weight else 0}, {caller}}}"

    variants = ", ".join(
        f"{{{list(MACHINES).index(each.machine)}, {kernel(each.code)}, {kernel(each.literal)}}}"
        for each in function.variants
    )
    table = f"""static const Function {name}_table = {{
    .name = "{name}", .inputs = {len(problem.inputs)}, .operand_count = {len(operands)},
    .weight = {list(operands).index("weight") if has_weight else -1},
    .parallel = {int(is_worth_threads(problem))}, .reads_indices = {int(reads_indices(problem))},
    .operands = (const Operand[]){{{", ".join(_operand_row(*each) for each in operands.items())}}},
    .variant_count = {len(function.variants)}, .variants = (const Variant[]){{{variants}}},
}};
"""
    addresses = ", ".join(f"(void *){'packed' if role == 'weight' else role}" for role in operands)
    bodies = {
        "_scratch_bytes": f"bundle_scratch_bytes(&{name}_table, threads)",
        "_packed_bytes": f"bundle_packed_bytes(&{name}_table)",
        "_pack": f"bundle_pack(&{name}_table, weight, packed, scratch, scratch_bytes, threads)",
        "": f"bundle_run(&{name}_table, (void *[]){{{addresses}}}, scratch, scratch_bytes, threads)",
    }
    entries = (
        f"{prototype} {{ return {bodies[suffix]}; }}\n" for suffix, prototype in _prototypes(function).items()
    )
    return "".join([*callers, table, *entries])


def _operand_row(role: str, operand: Operand) -> str:
    row = [f'"{role}"', operand.nbytes, ITEM_BYTES[operand.dtype]]
    if block := CHANNEL_BLOCKS.get(operand.layout):
        row += [operand.shape[0], math.prod(operand.shape[2:]), block, -operand.shape[1] % block]
    return f"{{{', '.join(map(str, row))}}}"
