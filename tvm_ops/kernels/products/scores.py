"""From the product of a query and a key to its score: the cap, the bias and the masks."""

import math
from collections.abc import Mapping

from tvm import tirx

from tvm_ops.kernels.products.matrices import Copy, Matrix, Span, number
from tvm_ops.kernels.stages.axes import At, Axes
from tvm_ops.kernels.stages.markers import Expr, index
from tvm_ops.kernels.stages.operators import operated
from tvm_ops.problem.products import Attention


class Scores:
    """Those of a tile of queries and a block of keys. `copies` gets the stages that they are read from."""

    def __init__(
        self, problem: Attention, matrices: Mapping[str, Matrix], outer: Axes, queries: Span, keys: Span
    ) -> None:
        self._problem, self._matrices, self._outer = problem, matrices, outer
        self._queries, self._keys = queries, keys
        self.copies: list[Copy] = []

    def of(self, at: At, product: Expr, bias: Expr = None) -> Expr:
        """The product has been scaled. A `bias` that is given stands for the problem's."""
        problem, query, key, score = self._problem, self._queries.place(at), self._keys.place(at), product
        if problem.cap:
            score = operated("tanh", score * number(1 / problem.cap)) * number(problem.cap)
        if problem.bias:
            score += self._read("bias", at) if bias is None else bias
        if problem.mask and problem.mask_kind == "added":
            score += self._read("mask", at)
        elif problem.mask and problem.mask_kind == "regions":
            first = Span("key", 1, lambda _: index(0), 1)
            labels = self._copied("mask", first)(at, key=0), self._matrices["mask"].cell(0, key)
            score = self._filled(score, tirx.EQ(*labels), problem.fill)
        elif problem.mask:
            kept = tirx.NE if problem.mask_kind == "keeps" else tirx.EQ
            score = self._filled(score, kept(self._read("mask", at), number(0)), problem.fill)
        if problem.band:
            behind, ahead = map(index, problem.band)
            score = self._filled(score, tirx.And(query <= key + behind, key - ahead <= query), -math.inf)
        return score

    def _filled(self, score: Expr, kept: Expr, fill: float) -> Expr:
        if not self._problem.replaces:
            return score + tirx.Select(kept, number(0), number(fill))
        # By bits: under a `Select`, the simplifier would drop the guards of the score's loads.
        bits = tirx.reinterpret("int32", number(fill))
        changed = (tirx.reinterpret("int32", score) ^ bits) & -kept.astype("int32")
        return tirx.reinterpret("float32", changed ^ bits)

    def _read(self, name: str, at: At) -> Expr:
        """The bias or the mask. It is read where it lies if that gives a vector of queries."""
        matrix, queries, keys = self._matrices[name], self._queries, self._keys
        if matrix.placement[-2] == 0:
            return matrix.cell(0, keys.place(at)).astype("float32")
        if matrix.placement[-2] == 1:
            return matrix.read(queries.place(at), keys.place(at), queries.inside(at))
        return self._copied(name, keys)(at)

    def _copied(self, name: str, keys: Span) -> Copy:
        self.copies.append(self._matrices[name].copy(self._outer, self._queries, keys, along=self._queries))
        return self.copies[-1]
