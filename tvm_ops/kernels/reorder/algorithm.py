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
        from tvm_ops.kernels.reorder.compute import reorder
        from tvm_ops.schedules.channelwise import schedule_reorder

        layouts, register = (problem.layout, problem.out_layout), machine.lanes(item_bytes(problem.x))
        run = min(CHANNEL_BLOCKS.get(layout, knobs["channels"]) for layout in layouts)
        bulk = problem.channels // run * run
        runs = [(part, min(run, len(part))) for part in (range(bulk), range(bulk, problem.channels)) if part]
        positions = min(knobs["positions"], problem.positions // register * register or problem.positions)
        stages = reorder(replace(problem, size=(1, 1, problem.positions)), runs, positions)
        return Program(schedule_reorder(*stages, layouts.count("NCDHW") == 1, register))
