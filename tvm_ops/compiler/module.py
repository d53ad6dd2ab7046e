"""A program in, an LLVM module out: C functions of plain pointers that allocate nothing."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import ir, tirx

from tvm_ops.compiler.intrinsics import Library
from tvm_ops.compiler.ir import Node, apply, sequence
from tvm_ops.compiler.lower import Scratch, bytes_of, lower
from tvm_ops.kernels.algorithm import Program
from tvm_ops.kernels.stages.findings import FINDINGS, FINDINGS_BYTES
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.markers import SIZE_OF_VARIABLE, index
from tvm_ops.kernels.stages.status import STATUS
from tvm_ops.machine.table import Machine
from tvm_ops.problem.base import Problem
from tvm_ops.problem.sizes import evaluator, is_open

# Schedules decide what is unrolled and vectorised. LLVM would unroll a short sum over taps, share its
# loads, and spill the register tile to make room for them.
_LLVM_OPTIONS = ["-unroll-threshold-aggressive:uint=50", "-vectorize-loops:bool=false"]
_MOST_STEPS = 512  # in working out a kernel's open sizes
_MOST_WORK = 2**63 - 1


@dataclass(frozen=True)
class Module:
    """<symbol>_run_body and any _pack_body take the extents, their `operands`, the status word and the
    findings. <symbol>_measure takes the extents, and fills in the packed, shared and thread's bytes, and the
    work."""

    llvm: Any
    operands: dict[str, list[str]]


class _Function:
    def __init__(self, operands: Sequence[str]) -> None:
        self.pointers = {
            name: ir.Var(f"{name}_data", ir.PointerType(ir.PrimType("int8"))) for name in operands
        }
        self.shared, self.thread_bytes = Scratch("shared"), index(0)
        self.used: dict[str, Node] = {}
        self.statements: list[Node] = []

    def add(self, launch: Launch, machine: Machine, library: Library) -> None:
        lowered = lower(launch, machine, library)
        if self.statements:
            self.statements.append(library.barrier())
        for buffer in lowered.buffers:
            if buffer.name in self.pointers:
                if buffer.name not in self.used:
                    self.pointers[buffer.name] = ir.Var(f"{buffer.name}_data", buffer.data.ty)
                self.used[buffer.name] = buffer
                self.statements.append(tirx.DeclBuffer(buffer, data=self.pointers[buffer.name]))
            else:
                self.statements.append(self.shared.declare(buffer, buffer.name))
        self.statements.append(lowered.body)
        self.thread_bytes = tirx.max(self.thread_bytes, lowered.thread_bytes)


def _words(name: str, count: int) -> tuple[Node, Node, Node]:
    """An array of int64 as a parameter, its declaration, and its buffer."""
    buffer = tirx.decl_buffer((count,), "int64", name, data_alignment=8)
    pointer = ir.Var(f"{name}_data", buffer.data.ty)
    return pointer, tirx.DeclBuffer(buffer, data=pointer), buffer


def _with_extents(pointers: Sequence[Node], statements: Sequence[Node], count: int) -> Node:
    """A function that first works out, from its extents, each open size that the statements use."""
    pointer, declaration, extents = _words("extents", count)
    body = sequence(statements)
    stores: list[Node] = []
    # Each step goes through memory. TVM would substitute bindings in every proof, which takes minutes.
    steps = tirx.decl_buffer((_MOST_STEPS,), "int64", "steps", scope="local")

    def step(value: Node) -> Node:
        stores.append(tirx.BufferStore(steps, value, [len(stores)]))
        return tirx.BufferLoad(steps, [len(stores) - 1])

    operators = {
        "quotient": lambda *operands: step(tirx.floordiv(*(step(index(each)) for each in operands))),
        "smaller": lambda *operands: step(tirx.min(*map(index, operands))),
    }
    value = evaluator([tirx.BufferLoad(extents, [slot]) for slot in range(count)], operators)
    variables = [
        each for each in tirx.analysis.undefined_vars(body, list(pointers)) if each.name in SIZE_OF_VARIABLE
    ]
    bindings = [tirx.Bind(variable, step(value(SIZE_OF_VARIABLE[variable.name]))) for variable in variables]
    assert len(stores) <= _MOST_STEPS
    done = tirx.Return(tirx.IntImm("int32", 0))
    return tirx.PrimFunc(
        [pointer, *pointers],
        sequence([declaration, tirx.AllocBuffer(steps), *stores, *bindings, body, done]),
        ir.PrimType("int32"),
    )


def module_of(problem: Problem, program: Program, machine: Machine, symbol: str) -> Module:
    run = [operand.name for operand in (*problem.inputs, *problem.outputs)]
    operands = {"run": [*run, "packed"], "pack": ["weight", "packed"]} if program.pack else {"run": run}
    library = Library()
    functions = {role: _Function([*names, STATUS, FINDINGS]) for role, names in operands.items()}
    for role, function in functions.items():
        for launch in getattr(program, role):
            function.add(launch, machine, library)
    if library.definitions:
        source = ir.StringImm("\n".join(library.definitions.values()))
        functions["run"].statements.append(tirx.AttrStmt(0, "pragma_import_llvm", source, tirx.Evaluate(0)))

    work = problem.work
    measures = [
        bytes_of(functions["pack"].used["packed"]) + FINDINGS_BYTES if program.pack else index(0),
        functools.reduce(tirx.max, (function.shared.used for function in functions.values())),
        functools.reduce(tirx.max, (function.thread_bytes for function in functions.values())),
        index(work if is_open(work) else min(work, _MOST_WORK)),
    ]
    pointer, declaration, measured = _words("measured", len(measures))
    stores = [tirx.BufferStore(measured, measure, [place]) for place, measure in enumerate(measures)]
    count = len(problem.extents)
    bodies = {f"{symbol}_measure": _with_extents([pointer], [declaration, *stores], count)}
    for role, function in functions.items():
        bodies[f"{symbol}_{role}_body"] = _with_extents(
            list(function.pointers.values()), function.statements, count
        )

    options = {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": machine.llvm_cpu}
    target = tvm.target.Target(options | {"mattr": list(machine.llvm_features), "cl-opt": _LLVM_OPTIONS})
    for name, body in bodies.items():
        body = body.with_attrs({"global_symbol": name, "target": target, "tirx.noalias": True})
        bodies[name] = apply(body, tirx.transform.ConvertSSA(), tirx.transform.LowerIntrin())
    llvm = tvm.get_global_func("target.build.llvm")(tvm.IRModule(bodies), target)
    return Module(llvm, operands)
