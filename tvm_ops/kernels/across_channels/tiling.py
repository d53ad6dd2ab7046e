"""How many positions a task takes."""

from dataclasses import replace

from tvm_ops.machine.table import Machine
from tvm_ops.problem.across_channels import LayerNorm
from tvm_ops.problem.base import ITEM_BYTES
from tvm_ops.problem.channelwise import Channelwise
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.sizes import argument, surely

LINE_CHANNELS = 16
MOST_FIXED_CHANNELS = 64  # more, in whole lines, share one kernel


def work_dtype(problem: Channelwise) -> str:
    return "float64" if "float64" in (problem.dtype, problem.out_dtype) else "float32"


def tile_width(problem: Channelwise, machine: Machine, knobs: Knobs) -> int:
    """A tile's positions. A plane is read in runs of several lines, for the hardware to fetch ahead."""
    lanes = machine.lanes(ITEM_BYTES[work_dtype(problem)])
    planar = any(operand.layout == "NCDHW" for operand in (*problem.inputs, *problem.outputs))
    return int(max(knobs["cells"] // min(problem.channels, 8 if planar else 32) // lanes, 1) * lanes)


def is_by_rows(problem: LayerNorm) -> bool:
    """Whether vectors run along the channels, and not across a transposed tile of positions."""
    is_plain = (problem.layout, problem.dtype, problem.out_dtype) == ("NDHWC", "float32", "float32")
    return is_plain and not (problem.backward or problem.moments) and surely(LINE_CHANNELS, problem.channels)


def with_open_channels(kind: LayerNorm) -> LayerNorm:
    """A transformer normalises many widths."""
    if not is_by_rows(kind) or kind.channels <= MOST_FIXED_CHANNELS or kind.channels % LINE_CHANNELS:
        return kind
    channels = argument(4, 256, MOST_FIXED_CHANNELS + LINE_CHANNELS) // LINE_CHANNELS * LINE_CHANNELS
    return replace(kind, channels=channels)


def task_rows(problem: LayerNorm, machine: Machine) -> int:
    """Whole vectors of positions, since their sums are transposed."""
    return machine.lanes(4) * (4 if surely(problem.channels, MOST_FIXED_CHANNELS) else 1)
