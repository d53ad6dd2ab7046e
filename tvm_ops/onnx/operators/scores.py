"""Finds attention in the nodes that exporters write for it, by walking back from its second product.

Nodes on the way stay in the graph, and run only if something else reads them.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tvm_ops.onnx.building import Builder
from tvm_ops.onnx.operators.arithmetic import combined
from tvm_ops.onnx.operators.reshaping import reshaped, transposed
from tvm_ops.onnx.patterns import beside_number, inputs_of, number_in, reduced_by, same
from tvm_ops.onnx.values import Extents, Origin, Tensor, Value, is_constant, with_rank

_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_PLACES_OF_SCORES = {"Add": (0, 1), "Mul": (0, 1), "Div": (0,), "Where": (1, 2)}  # among a node's inputs
_MOST_NODES = 8  # that a walk goes back, trying each input


class Term(NamedTuple):
    """An operand, and the shape that it was broadcast to. A mask has a kind and a fill, as in `Attention`."""

    value: Value
    shape: Extents
    kind: str = "added"
    fill: float = -math.inf
    replaces: bool = False


@dataclass(frozen=True)
class Scores:
    """`keys` are transposed, as a product takes them. The other fields are those of `Attention`."""

    queries: Term
    keys: Term
    scale: float = 1.0
    terms: tuple[Term, ...] = ()  # biases and masks
    cap: float = 0.0
    band: Extents = ()
    safe: bool = False


def scores_behind(builder: Builder, weights: Any) -> Scores | None:
    """If the weights are a softmax of each query's scores."""
    safe = False
    for _ in range(_MOST_NODES):
        operator, inputs, attributes = builder.origin(weights)
        if operator == "Softmax":
            is_last = attributes.get("axis", 1 if builder.opset < 13 else -1) in (-1, weights.ndim - 1)
            found = _scores(builder, _unshifted(builder, inputs[0]), _MOST_NODES) if is_last else None
            return found and replace(found, safe=safe)
        if _keeps_matrices(builder, weights):
            weights = inputs[0]
        elif operator == "Where" and number_in(inputs[1], inputs[2]) == 0:  # how SDPA spares masked rows NaN
            if not same(inputs_of(builder, inputs[0], "IsNaN")[0], inputs[2]):
                break
            weights, safe = inputs[2], True
    return None


def spans(shape: Extents, whole: Extents) -> bool:
    """Whether an operand has every axis of a result in full. Open sizes may be equal and not look it."""
    return with_rank(shape, len(whole)).count(1) == whole.count(1)


def before_swap(builder: Builder, x: Any) -> Any:
    """What it is the transposed matrices of, or None."""
    operator, inputs, attributes = builder.origin(x)
    swap = [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2]
    return inputs[0] if operator == "Transpose" and attributes.get("perm", [1, 0]) == swap else None


def _keeps_matrices(builder: Builder, x: Any) -> bool:
    operator, inputs, _ = builder.origin(x)
    return operator in _RESHAPES and x.ndim >= 2 and inputs[0].shape[-2:] == x.shape[-2:]


def _scaled(builder: Builder, x: Any) -> tuple[Any, float]:
    """What it is a multiple of, and by how much. Or itself, and 1."""
    divided, divisor = inputs_of(builder, x, "Div")
    factor, scale = beside_number(*inputs_of(builder, x, "Mul"))
    if math.isfinite(number := number_in(divisor, divided)) and number:
        factor, scale = divided, 1 / number
    return (factor, scale) if factor is not None and 0 < scale < math.inf else (x, 1.0)


def _unshifted(builder: Builder, x: Any) -> Any:
    """Some models subtract each row's maximum themselves, which a softmax does anyway."""
    scores, largest = inputs_of(builder, x, "Sub")
    reduced, axes = reduced_by(builder, largest, "ReduceMax")
    return scores if same(scores, reduced) and axes == [x.ndim - 1] else x


def _factor(builder: Builder, x: Any) -> tuple[Any, float]:
    """As `_scaled`, but also where the scaling comes before a transposition."""
    operator, inputs, attributes = builder.origin(x)
    if operator == "Transpose" and (scaled := _scaled(builder, inputs[0]))[0] is not inputs[0]:
        return transposed(builder, scaled[0], **attributes), scaled[1]
    return _scaled(builder, x)


def _scores(builder: Builder, x: Any, depth: int) -> Scores | None:
    operator, inputs, _ = builder.origin(x)
    if not depth or not operator or x.ndim < 2:
        return None
    if operator == "MatMul" and min(each.ndim for each in inputs) >= 2:
        (q, first), (k, second) = (_factor(builder, each) for each in inputs)
        queries, keys = (Term(each, (*x.shape[:-2], *each.shape[-2:])) for each in (q, k))
        return Scores(queries, keys, first * second)
    if _keeps_matrices(builder, x):
        return _scores(builder, inputs[0], depth - 1)
    if (scaled := _scaled(builder, x))[0] is not x:
        found = _scores(builder, scaled[0], depth - 1)
        return replace(found, scale=found.scale * scaled[1]) if found and not found.terms else None
    for place in _PLACES_OF_SCORES.get(operator, ()):
        is_whole = isinstance(inputs[place], Tensor) and spans(inputs[place].shape, x.shape)
        if is_whole and (found := _scores(builder, inputs[place], depth - 1)):
            return _extended(builder, found, x, place)
    return None


