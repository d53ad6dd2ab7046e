"""Copies a bias that the batch shares, once for each call, into the order in which register tiles read it."""

from tvm_ops.kernels.products.matrices import Span, matrices_of
from tvm_ops.kernels.products.tiling import AttentionTiling
from tvm_ops.kernels.stages.axes import At, Stage, Task, memory, stage
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.markers import Expr, index, only_if, put
from tvm_ops.problem.products import Attention
from tvm_ops.problem.sizes import ceil_div
from tvm_ops.schedules.products import schedule_shared_bias


def shared_bias(problem: Attention, tiling: AttentionTiling) -> tuple[Stage, Launch]:
    """The copy, and the launch that makes it."""
    tile, heads = tiling.tile, tiling.heads
    task = Task(**heads, tile=ceil_div(problem.queries, tile.width))
    copied = memory("shared_bias", task.grid | {"key": problem.keys, "query": tile.width}, "float32")
    bias = matrices_of(problem, [*[index(0)] * len(problem.batch), *map(task.get, heads)], tile.lanes)["bias"]
    queries = Span("query", tile.width, lambda _: task.tile * tile.width, problem.queries, tile.width)
    keys = Span("key", tiling.block, lambda at: at.block * tiling.block, problem.keys)
    blocks = {"block": ceil_div(problem.keys, tiling.block)}
    block = bias.copy(blocks, queries, keys, along=queries)

    def stored(at: At) -> Expr:
        return only_if(keys.inside(at), put(copied(task, key=keys.place(at), query=at.query), block(at)))

    launch = Launch(task, stage("result", blocks | {"key": tiling.block, "query": tile.width}, stored))
    schedule_shared_bias(launch, block, tile)
    return copied, launch
