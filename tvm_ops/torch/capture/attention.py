"""Attention, as one call or as models write it by hand: a product, a scale, a bias, a mask and a softmax.

Those calls are deferred, and the product with the values then runs them all in one kernel. So are the calls
that make a shifted window's mask from labels. A rule takes PyTorch's own arguments, and declines whatever
PyTorch would refuse.
"""

# mypy: allow-untyped-defs

import functools
import math
import re
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tvm_ops.graph.network import PLANAR
from tvm_ops.problem.base import Operand
from tvm_ops.torch.capture.calls import DeclinedError, require
from tvm_ops.torch.capture.converters import CONVERTERS
from tvm_ops.torch.capture.deferred_calls import DeferredCall
from tvm_ops.torch.capture.miniatures import result_dtype, result_form
from tvm_ops.torch.capture.pending import PendingState
from tvm_ops.torch.capture.support_check import check_narrow
from tvm_ops.torch.runtime.attention import Scores, attention_of, batch_axes, cuts_of
from tvm_ops.torch.runtime.availability import UnavailableError, fall_back
from tvm_ops.torch.runtime.events import Event
from tvm_ops.torch.runtime.launch import run_problem
from tvm_ops.torch.runtime.tensors import is_readable, needs_grad, spec_of, strides_in

_LEAST_SCORES = 1 << 17  # PyTorch is done with fewer before we have begun
_MOST_WIDTH = 256  # of a head. Wider ones are mostly products, which PyTorch does about as well
_MOST_AXES = 6
_MOST_FLOAT = float(np.finfo(np.float32).max)
_NOT_ATTENTION = "it is no part of attention as we know it"


class Regions(NamedTuple):
    """A value for each pair of tokens, which depends on whether their labels are the same."""

    labels: Tensor  # with one axis of tokens in place of the two
    same: float = 0.0
    different: float | None = None  # None is the difference of the labels


def take(name: str, args: Any, kwargs: dict[str, Any], pending: PendingState) -> Tensor:
    """The result of a call, or a placeholder for it. Raises DeclinedError."""
    require(name in RULES, _NOT_ATTENTION)
    if torch.is_autocast_enabled("cpu"):
        check_narrow({torch.get_autocast_dtype("cpu")})
    try:
        found = RULES[name](pending, *args, **kwargs)
    except (AttributeError, IndexError, TypeError, ValueError):
        raise DeclinedError("it is called with arguments that we do not know") from None
    if not isinstance(found, DeferredCall):
        return found
    return pending.calls.add(
        found._replace(dtype=found.dtype or result_dtype(found.function, *found.arguments))
    )


def _meaning(pending: PendingState, x: Any, kind: Any) -> Any:
    require(isinstance(found := pending.calls.meaning(x), kind), _NOT_ATTENTION)
    return found


def _check_stored(pending: PendingState, *tensors: Any, dtype: torch.dtype | None = None) -> None:
    """They must have that type, or else one that we compute in float32."""
    require(all(map(is_readable, tensors)), "its tensors are not dense and on the CPU")
    if (dtypes := {each.dtype for each in tensors}) != {dtype or torch.float32}:
        require(dtype is None)
        check_narrow(dtypes)
    require(not needs_grad(*tensors), "we have no gradient for it")
    require(all(each not in pending.calls and each.numel() for each in tensors), _NOT_ATTENTION)
    pending.materialize(tensors)


def _stored(x: Tensor) -> Tensor:
    return x.detach()[tuple(slice(None if stride else 1) for stride in x.stride())]


def _widened(x: Tensor) -> Tensor:
    return _stored(x).float().expand(x.shape) if x.dtype == torch.bfloat16 else x


def _copied(x: Tensor) -> Tensor:
    """For a deferred call, which must not see later edits. It is contiguous, but stays broadcast."""
    stored = _stored(x)
    if x.dtype != torch.float32:
        return stored.clone(memory_format=torch.contiguous_format).expand(x.shape)
    room = spec_of(Operand("copy", (stored.numel(),), "float32"), 0).empty_in_arena()
    return room.view(stored.shape).copy_(stored).expand(x.shape)


def _number(value: Any) -> float:
    require(type(value) in (int, float) or isinstance(value, np.floating), "it takes a tensor as a number")
    require(abs(value) <= _MOST_FLOAT or value == -math.inf)
    return float(value)


def _fits(shape: Sequence[int], within: Sequence[int]) -> bool:
    return np.broadcast_shapes(shape, within) == tuple(within)


