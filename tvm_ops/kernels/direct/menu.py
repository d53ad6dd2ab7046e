"""Untuned plans whose code serves every width of a layer, for the layers that Winograd does not help.

Rows of an open count of channels each need an address of their own, so a register tile has at most eight.
"""

from tvm_ops.kernels.algorithm import DERIVED
from tvm_ops.kernels.conv.geometry import Geometry, geometry_of
from tvm_ops.kernels.conv.sharing import generalized
from tvm_ops.kernels.direct.tiling import BLOCK_KNOBS, LINE_CHANNELS, PER_STEP, Across
from tvm_ops.machine.table import Machine
from tvm_ops.problem.base import Operand
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.sizes import Extent, divides, is_open, round_up, surely

_FEW_CHANNELS = 2  # on one side. With more, Winograd is faster.
_MOST_FIXED = 32  # channels of a side that stays as it is, such as a head's classes
_LONGEST_WINDOW = 4
_BLOCK_ROW = 16  # positions


def with_open_channels(kind: Conv) -> Conv:
    return generalized(kind, LINE_CHANNELS * _source_opens(kind), LINE_CHANNELS * _opens(kind.target))


def _opens(operand: Operand) -> bool:
    return operand.layout == "NDHWC" and divides(LINE_CHANNELS, operand.shape[1])


def _source_opens(kind: Conv) -> bool:
    return all(_opens(array) for array, *_ in kind.part_operands or [(kind.source,)])


def shared_plan(kind: Conv, machine: Machine, threads: int, across: Across) -> dict[str, int] | None:
    geometry, sides = (
        geometry_of(kind),
        ((kind.source, _source_opens(kind)), (kind.target, _opens(kind.target))),
    )
    opened = sum(opens for _, opens in sides)
    if not (
        opened
        and all(opens or surely(operand.shape[1], _MOST_FIXED) for operand, opens in sides)
        and {kind.x_dtype, kind.y_dtype, kind.weight_dtype} == {"float32"}
        and kind.groups == 1
        and len(geometry.channel_digits) <= 2
        and is_open(geometry.sweeps[3].positions)
        and max(axis.reach for axis in kind.axes) <= _LONGEST_WINDOW
    ):
        return None
    if any(axis.reach > axis.stride for axis in kind.axes):
        return _stem_or_head(kind, machine, across) if kind.contraction != "weights" else None
    if across != "filters" or (opened < 2 and (kind.contraction == "weights" or max(geometry.kernel) > 1)):
        return None
    return _gradient(geometry, machine, threads) if kind.contraction == "weights" else _gather(kind, machine)


def _block(depth: int, height: int, width: int) -> dict[str, int]:
    return dict(zip(BLOCK_KNOBS, (1, depth, height, width), strict=True)) | {"chunk": DERIVED}


def _usual(kind: Conv) -> dict[str, int]:
    streamed = int(_opens(kind.target))
    return {
        "prefetched": 0,
        "staged": 0,
        "filters_inner": 0,
        "unrolled": 0,
        "paired": 0,
        "streamed": streamed,
    }


def _tile(machine: Machine, filters: Extent, most_columns: int) -> tuple[int, int]:
    """Its rows and columns. Those hold whole cache lines, so that they can be streamed."""
    line = LINE_CHANNELS // machine.lanes(4)
    if surely(filters, machine.lanes(4)):
        return 8, 1
    if machine.registers < 32:
        return 12 // line - (line > 2), line
    if most_columns >= 4 and divides(4 * LINE_CHANNELS, filters):
        return 4, 4
    return 8, min(2, most_columns)


def _gather(kind: Conv, machine: Machine) -> dict[str, int]:
    """A matrix product in each phase."""
    geometry = geometry_of(kind)
    rows, columns = _tile(machine, geometry.target_channels, 4 if max(geometry.kernel) > 1 else 2)
    knobs = _usual(kind) | {"rows": rows, "columns": columns}
    if geometry.sweeps[2].positions == 1:
        return knobs | _block(1, 1, 16 * rows // min(columns, 2)) | {"prefetched": PER_STEP}
    if max(geometry.kernel) == 1:  # a shortcut with a stride, whose rows are short
        return knobs | _block(1, 8, rows // 2)
    return knobs | _block(1, 4, round_up(_BLOCK_ROW, rows)) | {"prefetched": PER_STEP, "filters_inner": 1}


def _stem_or_head(kind: Conv, machine: Machine, across: Across) -> dict[str, int] | None:
    """Vectors hold the filters of a stem, and the cells of a head's rows."""
    narrow = kind.source if across == "filters" else kind.target
    if (
        across == "groups"
        or not surely(narrow.shape[1], _FEW_CHANNELS)
        or max(a.stride for a in kind.axes) > 1
    ):
        return None
    knobs = _usual(kind) | {"staged": 1, "unrolled": 2}
    if across == "width":
        return knobs | _block(8, 8, 2 * machine.lanes(4)) | {"rows": machine.registers // 4, "columns": 2}
    rows, columns = _tile(machine, kind.target.shape[1], 1)
    return knobs | _block(4, 8, round_up(2 * _BLOCK_ROW, rows)) | {"rows": rows, "columns": columns}


def _gradient(geometry: Geometry, machine: Machine, threads: int) -> dict[str, int]:
    is_wide = divides(4 * LINE_CHANNELS, geometry.channels)
    rows, columns = _tile(machine, geometry.filters, 4 if is_wide else 2)
    channels = 64 if rows == columns else 32 if rows == 8 else 48
    block = _block(1, 1, 96) if geometry.sweeps[2].positions == 1 else _block(1, 8 // columns, 24)
    knobs = {"rows": rows, "columns": columns, "channels": channels, "parts": 2 * threads}
    return knobs | block | {"swapped": 0, "staged": 0, "prefetched": PER_STEP}
