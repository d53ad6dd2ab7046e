"""The few Winograd plans of a network's usual layers, which need no search.

Wide layers share their kernels, whatever their channels. A narrow layer keeps its own: it spends most of its
time on transforms, which open strides slow down by a tenth or more, and a network runs it at full resolution.
"""

import math
from collections.abc import Sequence

from tvm_ops.kernels.algorithm import DERIVED, Choices
from tvm_ops.kernels.conv import costs
from tvm_ops.kernels.conv.geometry import geometry_of
from tvm_ops.kernels.conv.sharing import LINE_CHANNELS, generalized, is_deep, is_plain
from tvm_ops.kernels.winograd.cost import estimate_gather
from tvm_ops.kernels.winograd.tiling import (
    NEXT_TILE,
    NEXT_TILE_AND_STORES,
    TILE_KNOBS,
    WinogradTiling,
    transforms_of,
)
from tvm_ops.machine.detection import cpu_name, is_intel
from tvm_ops.machine.table import LINE_BYTES, Machine
from tvm_ops.problem.base import Axis
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.sizes import ceil_div

_FLOAT_BYTES = 4
_WIDE = 64  # channels, on both sides
_TILES = ((6, 6, 6), (4, 6, 4), (4, 5, 4), (4, 4, 4), (4, 2, 4), (2, 4, 2), (2, 2, 2))  # the largest first
_MOST_GROWTH = 8  # of a wide layer's weights in Winograd's domain: F(4, 3) on three axes
_ROWS = {32: {1: 12, 2: 8, 3: 8, 4: 6}, 16: {2: 6}}  # of a register tile, by the registers and its columns
_STRIDED_TILES = ((4, 4, 4), (2, 2, 4), (2, 2, 2))
# Of the weights of a narrow strided layer's large tiles, which come from L3. Intel's is the slower.
_MOST_STRIDED_BYTES = {False: 8 << 20, True: 2 << 20}
# At stride 2, two positions along W save a sixth of the products, but take 5/3 of the weights or the totals.
_LIGHT_TILE = (2, 2, 1)
_GRADIENT_CHANNELS, _GRADIENT_CHUNK = 32, (48, 96)
_GRADIENT_ROWS = {1: 16, 2: 8, 3: 8, 4: 4}  # which divide a line of channels
_GRADIENT_BLOCK_TILES = 24  # each block reads and writes all of its task's totals


def _is_wide(kind: Conv) -> bool:
    return is_plain(kind) and min(kind.channels, kind.filters) >= _WIDE


def _is_halving(axis: Axis) -> bool:
    return (axis.kernel, axis.stride) == (3, 2)


def _tiles(choices: Choices, tiles: Sequence[Sequence[int]]) -> list[dict[str, int]]:
    """Each cut down to what the axes allow."""
    return [
        {
            name: max(size for size in choices[name] if size <= most)
            for name, most in zip(TILE_KNOBS, tile, strict=True)
        }
        for tile in tiles
    ]


def plans(kind: Conv, machine: Machine, threads: int, choices: Choices) -> list[Knobs]:
    """Narrow layers get several, for the cost model to choose from, unless they need its full search."""
    if not is_plain(kind):
        return []
    usual = {knob: values[0] for knob, values in choices.items()}
    usual["prefetched"] = _prefetching(kind, machine)
    vectors, tiles = kind.target.shape[1] // machine.lanes(_FLOAT_BYTES), _tiles(choices, _TILES)
    fills_tasks = kind.filters % _WIDE == 0 if kind.contraction == "weights" else vectors % 2 == 0
    if _is_wide(kind) and fills_tasks:
        if _is_halving(kind.axes[2]) and (is_deep(kind) or kind.contraction == "weights"):
            tiles = _tiles(choices, [_LIGHT_TILE])
        else:
            tiles = tiles[-1:] if is_deep(kind) else [each for each in tiles if _is_affordable(kind, each)]
        if kind.contraction == "weights":
            return [usual | tile | _gradient(kind, machine, threads, choices, tile) for tile in tiles[:1]]
        offered: list[Knobs] = [usual | tile | _gather(machine, threads, choices, 2) for tile in tiles]
        return [
            each for each in offered if estimate_gather(WinogradTiling(kind, machine, each, False), machine)
        ][:1]
    if any(axis.stride > 1 or axis.kernel > 3 for axis in kind.axes):
        tiles = _strided_tiles(kind, machine, choices)
    if kind.contraction == "weights":
        shape = _narrow_gradient(kind, machine, threads, choices)
        return [usual | tile | shape for tile in tiles] if shape else []
    columns = max(columns for columns in _ROWS[machine.registers] if vectors % columns == 0)
    return [usual | tile | _gather(machine, threads, choices, columns) for tile in tiles]