def _check_worth(q: Tensor, keys: int) -> None:
    scores = math.prod(q.shape[:-1]) * keys
    require(scores >= _LEAST_SCORES and q.shape[-1] <= _MOST_WIDTH, "it is too little work to gain")


def _attend(
    pending: PendingState, name: str, scores: Scores, v: Tensor, strides: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    shape, start = (*v.shape[:-2], scores.q.shape[-2], v.shape[-1]), time.perf_counter()
    require(v.shape[-1] <= _MOST_WIDTH, "its heads are too wide to gain")
    require(strides[-1] == 1 or shape[-1] == 1, "PyTorch gives its result unusual strides")
    y = spec_of(Operand("y", (math.prod(shape),), "float32"), 0).resizable()
    y = y.as_strided(shape, strides).detach()
    wide: Any = {name: _widened(x) for name, x in scores._asdict().items() if isinstance(x, Tensor)}
    problem, inputs = attention_of(scores._replace(**wide), _widened(v), y)
    event = Event(name, shape, ())
    try:
        run_problem(problem, "auto", inputs, [y], event=event)
    except UnavailableError as error:
        raise DeclinedError(fall_back(error, [problem])) from None
    y = y.to(dtype)
    event.seconds = time.perf_counter() - start
    pending.events.append(event)
    return y


@functools.cache
def _masked_rows_give_zeros() -> bool:
    """They give NaN before release 2.5."""
    x = torch.ones(1, 1, 1, 1, dtype=torch.float32, device="cpu")
    return not functional.scaled_dot_product_attention(x, x, x, x == 0).isnan().item()


def _whole(
    pending, query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False
):
    require(not dropout_p, "it drops weights at random")
    require(3 <= query.dim() == key.dim() == value.dim() <= _MOST_AXES, "it has no batch axis")
    batch = query.shape[:-2]
    require(batch == key.shape[:-2] == value.shape[:-2], "its heads share keys")
    require((query.shape[-1], key.shape[-2]) == (key.shape[-1], value.shape[-2]))
    require(not is_causal or attn_mask is None)
    _check_worth(query, key.shape[-2])
    _check_stored(pending, query, key, value)
    factor = query.shape[-1] ** -0.5 if scale is None else _number(scale)
    require(factor > 0)
    scores = Scores(query, key, cuts_of(batch), factor, safe=_masked_rows_give_zeros())
    scores = scores._replace(causal=bool(is_causal), replaces=bool(is_causal))
    if attn_mask is not None:
        is_truths, shape = attn_mask.dtype == torch.bool, (*query.shape[:-1], key.shape[-2])
        _check_stored(pending, attn_mask, dtype=torch.bool if is_truths else None)
        require(_fits(attn_mask.shape, shape))
        scores = scores._replace(**{"mask" if is_truths else "bias": attn_mask.detach().expand(shape)})
    options = {"is_causal": is_causal, "scale": scale} | ({"enable_gqa": enable_gqa} if enable_gqa else {})
    function = functools.partial(functional.scaled_dot_product_attention, **options)
    form = result_form(function, query, key, value, attn_mask)
    return _attend(pending, "scaled_dot_product_attention", scores, value, *form)


def _product(pending: PendingState, a: Tensor, b: Tensor, function: Any, *equation: str) -> Any:
    """Of batches of matrices, into a contiguous result. `function` takes any equation, and then these two."""
    require(3 <= a.dim() == b.dim() <= _MOST_AXES, "it does not work on batches of matrices")
    require(a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-2], "its factors are broadcast")
    if a in pending.calls:
        scores, shape = _meaning(pending, a, Scores), (*a.shape[:-1], b.shape[-1])
        require(scores.has_softmax, _NOT_ATTENTION)
        _check_stored(pending, b)
        call = functools.partial(function, *equation)
        form = result_form(call, a, b) if equation else (strides_in(PLANAR, shape), result_dtype(call, a, b))
        return _attend(pending, "attention", scores, b, *form)
    _check_worth(a, b.shape[-1])
    require(a.shape[-1] <= min(a.shape[-2], b.shape[-1]), _NOT_ATTENTION)  # so the copies are small
    _check_stored(pending, a, b)
    q, k = _copied(a), _copied(b.mT)
    scores = Scores(q, k, cuts_of(a.shape[:-2]))
    return DeferredCall(function, (*equation, q, k.mT), scores, (*a.shape[:-1], b.shape[-1]))


def _matmul(pending, input, other):
    return _product(pending, input, other, torch.matmul)


