"""Means and maxima over whole axes."""

import functools
from typing import Any

from tvm_ops.graph.pooling import AdaptivePooling
from tvm_ops.onnx.building import Builder
from tvm_ops.onnx.registry import reads
from tvm_ops.onnx.values import Tensor, Value, channels_at


def _global_pool(kind: Any, builder: Builder, x: Value) -> Tensor:
    if x.ndim < 3:
        raise ValueError(f"its input must have a batch, channels and a spatial axis, not {x.ndim} axes")
    value = builder.add(AdaptivePooling(kind, (1, 1, 1)), builder.volume(x, channels_at(1, x.ndim)))
    return Tensor(value, (*x.shape[:2], *[1] * (x.ndim - 2)))


reads("GlobalAveragePool")(functools.partial(_global_pool, "avg"))
reads("GlobalMaxPool")(functools.partial(_global_pool, "max"))