def _extended(builder: Builder, scores: Scores, x: Tensor, place: int) -> Scores | None:
    """By the node that makes x of them, which are its input at that place."""
    operator, inputs, _ = builder.origin(x)
    if any(term.replaces and term.fill != -math.inf for term in scores.terms):
        return None  # the kernel replaces last

    def widened(term: Term) -> Term:
        """The other input may have a batch where an open one of the scores is 1."""
        is_alike = term.shape[:-2] == inputs[place].shape[:-2]
        return term._replace(shape=(*x.shape[:-2], *term.shape[-2:])) if is_alike else term

    queries, keys, *terms = map(widened, (scores.queries, scores.keys, *scores.terms))
    scores = replace(scores, queries=queries, keys=keys, terms=tuple(terms))
    if operator == "Add":
        return replace(scores, terms=scores.terms + addends(builder, inputs[1 - place], x.shape))
    if operator == "Where":
        fill = number_in(inputs[3 - place], x)
        mask = Term(inputs[0], x.shape, "keeps" if place == 1 else "hides", fill, True)
        return replace(scores, terms=(*scores.terms, mask)) if fill < math.inf else None
    # A constant for each head, as cosine attention has, can as well scale the queries.
    (q, shape, *_), factors = scores.queries, inputs[1 - place]
    is_by_query = is_constant(factors) and factors.shape[-1:] == (1,) and shape[:-1] == x.shape[:-1]
    if scores.terms or not is_by_query or not (np.isfinite(factors) & (factors != 0)).all():
        return None
    return replace(scores, queries=Term(combined(operator, builder, q, factors), shape))


def addends(builder: Builder, x: Any, shape: Extents, depth: int = _MOST_NODES) -> tuple[Term, ...]:
    """Terms whose sum is x broadcast to that shape, each as small as it can be had."""
    operator, inputs, _ = builder.origin(x) if depth else Origin("")
    if regions := _regions(builder, x):
        return (Term(regions[0], shape, "regions", regions[1]),)
    if operator == "Expand":
        return addends(builder, inputs[0], shape, depth - 1)
    if operator == "Add" and not any(spans(each.shape, x.shape) for each in inputs):
        parts = tuple(term for each in inputs for term in addends(builder, each, shape, depth - 1))
        return parts if len(parts) == 2 else (Term(x, shape),)
    if operator and _keeps_matrices(builder, x) and x.shape == shape:
        return addends(builder, inputs[0], inputs[0].shape, depth - 1)
    return (Term(x, shape),)


def _regions(builder: Builder, mask: Any) -> tuple[Value, float] | None:
    """If it adds a number wherever the labels of a query and a key differ: those as a row, and the number.

    Swin's masks do, and are hundreds of times the size of their labels.
    """
    if mask.ndim < 2 or mask.shape[-1] != mask.shape[-2] or mask.shape[-1] == 1:
        return None
    row = (*mask.shape[:-2], 1, mask.shape[-1])
    if is_constant(mask):
        return _regions_of_array(builder, mask, row)
    for _ in range(_MOST_NODES):
        mask = builder.origin(mask).inputs[0] if _keeps_matrices(builder, mask) else mask
    pairs: list[Any] = []
    alike, fill = _by_difference(builder, mask, pairs, _MOST_NODES) or (1, 0)
    if alike != 0 or not fill < 0 or any(pair is not pairs[0] for pair in pairs) or not pairs:
        return None
    fits = math.prod(pairs[0][0].shape) == math.prod(row)
    return (reshaped(pairs[0][0], row), fill) if fits else None


def _regions_of_array(builder: Builder, mask: np.ndarray, row: Extents) -> tuple[Value, float] | None:
    """A bias is told from it by its first row."""
    if len(np.unique(mask[(0,) * (mask.ndim - 1)])) > 2:
        return None
    builder.spend(mask.size)
    fill, alike = float(mask.min()), mask == 0
    labels = alike.argmax(-1).astype(np.float32).reshape(row)
    is_regions = (alike | (mask == fill)).all() and (alike == (labels == labels.swapaxes(-1, -2))).all()
    return (labels, fill) if is_regions and fill < 0 else None


def _are_labels(builder: Builder, first: Any, second: Any) -> bool:
    """Whether they are the same values, once as rows and once as columns."""
    if (
        first.ndim < 2
        or first.shape != (*second.shape[:-2], *second.shape[:-3:-1])
        or 1 not in first.shape[-2:]
    ):
        return False
    if isinstance(first, Tensor):
        is_same = isinstance(second, Tensor) and replace(first, shape=second.shape) == second
        return is_same and builder.dtype_of(first) == "float32"
    is_exact = is_constant(first) and is_constant(second) and (abs(first.astype(np.float64)) < 2**24).all()
    return bool(is_exact) and first.dtype != np.float64 and np.array_equal(first.ravel(), second.ravel())


def _by_difference(builder: Builder, x: Any, pairs: list[Any], depth: int) -> tuple[float, float] | None:
    """Its value where two labels agree, and where they differ. NaN stands for their difference.

    The operands of each comparison are added to `pairs`.
    """
    if is_constant(x) and x.size == 1:
        return (float(x.item()),) * 2 if x.item() == x.item() else None
    operator, inputs, _ = builder.origin(x)
    if operator in ("Sub", "Equal") and _are_labels(builder, *inputs):
        pairs.append(inputs)
        return (0, math.nan) if operator == "Sub" else (1, 0)
    if not depth or operator not in ("Cast", "Equal", "Mul", "Not", "Where"):
        return None
    parts: list[Any] = [_by_difference(builder, each, pairs, depth - 1) for each in inputs]
    if None in parts:
        return None
    first, last = parts[0], parts[-1]
    if operator == "Equal":
        return (1, 0) if first[0] == 0 and math.isnan(first[1]) and last == (0, 0) else None
    if not {*first} <= {0, 1}:
        return None
    if operator == "Where":
        return parts[2 - int(first[0])][0], parts[2 - int(first[1])][1]
    if operator == "Mul":
        return first[0] * last[0], first[1] * last[1]
    return first if operator == "Cast" else (1 - first[0], 1 - first[1])
