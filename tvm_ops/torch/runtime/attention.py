"""Attention on tensors, which its kernel reads where they lie."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from tvm_ops.problem.products import Attention

_LEAST_BATCH_AXES = 3  # images, windows and heads. Each further count would be a kernel of its own


class Scores(NamedTuple):
    """The product of q and k, and what has been done to it. The options are those of the problem.

    Each tensor has an axis for each batch axis that the scores had when it joined them. A view of the scores
    may split or merge those, so they are kept as `cuts`: the counts of matrices in one step of any such axis.
    """

    q: Tensor
    k: Tensor  # with a row for each token
    cuts: frozenset[int]
    scale: float = 1.0
    bias: Tensor | None = None
    mask: Tensor | None = None
    mask_kind: str = "keeps"
    fill: float = -math.inf
    replaces: bool = False
    causal: bool = False
    safe: bool = False
    has_softmax: bool = False


def cuts_of(batch: Sequence[int]) -> frozenset[int]:
    return frozenset(math.prod(batch[axis:]) for axis in range(len(batch) + 1))


def batch_axes(cuts: frozenset[int]) -> list[int] | None:
    """The axes that have all these cuts, outermost first, if there are such."""
    pairs = list(itertools.pairwise(sorted(cuts, reverse=True)))
    return (
        None if any(outer % inner for outer, inner in pairs) else [outer // inner for outer, inner in pairs]
    )


def attention_of(scores: Scores, v: Tensor, y: Tensor) -> tuple[Attention, list[Tensor]]:
    """The problem that fills y, which is dense with its last axis innermost, and its inputs."""
    axes: Any = batch_axes(scores.cuts)
    axes = [1] * (_LEAST_BATCH_AXES - len(axes)) + axes

    def strides(x: Tensor) -> list[int]:
        split = x.view(*axes, *x.shape[-2:])
        return [stride * (size > 1) for size, stride in zip(split.shape, split.stride(), strict=True)]

    steps = [step or math.inf for step in strides(y)]
    order = sorted(range(len(axes)), key=lambda axis: -steps[axis])
    outside = sum(steps[axis] > y.stride(-2) or y.shape[-2] == 1 for axis in order)  # of the queries
    batch = tuple(axes[axis] for axis in order)

    def placement(x: Tensor) -> tuple[int, ...]:
        found = strides(x)
        return (0, *(found[axis] for axis in order), *found[-2:])

    given = {"q": scores.q, "k": scores.k, "v": v, "bias": scores.bias, "mask": scores.mask}
    inputs = {name: each for name, each in given.items() if each is not None}
    placements: Any = {name: placement(each) for name, each in inputs.items()}
    if scores.mask_kind == "regions":  # the keys have the labels of the queries
        placements["mask"] = (*placements["mask"][:-1], 1)
    (queries, width), (keys, value_width) = scores.q.shape[-2:], v.shape[-2:]
    problem = Attention(
        batch[:outside], batch[outside:], queries, keys, width, value_width, **placements,
        scale=scores.scale, mask_kind=scores.mask_kind, fill=scores.fill, replaces=scores.replaces,
        band=(queries, 0) if scores.causal else (), safe=scores.safe,
    )  # fmt: skip
    return problem, list(inputs.values())
