"""Softmax, layer normalisation and argmax, which memory bounds."""

from abc import abstractmethod
from typing import TYPE_CHECKING, TypeVar

from tvm_ops.kernels.algorithm import Algorithm, Choices, Estimate, Program, streamed_if_over
from tvm_ops.machine.table import Machine
from tvm_ops.problem.across_channels import MOST_CHANNELS, ArgMax, LayerNorm, Softmax
from tvm_ops.problem.base import CHANNEL_BLOCKS, ITEM_BYTES
from tvm_ops.problem.channelwise import Channelwise
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.sizes import ceil_div, is_open

if TYPE_CHECKING:
    from tvm_ops.kernels.across_channels.tile import Tile
    from tvm_ops.kernels.stages.launch import Launch
    from tvm_ops.kernels.stages.markers import Expr

P = TypeVar("P", bound=Channelwise)


class _Tiled(Algorithm[P]):
    timed = ("cells", "streamed")

    def declines(self, problem: P, machine: Machine) -> str | None:
        operands = (*problem.inputs, *problem.outputs)
        if any(operand.layout in CHANNEL_BLOCKS for operand in operands):
            return "it takes no blocked layout"
        if is_open(problem.channels) or problem.channels > MOST_CHANNELS:
            return f"it takes a fixed count of channels, up to {MOST_CHANNELS}"
        return "it takes no integers" if "int" in problem.dtype + problem.out_dtype else None

    def choices(self, problem: P, machine: Machine, threads: int) -> Choices:
        nbytes = problem.outputs[0].nbytes
        large = is_open(nbytes) or nbytes >= machine.last_level_bytes
        streamed = streamed_if_over(nbytes, machine.streamed_bytes) if large else (0,)
        return {"cells": (512, 256, 1024, 2048), "streamed": streamed}

    def estimate(self, problem: P, machine: Machine, knobs: Knobs) -> Estimate | None:
        tiles = ceil_div(problem.positions, _width(problem, machine, knobs))
        return Estimate(problem.batch * tiles, {"memory": problem.nbytes / 8})

    def build(self, problem: P, machine: Machine, knobs: Knobs) -> Program:
        from tvm_ops.kernels.across_channels.tile import Tile
        from tvm_ops.kernels.stages.launch import Launch
        from tvm_ops.kernels.stages.markers import outgrows
        from tvm_ops.schedules.across_channels import schedule_tile

        dtype, nbytes = _work_dtype(problem), problem.outputs[0].nbytes
        tile = Tile(problem, _width(problem, machine, knobs), machine.lanes(ITEM_BYTES[dtype]), dtype)
        streamed = outgrows(nbytes, machine.streamed_bytes) if knobs["streamed"] else False
        following = self.describe(problem, tile, streamed)
        launch = Launch(tile.task, *tile.results)
        schedule_tile(launch, tile)
        return Program([launch, *following])

    @abstractmethod
    def describe(self, problem: P, tile: "Tile", streamed: "Expr") -> list["Launch"]:
        """Adds the stages to the tile, and returns any launches that follow the tiles'."""


class TiledSoftmax(_Tiled[Softmax]):
    name = "tiled_softmax"
    solves = Softmax

    def describe(self, problem: Softmax, tile: "Tile", streamed: "Expr") -> list["Launch"]:
        from tvm_ops.kernels.across_channels.compute import softmax, softmax_gradient

        (softmax_gradient if problem.backward else softmax)(problem, tile, streamed)
        return []


class TiledLayerNorm(_Tiled[LayerNorm]):
    name = "tiled_layer_norm"
    solves = LayerNorm

    def declines(self, problem: LayerNorm, machine: Machine) -> str | None:
        if (problem.dtype == "float64") != (problem.out_dtype == "float64"):
            return "it does not mix float64 with other types"
        return super().declines(problem, machine)

    def describe(self, problem: LayerNorm, tile: "Tile", streamed: "Expr") -> list["Launch"]:
        from tvm_ops.kernels.across_channels.compute import layer_norm, layer_norm_gradient
        from tvm_ops.schedules.across_channels import schedule_merging

        if not problem.backward:
            layer_norm(problem, tile, streamed)
            return []
        merging, sums = layer_norm_gradient(problem, tile, streamed)
        schedule_merging(merging, sums)
        return [merging]


class TiledArgMax(_Tiled[ArgMax]):
    name = "tiled_argmax"
    solves = ArgMax

    def describe(self, problem: ArgMax, tile: "Tile", streamed: "Expr") -> list["Launch"]:
        from tvm_ops.kernels.across_channels.compute import argmax

        argmax(problem, tile, streamed)
        return []


def _work_dtype(problem: Channelwise) -> str:
    return "float64" if "float64" in (problem.dtype, problem.out_dtype) else "float32"


def _width(problem: Channelwise, machine: Machine, knobs: Knobs) -> int:
    """A tile's positions. A plane is read in runs of several lines, for the hardware to fetch ahead."""
    lanes = machine.lanes(ITEM_BYTES[_work_dtype(problem)])
    planar = any(operand.layout == "NCDHW" for operand in (*problem.inputs, *problem.outputs))
    return int(max(knobs["cells"] // min(problem.channels, 8 if planar else 32) // lanes, 1) * lanes)
