"""Products of batches of float32 matrices, which are read where they lie.

An operand is a run of elements and a `Placement`. The caller sees to it that the array is as long as the
operand says. A result is dense, in C order.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

from tvm_ops.problem.base import ITEM_BYTES, Operand, Problem
from tvm_ops.problem.sizes import Extent, larger, surely

# The offset of the first element, and then the stride of each batch axis, of the rows and of the columns.
# None is negative, and a stride of zero broadcasts.
Placement = tuple[Extent, ...]
MASKS = {"added": "float32", "keeps": "uint8", "hides": "uint8", "regions": "float32"}  # and their types
MOST_WIDTH = 4096  # of a head, whose keys a task holds a block of
MOST_BATCH_AXES = 8
MOST_SHARED_SCORES = 1 << 20  # of one head's bias, for a kernel to hold a copy


def _placed(name: str, placement: Placement, shape: tuple[Extent, ...], dtype: str = "float32") -> Operand:
    start, *strides = placement
    last = start + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return Operand(name, (last + 1,), dtype)


def _dense(shape: tuple[Extent, ...]) -> list[Extent]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _check(batch: tuple[Extent, ...], *placements: Placement) -> None:
    if len(batch) > MOST_BATCH_AXES:
        raise ValueError(f"a product takes up to {MOST_BATCH_AXES} batch axes, not {len(batch)}")
    for placement in placements:
        if len(placement) != len(batch) + 3 or any(surely(each, -1) for each in placement):
            raise ValueError(f"a matrix needs a start and {len(batch) + 2} strides, none of them negative")


@dataclass(frozen=True)
class BatchedProduct(Problem):
    """y[n..., i, j] is the sum over k of a[n..., i, k] * b[n..., k, j], where k counts `depth` terms."""

    op: ClassVar[str] = "batched_product"
    placements: ClassVar[tuple[str, ...]] = ("a", "b")
    extent_fields = ("batch", "rows", "columns", "depth", *placements)

    batch: tuple[Extent, ...]
    rows: Extent
    columns: Extent
    depth: Extent
    a: Placement
    b: Placement

    def __post_init__(self) -> None:
        _check(self.batch, self.a, self.b)

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return (
            _placed("a", self.a, (*self.batch, self.rows, self.depth)),
            _placed("b", self.b, (*self.batch, self.depth, self.columns)),
        )

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return (Operand("y", (*self.batch, self.rows, self.columns), "float32"),)

    @property
    def y(self) -> Placement:
        return (0, *_dense(self.outputs[0].shape))

    @property
    def volume(self) -> Extent:
        return math.prod(self.batch) * self.rows

    @property
    def flops(self) -> int:
        return 2 * self.volume * self.columns * self.depth

    @property
    def nbytes(self) -> int:
        factors = math.prod(self.batch) * (self.rows + self.columns) * self.depth
        return factors * ITEM_BYTES["float32"] + self.outputs[0].nbytes


@dataclass(frozen=True)
class Attention(Problem):
    """y[n..., i, h..., :] is the mean of the rows of v, weighted by the softmax of query i's scores.

    The batch axes of each placement are `batch` and then `heads`, which differ only in their place in y.
    The rows of q, k and v are tokens. A bias or a mask has a row for each query and a column for each key.
    The scores are q times k transposed, times `scale`, and then in this order:

    - With a `cap` they become cap * tanh(score / cap).
    - `bias` is added.
    - A `mask` of the kind "added" is added too. Any other picks the scores that get `fill`: "keeps" where it
      is zero, "hides" where it is not, and "regions" where the query's label differs from the key's. Those
      labels are its first column and its first row, which strides of (1, 1) make one run.
    - With a `band` of (behind, ahead), keys before i - behind or after i + ahead get minus infinity.

    What a score gets is added to it, unless it `replaces` it. A query whose scores are all minus infinity
    gives NaN, as a softmax does, or with `safe` has weights of zero.
    """

    op: ClassVar[str] = "attention"
    placements: ClassVar[tuple[str, ...]] = ("q", "k", "v", "bias", "mask")
    extent_fields = ("batch", "heads", "queries", "keys", *placements, "band")

    batch: tuple[Extent, ...]
    heads: tuple[Extent, ...]
    queries: Extent
    keys: Extent
    width: int  # of q and k
    value_width: int
    q: Placement
    k: Placement
    v: Placement
    scale: float = 1.0
    cap: float = 0.0
    bias: Placement = ()
    mask: Placement = ()
    mask_kind: str = "keeps"
    fill: float = -math.inf
    band: tuple[Extent, ...] = ()
    replaces: bool = False
    safe: bool = False

    def __post_init__(self) -> None:
        _check(self.matrices, self.q, self.k, self.v, *filter(len, (self.bias, self.mask)))
        if not all(isinstance(each, int) and each <= MOST_WIDTH for each in (self.width, self.value_width)):
            raise ValueError(f"attention takes heads of a fixed width, up to {MOST_WIDTH}")
        if self.mask_kind not in MASKS:
            raise ValueError(f"{self.mask_kind!r:.40} is not one of {', '.join(MASKS)}")
        if len(self.band) not in (0, 2):
            raise ValueError("a band has a count of keys behind each query, and one ahead")

    @property
    def matrices(self) -> tuple[Extent, ...]:
        """All of the batch axes."""
        return (*self.batch, *self.heads)

    @property
    def shares_bias(self) -> bool:
        """Whether all of the batch has one small bias, as the windows of a Swin transformer do."""
        strides, scores = self.bias[1 : 1 + len(self.batch)], self.queries * self.keys
        return set(strides) == {0} and 0 not in self.bias[-2:] and not surely(MOST_SHARED_SCORES + 1, scores)

    @property
    def inputs(self) -> tuple[Operand, ...]:
        def placed(name: str, rows: Extent, columns: Extent, dtype: str = "float32") -> Operand:
            return _placed(name, getattr(self, name), (*self.matrices, rows, columns), dtype)

        found = [
            placed("q", self.queries, self.width),
            placed("k", self.keys, self.width),
            placed("v", self.keys, self.value_width),
        ]
        if self.bias:
            found.append(placed("bias", self.queries, self.keys))
        if self.mask and self.mask_kind == "regions":
            ends = placed("mask", self.queries, 1).elements, placed("mask", 1, self.keys).elements
            found.append(Operand("mask", (larger(*ends),), MASKS[self.mask_kind]))
        elif self.mask:
            found.append(placed("mask", self.queries, self.keys, MASKS[self.mask_kind]))
        return tuple(found)

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return (Operand("y", (*self.batch, self.queries, *self.heads, self.value_width), "float32"),)

    @property
    def y(self) -> Placement:
        *strides, channel = _dense(self.outputs[0].shape)
        query = strides.pop(len(self.batch))
        return (0, *strides, query, channel)

    @property
    def volume(self) -> Extent:
        return math.prod(self.matrices) * self.queries

    @property
    def flops(self) -> int:
        return 2 * self.volume * self.keys * (self.width + self.value_width)

    @property
    def nbytes(self) -> int:
        tokens = math.prod(self.matrices) * (self.queries + self.keys)
        return tokens * (self.width + self.value_width) * ITEM_BYTES["float32"]
