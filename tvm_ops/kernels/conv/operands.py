"""A convolution's operands as TE tensors, and what happens to a sum on its way to the result."""

from collections.abc import Sequence

from tvm import te, tirx

from tvm_ops.kernels.conv.geometry import geometry_of
from tvm_ops.kernels.conv.word import Word
from tvm_ops.kernels.stages.markers import Expr, Tensor, all_of, index
from tvm_ops.kernels.stages.views import View, decode, flat
from tvm_ops.kernels.stages.words import read_word
from tvm_ops.problem.conv import Conv


class GatherOperands:
    """Of the forward and data contractions. `weight` is what `pack` reads, and `packed` what `run` does."""

    def __init__(self, problem: Conv, packed_shape: Sequence[int], packed_dtype: str) -> None:
        self.problem, self.geometry = problem, geometry_of(problem)
        self.source = View.of(problem.inputs[0], self.geometry.source)
        self.target = View.of(problem.outputs[0], self.geometry.target)
        self.weight = flat(problem.weight)
        self.packed = te.placeholder([index(extent) for extent in packed_shape], packed_dtype, name="packed")
        self.per_channel = {operand.name: flat(operand) for operand in problem.inputs[2:]}

    @property
    def tensors(self) -> list[Tensor]:
        return [self.source.tensor, self.packed, *self.per_channel.values(), self.target.tensor]

    def read_weight(
        self, word: Word, group: Expr, number: Expr, target: Expr, taps: Sequence[Expr], linear: bool = False
    ) -> Expr:
        """The weights of word `number` of the source channels."""

        def stored(source: Expr) -> tuple[Expr, bool]:
            return self.weight[index(self.geometry.weight_offset(group, source, target, taps))], True

        return read_word(
            word, number, self.geometry.source_channels, self.problem.weight_dtype, stored, linear
        )

    def finish(self, total: Expr, at: Sequence[Expr], valid: Expr, streamed: bool) -> Expr:
        """Scales, biases and activates a sum, and writes it if `at` is in the target."""
        problem, channel = self.problem, index(self.geometry.bias_index(at[1]))
        slope = problem.epilogue.activation and problem.epilogue.activation.slope
        dtype = (
            "float32"
            if problem.epilogue.scaled or problem.epilogue.bias_dtype == "float32" or slope
            else None
        )
        dtype = problem.sum_dtype if dtype is None or problem.sum_dtype == "float64" else dtype
        value = total.astype(dtype)
        if problem.epilogue.scaled:
            value = value * self.per_channel["scale"][channel]
        if problem.epilogue.bias_dtype:
            value = value + decode(self.per_channel["bias"][channel], problem.epilogue.bias_dtype, dtype)
        if slope is not None:
            zero = tirx.const(0, dtype)
            # Selecting on "below zero" lets NaN through.
            value = tirx.Select(value < zero, value * tirx.const(slope, dtype) if slope else zero, value)
        return self.target.write(at, value, all_of(self.target.inside(at), valid), streamed)
