"""A scheduled launch in, a statement out: its parallel loop in vector code, with each buffer in scratch."""

import math
from dataclasses import dataclass

import tvm_ffi
from tvm import ir, s_tir, tirx

from tvm_ops.compiler.flatten import flattened
from tvm_ops.compiler.guards import lower_guards
from tvm_ops.compiler.intrinsics import Definitions
from tvm_ops.compiler.ir import Node, apply, guarded, sequence
from tvm_ops.compiler.overlay import overlaid
from tvm_ops.compiler.source import LaunchSource
from tvm_ops.compiler.vectorize import vectorize
from tvm_ops.kernels.stages.axes import OWN
from tvm_ops.kernels.stages.markers import index
from tvm_ops.machine.table import LINE_BYTES, Machine

_STACK_BYTES = 2048  # every vector register; LLVM promotes such a buffer only if it is on the stack


@dataclass(frozen=True)
class Lowered:
    """`buffers` are the operands and the shared scratch that the body uses, still to be declared."""

    body: Node
    buffers: list[Node]
    thread_bytes: Node


def _bytes_of(buffer: Node) -> Node:
    return math.prod(buffer.shape, start=index(buffer.dtype.itemsize))


class _Scratch:
    """Hands out lines of the thread's scratch."""

    def __init__(self) -> None:
        self.used = index(0)

    def declare(self, buffer: Node) -> Node:
        pointer = tirx.call_pure_extern("handle", "tvm_ops_thread_scratch", self.used)
        self.used += (_bytes_of(buffer) + LINE_BYTES - 1) // LINE_BYTES * LINE_BYTES
        return tirx.DeclBuffer(buffer, data=tirx.reinterpret(buffer.data.ty, pointer))


def _over_tasks(launch: LaunchSource, body: Node) -> Node:
    """A loop for each axis of the grid, which tells the simplifier their ranges."""
    for variable, count, _ in reversed(launch.grid):
        body = tirx.For(variable, index(0), count, tirx.ForKind.PARALLEL, body)
    return body


def _one_loop(launch: LaunchSource, body: Node, declarations: list[Node]) -> Node:
    """Fuses those loops last, which spares the simplifier the divisions."""
    variables = []
    while isinstance(body, tirx.For) and body.kind == tirx.ForKind.PARALLEL:
        variables.append(body.loop_var)
        body = body.body
    if not variables:
        return sequence([*declarations, body])
    bindings = [tirx.Bind(variable, at) for variable, (_, _, at) in zip(variables, launch.grid, strict=True)]
    body = sequence([*bindings, *declarations, body])
    return tirx.For(launch.task, index(0), launch.tasks, tirx.ForKind.PARALLEL, body)


def _of_parameters(condition: Node, buffers: list[Node]) -> Node:
    """Reads the launch's own buffers, in place of the flat views that its body declares."""
    named = {buffer.name: buffer for buffer in buffers}
    return tvm_ffi.structural_map(
        condition, (ir.TensorLoad, lambda load: tirx.BufferLoad(named[load.source.name], load.indices))
    )


def lower(launch: LaunchSource, machine: Machine, definitions: Definitions) -> Lowered:
    function = apply(
        launch.function,
        s_tir.transform.LowerInitBlock(),
        s_tir.transform.PlanAndUpdateBufferAllocationLocation(),
        s_tir.transform.ConvertBlocksToOpaque(),
        s_tir.transform.CompactBufferAllocation(),
        s_tir.transform.LowerOpaqueBlock(),
    )
    function = flattened(function)
    parameters, count = list(function.params), launch.memories
    buffers, results = parameters[:count], parameters[count : count + launch.results]
    body = overlaid(function.body, *launch.overlay) if launch.overlay else function.body
    conditions = []
    if launch.is_conditional:
        *statements, last = tirx.stmt_list(body)
        body, conditions = sequence(statements), [_of_parameters(last.value.args[1], buffers)]
    # Unrolling comes first, so that the vectoriser sees which taps, phases and tails are constant.
    function = function.with_body(_over_tasks(launch, lower_guards(body)))
    function = apply(function, tirx.transform.UnrollLoop(), tirx.transform.StmtSimplify())
    scratch = _Scratch()
    own = [scratch.declare(buffer) for buffer in buffers if buffer.name.startswith(OWN)]

    def allocate(statement: Node) -> Node:
        size = _bytes_of(statement.buffer)
        small = isinstance(size, tirx.IntImm) and size.value <= _STACK_BYTES
        return statement if small else scratch.declare(statement.buffer)

    def drop_result(statement: Node) -> Node:
        """A result stage owns no memory."""
        source = statement.data.args[0] if isinstance(statement.data, ir.Call) else None
        return tirx.Evaluate(0) if any(result.same_as(source) for result in results) else statement

    body = vectorize(function.body, machine, definitions)
    body = tvm_ffi.structural_map(body, [(tirx.DeclBuffer, drop_result), (tirx.AllocBuffer, allocate)])
    others = [buffer for buffer in buffers if not buffer.name.startswith(OWN)]
    return Lowered(guarded(conditions, _one_loop(launch, body, own)), others, scratch.used)
