"""Which sizes of an open problem share a class, so that the executor tells them apart without Python.

A class's `conditions` say for which sizes its kernel is right. But some of those have another class, and a
plan must not depend on the sizes that came before.
"""

import functools
import math
from collections.abc import Callable, Iterator

from tvm_ops.planning.classes import FEW_CHANNELS, MANY_ITEMS, SHORT_RUN, volumes_of
from tvm_ops.problem.base import Problem
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.copies import Pad, StridedCopy
from tvm_ops.problem.grid_sample import GridSample
from tvm_ops.problem.pool import AdaptivePool, Pool, Pooling
from tvm_ops.problem.products import MOST_SHARED_SCORES, Attention, BatchedProduct
from tvm_ops.problem.resize import Resize
from tvm_ops.problem.rows import GatherRows, ScatterRows
from tvm_ops.problem.sequences import Accumulate
from tvm_ops.problem.sizes import Extent, assumptions, evaluator, is_open, slots_of

_Test = tuple[Extent, tuple[int, ...]]  # an extent, and the values at which its class may change
_IS_ZERO = (0, 1)
_MOST_INDEXED = 2**30  # cells, near which a pooling's class follows the width of its indices


def guards(problem: Problem, kind: Problem, value: Callable[[Extent], int]) -> Iterator[Extent]:
    """Wherever none of these is negative, `kind` holds the problem, and its class is the one at `value`."""
    extents = problem.extents
    for own, given in zip(kind.extents, extents, strict=True):
        used = tuple([(slot, extents[slot]) for slot in slots_of(own)])
        if is_open(given) or any(is_open(extent) for _, extent in used):
            yield from _conditions(own, given, used)
    for extent, steps in _tests(problem, value):
        if is_open(extent):
            now = value(extent)
            yield from (extent - step for step in [each for each in steps if each <= now][-1:])
            yield from (step - 1 - extent for step in [each for each in steps if each > now][:1])


@functools.lru_cache(4096)
def _conditions(own: Extent, given: Extent, used: tuple[tuple[int, Extent], ...]) -> list[Extent]:
    """`Problem.conditions` for one extent, which many steps share."""
    value = evaluator(dict(used))  # type: ignore[arg-type]
    found = (value(own) - given, given - value(own), *map(value, assumptions(own)))
    return [each for each in dict.fromkeys(found) if is_open(each)]


def _tests(problem: Problem, value: Callable[[Extent], int]) -> Iterator[_Test]:
    def exactly(extent: Extent) -> _Test:
        return extent, (value(extent), value(extent) + 1)

    if isinstance(problem, Pooling) and _is_unusual(problem, value):
        yield from map(exactly, problem.extents)
    elif isinstance(problem, Conv | Pool | AdaptivePool):
        edges = problem.size if isinstance(problem, AdaptivePool) else [axis.out for axis in problem.axes]
        yield problem.batch * math.prod(edges), volumes_of(problem)[1:]
        yield problem.batch, (MANY_ITEMS,)
        yield from ((edge, (2,)) for edge in edges)
        for axis in problem.axes if isinstance(problem, Conv | Pool) else ():
            if is_open(spare := axis.size + axis.before - axis.span(axis.out)):
                tiles = _IS_ZERO if isinstance(problem, Conv) and problem.contraction == "data" else ()
                steps = {1 - axis.reach, -max(axis.before, 0), *tiles, axis.stride}
                yield (spare, tuple(sorted(steps))) if value(spare) < axis.stride else exactly(spare)
    elif isinstance(problem, Resize):
        for size, out, scale in zip(problem.size, problem.out, problem.scales, strict=True):
            yield from [(size - out, _IS_ZERO), *[(size, (2,))] * (scale not in (0, 1))]
    elif isinstance(problem, StridedCopy):
        yield problem.shape[-1], (SHORT_RUN + 1,)
        yield from ((stride, (-SHORT_RUN, -1, 2, SHORT_RUN + 1)) for stride in problem.strides)
    elif isinstance(problem, GatherRows | ScatterRows | Accumulate):
        yield problem.width, (SHORT_RUN + 1,)
    elif isinstance(problem, Pad):
        yield problem.shape[-1], (SHORT_RUN + 1,)
        yield from ((out - size, _IS_ZERO) for size, out in zip(problem.shape, problem.out, strict=True))
        yield from ((before, _IS_ZERO) for before in problem.before)
    elif isinstance(problem, BatchedProduct | Attention):
        yield from ((stride, (2,)) for name in problem.placements for stride in getattr(problem, name)[-2:])
        if isinstance(problem, Attention) and problem.bias:
            yield from ((stride, (1,)) for stride in problem.bias[1 : 1 + len(problem.batch)])
            yield problem.queries * problem.keys, (MOST_SHARED_SCORES + 1,)
    elif not isinstance(problem, GridSample):
        yield from ((channels, (FEW_CHANNELS + 1,)) for channels in problem.extents[4:])


def _is_unusual(problem: Pooling, value: Callable[[Extent], int]) -> bool:
    sizes = list(map(value, problem.sizes[0]))
    divided = isinstance(problem, AdaptivePool) and problem.out != (1, 1, 1)
    return divided or max(sizes) ** sum(size > 1 for size in sizes) >= _MOST_INDEXED
