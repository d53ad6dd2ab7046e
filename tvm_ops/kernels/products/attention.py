"""Attention by an online softmax: a task takes the keys a block at a time, and rescales its sums as it goes.

A vector runs along queries. The softmax is then plain arithmetic on whole vectors, and keys and values are
the factors that are broadcast, so that a head of any width fills the vectors.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import te, tirx

from tvm_ops.kernels.products.matrices import FLOAT, Span, matrices_of, number
from tvm_ops.kernels.products.prefetch import next_head
from tvm_ops.kernels.products.scores import Scores
from tvm_ops.kernels.products.shared_bias import shared_bias
from tvm_ops.kernels.products.tiling import AttentionTiling
from tvm_ops.kernels.stages.axes import At, Stage, Task, own_memory, stage
from tvm_ops.kernels.stages.elementary import exp_below_one
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.markers import AFTER, Expr, all_of, also_put, index, only_if, put, with_producers
from tvm_ops.kernels.stages.micro_kernel import Factors, micro_kernel
from tvm_ops.problem.products import Attention
from tvm_ops.problem.sizes import ceil_div, round_up
from tvm_ops.schedules.products import schedule_attention

# Finite, so that a score of minus infinity less the largest is never NaN.
_LOWEST = float(np.finfo(np.float32).min)
_LARGEST: Any = te.comm_reducer(lambda a, b: tirx.Max(a, b), lambda dtype: tirx.const(_LOWEST, dtype))
_Body = Callable[[At], Expr]


def _filled(memory: Stage, value: float) -> Stage:
    return stage(f"{memory.name}_start", memory.axes, lambda at: put(memory(at), number(value)))


def _after(earlier: Expr, value: Expr) -> Expr:
    """`value`, made a consumer of a stage that writes to the task's own memory."""
    return tirx.call_pure_extern("float32", AFTER, earlier, value)


