"""Finds the parts of a Relax module that oneDNN can run."""

import functools
import operator

from tvm import IRModule, relax
from tvm.relax.backend.utils import has_leaking_intermediate_variables
from tvm.relax.dpl import DFPattern, is_op, wildcard
from tvm.relax.transform import FusionPattern, PatternCheckContext

from tvm_ops.dnnl import codegen, library
from tvm_ops.dnnl.kernel import declines
from tvm_ops.dnnl.relax_problem import ACTIVATIONS, ADD, CONVS, POOLS, NotOffloadable, read


def offload(mod: IRModule) -> IRModule:
    library.load()  # without oneDNN every match would decline, and the caller would not learn why
    mod = relax.transform.ConvertToDataflow(min_size=1)(mod)  # patterns match in dataflow blocks only
    return relax.transform.FuseOpsByPattern(_patterns(), bind_constants=False, annotate_codegen=True)(mod)


def _patterns() -> list[FusionPattern]:
    """Longest first, since the first match wins."""
    chains = [_conv_chain(bias, activation) for activation in (True, False) for bias in (True, False)]
    chains.append({"pool": _any_of(POOLS)(wildcard())})
    return [
        FusionPattern(f"{codegen.NAME}.{'_'.join(chain)}", [*chain.values()][-1], chain, _accepts)
        for chain in chains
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
