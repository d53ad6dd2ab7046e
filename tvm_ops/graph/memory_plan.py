"""Which buffers share memory."""

import math
from collections.abc import Mapping
from dataclasses import replace

from tvm_ops.graph.program import Buffer, Program
from tvm_ops.problem.sizes import round_up
from tvm_ops.runtime.memory import ALIGNMENT

Lifetime = tuple[int, int]  # the first and the last step that use a buffer
Home = tuple[int, int]  # an output's number, or one more than the last for the workspace; and an offset
_LENT_FROM_BYTES = 1 << 20


def lifetimes(program: Program) -> dict[Buffer, Lifetime]:
    """Of the buffers in the workspace. They hold for any sizes."""
    outside = {*program.inputs.values(), *program.outputs, *(table.buffer for table in program.tables)}
    found: dict[Buffer, Lifetime] = {}
    for number, step in enumerate(program.steps):
        for buffer in (*step.reads, *step.writes):
            if buffer not in outside:
                found[buffer] = (found.get(buffer, (number,))[0], number)
    return found


def reuse_buffers(program: Program) -> Program:
    """Lets each step that can work in place do so, where nothing reads its input later."""
    lives, renamed = lifetimes(program), dict[Buffer, Buffer]()
    for number, step in reversed(list(enumerate(program.steps))):
        if step.in_place and lives.get(step.reads[0], (0, -1))[1] == number:
            renamed[step.reads[0]] = renamed.get(step.writes[0], step.writes[0])

    def named(buffers: tuple[Buffer, ...]) -> tuple[Buffer, ...]:
        return tuple([renamed.get(buffer, buffer) for buffer in buffers])

    steps = [step._replace(reads=named(step.reads), writes=named(step.writes)) for step in program.steps]
    return replace(program, steps=steps)


def place(lives: Mapping[Buffer, Lifetime], room: float = math.inf) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset, and the bytes that they span. Those that do not fit in `room` are left out.

    The largest go first. But a brief one, such as a packed weight, may then lift a skip connection, so the
    order of bytes times steps is tried too.
    """
    sizes = {buffer: round_up(buffer.operand.nbytes, ALIGNMENT) for buffer in lives}
    by_size = sorted(lives, key=sizes.__getitem__, reverse=True)
    by_area = sorted(by_size, key=lambda buffer: -sizes[buffer] * (lives[buffer][1] - lives[buffer][0] + 1))
    orders = (by_size, by_area) if room == math.inf else (by_size,)
    return min((_lowest_fits(order, lives, sizes, room) for order in orders), key=lambda found: found[1])


def _lowest_fits(
    order: list[Buffer], lives: Mapping[Buffer, Lifetime], sizes: Mapping[Buffer, int], room: float
) -> tuple[dict[Buffer, int], int]:
    offsets: dict[Buffer, int] = {}
    placed: list[tuple[int, int, int, int]] = []  # bytes from and to, and steps from and to
    for buffer in order:
        (first, last), offset = lives[buffer], 0
        for start, end, _, _ in sorted([each for each in placed if each[2] <= last and first <= each[3]]):
            if offset + sizes[buffer] <= start:
                break
            offset = max(offset, end)
        if offset + sizes[buffer] <= room:
            offsets[buffer] = offset
            placed.append((offset, offset + sizes[buffer], first, last))
    return offsets, max((each[1] for each in placed), default=0)


def homes(program: Program, lives: Mapping[Buffer, Lifetime]) -> tuple[dict[Buffer, Home], int]:
    """Where each buffer lies, and the bytes of the workspace.

    A large output serves as workspace until it is first written, which saves memory and its page faults.
    """
    found: dict[Buffer, Home] = {}
    for region, output in enumerate(program.outputs):
        if output.operand.nbytes >= _LENT_FROM_BYTES:
            written = next(number for number, step in enumerate(program.steps) if output in step.writes)
            earlier = {each: life for each, life in lives.items() if life[1] < written and each not in found}
            found |= {each: (region, at) for each, at in place(earlier, output.operand.nbytes)[0].items()}
    offsets, nbytes = place({each: life for each, life in lives.items() if each not in found})
    return found | {each: (len(program.outputs), at) for each, at in offsets.items()}, nbytes
