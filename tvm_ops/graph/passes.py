"""From nodes to a program, in passes that do not depend on sizes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tvm_ops.graph.convolution import Convolution
from tvm_ops.graph.copy_elimination import without_needless_copies
from tvm_ops.graph.fusion import fuse
from tvm_ops.graph.lowering import Lowering, Output
from tvm_ops.graph.movement import Padding
from tvm_ops.graph.network import Node
from tvm_ops.runtime.program import Buffer, Program


def lower(nodes: Sequence[Node], outputs: Sequence[Output]) -> Program:
    """The steps that compute `outputs`, each into a buffer of its own."""
    leaving = {output.value for output in outputs}
    nodes, places = without_needless_copies(_without_padding(nodes), leaving)
    program = _in_place(Lowering(nodes, outputs, fuse(nodes, leaving)).program)
    if not places:
        return program
    # A step names the nodes that it serves as the caller numbers them.
    steps = [step._replace(values=tuple(places.get(at, at) for at in step.values)) for step in program.steps]
    return replace(program, steps=steps)


def _without_padding(nodes: Sequence[Node]) -> list[Node]:
    """Each convolution does for itself any padding with zeros that comes just before it.

    U-Nets pad to fit each skip connection, mostly by nothing. Any reader then takes the unpadded volume.
    """
    found, unpadded = list[Node](), dict[int, int]()
    for value, node in enumerate(nodes):
        if not unpadded.keys().isdisjoint(node.inputs):
            node = node._replace(inputs=tuple(unpadded.get(each, each) for each in node.inputs))
        if isinstance(node.operator, Padding) and node.operator.is_empty:
            unpadded[value] = node.inputs[0]
        elif isinstance(node.operator, Convolution) and not node.operator.transposed:
            source = found[node.inputs[0]]
            if isinstance(source.operator, Padding) and source.operator.adds_zeros:
                before: Any = tuple(map(int.__add__, source.operator.before, node.operator.before))
                after: Any = tuple(map(int.__add__, source.operator.after, node.operator.after))
                operator = replace(node.operator, before=before, after=after)
                node = node._replace(operator=operator, inputs=(*source.inputs, *node.inputs[1:]))
        found.append(node)
    return found


def _in_place(program: Program) -> Program:
    """Lets each step that can work in place do so, where nothing reads its input later."""
    lives, renamed = program.working(), dict[Buffer, Buffer]()
    for number, step in reversed(list(enumerate(program.steps))):
        if step.in_place and lives.get(step.reads[0], (0, -1))[1] == number:
            renamed[step.reads[0]] = renamed.get(step.writes[0], step.writes[0])

    def named(buffers: tuple[Buffer, ...]) -> tuple[Buffer, ...]:
        return tuple([renamed.get(buffer, buffer) for buffer in buffers])

    steps = [step._replace(reads=named(step.reads), writes=named(step.writes)) for step in program.steps]
    return replace(program, steps=steps)
