"""The cost of a plan on 16-bit integers: that of its float32 twin, with other products and a further pass."""

import math
from dataclasses import replace

from tvm_ops.kernels.algorithm import Estimate
from tvm_ops.kernels.conv.costs import fits_registers
from tvm_ops.kernels.winograd.cost import estimate_gather
from tvm_ops.kernels.winograd_half.tiling import PAIR, HalfTiling
from tvm_ops.machine.table import Machine
from tvm_ops.problem.sizes import ceil_div

_OF_STEPS = ("stalls", "operands", "iterations", "few_sums")  # causes that go by the steps of a sum
_QUANTIZE_CYCLES, _SCALE_CYCLES = 2.5, 12  # for a vector of the source, and for a vector of its scales
_RESCALE_CYCLES = 1.5  # for a vector of a span's sums
_PACKING = 2.0  # over that of float32
_LEAST_GAIN = 1.05  # a plan that gains less is not worth its error


def _pair_cycles(machine: Machine) -> float:
    """Of a vector of products of pairs, over those of one FMA. Without VNNI they take an addition too, for
    which cores with AVX2 have a port to spare."""
    return 1.0 if machine.cpu_flags & {"avx512_vnni", "avx_vnni"} else 2.0 if machine.isa == "avx512" else 1.3


def estimate_half(tiling: HalfTiling, machine: Machine) -> Estimate | None:
    if not tiling.is_exact_enough or not fits_registers(machine, tiling.rows, tiling.columns, PAIR):
        return None
    if not (twin := estimate_gather(tiling, machine)):
        return None
    cycles = {
        cause: count / PAIR.size if cause in _OF_STEPS or cause.endswith("weights") else count
        for cause, count in twin.cycles.items()
    }
    products = cycles["fma"] * 2 / float(tiling.channels)  # vectors, for each fold
    cycles["fma"] *= _pair_cycles(machine) / PAIR.size
    cycles["pack"] *= _PACKING
    cycles["fma"] += products * float(tiling.spans) * _RESCALE_CYCLES

    row_tiles = float(twin.tasks) * float(tiling.row_tiles) * tiling.filled_share(tiling.rows)
    spans = row_tiles * math.prod(tiling.points) * math.prod(tiling.folds) * float(tiling.spans)
    vectors = tiling.rows * tiling.span / tiling.source_lanes
    scales = ceil_div(tiling.rows, tiling.source_lanes)
    cycles["transform"] += spans * (vectors * _QUANTIZE_CYCLES + scales * _SCALE_CYCLES)
    return replace(twin, cycles={cause: count * _LEAST_GAIN for cause, count in cycles.items()})
