"""Untuned plans whose code serves many widths of a layer, for the layers that Winograd does not help.

At an open count of channels each row of a register tile needs an address of its own, so it has at most eight.
"""

import math

from tvm_ops.kernels.algorithm import DERIVED
from tvm_ops.kernels.conv.geometry import Geometry, geometry_of
from tvm_ops.kernels.conv.sharing import LINE_CHANNELS, generalized, is_deep, source_counts
from tvm_ops.kernels.direct.tiling import BLOCK_KNOBS, NEXT_PANEL, PER_STEP, Across
from tvm_ops.machine.detection import cpu_name, is_intel
from tvm_ops.machine.table import Machine
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.sizes import Extent, ceil_div, divides, is_open, round_up, surely

_FEW_CHANNELS = 2  # of a stem's source or a head's target. With more, Winograd is faster.
_MOST_UNEVEN = 32  # channels of a side that is not in whole lines, such as a head's classes
_LONGEST_WINDOW = 4
_BLOCK_ROW = 16  # positions
_Knobs = dict[str, int]


def _in_lines(kind: Conv) -> tuple[bool, bool]:
    """Whether the source's channels, and the target's, lie last and fill cache lines."""
    source = all(divides(LINE_CHANNELS, count) for count in source_counts(kind))
    target = divides(LINE_CHANNELS, kind.target.shape[1])
    return source and kind.source.layout == "NDHWC", target and kind.target.layout == "NDHWC"


def _is_uneven_product(kind: Conv, machine: Machine) -> bool:
    """Whether it is one matrix product whose channels suit no shared code, and so get a tile of their own."""
    geometry, filters = geometry_of(kind), kind.target.shape[1]
    is_product = kind.contraction != "weights" and max(geometry.kernel) == geometry.sweeps[2].positions == 1
    is_dense = kind.source.layout == "NDHWC" and (
        kind.target.layout == "NDHWC" or surely(filters, _MOST_UNEVEN)
    )
    is_wide = max(float(kind.channels), float(kind.filters)) >= LINE_CHANNELS
    is_even = all(_in_lines(kind)) and (filters == LINE_CHANNELS or divides(2 * LINE_CHANNELS, filters))
    return machine.registers >= 32 and is_product and is_dense and is_wide and not is_even


def most_open(kind: Conv, machine: Machine, across: Across) -> Conv:
    """A lone line of channels stays fixed: its loops would cost a tenth more, at a network's full resolution.

    So does the source of a head with less than a vector of filters, whose register tile needs more rows.
    """
    if _is_uneven_product(kind, machine):
        return generalized(kind, 0, 0)
    (source, target), is_head = _in_lines(kind), not surely(LINE_CHANNELS, kind.target.shape[1])
    source = source and LINE_CHANNELS not in source_counts(kind) and not (is_head and across == "filters")
    target = target and kind.target.shape[1] != LINE_CHANNELS
    return generalized(kind, LINE_CHANNELS * source, LINE_CHANNELS * target)


def plans(kind: Conv, machine: Machine, threads: int, across: Across) -> list[_Knobs]:
    geometry, in_lines = geometry_of(kind), _in_lines(kind)
    sides = zip(in_lines, (kind.source, kind.target), strict=True)
    is_uneven_product = _is_uneven_product(kind, machine)
    may_share = any(in_lines) and all(whole or surely(side.shape[1], _MOST_UNEVEN) for whole, side in sides)
    if not (
        (may_share or is_uneven_product)
        and {kind.x_dtype, kind.y_dtype, kind.weight_dtype} == {"float32"}
        and kind.groups == 1
        and len(geometry.channel_digits) <= 2
        and is_open(geometry.sweeps[3].positions)
        and max(axis.reach for axis in kind.axes) <= _LONGEST_WINDOW
    ):
        return []
    is_gradient = kind.contraction == "weights"
    is_overlapping = any(axis.reach > axis.stride for axis in kind.axes)
    if machine.registers < 32 and (is_gradient or is_overlapping):  # a search then finds much faster plans
        return []
    usual = dict.fromkeys(("prefetched", "staged", "filters_inner", "unrolled", "paired"), 0)
    usual["streamed"] = int(in_lines[1])
    if is_overlapping:
        narrow = kind.source if across == "filters" else kind.target
        if not surely(narrow.shape[1], _FEW_CHANNELS):
            return []
        if all(axis.stride == 1 for axis in kind.axes):
            return [] if is_gradient else [usual | _stem_or_head(kind, machine, across)]
        # So few taps for each phase of a stride leave Winograd less to save than its transforms cost.
        if across != "filters" or kind.contraction == "data":
            return []
        return [
            _stem_gradient(geometry, threads) if is_gradient else usual | _stem_or_head(kind, machine, across)
        ]
    is_pointwise, filters = max(geometry.kernel) == 1, geometry.target_channels
    if across != "filters" or not (all(in_lines) or is_pointwise):
        return []
    if is_gradient:
        # A search fits the tile to the channels, which halves a pointwise one's time, and on Intel's cores
        # takes a quarter off any other's.
        return [] if is_pointwise or is_intel(cpu_name()) else [_gradient(geometry, machine, threads)]
    if is_uneven_product:
        return [usual | _uneven_product(kind, machine)]
    # Half of the last register tile would be empty.
    is_odd = in_lines[1] and not (surely(filters, LINE_CHANNELS) or divides(2 * LINE_CHANNELS, filters))
    return [] if is_odd else [usual | _gather(kind, machine)]


