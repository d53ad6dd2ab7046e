"""Joins a chain of elementwise nodes into one formula, and knows an activation that an exporter spelt out."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tvm_ops.graph.movement import Concatenation
from tvm_ops.graph.pointwise import WHOLE, Activate, Calculate, Sum
from tvm_ops.graph.rearrangement import Loop, Rearrangement
from tvm_ops.onnx.building import Builder, fits_volume
from tvm_ops.onnx.errors import Unsupported
from tvm_ops.onnx.operators.broadcasting import broadcast, stretched
from tvm_ops.onnx.operators.reshaping import five_runs, merged_shape, reshaped
from tvm_ops.onnx.operators.size_arithmetic import cast
from tvm_ops.onnx.values import (
    CHANNELS,
    Extents,
    Tensor,
    Value,
    constant,
    scalar,
    spliced,
    volume_shape,
    with_rank,
)
from tvm_ops.problem import formula
from tvm_ops.problem.formula import CASTS, MOST_INPUTS, MOST_WORDS, Formula, source
from tvm_ops.problem.fusion import Activation
from tvm_ops.problem.sizes import is_open


def _parsed(text: str) -> Formula:
    """From words in postfix order."""
    return formula.substituted(tuple(text.split()), list(map(source, range(MOST_INPUTS))))


def _canonical(words: Formula) -> Any:
    """The same for formulas of one input that differ in the order of terms, or by float32's rounding."""

    def operate(operator: str, *operands: Any) -> Any:
        if operator == "div" and isinstance(operands[1], float) and operands[1]:
            operator, operands = "mul", (operands[0], 1 / operands[1])
        if operator == "pow" and operands[1] in (2.0, 3.0):
            operator, operands = "mul", (operands[0],) * int(operands[1])
        if operator not in ("add", "mul"):
            return (operator, *operands)
        flat = (each[1:] if isinstance(each, tuple) and each[0] == operator else (each,) for each in operands)
        terms = (f"{term:.6g}" if isinstance(term, float) else term for terms in flat for term in terms)
        return (operator, *sorted(terms, key=str))

    inputs: list[Any] = ["x"]
    return formula.folded(words, inputs, float, operate)


@functools.cache
def _decompositions() -> dict[Any, Activation]:
    root, scale = math.sqrt(2), math.sqrt(2 / math.pi)
    texts = {
        "silu": "x0 x0 sigmoid mul",
        "gelu": f"0.5 x0 mul x0 {root} div erf 1 add mul",
        "gelu_tanh": f"0.5 x0 mul x0 x0 3 pow 0.044715 mul add {scale} mul tanh 1 add mul",
    }
    return {_canonical(_parsed(text)): Activation(kind) for kind, text in texts.items()}


def _is_computed(builder: Builder, x: Value) -> bool:
    """A copy's axes lie as suited the copy, and a layer's as the next layer is likely to want them."""
    copies = (Concatenation, Rearrangement)
    return isinstance(x, Tensor) and not isinstance(builder.graph.nodes[x.value].operator, copies)


def _aligned(builder: Builder, operands: list[Value], shape: Extents) -> tuple[list[int], Tensor, Extents]:
    """As volumes whose axes match. Also a tensor that lies as the result will, and its volume's shape."""
    operands = [reshaped(each, with_rank(each.shape, len(shape))) for each in operands]
    leader = max(
        operands,
        key=lambda each: (isinstance(each, Tensor), -each.shape.count(1), _is_computed(builder, each)),
    )
    if isinstance(leader, Tensor):
        volume = builder.shape_of(leader.value)
        views = {isinstance(x, Tensor) and (builder.shape_of(x.value), x.order, x.shape) for x in operands}
        if len(views) == 1:
            return [each.value for each in operands if isinstance(each, Tensor)], leader, volume
    axis_map = builder.axis_map(leader, shape)
    if CHANNELS in axis_map:  # an open size that is required to equal the fixed one cannot stand for it there
        at = axis_map.index(CHANNELS)
        operands = [
            reshaped(x, spliced(x.shape, at, shape[at])) if is_open(x.shape[at]) else x for x in operands
        ]
    values = [builder.volume(each, axis_map) for each in operands]
    return values, Tensor.on_axes(0, shape, axis_map), volume_shape(shape, axis_map)


def _on_fewer_axes(builder: Builder, operands: Sequence[Value], shape: Extents) -> list[Value]:
    """Neighbours that broadcast alike are merged. If that leaves too many, operands are copied in full."""
    operands = [reshaped(each, with_rank(each.shape, len(shape))) for each in operands]
    try:
        runs = five_runs(shape, [tuple(x.shape[axis] == 1 for x in operands) for axis in range(len(shape))])
    except Unsupported:
        return _on_fewer_axes(builder, [_in_full(builder, each, shape) for each in operands], shape)
    return [reshaped(each, merged_shape(each.shape, runs)) for each in operands]


def _in_full(builder: Builder, x: Value, shape: Extents) -> Value:
    if set(x.shape) == {1}:
        return x
    loops = [(Loop(axis, int(x.shape[axis] != 1), size),) for axis, size in enumerate(shape)]
    return builder.strided_copy(builder.tensor(x), loops)


