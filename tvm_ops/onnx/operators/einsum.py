"""Einsum, as diagonals and sums of each factor, and then products from left to right."""

import math
import re
import string
from collections.abc import Sequence

from tvm_ops.onnx.building import Builder
from tvm_ops.onnx.errors import Unsupported
from tvm_ops.onnx.operators.dense import product
from tvm_ops.onnx.operators.indexing import picked
from tvm_ops.onnx.operators.ranges import arange
from tvm_ops.onnx.operators.reductions import reduced
from tvm_ops.onnx.operators.reshaping import reduced_shape, reshaped, transposed
from tvm_ops.onnx.registry import reads
from tvm_ops.onnx.tensors import MAX_RANK
from tvm_ops.onnx.values import Origin, Tensor, Value, is_constant

_TERM = r"[A-Za-z]*(?:\.\.\.[A-Za-z]*)?"
_MOST_CHARACTERS = 200


def _parsed(equation: str, factors: Sequence[Value]) -> tuple[list[str], str]:
    """The letters of each factor, and of the result. Digits name the axes of an ellipsis, from its end."""
    if len(equation) > _MOST_CHARACTERS:
        raise Unsupported(f"an equation of over {_MOST_CHARACTERS} characters")
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) == len(factors) and all(re.fullmatch(_TERM, each) for each in (*terms, result)):
        if not arrow:
            result = "..." + "".join(
                sorted(each for each in left if each.isalpha() and left.count(each) == 1)
            )
        counts = [
            max(x.ndim + 3 - len(each), 0) * ("." in each) for x, each in zip(factors, terms, strict=True)
        ]
        *terms, result = (
            each.replace("...", string.digits[:count][::-1])
            for each, count in zip((*terms, result), (*counts, max(counts)), strict=True)
        )
        is_chosen = len({*result}) == len(result) and {*result} <= {*"".join(terms)}
        if is_chosen and list(map(len, terms)) == [x.ndim for x in factors]:
            return terms, result
    raise ValueError(f"equation {equation!a:.60} does not fit its inputs")


def _in_order(builder: Builder, x: Value, letters: str, wanted: str) -> Value:
    if letters == wanted:
        return x
    y = transposed(builder, x, perm=(order := list(map(letters.index, wanted))))
    if isinstance(y, Tensor) and y != x:
        builder.origins.setdefault(y, Origin("Transpose", (x,), {"perm": order}))
    return y


def _contracted(builder: Builder, a: Value, first: str, b: Value, second: str, result: str) -> Value:
    """As einsum("first,second->result")."""
    # A constant is best as the weight. Otherwise the result's last axis is best as the product's.
    is_swapped = isinstance(b, Tensor) and (not isinstance(a, Tensor) or result[-1:] not in second)
    if is_swapped:
        a, first, b, second = b, second, a, first
    shared, rows, columns = (
        "".join(letter for letter in result if (letter in first, letter in second) == place)
        for place in ((True, True), (True, False), (False, True))
    )
    summed = "".join(letter for letter in first if letter not in result)
    sizes = dict(zip(first + second, a.shape + b.shape, strict=True))
    for letter in summed:
        builder.require(a.shape[first.index(letter)], sizes[letter], "the factors' sizes differ", equal=True)

    def matrices(x: Value, letters: str, outer: str, inner: str) -> Value:
        x = _in_order(builder, x, letters, shared + outer + inner)
        counts = (math.prod(sizes[letter] for letter in each) for each in (outer, inner))
        return reshaped(x, (*x.shape[: len(shared)], *counts))

    y = product(builder, matrices(a, first, rows, summed), matrices(b, second, summed, columns))
    shape = (*y.shape[:-2], *(sizes[letter] for letter in rows + columns))
    return _in_order(builder, reshaped(y, shape), shared + rows + columns, result)


def _diagonal(builder: Builder, x: Value, letters: str) -> tuple[Value, str]:
    """With one axis for each letter."""
    for letter in dict.fromkeys(letters):
        if len(axes := [axis for axis, each in enumerate(letters) if each == letter]) > 1:
            size = builder.agreed([x.shape[axis] for axis in axes], axes[0])
            x = transposed(builder, x, perm=[*axes, *(axis for axis in range(x.ndim) if axis not in axes)])
            x = picked(builder, x, [arange(builder, size)] * len(axes), (size,))
            letters = letter + letters.replace(letter, "")
    return x, letters


def _summed(builder: Builder, x: Value, letters: str, needed: str) -> tuple[Value, str]:
    """Over the axes whose letters are not needed."""
    if axes := [axis for axis, letter in enumerate(letters) if letter not in needed]:
        shape = reduced_shape(x.shape, axes, keepdims=False)
        y = (
            x.sum(tuple(axes), x.dtype, keepdims=True)
            if is_constant(x)
            else reduced("sum", builder, builder.tensor(x), axes)
        )
        x = reshaped(y, shape)
    return x, "".join(letter for letter in letters if letter in needed)


@reads("Einsum")
def _einsum(builder: Builder, *factors: Value, equation: str) -> Value:
    terms, result = _parsed(equation, factors)

    def factor(place: int) -> tuple[Value, str]:
        needed = "".join((*terms[:place], *terms[place + 1 :], result))
        return _summed(builder, *_diagonal(builder, factors[place], terms[place]), needed)

    y, letters = factor(0)
    for place in range(1, len(factors)):
        x, own = factor(place)
        later = dict.fromkeys(result + "".join(terms[place + 1 :]))
        kept = "".join(letter for letter in later if letter in letters + own)
        if len(kept) > MAX_RANK:
            raise Unsupported(f"more than {MAX_RANK} axes")
        y, letters = _contracted(builder, y, letters, x, own, kept), kept
    return _in_order(builder, y, letters, result)