def _bmm(pending, input, mat2):
    require(input.dim() == 3)
    return _product(pending, input, mat2, torch.bmm)


def _einsum(pending, equation, *operands):
    a, b = operands[0] if len(operands) == 1 else operands
    letters = re.fullmatch(r"([a-z]+),([a-z]+)->([a-z]+)([a-z])([a-z])", equation.replace(" ", ""))
    require(letters, _NOT_ATTENTION)
    first, second, batch, row, column = letters.groups()
    (summed,) = set(first) - {*batch, row}
    wanted = (batch + row + summed, batch + summed + column)
    require(len({*batch, row, column, summed}) == len(batch) + 3 == a.dim() + 1 == b.dim() + 1)
    require((sorted(first), sorted(second)) == tuple(map(sorted, wanted)), _NOT_ATTENTION)

    def ordered(x: Tensor, given: str, order: str) -> Tensor:
        if given != order:
            _check_stored(pending, x)
        return x if given == order else x.permute(*map(given.index, order))

    a, b = ordered(a, first, wanted[0]), ordered(b, second, wanted[1])
    return _product(pending, a, b, torch.einsum, f"{','.join(wanted)}->{batch}{row}{column}")


def _scaled(pending: PendingState, x: Tensor, function: Any, number: float, factor: float) -> DeferredCall:
    scores = _meaning(pending, x, Scores)
    require(scores.bias is None and scores.mask is None and not scores.has_softmax, _NOT_ATTENTION)
    require(scores.scale == 1 and 1 / _MOST_FLOAT < factor < _MOST_FLOAT, _NOT_ATTENTION)
    return DeferredCall(function, (x, number), scores._replace(scale=factor), x.shape)


def _mul(pending, input, other):
    return _scaled(pending, input, torch.mul, other, _number(other))


def _div(pending, input, other):
    require(_number(other))
    return _scaled(pending, input, torch.div, other, 1 / _number(other))


def _add(pending, input, other, alpha=1):
    if not isinstance(pending.calls.meaning(input), Scores):
        require(input.is_contiguous(), _NOT_ATTENTION)  # its order would be the result's
        input, other = other, input
    scores = _meaning(pending, input, Scores)
    require(type(alpha) is int and alpha == 1 and other.dim() >= 2 and _fits(other.shape, input.shape))
    is_free = scores.mask is None
    require(not scores.has_softmax and not scores.replaces, _NOT_ATTENTION)
    if other in pending.calls:
        labels, same, different = _meaning(pending, other, Regions)
        require(is_free and same == 0 and different is not None, _NOT_ATTENTION)
        require(other.dtype == torch.float32)
        mask = labels.unsqueeze(-1).expand(input.shape)
        scores = scores._replace(mask=mask, mask_kind="regions", fill=different)
    else:
        require(scores.bias is None or is_free, _NOT_ATTENTION)
        _check_stored(pending, other)
        other = _copied(other)
        term = other.expand(input.shape)
        scores = scores._replace(
            **{"bias": term} if scores.bias is None else {"mask": term, "mask_kind": "added"}
        )
    return DeferredCall(torch.add, (input, other), scores, input.shape)


def _masked_fill(pending, input, mask, value):
    fill = _number(value)
    require(mask.dtype == torch.bool and input.dtype != torch.bool and _fits(mask.shape, input.shape))
    meaning = _meaning(pending, input, Scores | Regions)
    if isinstance(meaning, Regions):
        where = _meaning(pending, mask, Regions)
        require(where.labels is meaning.labels, _NOT_ATTENTION)
        meaning = meaning._replace(same=fill) if where.same else meaning._replace(different=fill)
    else:
        require(meaning.mask is None and not meaning.has_softmax, _NOT_ATTENTION)
        _check_stored(pending, mask, dtype=torch.bool)
        mask = _copied(mask)
        meaning = meaning._replace(mask=mask.expand(input.shape), mask_kind="hides", fill=fill, replaces=True)
    return DeferredCall(torch.masked_fill, (input, mask, value), meaning, input.shape)


def _softmax(pending, input, dim, dtype=None, _stacklevel=None):
    scores = _meaning(pending, input, Scores)
    require(type(dim) is int and dim in (-1, input.dim() - 1) and dtype in (None, torch.float32))
    require(not scores.has_softmax, _NOT_ATTENTION)
    return DeferredCall(torch.softmax, (input, -1, dtype), scores._replace(has_softmax=True), input.shape)


