"""Attention by an online softmax: a task takes the keys a block at a time, and rescales its sums as it goes.

A vector runs along queries. The softmax is then plain arithmetic on whole vectors, and keys and values are
the factors that are broadcast, so that a head of any width fills the vectors.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import te, tirx

from tvm_ops.kernels.products.matrices import Copy, Matrix, Span
from tvm_ops.kernels.products.product import FLOAT
from tvm_ops.kernels.products.tiling import AttentionTiling
from tvm_ops.kernels.stages.axes import At, Stage, Task, flatten, own_memory, stage
from tvm_ops.kernels.stages.elementary import exp_below_one
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.markers import AFTER, Expr, all_of, also_put, index, only_if, put, with_producers
from tvm_ops.kernels.stages.micro_kernel import Factors, micro_kernel
from tvm_ops.kernels.stages.operators import operated
from tvm_ops.kernels.stages.views import flat
from tvm_ops.machine.table import lanes_for
from tvm_ops.problem.products import Attention
from tvm_ops.problem.sizes import ceil_div, round_up
from tvm_ops.schedules.products import schedule_attention

# Finite, so that a score of minus infinity less the largest is never NaN.
_LOWEST = float(np.finfo(np.float32).min)
_LARGEST: Any = te.comm_reducer(lambda a, b: tirx.Max(a, b), lambda dtype: tirx.const(_LOWEST, dtype))


@dataclass
class _ValueTile:
    rows: int
    columns: int
    lanes: int


def _number(value: float) -> Expr:
    return tirx.const(value, "float32")


class Computes:
    """The stages of a task. Their axis `block` counts blocks of keys, and `tile` tiles of queries."""

    def __init__(self, problem: Attention, tiling: AttentionTiling) -> None:
        self.problem, self.tiling, self.task = problem, tiling, Task(**tiling.grid)
        batch = [self.task[axis] for axis in (*tiling.batch, *tiling.heads)]
        self._matrices = {
            each.name: Matrix(each, getattr(problem, each.name), batch, tiling.lanes)
            for each in problem.inputs
        }
        self._blocks, self._tiles = {"block": ceil_div(problem.keys, tiling.block)}, {"tile": tiling.tiles}
        self._outer, self._vectors = (
            self._blocks | self._tiles,
            {"column": tiling.columns, "lane": tiling.lanes},
        )
        self._queries = Span("query", tiling.width, self._first_query, problem.queries, tiling.width)
        self._keys = Span("key", tiling.block, lambda at: at.block * tiling.block, problem.keys, tiling.rows)
        self.result_lanes = lanes_for(problem.value_width, tiling.lanes)
        self._value_tile = _ValueTile(min(tiling.rows, problem.value_width), tiling.columns, tiling.lanes)
        self._channels = round_up(round_up(problem.value_width, self._value_tile.rows), self.result_lanes)
        # Over the blocks so far: a query's largest score, and the sums of its weights and weighted values.
        each_query = self._tiles | {"query": tiling.width}
        self._largest, self._total = (
            own_memory(name, each_query, "float32") for name in ("largest", "total")
        )
        weighted = self._tiles | {"channel": self._channels, "query": tiling.width}
        self._weighted = own_memory("weighted", weighted, "float32")
        self._scores = own_memory("scores", {"key": tiling.block, "query": tiling.width}, "float32")
        self.tile_copies: list[Copy] = []
        self._score()
        self._weigh()
        self._accumulate()
        self.launch = Launch(self.task, *self._starts(), self.update, self._result())

    def _first_query(self, at: At) -> Expr:
        return (self.task.part * index(self.tiling.tiles) + at.tile) * self.tiling.width

    def _by_query(self, body: Callable[[At], Expr]) -> Callable[[At], Expr]:
        """For a stage whose queries are the columns and lanes of a register tile."""
        return lambda at: body(at.moved(query=at.column * self.tiling.lanes + at.lane))

    def _starts(self) -> list[Stage]:
        def moments(at: At) -> Expr:
            return put(self._largest(at), _number(_LOWEST)) + put(self._total(at), _number(0))

        return [
            stage("start_moments", self._largest.axes, moments),
            stage("start_sums", self._weighted.axes, lambda at: put(self._weighted(at), _number(0))),
        ]

    def _score(self) -> None:
        """Stores a block's scores, and finds the largest of them."""
        problem, tiling, keys = self.problem, self.tiling, self._keys
        channels = Span("channel", problem.width, lambda _: index(0), problem.width)
        self.q = self._matrices["q"].copy(self._tiles, self._queries, channels, along=self._queries)
        self.k = self._matrices["k"].copy(self._blocks, keys, channels)
        key_tiles = {"key_tile": tiling.block // tiling.rows}

        def by_key(body: Callable[[At], Expr]) -> Callable[[At], Expr]:
            return self._by_query(lambda at: body(at.moved(key=at.key_tile * tiling.rows + at.row)))

        self.products = micro_kernel(
            self._outer | key_tiles, tiling, {"channel": problem.width}, FLOAT,
            by_key(lambda at: Factors(self.k(at), self.q(at))), name="products",
        )  # fmt: skip

        def stored(at: At) -> Expr:
            begun = with_producers(keys.first(at) + at.key_tile * tiling.rows < index(problem.keys))
            score = self._adjusted(at, self.products(at))
            return only_if(all_of(begun, keys.inside(at)), also_put(self._scores(at), score, True, score))

        over = key_tiles | {"row": tiling.rows}
        self.block_largest = stage(
            "block_largest", self._outer | self._vectors, by_key(stored), over, "column", _LARGEST
        )

    def _adjusted(self, at: At, product: Expr) -> Expr:
        """A score, as the problem defines it."""
        problem, query, key = self.problem, self._queries.place(at), self._keys.place(at)

        def filled(score: Expr, kept: Expr, fill: float) -> Expr:
            if not problem.replaces:
                return score + tirx.Select(kept, _number(-0.0), _number(fill))
            # By bits: under a `Select`, the simplifier would drop the guards of the score's loads.
            bits = tirx.reinterpret("int32", _number(fill))
            changed = (tirx.reinterpret("int32", score) ^ bits) & -kept.astype("int32")
            return tirx.reinterpret("float32", changed ^ bits)

        score = product * _number(problem.scale)
        if problem.cap:
            score = operated("tanh", score * _number(1 / problem.cap)) * _number(problem.cap)
        if problem.bias:
            score += self._by_score("bias", at)
        if problem.mask and problem.mask_kind == "added":
            score += self._by_score("mask", at)
        elif problem.mask and problem.mask_kind == "regions":
            labels = self._matrices["mask"]
            own = labels.read(query, 0, self._queries.inside(at))
            score = filled(score, tirx.EQ(own, labels.cell(0, key)), problem.fill)
        elif problem.mask:
            kept = tirx.NE if problem.mask_kind == "keeps" else tirx.EQ
            score = filled(score, kept(self._by_score("mask", at), _number(0)), problem.fill)
        if problem.band:
            behind, ahead = map(index, problem.band)
            score = filled(score, tirx.And(query <= key + behind, key - ahead <= query), -math.inf)
        return score

    def _by_score(self, name: str, at: At) -> Expr:
        """The bias or the mask. It is read where it lies if that gives a vector of queries."""
        matrix, queries, keys = self._matrices[name], self._queries, self._keys
        if matrix.row_stride == 0:
            return matrix.cell(0, keys.place(at)).astype("float32")
        if matrix.row_stride == 1:
            return matrix.read(queries.place(at), keys.place(at), queries.inside(at))
        self.tile_copies.append(matrix.copy(self._outer, queries, keys, along=queries))
        return self.tile_copies[-1](at)

    def _weigh(self) -> None:
        """Turns the scores into weights, in place, and sums those."""
        axes = self._outer | self._vectors

        def per_query(name: str, body: Callable[[At], Expr]) -> Stage:
            return stage(name, axes, self._by_query(body), whole_from="column")

        self.largest = per_query("largest", lambda at: tirx.Max(self._largest(at), self.block_largest(at)))
        self.decay = per_query("decay", lambda at: exp_below_one(self._largest(at) - self.largest(at)))
        self.weights = stage(
            "weights", self._outer | {"key": self.tiling.block} | self._vectors,
            self._by_query(lambda at: exp_below_one(self._scores(at) - self.largest(at))),
            whole_from="column",
        )  # fmt: skip

        def stored(at: At) -> Expr:
            weight = self.weights(at)
            return only_if(
                with_producers(self._keys.inside(at)), also_put(self._scores(at), weight, True, weight)
            )

        self.block_total = stage(
            "block_total", axes, self._by_query(stored), {"key": self.tiling.block}, "column"
        )

        def kept(at: At) -> Expr:
            total = self._total(at) * self.decay(at) + self.block_total(at)
            return put(self._largest(at), self.largest(at)) + put(self._total(at), total)

        self.moments = per_query("moments", kept)

    def _accumulate(self) -> None:
        """Adds the block's weighted values to the earlier ones."""
        width, tile, keys = self.problem.value_width, self._value_tile, self._keys
        channels = Span("channel", round_up(width, tile.rows), lambda _: index(0), width, tile.rows)
        self.v = self._matrices["v"].copy(self._blocks, keys, channels)

        def by_channel(body: Callable[[At], Expr]) -> Callable[[At], Expr]:
            return self._by_query(lambda at: body(at.moved(channel=at.channel_tile * tile.rows + at.row)))

        def factors(at: At) -> Factors:
            weight = tirx.call_pure_extern("float32", AFTER, self.moments(at), self._scores(at))
            return Factors(self.v(at), weight, [keys.inside(at)])

        outer = self._outer | {"channel_tile": ceil_div(width, tile.rows)}
        self.sums = micro_kernel(outer, tile, {"key": self.tiling.block}, FLOAT, by_channel(factors))

        def updated(at: At) -> Expr:
            begun = with_producers(self._first_query(at) < index(self.problem.queries))
            return only_if(
                begun, put(self._weighted(at), self._weighted(at) * self.decay(at) + self.sums(at))
            )

        self.update = stage("update", self.sums.axes, by_channel(updated))

    def _result(self) -> Stage:
        problem, tiling, queries = self.problem, self.tiling, self._queries
        (y,), one = problem.outputs, _number(1)
        batch, heads = ([self.task[axis] for axis in axes] for axes in (tiling.batch, tiling.heads))

        def share(at: At) -> Expr:
            total = self._total(at)
            return one / (tirx.Select(tirx.EQ(total, _number(0)), one, total) if problem.safe else total)

        self.shares = stage("shares", self._total.axes, share, whole_from="query")

        def mean(at: At) -> Expr:
            cell = flat(y)(offset=flatten([*batch, queries.place(at), *heads, at.channel], y.shape))
            value = self._weighted(at) * self.shares(at)
            return put(cell, value, all_of(queries.inside(at), at.channel < problem.value_width))

        return stage("result", self._total.axes | {"channel": self._channels}, mean)


def attention(problem: Attention, tiling: AttentionTiling) -> Launch:
    schedule_attention(computes := Computes(problem, tiling))
    return computes.launch
