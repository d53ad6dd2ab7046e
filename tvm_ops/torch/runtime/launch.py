"""Runs one problem on tensors, real or fake."""

import functools
import json
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tvm_ops.dispatch.executable import Executable, SizedProgram
from tvm_ops.dispatch.memo import Memo
from tvm_ops.dispatch.precompile import compile_ahead
from tvm_ops.graph.network import CHANNELS_LAST, PLANAR
from tvm_ops.problem.base import Problem
from tvm_ops.problem.channelwise import Reorder
from tvm_ops.runtime import memory
from tvm_ops.runtime.arrays import address_of
from tvm_ops.runtime.executor import Kept
from tvm_ops.runtime.program import Program
from tvm_ops.torch import internals
from tvm_ops.torch.runtime import arena
from tvm_ops.torch.runtime.availability import UnavailableError, loaded
from tvm_ops.torch.runtime.events import Event
from tvm_ops.torch.runtime.packing import kept_for
from tvm_ops.torch.runtime.tensors import PLAIN, TensorSpec, layout_of, spec_of, volume_operand
from tvm_ops.torch.runtime.threads import thread_count

_REORDERED_FROM_BYTES = 256 << 10  # PyTorch copies less in the time that a kernel takes to find
_ARENA_FROM_BYTES = 1 << 20  # a smaller workspace stays with its thread, which is quicker
_FLOATS = (torch.float32, torch.bfloat16)


@functools.lru_cache(4096)
def _specs(problem: Problem, rank: int) -> list[list[TensorSpec]]:
    """Of its inputs, and of its outputs."""
    return [[TensorSpec(each, rank) for each in side] for side in (problem.inputs, problem.outputs)]


_programs = Memo[tuple[Any, int], list[SizedProgram]]()


def programs_for(*wanted: tuple[Problem, str]) -> list[SizedProgram]:
    """For each problem and its algorithm, compiled in parallel. Raises UnavailableError."""
    threads = thread_count()

    def load() -> list[SizedProgram]:
        compile_ahead(wanted, threads)
        return [Executable(Program.of_one(*each), threads).at() for each in wanted]

    return loaded(_programs, (wanted, threads), load)


def is_traced(*tensors: Tensor) -> bool:
    return internals.has_dispatch_mode() or not PLAIN.issuperset(map(type, tensors))


def launch(
    problem: Problem,
    *inputs: Tensor,
    algorithm: str = "auto",
    keep_packed: bool = False,
    event: Event | None = None,
    backward: bool = False,
    resizable: bool = False,
    traceable: bool = True,
) -> list[Tensor]:
    """The problem's outputs. An input that is not in its operand's layout and type is copied.

    The kernel is recorded in `event`, and its time too if it is part of a `backward` pass.
    `resizable` outputs are in PyTorch's own memory. If it is `traceable`, a tracer sees it as an operator.
    """
    wanted, results = _specs(problem, inputs[0].dim() - 2)
    dense = [converted(tensor, spec) for tensor, spec in zip(inputs, wanted, strict=True)]
    if traceable and is_traced(*dense):
        return torch.ops.tvm_ops._launch(json.dumps(problem.to_json()), algorithm, dense)
    outputs = [spec.resizable() if resizable else spec.empty_in_arena() for spec in results]
    kept = kept_for(dense[1]) if keep_packed else None
    run_problem(problem, algorithm, dense, outputs, kept, event, backward)
    return outputs


def run_problem(
    problem: Problem,
    algorithm: str,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    kept: Kept | None = None,
    event: Event | None = None,
    backward: bool = False,
) -> None:
    """On real tensors whose memory is that of its operands."""
    (program,), start = programs_for((problem, algorithm)), time.perf_counter()
    room = arena.allocate(program.workspace_bytes) if program.workspace_bytes >= _ARENA_FROM_BYTES else None
    workspace = memory.scratch(program.workspace_bytes) if room is None else address_of(room)
    program.run(
        [each.data_ptr() for each in inputs], [each.data_ptr() for each in outputs], workspace, [kept]
    )
    if event:
        event.algorithms += program.algorithms
        event.backward_seconds += (time.perf_counter() - start) * backward


def converted(
    tensor: Tensor, spec: TensorSpec, event: Event | None = None, resizable: bool = False
) -> Tensor:
    """The tensor, or else a copy that matches the spec. Autograd must not be recording."""
    if tensor.shape != spec.shape or not tensor.is_cpu:
        raise ValueError(
            f"{spec.operand.name} must be on the CPU with shape {spec.shape}, "
            f"not on {tensor.device} with shape {tuple(tensor.shape)}"
        )
    if spec.matches(tensor):
        return tensor
    y = spec.operand
    typed = tensor.dtype == spec.dtype or (tensor.dtype in _FLOATS and spec.dtype in _FLOATS)
    large = spec.nbytes >= _REORDERED_FROM_BYTES and y.layout in (PLANAR, CHANNELS_LAST)
    if large and typed and layout_of(tensor) and not tensor.is_neg():
        x = volume_operand(tensor)
        copy = Reorder(
            x.shape[0], x.shape[1], x.shape[2:], y.layout,  # type: ignore[arg-type]
            layout=x.layout, dtype=x.dtype, out_dtype=y.dtype,
        )  # fmt: skip
        try:
            return launch(copy, tensor, event=event, resizable=resizable)[0]
        except UnavailableError:
            pass
    return tensor.new_empty_strided(spec.shape, spec.strides, dtype=spec.dtype).copy_(tensor)


@functools.lru_cache(4096)
def _parsed(problem: str) -> Problem:
    return Problem.from_json(json.loads(problem))


def _launch_real(problem: str, algorithm: str, inputs: Sequence[Tensor]) -> list[Tensor]:
    """A subclass that only has a __torch_function__ arrives here as it is, and has memory."""
    return launch(_parsed(problem), *inputs, algorithm=algorithm, traceable=False)


def _launch_fake(problem: str, algorithm: str, inputs: Sequence[Tensor]) -> list[Tensor]:
    return [spec_of(each, inputs[0].dim() - 2).empty(inputs[0].device) for each in _parsed(problem).outputs]


# What tracers see of a kernel. torch.library.custom_op would import TorchDynamo.
_library = torch.library.Library("tvm_ops", "FRAGMENT")
_library.define(
    "_launch(str problem, str algorithm, Tensor[] inputs) -> Tensor[]", tags=(torch.Tag.pt2_compliant_tag,)
)
_library.impl("_launch", _launch_real, "CPU")
_library.impl("_launch", _launch_fake, "Meta")
