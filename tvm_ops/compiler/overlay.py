"""Lets a stage write over the part of an earlier stage that has been read."""

from collections.abc import Sequence

import tvm_ffi
from tvm import ir, tirx

from tvm_ops.compiler.ir import Node
from tvm_ops.kernels.stages.markers import index


def overlaid(body: Node, earlier_name: str, later_name: str, slices: int, first_read: Sequence[int]) -> Node:
    """Both become one flat buffer. As two at one address, LLVM would be told that they never overlap."""
    buffers: dict[str, Node] = {}

    def note(statement: Node) -> None:
        buffers[statement.buffer.name] = statement.buffer

    tvm_ffi.structural_walk(body, (tirx.AllocBuffer, note))
    earlier, later = buffers[earlier_name], buffers[later_name]
    sizes = int(earlier.shape[0]), int(later.shape[0])
    read, written = sizes[0] // slices, sizes[1] // len(first_read)
    assert (read * slices, written * len(first_read)) == sizes
    lead = max((k + 1) * written - first * read for k, first in enumerate(first_read))
    starts = {earlier.name: lead, later.name: 0}
    joint = tirx.decl_buffer([index(max(starts[earlier.name] + sizes[0], sizes[1]))], earlier.dtype, "joint")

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

    return tvm_ffi.structural_map(
        body, [(ir.TensorLoad, load), (tirx.BufferStore, store), (tirx.AllocBuffer, allocate)]
    )
