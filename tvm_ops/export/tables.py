"""A program as the C tables of interface.h. Users' text reaches them only as a string literal."""

from collections.abc import Iterable, Sequence

from tvm_ops.export.linking import Library, c_string
from tvm_ops.export.manifest import Variant
from tvm_ops.graph.open_program import Port, stored_as
from tvm_ops.machine.table import MACHINES
from tvm_ops.problem.base import ITEM_BYTES
from tvm_ops.runtime.encoding import EncodedProgram
from tvm_ops.runtime.program import Program, weight_place


def port(of: Port, label: str, fill: int = 0) -> str:
    sizes = ", ".join(str(size if isinstance(size, int) else -1) for size in of.shape) or 0
    typed = f"{c_string(of.name)}, {c_string(of.dtype)}, {ITEM_BYTES[stored_as(of.dtype)]}"
    return f"{{{typed}, {{{len(of.shape)}, {{{sizes}}}}}, {c_string(label)}, {fill}}}"


def entry_fields(
    library: Library,
    program: Program,
    encoded: EncodedProgram,
    variants: Sequence[Sequence[Variant]],
    ports: Sequence[str],
) -> str:
    """Those that every Entry has. It adds each step's variants to `encoded`, and that to the library."""
    numbers: dict[str, int] = {}
    kernels, machines = list[str](), list(MACHINES)
    for at, (step, found) in enumerate(zip(program.steps, variants, strict=True)):
        for each in found:
            if (symbol := each.symbol) not in numbers:
                numbers[symbol] = len(kernels)
                pack = 0 if weight_place(step.problem) is None else f"{symbol}_pack"
                functions = f"{symbol}_measure, {pack}, {symbol}_run"
                kernels.append(f"{{{c_string(each.plan.algorithm)}, {len(kernels) + 1}, {functions}}}")
            conditions = [*each.conditions, step.problem.volume - each.least if each.least else 0]
            encoded.add_variant(at, numbers[symbol], conditions, machines.index(each.machine))
    held = sorted({machines.index(each.machine) for each in variants[0]})
    return f"""
    .program = (const Program *){library.store(bytes(encoded))},
    .input_count = {len(ports) - len(program.outputs)},
    .port_count = {len(ports)}, .ports = {array("Port", ports)},
    .kernel_count = {len(kernels)}, .kernels = {array("Kernel", kernels)},
    .machine_count = {len(held)}, .machines = {array("int", held)},"""


def array(kind: str, rows: Iterable[object]) -> str:
    return f"({kind} const[]){{{', '.join(map(str, rows))}}}"
