"""The operands of the forward and data contractions, and what happens to a sum on its way to the result."""

from collections.abc import Sequence

from tvm import tirx

from tvm_ops.kernels.conv.geometry import geometry_of
from tvm_ops.kernels.conv.instructions import holds_words
from tvm_ops.kernels.conv.moments import Moments
from tvm_ops.kernels.conv.prologue import source_of
from tvm_ops.kernels.stages.activations import activated
from tvm_ops.kernels.stages.axes import Stage, Task
from tvm_ops.kernels.stages.launch import Launch, Overlay
from tvm_ops.kernels.stages.markers import Expr, all_of, lowered, outgrows
from tvm_ops.kernels.stages.packing import read_word
from tvm_ops.kernels.stages.views import JoinedView, View, decode, flat
from tvm_ops.kernels.stages.word import Word
from tvm_ops.machine.table import Machine
from tvm_ops.problem.base import ITEM_BYTES
from tvm_ops.problem.conv import Conv


class GatherOperands:
    def __init__(
        self, problem: Conv, machine: Machine, streamed: bool, moments: Moments | None, phased: bool = False
    ) -> None:
        self.problem, self.geometry, self.moments = problem, geometry_of(problem, phased=phased), moments
        self.source, self._preparing = source_of(problem, self.geometry)
        self.target, self.weight = View.of(problem.target, self.geometry.target), flat(problem.weight)
        target = self.geometry.target
        row_bytes = (target.shape[4] if target.planar else target.block) * ITEM_BYTES[problem.target.dtype]
        self.streamed = streamed and outgrows(problem.target.nbytes, machine.streamed_bytes, row_bytes)
        self.cached = not self.streamed if isinstance(self.streamed, bool) else tirx.Not(self.streamed)
        self._others = {
            operand.name: View.of(operand, self.geometry.target) for operand in problem.inputs[2:]
        }

    @property
    def residual(self) -> View | None:
        return self._others.get("residual")

    def source_in(self, word: Word) -> View:
        """The source, for a kernel that reads it only by `read_word`."""
        if self.geometry.interleaved or not holds_words(self.problem, word):
            return self.source
        return JoinedView.joining(self.problem.source, self.geometry.source, word.size)

    def launch(
        self, task: Task, *results: Stage, overlay: Overlay | None = None, unless: Expr = None
    ) -> Launch:
        cleared = [self.moments.cleared] if self.moments else []
        return Launch(task, *cleared, *results, overlay=overlay, unless=unless)

    def around(self, launch: Launch, term_by_term: Launch | None) -> list[Launch]:
        """All of a kernel's launches, given the one that gathers and any that corrects it."""
        moments = (self.moments.launch, self.moments.again) if self.moments else (None, None)
        return [*self._preparing, *filter(None, (launch, moments[0], term_by_term, moments[1]))]

    def read_weight(
        self, word: Word, group: Expr, number: Expr, target: Expr, taps: Sequence[Expr], linear: bool = False
    ) -> Expr:
        """The weights of word `number` of the source channels."""

        def stored(source: Expr) -> tuple[Expr, Expr]:
            offset = self.geometry.weight_offset(group, source, target, taps, lowered)
            return self.weight(offset=offset), all_of(*self.geometry.has_weight(source, taps))

        return read_word(
            word, number, self.geometry.source_channels, self.problem.weight_dtype, stored, linear
        )

    def bias(self, channel: Expr, dtype: str) -> Expr:
        """Of a channel of the target."""
        stored = self._others["bias"].memory(offset=self.geometry.bias_index(channel, lowered))
        return decode(stored, self._others["bias"].dtype, dtype)

    def finish(self, total: Expr, at: Sequence[Expr], valid: Expr, may_stream: bool = True) -> Expr:
        """Takes a sum through the epilogue, and writes it where `valid` says that `at` is in the target."""
        epilogue, channel, dtype = (
            self.problem.epilogue,
            self.geometry.bias_index(at[1], lowered),
            self.problem.sum_dtype,
        )
        curved = epilogue.activation and epilogue.activation.kind != "relu"
        if dtype == "int32" and (
            epilogue.scaled or epilogue.bias_dtype == "float32" or curved or epilogue.residual
        ):
            dtype = "float32"
        value = total.astype(dtype)
        if epilogue.scaled:
            value *= self._others["scale"].memory(offset=channel)
        if epilogue.bias_dtype:
            value += self.bias(at[1], dtype)
        if epilogue.residual == "before":
            value += self._others["residual"].read(at, dtype)
        value = activated(value, epilogue.activation)
        if epilogue.residual == "after":
            value += self._others["residual"].read(at, dtype)
        return self.target.write(at, value, valid, may_stream and self.streamed)