def calculated(builder: Builder, text: str, *operands: Value) -> Tensor:
    """A formula in postfix order, whose inputs x0, x1 and so on are these, broadcast against each other.

    Types go by `formula.typed`, and a cast is a word of the formula.
    """
    shape = broadcast(builder, [each.shape for each in operands], at_run_time=True)
    operands = tuple(stretched(builder, each, shape) for each in operands)
    operands = _unexpanded(builder, operands, shape)
    if not fits_volume(shape):
        return replace(calculated(builder, text, *_on_fewer_axes(builder, operands, shape)), shape=shape)
    arrays = [n for n, each in enumerate(operands) if not _is_number(each)] or [0]
    values, result, volume = _aligned(builder, [operands[n] for n in arrays], shape)
    leaves = [
        source(arrays.index(n)) if n in arrays else _number(builder, each) for n, each in enumerate(operands)
    ]
    words = formula.substituted(tuple(text.split()), leaves)
    dtype = formula.result_type(words, list(map(builder.dtype_of, values)))
    joined, inputs = _joined(builder, words, values, volume)
    if len(joined) <= MOST_WORDS and len(inputs) <= MOST_INPUTS:
        words, values = joined, inputs
    shapes = [_broadcast_shape(builder.shape_of(each), volume) for each in values]
    spans = tuple(_span(each, volume) for each in shapes)
    typed = {*map(builder.dtype_of, values), *{*words}.intersection(CASTS)} != {"float32"}
    operator: Any = Calculate(words, spans, typed)
    if not typed and len(values) == 1 and _canonical(words) in _decompositions():
        operator = Activate(_decompositions()[_canonical(words)])
    elif not typed and words == _parsed("x0 x1 add") and shapes[0] == shapes[1]:
        operator = Sum()
    values = [_as_vector(builder, each, volume) for each in values]
    return replace(result, value=builder.add(operator, *values, shapes=shapes, dtype=dtype), shape=shape)


def _broadcast_shape(own: Extents, volume: Extents) -> Extents:
    """The volume's sizes on the axes that an input has in full. A vector goes by channel."""
    own = (1, *own, 1, 1, 1) if len(own) == 1 else own
    return tuple(1 if cells == 1 else size for cells, size in zip(own, volume, strict=True))


def _span(own: Extents, volume: Extents) -> str:
    """A spatial axis of one cell goes with the one before it, or a kernel for any size would loop over it."""
    has = [cells != 1 or size == 1 for cells, size in zip(own, volume, strict=True)]
    for axis, before in ((2, 0), (3, 2), (4, 3)):
        has[axis] = has[before] if volume[axis] == 1 else has[axis]
    return "".join(itertools.compress(WHOLE, has))


def _unexpanded(builder: Builder, operands: tuple[Value, ...], shape: Extents) -> tuple[Value, ...]:
    """A kernel broadcasts as it reads, so only one operand needs the whole shape."""
    plain = tuple(builder.expansions.get(x, x) if isinstance(x, Tensor) else x for x in operands)
    tensors = (x for x in plain if isinstance(x, Tensor) and x.ndim == len(shape))
    return plain if any(x.shape.count(1) == shape.count(1) for x in tensors) else operands


def _is_number(operand: Value) -> bool:
    """Whether it can be a word of a formula."""
    if isinstance(operand, Tensor) or operand.size != 1:
        return False
    return constant(operand, "an operand").dtype.kind == "f" or abs(operand.item()) <= 2**53


def _number(builder: Builder, operand: Value) -> Formula:
    words, dtype = formula.constant(scalar(operand, "an operand")), builder.dtype_of(operand)
    return words if dtype == "float32" else (*words, dtype)


def _as_vector(builder: Builder, value: int, volume: Extents) -> int:
    """A constant that goes by channel, which then needs no layout."""
    by_channel = builder.shape_of(value) == (1, volume[1], 1, 1, 1) != volume
    if by_channel and value in builder.constants and builder.dtype_of(value) == "float32":
        return builder.stored(builder.constants[value].astype("f").ravel(), volume[1:2])
    return value


def converted(builder: Builder, x: Value, dtype: str) -> Value:
    """To a type that kernels hold."""
    if not isinstance(x, Tensor):
        return cast(builder, x, dtype)
    return x if builder.dtype_of(x) == dtype else calculated(builder, f"x0 {dtype}", x)


def _joined(
    builder: Builder, words: Formula, values: list[int], volume: Extents
) -> tuple[Formula, list[int]]:
    """With the formulas that made its inputs. An activation before a sum is left to the graph's fusion."""
    inputs: list[int] = []

    def leaf(value: int) -> Formula:
        inputs.extend([value] * (value not in inputs))
        return source(inputs.index(value))

    def inlined(value: int) -> Formula:
        node = builder.sole_producer(value, (Calculate, Activate))
        if not node or node.shape != volume:
            return leaf(value)
        if isinstance(node.operator, Calculate):
            return formula.substituted(node.operator.formula, list(map(leaf, node.inputs)))
        if node.inputs[0] in values:
            return formula.activated(leaf(node.inputs[0]), node.operator.activation)
        return leaf(value)

    return formula.substituted(words, list(map(inlined, values))), inputs
