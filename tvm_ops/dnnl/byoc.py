"""Finds the parts of a Relax module that oneDNN can run, and is their BYOC codegen.

Each part becomes a descriptor, in a C module that holds the binding.
"""

import ctypes
import functools
import operator
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tvm
from tvm import IRModule, relax
from tvm.relax.backend.utils import has_leaking_intermediate_variables
from tvm.relax.dpl import DFPattern, is_op, wildcard
from tvm.relax.transform import FusionPattern, PatternCheckContext

from tvm_ops.dnnl import library
from tvm_ops.dnnl.descriptor import descriptor_of
from tvm_ops.dnnl.kernel import binding_source, declines
from tvm_ops.dnnl.relax_problem import ACTIVATIONS, ADD, CONVS, POOLS, NotOffloadable, read

NAME = "tvm_ops_dnnl"  # not "dnnl", which a TVM built with its own oneDNN codegen would hold
_ENTRY = Path(__file__).with_name("entry.c")


def offload(mod: IRModule) -> IRModule:
    library.load()  # without oneDNN every match would decline, and the caller would not learn why
    mod = relax.transform.ConvertToDataflow(min_size=1)(mod)  # patterns match in dataflow blocks only
    return relax.transform.FuseOpsByPattern(_patterns(), bind_constants=False, annotate_codegen=True)(mod)


def _patterns() -> list[FusionPattern]:
    """Longest first, since the first match wins."""
    chains = [_conv_chain(bias, activation) for activation in (True, False) for bias in (True, False)]
    chains.append({"pool": _any_of(POOLS)(wildcard())})
    return [
        FusionPattern(f"{NAME}.{'_'.join(chain)}", [*chain.values()][-1], chain, _accepts) for chain in chains
    ]


def _conv_chain(bias: bool, activation: bool) -> dict[str, DFPattern]:
    chain = {"conv": _any_of(CONVS)(wildcard(), wildcard())}
    if bias:
        chain["bias"] = is_op(ADD)(chain["conv"], wildcard())
    if activation:
        chain["activation"] = _any_of(ACTIVATIONS)(chain.get("bias", chain["conv"]))
    return chain


def _any_of(names: tuple[str, ...]) -> DFPattern:
    return functools.reduce(operator.or_, map(is_op, names))


def _accepts(context: PatternCheckContext) -> bool:
    found = context.annotated_expr
    calls = [found[name] for name in ("pool", "conv", "bias", "activation") if name in found]
    try:
        problem, _ = read([(context.value_to_bound_var.get(call), call) for call in calls])
    except NotOffloadable:
        return False
    return not has_leaking_intermediate_variables(context) and declines(problem) is None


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
