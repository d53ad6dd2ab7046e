"""One parallel loop of a kernel."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import tvm_ffi
from tvm import ir, s_tir, te, tirx

from tvm_ops.kernels.stages.axes import WHOLE, Stage, Task, stage
from tvm_ops.kernels.stages.markers import PROCEED_IF, SIZE_OF_VARIABLE, Expr, index


@dataclass(frozen=True)
class Overlay:
    """Two stages of one type that share memory. Each consists of equal slices, `earlier` of `slices`.

    Those of `later` are written in order, and the k-th reads `earlier` from slice `first_read[k]` on.
    """

    earlier: Stage
    later: Stage
    slices: int
    first_read: Sequence[int]


def proceeding(name: str, condition: Expr) -> Stage:
    """A result stage that ends its task unless the condition holds."""
    return stage(name, {}, lambda _: tirx.call_pure_extern("int32", PROCEED_IF, condition))


class Launch:
    """Every task of a grid runs the `results` stages in turn. `schedule` holds the loops of one task.

    A launch for rare data runs only `when` a condition holds, and an ordinary one may run `unless` one does.
    Either reads only memory, and is tested before any thread is woken.
    """

    def __init__(
        self,
        task: Task,
        *results: Stage,
        overlay: Overlay | None = None,
        when: Expr = None,
        unless: Expr = None,
    ) -> None:
        self.is_rare, self.is_conditional = when is not None, when is not None or unless is not None
        if self.is_conditional:
            results = (*results, proceeding("when", when if self.is_rare else tirx.Not(unless)))
        self.task, self.results, self.overlay = task, results, overlay
        self.memories = _placeholders([result.tensor for result in results])
        tensors = [*self.memories, *(result.tensor for result in results)]
        function = _widen_reads(te.create_prim_func(tensors, index_dtype_override="int64"))
        unbound = tirx.analysis.undefined_vars(function.body, list(function.params))
        free = [each for each in unbound if each.name in SIZE_OF_VARIABLE or each.name in task]
        function = tirx.PrimFunc([*function.params, *free], function.body, attrs=function.attrs)
        self.schedule = s_tir.Schedule(function, error_render_level="fast")
        self.bound: Mapping[str, str] = {}

    def binding(self, names: Mapping[str, str]) -> Self:
        """For each of its memories that has one of these names, the kernel passes it another."""
        self.bound = names
        return self


def _placeholders(tensors: list[Any]) -> list[Any]:
    seen = {}
    while tensors:
        tensor = tensors.pop()
        if tensor.op.name not in seen:
            seen[tensor.op.name] = tensor
            tensors.extend(tensor.op.input_tensors)
    return [tensor for tensor in seen.values() if isinstance(tensor.op, te.PlaceholderOp)]


def _widen_reads(function: Any) -> Any:
    """Declares that consumers read all of each stage's whole axes, which is what compute_at goes by."""
    whole: dict[str, int] = {}

    def widen(read: Any) -> Any:
        kept = len(read.region) - whole.get(read.source.name, 0)
        full = [ir.Range.from_min_extent(index(0), extent) for extent in list(read.source.shape)[kept:]]
        return tirx.BufferRegion(read.source, [*list(read.region)[:kept], *full])

    def rewrite(block: Any) -> Any:
        reads = [widen(read) for read in block.reads]
        whole[block.name_hint] = int(block.annotations.get(WHOLE, 0))
        parts = (block.name_hint, block.body, block.init, block.alloc_buffers, block.match_buffers)
        return s_tir.SBlock(block.iter_vars, reads, block.writes, *parts, block.annotations)

    return function.with_body(tvm_ffi.structural_map(function.body, (s_tir.SBlock, rewrite)))
