"""One pass of a layer as C functions: their declarations, and the program of one step behind them."""

import json
import re
from collections.abc import Sequence

from tvm_ops.export import tables
from tvm_ops.export.linking import Library
from tvm_ops.export.manifest import Variant
from tvm_ops.export.size_classes import extent_requirements
from tvm_ops.graph.open_program import Port
from tvm_ops.problem.base import CHANNEL_BLOCKS, Operand, Problem
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.pool import Pooling
from tvm_ops.problem.sizes import argument, is_open
from tvm_ops.runtime.encoding import EncodedProgram
from tvm_ops.runtime.program import Program, Requirement
from tvm_ops.workloads.layer import Layer
from tvm_ops.workloads.volume import VolumeLayer

SUFFIXES = ("", "_scratch_bytes", "_packed_bytes", "_pack", "_shape")
_C_TYPES = {"float32": "float", "float64": "double", "float16": "uint16_t", "bfloat16": "uint16_t"}
_WORKSPACE = "void *scratch, size_t scratch_bytes, int threads"
_PASSED = "scratch, scratch_bytes, threads"


class BundleFunction:
    """With `any_size`, each of its forms takes `size` first, whose elements are its problem's arguments."""

    def __init__(self, name: str, layer: Layer, which: str, any_size: bool) -> None:
        self.name, self.layer, self.which = name, layer, which
        self.problem, self.size_count = _at_any_size(layer, which) if any_size else (layer.problem(which), 0)
        operands = (*self.problem.inputs, *self.problem.outputs)
        self.operands = dict(zip(layer.operand_names(which), operands, strict=True))

    def declaration(self) -> str:
        hidden = ("name", "family", "passes", *(("batch", "size") if self.size_count else ()))
        options = {key: value for key, value in self.layer.to_json().items() if key not in hidden}
        lines = [re.sub(r"[^\w\[\]{}:,. +-]", "", json.dumps(options))]
        if self.size_count:
            lines.append(f"size: the batch and x's {self.size_count - 1} spatial sizes")
        for role, operand in self.operands.items():
            shape = "".join("[]" if is_open(extent) else f"[{extent}]" for extent in operand.memory_shape)
            lines.append(f"{role}: {operand.dtype} {shape}")
        comment = "/* " + "\n   ".join(lines) + " */\n"
        return comment + "".join(f"{prototype};\n" for prototype, _ in self._forms())

    def definition(self, library: Library, variants: Sequence[Variant]) -> str:
        problem, program = self.problem, Program.of_one(self.problem, self.layer.algorithm_of(self.which))
        requirements = extent_requirements(problem) + [
            Requirement(operand.elements, 2**40, False, f"{role} would have more than 2^40 elements")
            for role, operand in self.operands.items()
            if is_open(operand.elements)
        ]
        shapes = [*(operand.memory_shape for operand in self.operands.values()), problem.extents]
        ports = [
            tables.port(Port(role, each.dtype, ()), role, _fill(each)) for role, each in self.operands.items()
        ]
        encoded = EncodedProgram(program, requirements, shapes=shapes)
        fields = tables.entry_fields(library, program, encoded, [variants], ports)
        forms = "".join(f"{prototype} {{ return {call}; }}\n" for prototype, call in self._forms())
        return f"""
static const Entry {self.name}_entry = {{
    .prefix = "{self.name}: ", .argument_count = {self.size_count}, .last = &(LastPlan){{0}},{fields}
}};
{forms}"""

    def _forms(self) -> list[tuple[str, str]]:
        """The prototype of each, and its call of bundle.c."""
        parameters = {
            role: f"{'const ' * (index < len(self.problem.inputs))}{_c_type(each)} *{role}"
            for index, (role, each) in enumerate(self.operands.items())
        }
        forms = [self._form("size_t", "_scratch_bytes", ["int threads"], "scratch_bytes_of", "threads")]
        if self.size_count:
            own = ["const char *tensor", "int64_t shape[6]"]
            forms.append(self._form("int", "_shape", own, "shape_of_tensor", "tensor", "shape"))
        if "weight" in parameters:
            own = [parameters["weight"], "void *packed", _WORKSPACE]
            forms.append(self._form("size_t", "_packed_bytes", [], "packed_bytes_of"))
            forms.append(self._form("int", "_pack", own, "pack_weight", "weight", "packed", _PASSED))
            parameters["weight"] = "const void *packed"
        addresses = ", ".join(f"(void *){each.rpartition('*')[2]}" for each in parameters.values())
        ordered = sorted(parameters, key=lambda role: role != "grad_y")  # first, as in Python
        own = [*map(parameters.__getitem__, ordered), _WORKSPACE]
        return [*forms, self._form("int", "", own, "run_function", f"(void *[]){{{addresses}}}", _PASSED)]

    def _form(self, result: str, suffix: str, own: list[str], called: str, *passed: str) -> tuple[str, str]:
        parameters, size = (["const int64_t *size", *own], "size") if self.size_count else (own, "0")
        prototype = f"{result} {self.name}{suffix}({', '.join(parameters) or 'void'})"
        return prototype, f"{called}({', '.join([f'&{self.name}_entry', size, *passed])})"


def _at_any_size(layer: Layer, which: str) -> tuple[Problem, int]:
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


def _c_type(operand: Operand) -> str:
    return _C_TYPES.get(operand.dtype, f"{operand.dtype}_t")


def _fill(operand: Operand) -> int:
    block = CHANNEL_BLOCKS.get(operand.layout)
    return -operand.shape[1] % block if block else 0
