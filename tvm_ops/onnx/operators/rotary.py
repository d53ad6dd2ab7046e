"""Rotary position embeddings, which PyTorch writes as one node from opset 23 on."""

from typing import Literal

from tvm_ops.onnx.building import Builder
from tvm_ops.onnx.operators.formulas import calculated
from tvm_ops.onnx.operators.indexing import picked
from tvm_ops.onnx.operators.joining import joined
from tvm_ops.onnx.operators.reshaping import reshaped
from tvm_ops.onnx.operators.slicing import sliced
from tvm_ops.onnx.registry import reads
from tvm_ops.onnx.values import Value, spliced


@reads("RotaryEmbedding")
def _rotary_embedding(
    builder: Builder, x: Value, cos_cache: Value, sin_cache: Value, position_ids: Value | None = None, *,
    interleaved: Literal[0, 1] = 0, num_heads: int = 0, rotary_embedding_dim: int = 0,
) -> Value:  # fmt: skip
    shape, tables = x.shape, [cos_cache, sin_cache]
    if position_ids is not None and all(each.ndim == 2 for each in tables):
        tables = [
            picked(builder, builder.tensor(each), [position_ids], position_ids.shape) for each in tables
        ]
    if any(each.ndim != 3 for each in tables) or not (x.ndim == 4 or (x.ndim == 3 and num_heads > 0)):
        raise ValueError("it needs four axes, or three and a number of heads, and angles for each token")
    heads_axis, width = (1, shape[3]) if x.ndim == 4 else (2, shape[2] // num_heads)
    if x.ndim == 3:
        builder.require(width * num_heads, shape[2], "the heads do not divide the channels", equal=True)
        x = reshaped(x, (*shape[:2], num_heads, width))
    turned = rotary_embedding_dim or width
    builder.require(turned, width, "it turns more channels than a head has")
    for each in tables:
        builder.require(2 * each.shape[2], turned, "it needs an angle for each pair of channels", equal=True)
    pairs, x = turned // 2, builder.tensor(x)
    cuts = ((0, 2, pairs), (1, 2, pairs)) if interleaved else ((0, 1, pairs), (pairs, 1, pairs))
    operands = [sliced(builder, x, {3: cut}) for cut in cuts]
    for each in tables:
        operands.append(reshaped(each, spliced(each.shape, heads_axis, 1, each.shape[heads_axis])))
    parts = [
        calculated(builder, text, *operands)
        for text in ("x0 x2 mul x1 x3 mul sub", "x0 x3 mul x1 x2 mul add")
    ]
    for size, own in zip(parts[0].shape[:3], x.shape, strict=False):
        builder.require(size, own, "there are more angles than tokens", equal=True)
    y = joined(builder, *(reshaped(each, (*each.shape, 1)) for each in parts), axis=3 + interleaved)
    y = reshaped(y, (*x.shape[:3], turned))
    if turned != width:
        y = joined(builder, y, sliced(builder, x, {3: (turned, 1, width - turned)}), axis=3)
    return reshaped(y, shape)