def _block(depth: int, height: int, width: int) -> _Knobs:
    return dict(zip(BLOCK_KNOBS, (1, depth, height, width), strict=True)) | {"chunk": DERIVED}


def _tile(machine: Machine, filters: Extent, most_columns: int) -> tuple[int, int]:
    """Its rows and columns. Those hold whole cache lines, so that they can be streamed."""
    if surely(filters, machine.lanes(4)):
        return 8, 1
    if machine.registers < 32:
        line = LINE_CHANNELS // machine.lanes(4)
        return (6 if line == 2 else 2), line
    if most_columns == 4 and divides(4 * LINE_CHANNELS, filters):
        return 4, 4
    return 8, 2


def _gather(kind: Conv, machine: Machine) -> _Knobs:
    """A matrix product in each phase."""
    geometry = geometry_of(kind)
    filters, is_pointwise = geometry.target_channels, max(geometry.kernel) == 1
    rows, columns = _tile(machine, filters, 2 if is_pointwise else 4)
    if geometry.sweeps[2].positions == 1:  # one long row
        if machine.registers >= 32 and divides((4 if is_intel(cpu_name()) else 8) * LINE_CHANNELS, filters):
            rows, columns = 6, 4
        elif not surely(LINE_CHANNELS, filters) and columns == 1 and kind.prologue.parts:
            rows = machine.registers // 2  # which a staged source keeps at constant distances
        prefetched = NEXT_PANEL if float(kind.weight.nbytes) >= machine.l2_bytes else PER_STEP
        knobs = _block(1, 1, {2: 8, 4: 20}.get(columns, 16) * rows) | {"prefetched": prefetched}
    elif is_pointwise:  # a shortcut with a stride, whose rows are short
        knobs = _block(1, 8, rows // 2)
    elif columns == 4 and is_deep(kind):  # whose rows are short, so a register tile takes parts of two
        rows, knobs = 6, _block(4, 8, 3) | {"prefetched": NEXT_PANEL}
    else:
        if machine.registers >= 32 and columns == 2 and divides(6 * LINE_CHANNELS, filters):
            rows, columns = 4, 6  # fewer rows waste less at the end of a short line
        knobs = _block(1, 4, round_up(_BLOCK_ROW, rows)) | {"filters_inner": 1, "prefetched": PER_STEP}
    return knobs | {"rows": rows, "columns": columns}


def _uneven_product(kind: Conv, machine: Machine) -> _Knobs:
    """A register tile takes all the filters if it can, and else the count that wastes fewest."""
    vectors = ceil_div(geometry_of(kind).target_channels, machine.lanes(4))
    columns = vectors if vectors <= 6 else min((3, 4, 5), key=lambda count: -vectors % count)
    rows = min(8, (machine.registers - 7) // columns)
    is_light = float(kind.weight.nbytes) <= machine.l2_bytes / 4  # so that all may pass by each row tile
    tile = {"rows": rows, "columns": columns, "filters_inner": int(is_light), "prefetched": PER_STEP}
    return _block(1, 1, 16 * rows) | tile


def _stem_or_head(kind: Conv, machine: Machine, across: Across) -> _Knobs:
    """Vectors hold the filters of a stem, and the cells of a head's rows."""
    if across == "filters":
        rows, columns = _tile(machine, kind.target.shape[1], 2)
        block = _block(4, 4, 96)
    else:
        rows, columns, block = 8, _FEW_CHANNELS, _block(8, 8, 32)
    return block | {"rows": rows, "columns": columns, "staged": 1, "unrolled": 2}


def _stem_gradient(geometry: Geometry, threads: int) -> _Knobs:
    """Its filters stay fixed, so that it reads the gradient where it lies."""
    rows = 9 if math.prod(geometry.kernel) % 9 == 0 else 16 if surely(geometry.filters, LINE_CHANNELS) else 8
    knobs = {"rows": rows, "columns": 2, "channels": geometry.channels, "chunk": 4, "parts": 2 * threads}
    return _block(2, 2, 48) | knobs | {"swapped": 0, "staged": 0, "prefetched": PER_STEP}


def _gradient(geometry: Geometry, machine: Machine, threads: int) -> _Knobs:
    rows, columns = _tile(
        machine, geometry.filters, 4 if divides(4 * LINE_CHANNELS, geometry.channels) else 2
    )
    block = _block(1, 1, 96) if geometry.sweeps[2].positions == 1 else _block(1, 2, 96 // columns)
    knobs = {"rows": rows, "columns": columns, "channels": 64 if columns == 4 else 32, "parts": 2 * threads}
    return knobs | block | {"swapped": 0, "staged": 0, "prefetched": PER_STEP}