def _regrouped(pending: PendingState, x: Tensor, function: Any, argument: Any) -> DeferredCall:
    """A view that keeps each matrix whole."""
    meaning = _meaning(pending, x, Scores | Regions)
    try:
        shape = function(torch.empty((), device="cpu").expand(x.shape), argument).shape
    except RuntimeError:
        raise DeclinedError("PyTorch refuses its arguments") from None
    require(3 <= len(shape) <= _MOST_AXES and shape[-2:] == x.shape[-2:], _NOT_ATTENTION)
    if isinstance(meaning, Regions):
        meaning = meaning._replace(labels=meaning.labels.view(shape[:-1]))
    else:
        meaning = meaning._replace(cuts=meaning.cuts | cuts_of(shape[:-2]))
        axes = batch_axes(meaning.cuts)
        require(axes is not None and len(axes) <= _MOST_AXES, _NOT_ATTENTION)
    return DeferredCall(function, (x, argument), meaning, shape, x.dtype)


def _view(pending, input, *shape):
    sizes = tuple(shape[0] if len(shape) == 1 else shape)
    require(all(type(size) is int for size in sizes))
    return _regrouped(pending, input, Tensor.view, sizes)


def _unsqueeze(pending, input, dim):
    require(type(dim) is int)
    return _regrouped(pending, input, torch.unsqueeze, dim)


def _sub(pending, input, other, alpha=1):
    """Of each label from each other of its window."""
    require(
        3 <= input.dim() == other.dim() <= _MOST_AXES and type(alpha) is int and alpha == 1, _NOT_ATTENTION
    )
    *batch, rows, columns = input.shape
    tokens = rows * columns
    require(tokens in (rows, columns) and other.shape == (*batch, columns, rows), _NOT_ATTENTION)
    require(tokens > 1 and input.numel() * tokens >= _LEAST_SCORES, "it is too little work to gain")
    _check_stored(pending, input, other, dtype=torch.float32)
    require(input.is_contiguous() and other.is_contiguous(), _NOT_ATTENTION)
    labels = _copied(input).view(*batch, tokens)
    # Only then is a difference zero just where two labels are equal.
    are_whole = not (labels - labels.round()).any()
    require(are_whole and torch.equal(labels, other.view(labels.shape)), _NOT_ATTENTION)
    operands = (labels.view(input.shape), labels.view(other.shape))
    return DeferredCall(torch.sub, operands, Regions(labels), (*batch, tokens, tokens))


def _compared(function, pending, input, other):
    regions = _meaning(pending, input, Regions)
    require(_number(other) == 0 and (regions.same, regions.different) == (0, None), _NOT_ATTENTION)
    truths = regions._replace(same=function is torch.eq, different=function is torch.ne)
    return DeferredCall(function, (input, other), truths, input.shape)


def _to(pending, input, dtype):
    """The scores stay in float32 meanwhile."""
    meaning = _meaning(pending, input, Scores | Regions)
    if dtype == input.dtype:
        return input
    require(isinstance(meaning, Scores) and isinstance(dtype, torch.dtype), _NOT_ATTENTION)
    check_narrow({dtype})
    return DeferredCall(Tensor.to, (input, dtype), meaning, input.shape)


def _type_as(pending, input, other):
    require(is_readable(other))
    return _to(pending, input, other.dtype)


def _unchanged(name, pending, *args, **kwargs):
    """Such as dropout in evaluation."""
    (x,) = CONVERTERS[name](name, *args, **kwargs).operands
    _meaning(pending, x, Scores | Regions)
    return x


# These may begin attention. The other rules only go on with deferred calls.
BEGINNINGS = {"scaled_dot_product_attention", "matmul", "bmm", "einsum", "sub"}
RULES: dict[str, Callable[..., Any]] = {
    "scaled_dot_product_attention": _whole, "matmul": _matmul, "bmm": _bmm, "einsum": _einsum,
    "mul": _mul, "div": _div, "add": _add, "masked_fill": _masked_fill, "softmax": _softmax,
    "view": _view, "reshape": _view, "unsqueeze": _unsqueeze, "sub": _sub,
    "to": _to, "type_as": _type_as, "float": functools.partial(_to, dtype=torch.float32),
    **dict.fromkeys(("eq", "__eq__"), functools.partial(_compared, torch.eq)),
    **dict.fromkeys(("ne", "__ne__"), functools.partial(_compared, torch.ne)),
    **{name: functools.partial(_unchanged, name) for name in ("dropout", "contiguous")},
}  # fmt: skip
