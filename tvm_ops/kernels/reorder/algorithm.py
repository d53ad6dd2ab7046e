"""Reordering from one layout to another."""

from dataclasses import replace

from tvm_ops.kernels.algorithm import Algorithm, Choices, Estimate, Program
from tvm_ops.kernels.tiled.fitting import (
    ENOUGH_TASKS,
    item_bytes,
)
from tvm_ops.machine.table import Machine
from tvm_ops.problem.base import CHANNEL_BLOCKS
from tvm_ops.problem.channelwise import Reorder
from tvm_ops.problem.plan import Knobs


class TiledReorder(Algorithm[Reorder]):
    """A tile is a cache line or two of channels by a run of positions, transposed in registers."""

    name = "tiled_reorder"
    solves = Reorder

    def choices(self, problem: Reorder, machine: Machine, threads: int) -> Choices:
        return {"positions": (256, 64, 1024), "channels": (16, 8, 32)}

    def estimate(self, problem: Reorder, machine: Machine, knobs: Knobs) -> Estimate | None:
        return Estimate(ENOUGH_TASKS, {"memory": problem.nbytes / 8})

    def build(self, problem: Reorder, machine: Machine, knobs: Knobs) -> Program:
        from tvm_ops.kernels.reorder.compute import copy_launch
        from tvm_ops.schedules.reorder import schedule_reorder

        layouts, register = (problem.layout, problem.out_layout), machine.lanes(item_bytes(problem.x))
        run = min(CHANNEL_BLOCKS.get(layout, knobs["channels"]) for layout in layouts)
        bulk, flat = problem.channels // run * run, replace(problem, size=(1, 1, problem.positions))
        launches = [
            copy_launch(flat, channels, min(run, len(channels)), knobs["positions"], register)
            for channels in (range(bulk), range(bulk, problem.channels))
            if channels
        ]
        for launch in launches:
            schedule_reorder(launch, layouts.count("NCDHW") == 1, register)
        return Program(launches)
