"""A launch's text in, an LLVM module out: C functions of plain pointers that allocate nothing.

int <symbol>(void *buffer, ..., int64_t size, ...);       nonzero if Ctrl-C has stopped it
int <symbol>_scratch(int64_t *most, int64_t size, ...);   raises `most` to each thread's bytes
"""

from typing import Any

import tvm
import tvm_ffi
from tvm import ir, tirx

from tvm_ops.compiler.intrinsics import Definitions
from tvm_ops.compiler.ir import Node, apply, sequence
from tvm_ops.compiler.lower import lower
from tvm_ops.compiler.source import LaunchSource, size_names, symbol_of
from tvm_ops.machine.system import TRIPLE
from tvm_ops.machine.table import Machine

# Schedules decide what is unrolled and vectorised. LLVM would unroll a short sum over taps, share its
# loads, and spill the register tile to make room for them.
_LLVM_OPTIONS = ["-unroll-threshold-aggressive:uint=50", "-vectorize-loops:bool=false"]


def _c_function(parameters: list[Node], statements: list[Node]) -> Node:
    done = tirx.Return(tirx.IntImm("int32", 0))
    return tirx.PrimFunc(parameters, sequence([*statements, done]), ir.PrimType("int32"))


def _llvm_module(functions: dict[str, Node], machine: Machine) -> Any:
    options = {"kind": "llvm", "mtriple": TRIPLE, "mcpu": machine.llvm_cpu}
    target = tvm.target.Target(options | {"mattr": list(machine.llvm_features), "cl-opt": _LLVM_OPTIONS})
    lowered = {
        name: apply(
            function.with_attrs({"global_symbol": name, "target": target, "tirx.noalias": True}),
            tirx.transform.ConvertSSA(),
            tirx.transform.LowerIntrin(),
        )
        for name, function in functions.items()
    }
    return tvm.get_global_func("target.build.llvm")(tvm.IRModule(lowered), target)


def launch_module(text: str, machine: Machine) -> Any:
    source, definitions = LaunchSource.from_text(text), Definitions()
    lowered = lower(source, machine, definitions)
    sizes = {name: ir.Var(name, "int64") for name in size_names(text)}

    def note(variable: Node) -> None:
        if variable.name in sizes:
            sizes[variable.name] = variable

    for unbound in (*source.function.params, source.tasks, source.grid):
        tvm_ffi.structural_walk(unbound, (ir.Var, note))
    pointers = [ir.Var(f"{buffer.name}_data", buffer.data.ty) for buffer in lowered.buffers]
    statements = [tirx.DeclBuffer(each, data=at) for each, at in zip(lowered.buffers, pointers, strict=True)]
    statements += [lowered.body, *definitions.imports()]
    most = tirx.decl_buffer((1,), "int64", "most", data_alignment=8)
    pointer = ir.Var("most_data", most.data.ty)
    raised = tirx.BufferStore(most, tirx.max(tirx.BufferLoad(most, [0]), lowered.thread_bytes), [0])
    symbol = symbol_of(text, machine)
    functions = {
        symbol: _c_function([*pointers, *sizes.values()], statements),
        f"{symbol}_scratch": _c_function(
            [pointer, *sizes.values()], [tirx.DeclBuffer(most, data=pointer), raised]
        ),
    }
    return _llvm_module(functions, machine)
