"""Attention as one kernel, which never stores its scores whole."""

import math
from dataclasses import replace
from typing import Any, Literal

from tvm_ops.onnx.building import Builder
from tvm_ops.onnx.errors import Unsupported
from tvm_ops.onnx.operators.broadcasting import broadcast, stretched
from tvm_ops.onnx.operators.formulas import converted
from tvm_ops.onnx.operators.reshaping import reshaped, transposed
from tvm_ops.onnx.operators.scores import Scores, Term, addends, spans
from tvm_ops.onnx.placements import Placed, finest_batch, placed, product_of
from tvm_ops.onnx.registry import reads
from tvm_ops.onnx.values import Extents, Tensor, Value, with_rank
from tvm_ops.problem.products import MASKS, MOST_BATCH_AXES, MOST_WIDTH, Attention
from tvm_ops.problem.sizes import exact_quotient, is_open


def _term(builder: Builder, term: Term, batch: Extents) -> Placed | None:
    """A bias or a mask."""
    x = reshaped(
        converted(builder, term.value, MASKS[term.kind]), with_rank(term.value.shape, len(term.shape))
    )
    if term.kind == "regions":
        found = placed(builder, x, term.shape, batch)
        return found and found._replace(placement=(*found.placement[:-2], *found.placement[-1:] * 2))
    if isinstance(x, Tensor):
        return placed(builder, x, term.shape, batch)
    # The kernel's vectors run along the queries.
    found = placed(builder, x.swapaxes(-1, -2), (*term.shape[:-2], *term.shape[:-3:-1]), batch)
    return found and found.transposed()


def attended(builder: Builder, scores: Scores, values: Value, shape: Extents) -> Tensor | None:
    """For scores of that shape. None if the kernel cannot take the operands."""
    *leading, queries, keys = shape
    widths = scores.queries.shape[-1], values.shape[-1]
    q, k, *terms = (
        term._replace(value=stretched(builder, term.value, term.shape))
        for term in (scores.queries, scores.keys, *scores.terms)
    )
    terms.sort(key=lambda term: term.kind != "added")
    biases = sum(term.kind == "added" for term in terms)
    if any(is_open(each) or each > MOST_WIDTH for each in widths) or len(terms) > 1 + bool(biases):
        return None
    factors = (q, k, Term(values, (*leading, keys, widths[1])))
    # Swin splits its batch only to add the mask, and MultiheadAttention joins its batch and heads.
    batches = ([size for size in term.shape[:-2] if size != 1] for term in (*factors[::-1], *terms))
    outer = max((*batches, finest_batch(builder, q.value, q.shape)), key=len)
    has_heads = len(leading) > 1 and outer[-1:] == leading[-1:]
    heads = outer.pop() if has_heads else 1
    batch = (*(outer or [1]), heads)
    if len(batch) > MOST_BATCH_AXES:
        return None
    wanted = ((queries, widths[0]), (widths[0], keys), (keys, widths[1]), *[(queries, keys)] * len(terms))
    for term, matrix in zip((*factors, *terms), wanted, strict=True):
        sizes = zip((math.prod(term.shape[:-2]), *term.shape[-2:]), (math.prod(batch), *matrix), strict=True)
        for size, other in sizes:
            builder.require(size, other, "the operands of attention differ in size", equal=True)
        broadcast(builder, [term.value.shape, term.shape])
    operands: list[Any] = [placed(builder, term.value, term.shape, batch) for term in factors]
    operands += [_term(builder, term, batch) for term in terms]
    if None in operands:
        return None
    operands[1] = operands[1].transposed()
    names = ("q", "k", "v", *["bias"] * bool(biases), "mask")
    options: dict[str, Any] = {name: each.placement for name, each in zip(names, operands, strict=False)}
    if "mask" in options:
        options |= {"mask_kind": terms[-1].kind, "fill": terms[-1].fill, "replaces": terms[-1].replaces}
    options |= {"scale": scores.scale, "cap": scores.cap, "band": scores.band, "safe": scores.safe}
    problem = Attention(batch[:-1], batch[-1:], queries, keys, *widths, **options)
    items = math.prod(leading[:-1] if has_heads else leading)
    value = product_of(builder, problem, operands, (items, widths[1], 1, queries, heads))
    return Tensor.on_axes(value, (*leading, queries, widths[1]), (0, 4, 3, 1))


