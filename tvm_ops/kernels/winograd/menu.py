"""The few Winograd plans of a network's usual layers, which need no search.

Wide layers share their kernels, whatever their channels. A narrow layer keeps its own: it spends most of its
time on transforms, which open strides slow down by a tenth or more, and a network runs it at full resolution.
"""

import math

from tvm_ops.kernels.algorithm import DERIVED, Choices
from tvm_ops.kernels.conv import costs
from tvm_ops.kernels.conv.geometry import geometry_of
from tvm_ops.kernels.conv.sharing import LINE_CHANNELS, generalized, is_plain
from tvm_ops.kernels.winograd.cost import estimate_gather
from tvm_ops.kernels.winograd.tiling import TILE_KNOBS, WinogradTiling, transforms_of
from tvm_ops.machine.table import LINE_BYTES, Machine
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.sizes import ceil_div

_FLOAT_BYTES = 4
_WIDE = 64  # channels, on both sides
_TILES = ((6, 6, 6), (4, 6, 4), (4, 5, 4), (4, 4, 4), (4, 2, 4), (2, 4, 2), (2, 2, 2))  # the largest first
_MOST_GROWTH = 8  # of a wide layer's weights in Winograd's domain: F(4, 3) on three axes
_FEW_POSITIONS = 512  # with no more, reading the weights of large tiles takes longer than using them
_ROWS = {32: {1: 12, 2: 8, 3: 8, 4: 6}, 16: {2: 6}}  # of a register tile, by the registers and its columns
_GRADIENT_CHANNELS = 32


def _is_wide(kind: Conv) -> bool:
    return is_plain(kind) and min(kind.channels, kind.filters) >= _WIDE


def _tiles(choices: Choices) -> list[dict[str, int]]:
    """_TILES, each cut down to what the axes allow."""
    return [
        {
            name: max(size for size in choices[name] if size <= most)
            for name, most in zip(TILE_KNOBS, tile, strict=True)
        }
        for tile in _TILES
    ]


def plans(kind: Conv, machine: Machine, threads: int, choices: Choices) -> list[Knobs]:
    """Narrow layers get several, for the cost model to choose from, unless they need its full search."""
    if not is_plain(kind):
        return []
    usual = {knob: values[0] for knob, values in choices.items()}
    vectors, tiles = kind.target.shape[1] // machine.lanes(_FLOAT_BYTES), _tiles(choices)
    fills_tasks = kind.filters % _WIDE == 0 if kind.contraction == "weights" else vectors % 2 == 0
    if _is_wide(kind) and fills_tasks:
        tiles = (
            tiles[-1:]
            if float(kind.volume) <= _FEW_POSITIONS
            else [each for each in tiles if _is_affordable(kind, each)]
        )
        if kind.contraction == "weights":
            return [usual | tile | _gradient(kind, machine, threads, choices, tile) for tile in tiles[:1]]
        offered: list[Knobs] = [usual | tile | _gather(machine, threads, choices, 2) for tile in tiles]
        return [
            each for each in offered if estimate_gather(WinogradTiling(kind, machine, each, False), machine)
        ][:1]
    if kind.contraction == "weights" or any(axis.stride > 1 or axis.kernel > 3 for axis in kind.axes):
        return []
    columns = max(columns for columns in _ROWS[machine.registers] if vectors % columns == 0)
    return [usual | tile | _gather(machine, threads, choices, columns) for tile in tiles]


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


def _is_affordable(kind: Conv, tile: Knobs) -> bool:
    geometry = geometry_of(kind)
    points = math.prod(len(each.b) for each in transforms_of(geometry, {**tile, "even": 0}, False))
    return points <= _MOST_GROWTH * math.prod(geometry.kernel)


def _gather(machine: Machine, threads: int, choices: Choices, columns: int) -> dict[str, int]:
    return {
        "rows": _ROWS[machine.registers][columns],
        "columns": columns,
        "row_tiles": DERIVED,
        "filter_tasks": costs.first(choices["filter_tasks"], threads)[0],
        "streamed": int(columns * machine.vector_bytes % LINE_BYTES == 0),
    }


def _gradient(kind: Conv, machine: Machine, threads: int, choices: Choices, tile: Knobs) -> dict[str, int]:
    """A task has 32 channels and 64 filters. Its sum is cut into parts only if tasks are few."""
    vectors = _WIDE // machine.lanes(_FLOAT_BYTES)
    columns = min(vectors, machine.registers // 8)
    tasks = kind.channels // _GRADIENT_CHANNELS * (kind.filters // _WIDE)
    is_even = tasks % threads == 0 or tasks >= 4 * threads
    return {
        "rows": machine.registers // 2 // columns,
        "columns": columns,
        "channels": costs.first(choices["channels"], _GRADIENT_CHANNELS)[0],
        "chunk": vectors // columns,
        "block_tiles": 12 if math.prod(tile.values()) > 16 else 32,
        "parts": 1 if is_even else costs.first(choices["parts"], ceil_div(4 * threads, tasks))[0],
    }
