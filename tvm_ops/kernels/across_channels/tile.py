"""A task's positions with all of their channels, held in cache with the positions contiguous.

Vectors then run across positions, so a reduction over channels is plain arithmetic on whole vectors, for any
layout and any count of channels. Only the copies in and out know the layout.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from tvm import te, tirx

from tvm_ops.kernels.across_channels.tiling import tile_width, work_dtype
from tvm_ops.kernels.stages.axes import At, Stage, Task, own_memory, stage
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.markers import Expr, all_of, index, only_if, outgrows, put
from tvm_ops.kernels.stages.views import View, flat
from tvm_ops.machine.table import Machine
from tvm_ops.problem.base import ITEM_BYTES, Operand
from tvm_ops.problem.channelwise import Channelwise
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.sizes import ceil_div
from tvm_ops.schedules.across_channels import schedule_tile

QUAD = 4  # channels or positions that are transposed together


@dataclass(frozen=True)
class Turned:
    """A stage whose `lanes` axis reads with a stride, where its `rows` axis reads contiguously."""

    stage: Stage
    rows: str
    lanes: str


class Tile:
    """Collects a task's stages. An item's last tile may be part empty, and is then copied cell by cell."""

    def __init__(self, problem: Channelwise, machine: Machine, knobs: Knobs) -> None:
        self.channels, self.positions = problem.channels, problem.positions
        self.width = width = tile_width(problem, machine, knobs)
        self.dtype, self._result = work_dtype(problem), problem.outputs[0]
        self.lanes = machine.lanes(ITEM_BYTES[self.dtype])
        self._streamed = bool(knobs["streamed"]) and outgrows(self._result.nbytes, machine.streamed_bytes)
        self.task = Task(item=problem.batch, tile=ceil_div(self.positions, width))
        self._first = self.task.tile * width
        self._whole = self._first + width <= index(self.positions)
        self._ragged = index(self.positions) < self._first + width
        # Where vectors do go along the channels, the last run of them overlaps the one before.
        self.run = min(self.lanes, 1 << self.channels.bit_length() - 1)
        self.runs = ceil_div(self.channels, self.run)
        self.results: list[Stage] = []
        self.straight: list[Stage] = []
        self.turned: list[Turned] = []
        self.interleaving: list[Stage] = []

    def cells(self, name: str, body: Callable[[At], Expr]) -> Stage:
        return self._straight(stage(name, {"channel": self.channels, "position": self.width}, body))

    def by_position(self, name: str, body: Callable[[At], Expr]) -> Stage:
        return self._straight(stage(name, {"position": self.width}, body))

    def over_channels(self, name: str, term: Callable[[At], Expr], reducer: Any = te.sum) -> Stage:
        over = {"channel": self.channels}
        return self._straight(stage(name, {"position": self.width}, term, over, reducer=reducer))

    def over_positions(self, name: str, term: Callable[[At], Expr]) -> Stage:
        """Sums, indexed (run, member)."""

        def member(at: At) -> Expr:
            return term(at.moved(channel=self.channel_of(at)))

        sums = stage(name, {"run": self.runs, "member": self.run}, member, {"position": self.width})
        self.turned.append(Turned(sums, "position", "member"))
        return sums

    def channel_of(self, at: At, run: int = 0) -> Expr:
        run = run or self.run
        return te.min(at.run * run, index(self.channels - run)) + at.member

    def load(self, operand: Operand) -> Stage:
        """It is zero past the last position."""
        view, name = self._view(operand), operand.name
        held = own_memory(name, {"channel": self.channels, "position": self.width}, self.dtype)

        def whole(at: At) -> Expr:
            return only_if(self._whole, put(held(at), view.read(self._cell(at), self.dtype)))

        def ragged(at: At) -> Expr:
            return only_if(self._ragged, put(held(at), view.read(self._cell(at), self.dtype, self.live(at))))

        if view.strided.planar or self.channels <= QUAD:
            self.results.append(self.cells(f"{name}_whole", whole))
        else:
            axes = {"run": ceil_div(self.channels, QUAD), "member": QUAD, "position": self.width}
            copy = stage(f"{name}_whole", axes, lambda at: whole(at.moved(channel=self.channel_of(at, QUAD))))
            self._add_turned(Turned(copy, "member", "position"))
        self.results.append(stage(f"{name}_ragged", held.axes, ragged))
        return held

    def store(self, values: Stage) -> None:
        """As the problem's first output."""
        view, name, channels = self._view(self._result), self._result.name, self._result.shape[1]

        def whole(at: At, streamed: Expr = self._streamed) -> Expr:
            return only_if(self._whole, view.write(self._cell(at), values(at), streamed=streamed))

        def ragged(at: At) -> Expr:
            return only_if(all_of(self._ragged, self.live(at)), view.write(self._cell(at), values(at)))

        def interleaved(at: At) -> Expr:
            position = at.vector * self.lanes + at.cell // channels
            return whole(At(position=position, channel=at.cell % channels))

        def turned(at: At) -> Expr:
            return whole(at.moved(channel=self.channel_of(at)), channels % self.lanes == 0 and self._streamed)

        cells = {"channel": channels, "position": self.width}
        if view.strided.planar:
            self.results.append(self._straight(stage(f"{name}_whole", cells, whole)))
        elif channels <= QUAD:
            axes = {"vector": self.width // self.lanes, "cell": self.lanes * channels}
            self.interleaving.append(stage(f"{name}_whole", axes, interleaved))
            self.results.append(self.interleaving[-1])
        else:
            axes = {"position": self.width, "run": self.runs, "member": self.run}
            self._add_turned(Turned(stage(f"{name}_whole", axes, turned), "position", "member"))
        self.results.append(stage(f"{name}_ragged", cells, ragged))

    def load_positions(self, operand: Operand) -> Stage:
        """Of a vector that has a value for each position of the batch. It is zero past the last."""
        vector, zero = flat(operand), tirx.const(0, self.dtype)
        return self.by_position(
            f"{operand.name}_held", lambda at: te.if_then_else(self.live(at), self._of(vector, at), zero)
        )

    def store_positions(self, operand: Operand, value: Callable[[At], Expr]) -> None:
        vector = flat(operand)
        self.results.append(
            self.by_position(
                f"{operand.name}_stored", lambda at: put(self._of(vector, at), value(at), self.live(at))
            )
        )

    def _of(self, vector: Stage, at: At) -> Expr:
        return vector(offset=self.task.item * index(self.positions) + self._first + at.position)

    def scheduled(self) -> Launch:
        schedule_tile(launch := Launch(self.task, *self.results), self)
        return launch

    def _straight(self, made: Stage) -> Stage:
        self.straight.append(made)
        return made

    def _add_turned(self, turned: Turned) -> None:
        self.turned.append(turned)
        self.results.append(turned.stage)

    def _view(self, operand: Operand) -> View:
        return View.of(replace(operand, shape=(*operand.shape[:2], 1, 1, self.positions)))

    def _cell(self, at: At) -> tuple[Expr, ...]:
        return (self.task.item, at.channel, 0, 0, self._first + at.position)

    def live(self, at: At) -> Expr:
        return self._first + at.position < index(self.positions)