def _in_heads(builder: Builder, x: Value, heads: int | None) -> Value:
    if x.ndim == 4:
        return x
    if x.ndim != 3 or heads is None or heads < 1:
        raise ValueError("an input has four axes, or three and a number of heads")
    if is_open(x.shape[2]):
        raise Unsupported("heads of an open width")
    if x.shape[2] % heads:
        raise ValueError(f"{heads} heads do not divide {x.shape[2]} channels")
    return transposed(builder, reshaped(x, (*x.shape[:2], heads, x.shape[2] // heads)), perm=[0, 2, 1, 3])


@reads("Attention")
def _attention(
    builder: Builder, q: Value, k: Value, v: Value, attn_mask: Value | None = None,
    past_key: Value | None = None, past_value: Value | None = None, nonpad_kv_seqlen: Value | None = None, *,
    is_causal: Literal[0, 1] = 0, q_num_heads: int | None = None, kv_num_heads: int | None = None,
    scale: float | None = None, softcap: float = 0.0, left_window_size: int = -1, right_window_size: int = -1,
    softmax_precision: int = 1, qk_matmul_output_mode: int = 0,
) -> Value:  # fmt: skip
    if any(each is not None for each in (past_key, past_value, nonpad_kv_seqlen)):
        raise Unsupported("past_key, past_value or nonpad_kv_seqlen")
    is_packed, counts = q.ndim == 3, (q_num_heads, kv_num_heads, kv_num_heads)
    q, k, v = (_in_heads(builder, x, heads) for x, heads in zip((q, k, v), counts, strict=True))
    (batch,) = broadcast(builder, [q.shape[:1], k.shape[:1], v.shape[:1]])
    shared, keys = (builder.agreed([k.shape[axis], v.shape[axis]], axis) for axis in (1, 2))
    (_, heads, queries, _), width = q.shape, builder.agreed([q.shape[3], k.shape[3]], 3)
    builder.require(1, shared, "there would be no heads")
    if (group := exact_quotient(heads, shared)) is None or is_open(width):
        raise Unsupported("heads of an open width, or in uneven groups")
    whole = (batch, heads, queries, keys)
    shape: Extents = (batch, shared, group, queries, keys)
    terms: tuple[Term, ...] = ()
    if attn_mask is not None:
        last = with_rank(attn_mask.shape, 1)[-1]
        if not is_open(last) and not is_open(keys) and last < keys:
            raise Unsupported("a mask that is shorter than the keys")
        builder.require(last, keys, "the mask does not fit the keys", equal=True)
        if not spans(whole, broadcast(builder, [attn_mask.shape, whole])) or attn_mask.ndim > len(whole):
            raise ValueError("the mask is larger than the scores")
        is_truths = builder.types[3] == "bool"
        terms = (Term(attn_mask, whole, "keeps"),) if is_truths else addends(builder, attn_mask, whole)
    behind = queries if left_window_size < 0 else left_window_size
    ahead = 0 if is_causal else keys if right_window_size < 0 else right_window_size
    q, k, v = (reshaped(x, (x.shape[0], shared, n, *x.shape[2:])) for x, n in ((q, group), (k, 1), (v, 1)))
    scores = Scores(
        Term(q, (*shape[:-1], width)),
        Term(transposed(builder, k, perm=[0, 1, 2, 4, 3]), (*shape[:3], width, keys)),
        width**-0.5 if scale is None else scale,
        terms,
        max(softcap, 0.0),
        (behind, ahead) if is_causal or max(left_window_size, right_window_size) >= 0 else (),
        safe=True,
    )
    if group == 1:
        shape, v = whole, reshaped(v, (*v.shape[:2], *v.shape[3:]))
    if not (found := attended(builder, scores, v, shape)):
        raise Unsupported(f"heads of an open width, or wider than {MOST_WIDTH}")
    y = replace(found, shape=(*whole[:3], v.shape[-1]))
    if not is_packed:
        return y
    return reshaped(transposed(builder, y, perm=[0, 2, 1, 3]), (batch, queries, heads * v.shape[-1]))
