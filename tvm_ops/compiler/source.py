"""A scheduled launch as text: all that its code depends on, and nothing else.

So the text's digest names the code. Kernels whose launches read alike share them, and any worker can compile
one. The open sizes are only numbered here: each kernel works out their values and passes them.
"""

import hashlib
import math
import re
import sys
from dataclasses import dataclass
from typing import Any

import tvm_ffi
from tvm import ir, tirx
from tvm_ffi.serialization import from_json_graph_str, to_json_graph_str

from tvm_ops.compiler.ir import Node
from tvm_ops.kernels.stages.axes import OWN, unflatten_unsigned
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.markers import SIZE_OF_VARIABLE, dtype_of, index
from tvm_ops.machine.table import Machine
from tvm_ops.problem.sizes import Size

_SIZE_NAME = re.compile(r'"(size\d+)"')


@dataclass(frozen=True)
class LaunchSource:
    function: Node  # of one task. Its parameters begin with the memories, and then the results
    memories: int
    results: int
    is_conditional: bool
    overlay: Any  # None, or the arguments of `overlaid`
    task: Node  # the variable of the parallel loop
    tasks: Node
    grid: Any  # for each axis of several tasks: its variable, its extent and its value in `task`

    @staticmethod
    def of(launch: Launch) -> "LaunchSource":
        counts = {axis: count for axis, count in launch.task.grid.items() if count != 1}
        function = launch.schedule.mod["main"]
        task, overlay = ir.Var("task", "int64"), launch.overlay
        places = unflatten_unsigned(task, list(counts.values())) if counts else []
        return LaunchSource(
            function.with_body(tvm_ffi.structural_map(function.body, (tirx.FloatImm, _readable))),
            len(launch.memories),
            len(launch.results),
            launch.is_conditional,
            overlay and [overlay.earlier.name, overlay.later.name, overlay.slices, list(overlay.first_read)],
            task,
            index(math.prod(counts.values())),
            [[launch.task[axis], index(counts[axis]), at] for axis, at in zip(counts, places, strict=True)],
        )

    @staticmethod
    def from_text(text: str) -> "LaunchSource":
        return LaunchSource(*from_json_graph_str(text))

    def to_text(self) -> tuple[str, list[Size]]:
        """In JSON, with its size variables numbered as they come, and the size that each stands for."""
        text = to_json_graph_str(list(vars(self).values()))
        numbers = {name: number for number, name in enumerate(size_names(text))}
        sizes = [SIZE_OF_VARIABLE[name] for name in numbers]
        return _SIZE_NAME.sub(lambda found: f'"size{numbers[found[1]]}"', text), sizes

    @property
    def passed(self) -> list[Node]:
        """The operands and the shared scratch, whose addresses the kernel passes before the sizes."""
        return [each for each in self.function.params[: self.memories] if not each.name.startswith(OWN)]


def _readable(number: Node) -> Node:
    """TVM cannot read back a subnormal number, so that becomes an exact product."""
    if not 0 < abs(number.value) < sys.float_info.min:
        return number
    return tirx.Mul(*(tirx.const(each, dtype_of(number)) for each in (number.value * 2.0**64, 2.0**-64)))


def size_names(text: str) -> list[str]:
    return list(dict.fromkeys(_SIZE_NAME.findall(text)))


def symbol_of(text: str, machine: Machine) -> str:
    return "tvm_ops_" + hashlib.sha256(f"{machine.name} {text}".encode()).hexdigest()[:32]
