"""Lets a stage write over the part of an earlier stage that has been read."""

from collections.abc import Sequence

import tvm_ffi
from tvm import ir, sym, tirx

from tvm_ops.compiler.ir import Node, sequence
from tvm_ops.kernels.stages.markers import index


def _lead(read: Node, written: Node, slices: int, first_read: Sequence[int]) -> Node:
    """How far the earlier stage must start after the later, given the sizes of their slices."""
    count, step = len(first_read), slices // len(first_read)
    lag = max(k * step - first for k, first in enumerate(first_read))  # behind an even pace
    return tirx.max(written, written * count - read * ((count - 1) * step)) + read * lag


def overlaid(body: Node, earlier_name: str, later_name: str, slices: int, first_read: Sequence[int]) -> Node:
    """Both become one flat buffer. As two at one address, LLVM would be told that they never overlap."""
    buffers: dict[str, Node] = {}

    def note(statement: Node) -> None:
        buffers[statement.buffer.name] = statement.buffer

    tvm_ffi.structural_walk(body, (tirx.AllocBuffer, note))
    earlier, later = buffers[earlier_name], buffers[later_name]
    simplify, sizes = sym.Analyzer().simplify, (earlier.shape[0], later.shape[0])
    lead = simplify(
        _lead(simplify(sizes[0] // slices), simplify(sizes[1] // len(first_read)), slices, first_read)
    )
    joint = tirx.decl_buffer([tirx.max(lead + sizes[0], sizes[1])], earlier.dtype, "joint")
    # An open one goes through memory, or the simplifier would take it apart in every index.
    held = tirx.decl_buffer([index(1)], "int64", "lead", scope="local")
    is_known = isinstance(lead, tirx.IntImm)
    starts = {earlier.name: lead if is_known else tirx.BufferLoad(held, [index(0)]), later.name: 0}

    def load(old: Node) -> Node:
        start = starts.get(old.source.name)
        return old if start is None else tirx.BufferLoad(joint, [old.indices[0] + start])

    def store(old: Node) -> Node:
        start = starts.get(old.buffer.name)
        return old if start is None else tirx.BufferStore(joint, old.value, [old.indices[0] + start])

    def allocate(old: Node) -> Node:
        if old.buffer.name == earlier.name:
            return tirx.AllocBuffer(joint)
        return tirx.Evaluate(0) if old.buffer.name == later.name else old

    body = tvm_ffi.structural_map(
        body, [(ir.TensorLoad, load), (tirx.BufferStore, store), (tirx.AllocBuffer, allocate)]
    )
    return (
        body
        if is_known
        else sequence([tirx.AllocBuffer(held), tirx.BufferStore(held, lead, [index(0)]), body])
    )
