"""Lets a stage write over the part of an earlier stage that has been read."""

import tvm_ffi
from tvm import ir, tirx

from tvm_ops.compiler.ir import Node
from tvm_ops.kernels.stages.launch import Overlay
from tvm_ops.kernels.stages.markers import index


def overlaid(body: Node, overlay: Overlay) -> Node:
    """Both become one flat buffer. As two at one address, LLVM would be told that they never overlap."""
    buffers: dict[str, Node] = {}

    def note(statement: Node) -> None:
        buffers[statement.buffer.name] = statement.buffer

    tvm_ffi.structural_walk(body, (tirx.AllocBuffer, note))
    earlier, later = buffers[overlay.earlier.name], buffers[overlay.later.name]
    sizes = int(earlier.shape[0]), int(later.shape[0])
    starts = {earlier.name: overlay.lead(*sizes), later.name: 0}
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