def _strided_tiles(kind: Conv, machine: Machine, choices: Choices) -> list[dict[str, int]]:
    """A stride leaves large tiles so little to save that many weights, or few channels, outweigh it."""
    if not all(map(_is_halving, kind.axes)) or machine.isa != "avx512":
        return []
    large, middling, small, light = _tiles(choices, [*_STRIDED_TILES, _LIGHT_TILE])
    nbytes = _points(kind, large) * kind.channels * kind.filters * _FLOAT_BYTES
    if nbytes > _MOST_STRIDED_BYTES[is_intel(cpu_name())]:
        return [light if kind.contraction == "weights" else small]
    if kind.contraction == "weights":  # the search finds better tiles for these
        return []
    return [large if min(kind.channels, kind.filters) > LINE_CHANNELS else middling]


def most_open(kind: Conv, machine: Machine, knobs: Knobs) -> Conv:
    """A wide layer's channels are left open, if they are whole steps of the plan."""
    filters = knobs["columns"] * machine.lanes(_FLOAT_BYTES)
    if kind.contraction == "weights":
        source, target = knobs["channels"], filters * knobs["chunk"]
    elif knobs["row_tiles"] == DERIVED:
        source, target = LINE_CHANNELS, filters
    else:
        return kind
    source, target = math.lcm(source, LINE_CHANNELS), math.lcm(target, LINE_CHANNELS)
    is_whole = kind.source.shape[1] % source == kind.target.shape[1] % target == 0
    return generalized(kind, source, target) if _is_wide(kind) and is_whole else kind


def _points(kind: Conv, tile: Knobs) -> int:
    return math.prod(len(each.b) for each in transforms_of(geometry_of(kind), {**tile, "even": 0}, False))


def _is_affordable(kind: Conv, tile: Knobs) -> bool:
    return _points(kind, tile) <= _MOST_GROWTH * math.prod(geometry_of(kind).kernel)


def _prefetching(kind: Conv, machine: Machine) -> int:
    """A block's prefetches take all of a cell's channels, of which a wide gradient's task needs few."""
    if is_intel(cpu_name()):
        return NEXT_TILE_AND_STORES
    if min(kind.channels, kind.filters) <= LINE_CHANNELS:
        return 1
    return NEXT_TILE if machine.isa == "avx512" or (kind.contraction == "weights" and _is_wide(kind)) else 1


def _gather(machine: Machine, threads: int, choices: Choices, columns: int) -> dict[str, int]:
    return {
        "rows": _ROWS[machine.registers][columns],
        "columns": columns,
        "row_tiles": DERIVED,
        "filter_tasks": costs.first(choices["filter_tasks"], threads)[0],
        "streamed": int(columns * machine.vector_bytes % LINE_BYTES == 0),
    }


def _gradient(kind: Conv, machine: Machine, threads: int, choices: Choices, tile: Knobs) -> dict[str, int]:
    """A task has 32 channels and 64 filters."""
    vectors = _WIDE // machine.lanes(_FLOAT_BYTES)
    columns = min(vectors, machine.registers // 8)
    large_block = _GRADIENT_BLOCK_TILES if machine.isa == "avx512" else _GRADIENT_BLOCK_TILES // 2
    return {
        "rows": machine.registers // 2 // columns,
        "columns": columns,
        "channels": costs.first(choices["channels"], _GRADIENT_CHANNELS)[0],
        "chunk": vectors // columns,
        "block_tiles": large_block if math.prod(tile.values()) > 16 else 32,
        "parts": _parts(kind.channels // _GRADIENT_CHANNELS * (kind.filters // _WIDE), threads, choices),
    }


def _narrow_gradient(kind: Conv, machine: Machine, threads: int, choices: Choices) -> dict[str, int] | None:
    """A task has up to 48 channels and 96 filters, in whole lines, so that few tasks transform a tile."""
    channels, filters = (
        max(size for size in range(LINE_CHANNELS, most + 1, LINE_CHANNELS) if count % size == 0)
        for count, most in zip((kind.channels, kind.filters), _GRADIENT_CHUNK, strict=True)
    )
    if (
        machine.isa != "avx512"
        or channels == LINE_CHANNELS < kind.channels
        or filters == LINE_CHANNELS < kind.filters
    ):
        return None
    vectors = filters // machine.lanes(_FLOAT_BYTES)
    columns = max(columns for columns in _GRADIENT_ROWS if vectors % columns == 0)
    return {
        "rows": _GRADIENT_ROWS[columns],
        "columns": columns,
        "channels": channels,
        "chunk": vectors // columns,
        "block_tiles": _GRADIENT_BLOCK_TILES if channels > LINE_CHANNELS else 16,
        "parts": _parts(kind.channels // channels * (kind.filters // filters), threads, choices),
    }


def _parts(tasks: int, threads: int, choices: Choices) -> int:
    """A weight gradient's sum is cut into parts only if tasks are few."""
    is_even = tasks % threads == 0 or tasks >= 4 * threads
    return 1 if is_even else costs.first(choices["parts"], ceil_div(4 * threads, tasks))[0]
