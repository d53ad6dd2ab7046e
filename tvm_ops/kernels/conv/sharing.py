"""Opens a class's channels, so that layers of many widths share one kernel."""

from collections.abc import Sequence
from dataclasses import replace

from tvm_ops.kernels.conv.geometry import geometry_of
from tvm_ops.problem.conv import SIZE_EXTENTS, Conv
from tvm_ops.problem.sizes import Extent, argument, divides, with_typical

LINE_CHANNELS = 16  # in a cache line. An open count is a multiple of it.

_TYPICAL_EDGE, _TYPICAL_CHANNELS = 96.0, 64.0
_FEW_POSITIONS = 1024


def source_counts(kind: Conv) -> Sequence[Extent]:
    return [part.channels for part in kind.prologue.parts] or [kind.source.shape[1]]


def in_whole_vectors(kind: Conv, lanes: int) -> bool:
    """Whether it has no groups, and all its channels lie last and fill such vectors."""
    counts = (*source_counts(kind), kind.target.shape[1])
    is_dense = (kind.groups, kind.x_layout, kind.y_layout) == (1, "NDHWC", "NDHWC")
    return is_dense and all(divides(lanes, count) for count in counts)


def is_depthwise_in_vectors(kind: Conv, lanes: int) -> bool:
    """Whether it is depthwise, and its float32 channels lie last and fill such vectors."""
    is_float = kind.is_depthwise and {kind.x_dtype, kind.y_dtype, kind.weight_dtype} == {"float32"}
    return is_float and not kind.prologue.parts and in_whole_vectors(replace(kind, groups=1), lanes)


def is_plain(problem: Conv) -> bool:
    """Whether it sums float32 over whole lines of channels, which lie last."""
    has_own_channels = len(geometry_of(problem).channel_digits) == 1
    return has_own_channels and problem.sum_dtype == "float32" and in_whole_vectors(problem, LINE_CHANNELS)


def is_deep(kind: Conv) -> bool:
    """Whether its positions are so few that reading its weights may take longer than using them."""
    return float(kind.volume) < _FEW_POSITIONS


def generalized(kind: Conv, source_step: int, target_step: int) -> Conv:
    """For any multiple of each step of channels; a step of zero leaves that side as it is.

    Nothing remains of the class's typical sizes, so classes that differ only in those give one problem.
    """
    extents = [with_typical(extent, _TYPICAL_EDGE) for extent in kind.extents]
    extents[0] = with_typical(extents[0], 1.0)

    def opened(slot: int, step: int) -> Extent:
        if step:
            extents[slot] = argument(slot, _TYPICAL_CHANNELS, step) // step * step
        return extents[slot]

    source, target = (SIZE_EXTENTS + 1, SIZE_EXTENTS)[:: 1 if kind.contraction == "data" else -1]
    opened(target, target_step)
    slot = SIZE_EXTENTS + 2
    if kind.epilogue.has_moments:
        opened(slot, min(target_step, 1))
        slot += 1
    parts = []
    for part in kind.prologue.parts:
        parts.append(opened(slot, source_step))
        if part.normalization:
            opened(slot + 1, min(source_step, 1))
        slot += 2 if part.normalization else 1
    extents[source] = sum(parts) if parts else opened(source, source_step)
    extents[target] = extents[source if kind.is_depthwise else target]
    return kind.with_extents(extents)