class Computes:
    """The stages of a task. Their axis `block` counts blocks of keys, and `tile` tiles of queries."""

    def __init__(self, problem: Attention, tiling: AttentionTiling, bias: Stage | None) -> None:
        """`bias` is the copy of a shared one."""
        self._bias = bias
        self.problem, self.tiling, self.task = problem, tiling, Task(**tiling.grid)
        tile, batch = tiling.tile, [self.task[axis] for axis in tiling.matrices]
        self._matrices = matrices_of(problem, batch, tile.lanes)
        self._blocks, self._tiles = {"block": ceil_div(problem.keys, tiling.block)}, {"tile": tiling.tiles}
        self._outer = self._blocks | self._tiles
        self._vectors = {"column": tile.columns, "lane": tile.lanes}
        self._queries = Span("query", tile.width, self._first_query, problem.queries, tile.width)
        self._keys = Span("key", tiling.block, lambda at: at.block * tiling.block, problem.keys, tile.rows)
        self._scores = own_memory("scores", {"key": tiling.block, "query": tile.width}, "float32")
        # Over the blocks so far: a query's largest score, and the sums of its weights and weighted values.
        queries, channels = {"query": tile.width}, {"channel": tiling.channels}
        self._largest = own_memory("largest", self._tiles | queries, "float32")
        self._total = own_memory("total", self._tiles | queries, "float32")
        self._weighted = own_memory("weighted", self._tiles | channels | queries, "float32")
        starts = [_filled(self._largest, _LOWEST), _filled(self._total, 0), _filled(self._weighted, 0)]
        self._score()
        self._weigh()
        self._accumulate()
        self.launch = Launch(self.task, *starts, self.update, self._result())

    def _first_query(self, at: At) -> Expr:
        return (self.task.part * index(self.tiling.tiles) + at.tile) * self.tiling.tile.width

    def _by_query(self, body: _Body) -> _Body:
        """For a stage whose queries are the columns and lanes of a register tile."""
        return lambda at: body(at.moved(query=at.column * self.tiling.tile.lanes + at.lane))

    def _score(self) -> None:
        """Stores a block's scores, and finds the largest of them."""
        problem, tile, keys = self.problem, self.tiling.tile, self._keys
        channels = Span("channel", problem.width, lambda _: index(0), problem.width)
        self.q = self._matrices["q"].copy(self._tiles, self._queries, channels, self._queries, problem.scale)
        self.k = self._matrices["k"].copy(self._blocks, keys, channels)
        self.scores = Scores(problem, self._matrices, self._outer, self._queries, keys)
        key_tiles = {"key_tile": self.tiling.block // tile.rows}

        def by_key(body: _Body) -> _Body:
            return self._by_query(lambda at: body(at.moved(key=at.key_tile * tile.rows + at.row)))

        self.products = micro_kernel(
            self._outer | key_tiles, tile, {"channel": problem.width}, FLOAT,
            by_key(lambda at: Factors(self.k(at), self.q(at))), name="products",
        )  # fmt: skip

        def stored(at: At) -> Expr:
            begun = with_producers(keys.first(at) + at.key_tile * tile.rows < index(problem.keys))
            score = self.scores.of(at, self.products(at), self._shared_bias(at))
            return only_if(all_of(begun, keys.inside(at)), also_put(self._scores(at), score, True, score))

        axes, over = self._outer | self._vectors, key_tiles | {"row": tile.rows}
        self.block_largest = stage("block_largest", axes, by_key(stored), over, "column", _LARGEST)

    def _shared_bias(self, at: At) -> Expr:
        tile = self.task.part * index(self.tiling.tiles) + at.tile
        return self._bias and self._bias(self.task, tile=tile, key=self._keys.place(at), query=at.query)

    def _weigh(self) -> None:
        """Turns the scores into weights, in place, and sums those."""
        keys, group, width = self._keys, self.tiling.key_group, self.tiling.tile.width

        def vectors(name: str, body: _Body) -> Stage:
            return stage(name, self._outer | self._vectors, self._by_query(body), whole_from="column")

        def past_the_end(at: At) -> Expr:
            key = index(self.problem.keys) - keys.first(at) + at.row
            return put(self._scores(at, key=key), number(-math.inf), key < self.tiling.block)

        axes = self._outer | {"row": group} | self._vectors
        self.padding = stage("padding", axes, self._by_query(past_the_end), whole_from="row")
        self.largest = vectors("largest", lambda at: tirx.Max(self._largest(at), self.block_largest(at)))
        self.decay = vectors("decay", lambda at: exp_below_one(self._largest(at) - self.largest(at)))
        # A group of keys is one long vector, so that the instructions of its parts take turns. One after
        # another, the exponentials' long chains would fill the CPU's queues and leave its units idle.
        groups, cells = {"group": self.tiling.block // group}, {"cell": group * width}

        self.prefetch = next_head(self.problem, self.tiling, self.task, self._matrices, self._outer | groups)

        def score(at: At) -> Expr:
            return self._scores(key=at.group * group, query=at.cell)

        def weight(at: At) -> Expr:
            largest = self.largest(at, column=0, lane=at.cell % width)
            return exp_below_one(score(at) - _after(self.padding(at, row=0, column=0, lane=0), largest))

        self.weights = stage("weights", self._outer | groups | cells, weight, whole_from="cell")

        def stored(at: At) -> Expr:
            begun = with_producers(keys.inside(at.moved(key=at.group * group)))
            weight = _after(self.prefetch(at), self.weights(at))
            return only_if(begun, also_put(score(at), weight, True, weight))

        self.totals = stage("totals", self._outer | cells, stored, groups, "cell")

        def kept(at: At) -> Expr:
            parts = (self.totals(at, cell=key * width + at.query) for key in range(group))
            total = sum(parts, self._total(at) * self.decay(at))
            return put(self._largest(at), self.largest(at)) + put(self._total(at), total)

        self.moments = vectors("moments", kept)

    def _accumulate(self) -> None:
        """Adds the block's weighted values to the earlier ones."""
        width, tile, keys = self.problem.value_width, self.tiling.value_tile, self._keys
        channels = Span("channel", round_up(width, tile.rows), lambda _: index(0), width, tile.rows)
        self.v = self._matrices["v"].copy(self._blocks, keys, channels)

        def by_channel(body: _Body) -> _Body:
            return self._by_query(lambda at: body(at.moved(channel=at.channel_tile * tile.rows + at.row)))

        def factors(at: At) -> Factors:
            return Factors(self.v(at), _after(self.moments(at), self._scores(at)), [keys.inside(at)])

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
        y, one = self._matrices["y"], number(1)

        def share(at: At) -> Expr:
            total = self._total(at)
            return one / (tirx.Select(tirx.EQ(total, number(0)), one, total) if problem.safe else total)

        self.shares = stage("shares", self._largest.axes, share, whole_from="query")

        def mean(at: At) -> Expr:
            cell = y.cell(queries.place(at), at.channel)
            value = self._weighted(at) * self.shares(at)
            return put(cell, value, all_of(queries.inside(at), at.channel < problem.value_width))

        return stage("result", self._largest.axes | {"channel": tiling.channels}, mean)


def attention(problem: Attention, tiling: AttentionTiling) -> list[Launch]:
    bias, *earlier = shared_bias(problem, tiling) if problem.shares_bias else (None,)
    schedule_attention(computes := Computes(problem, tiling, bias))
    return [*earlier, computes.launch]
