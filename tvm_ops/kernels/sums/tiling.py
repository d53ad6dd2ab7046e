"""How a sum over positions is cut into blocks and tasks."""

from tvm_ops.kernels.tiled.fitting import ENOUGH_TASKS, item_bytes
from tvm_ops.machine.table import Machine
from tvm_ops.problem.base import CHANNEL_BLOCKS, Operand
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.sizes import Extent, ceil_div, is_open, larger, round_up, smaller

ROWS_TOGETHER = 8  # added up in registers, between two visits to a block's sums
_LEAST_TASK_BYTES, _LEAST_TASK_ROWS = 32 << 10, 128  # every task also writes a partial result
_BLOCK_ROWS = 256  # a running float32 sum of this many terms keeps nearly all its digits


class Summation:
    """Each of `results` sums per channel covers `items` volumes of `blocks` blocks of `rows` rows.

    A row is one vector of positions if `planar`, and else `vectors` vectors of channels at one position.
    The blocks of one sum are shared among `parts` tasks.
    """

    def __init__(self, x: Operand, results: Extent, machine: Machine, knobs: Knobs) -> None:
        batch, channels, _, _, positions = x.shape
        self.results, self.items = results, 1 if results == batch else batch
        register, self.planar = machine.lanes(item_bytes(x)), x.layout == "NCDHW"
        width, self.vectors, all_rows = knobs["registers"] * register, 1, positions
        if self.planar:
            # Adding up the lanes at the end is scalar work, which a short row would not repay.
            self.width = width if float(positions * self.items) >= 64 * width else register
            all_rows = ceil_div(positions, self.width)
        elif x.layout in CHANNEL_BLOCKS:
            self.width = CHANNEL_BLOCKS[x.layout]
        else:
            self.width = register if is_open(channels) else min(width, channels)
            pieces = ceil_div(channels * item_bytes(x), knobs["row_kib"] << 10)
            self.vectors = ceil_div(channels, pieces * self.width)
        self.rows = round_up(ceil_div(all_rows, ceil_div(all_rows, _BLOCK_ROWS)), ROWS_TOGETHER)
        self.channel_tiles = channels if self.planar else ceil_div(channels, self.vectors * self.width)
        self.blocks = ceil_div(all_rows, self.rows)
        row_bytes = self.vectors * self.width * item_bytes(x)
        worthwhile = self.items * all_rows // larger(_LEAST_TASK_ROWS, _LEAST_TASK_BYTES // row_bytes)
        wanted = smaller(ceil_div(ENOUGH_TASKS, results * self.channel_tiles), worthwhile)
        self.parts = larger(1, smaller(wanted, self.items * self.blocks))
        self.turns = ceil_div(self.items * self.blocks, self.parts)  # the blocks of one task
        self.tasks = results * self.channel_tiles * self.parts
