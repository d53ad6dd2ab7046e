"""The BYOC codegen: each partitioned function becomes a descriptor, in a C module that holds the binding."""

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tvm
from tvm import relax

from tvm_ops.dnnl import library
from tvm_ops.dnnl.descriptor import descriptor_of
from tvm_ops.dnnl.kernel import binding_source
from tvm_ops.dnnl.relax_problem import read

NAME = "tvm_ops_dnnl"  # not "dnnl", which a TVM built with its own oneDNN codegen would hold
_ENTRY = Path(__file__).with_name("entry.c")


@tvm.register_global_func(f"relax.ext.{NAME}", override=True)
def compile_functions(functions: Sequence[relax.Function], options: Any, constants: Any) -> list[Any]:
    found_at = "".join(f"\\{byte:03o}" for byte in os.fsencode(library.path()))
    parts = [
        "#define BINDING_API static inline",
        f'#define LIBRARY_AT_EXPORT "{found_at}"',
        binding_source(),
        _ENTRY.read_text(),
        *map(_definition, functions),
    ]
    symbols = [function.attrs["global_symbol"] for function in functions]
    return [tvm.get_global_func("runtime.CSourceModuleCreate")("\n".join(parts), "c", symbols, [])]


def _definition(function: relax.Function) -> str:
    composite, call = (binding.value for binding in _bindings(function))
    problem, inputs = read([(binding.var, binding.value) for binding in _bindings(composite)])
    # The result is the last argument. One argument may serve as two inputs.
    order = [_position(call.args[_position(value, composite.params)], function.params) for value in inputs]
    # Relax's own max and ReLU can drop a NaN too, so there is no promise on NaN to keep.
    fields = [descriptor_of(problem, checked=False), [*order, len(function.params)]]
    return f"OFFLOAD({function.attrs['global_symbol']}, {_initialiser(fields)})"


def _bindings(function: relax.Function) -> list[relax.VarBinding]:
    return [binding for block in function.body.blocks for binding in block.bindings]


def _position(value: relax.Expr, parameters: Sequence[relax.Var]) -> int:
    return next(index for index, parameter in enumerate(parameters) if parameter.same_as(value))


def _initialiser(value: Any) -> str:
    if isinstance(value, ctypes.Structure):
        value = [getattr(value, field[0]) for field in value._fields_]
    if isinstance(value, list | ctypes.Array):
        return "{" + ", ".join(map(_initialiser, value)) + "}"
    return repr(value)
