"""The forward and data contractions by their definition."""

import math
from collections.abc import Sequence

from tvm import tirx

from tvm_ops.kernels.conv.moments import Moments
from tvm_ops.kernels.conv.operands import GatherOperands
from tvm_ops.kernels.conv.term_by_term import Borders
from tvm_ops.kernels.direct.patch import Patch, Place
from tvm_ops.kernels.direct.tiling import DirectTiling
from tvm_ops.kernels.stages.axes import At, Coordinates, Stage, Task, each, flatten, memory, stage, unflatten
from tvm_ops.kernels.stages.findings import Finding
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.markers import Expr, all_of, at_most, index, lowered, only_if, put, with_producers
from tvm_ops.kernels.stages.micro_kernel import Factors, micro_kernel
from tvm_ops.kernels.stages.packing import word_dtype
from tvm_ops.kernels.stages.prefetch import fetching, fetching_cell, lines_from, with_prefetches
from tvm_ops.kernels.stages.views import Box
from tvm_ops.machine.table import LINE_BYTES
from tvm_ops.problem.sizes import ceil_div, is_open, round_up


class DirectGather:
    """One task: `patch`, and then for each phase and register tile `sums` and `result`."""

    block: Stage

    def __init__(self, tiling: DirectTiling) -> None:
        self.tiling, self.sweeps = tiling, tiling.geometry.sweeps
        blocks, groups = each("block", tiling.blocks), {"group": tiling.groups}
        # Tasks go in the order of memory, where a group's planes lie together.
        grid = groups | blocks if tiling.geometry.source.planar else blocks | groups
        self.task = task = Task(**grid, chunk=tiling.chunks)
        self.operands = GatherOperands(tiling.problem, tiling.machine, tiling.streamed, self._moments())
        # A zero that stands for no term at all must not meet a non-finite weight.
        self.borders = (
            Borders(self.operands) if tiling.padded and tiling.problem.sum_dtype != "int32" else None
        )
        self.source = self.operands.source_in(tiling.word)
        # Weights are packed in the order that the sum reads them.
        panel = self._in_order_of_sum(tiling.geometry.kernel) | {"filter": tiling.tile_filters}
        self.packed = memory(
            "packed", {"group": tiling.groups, "panel": tiling.filter_tiles} | panel, word_dtype(tiling.word)
        )
        self.packing = self._packing()
        place = (task.each("block"), task.group, task.chunk, 0)
        self.patch = Patch(
            tiling,
            self.source,
            {},
            tiling.geometry.source_channels,
            tiling.planar_patch,
            lambda _: place,
            self._summed_width(),
        )

        _, phases_d, phases_h, phases_w = (sweep.phases for sweep in self.sweeps)
        # A turned row is read in whole vectors, which may run past the block's last position.
        cells = tiling.units * tiling.width_lanes * phases_w
        if tiling.turned:
            cells += round_up(tiling.row_cells, tiling.turn_lanes) - tiling.row_cells
        self.row_tiles = ceil_div(cells, tiling.rows * tiling.width_lanes * phases_w)
        self.planes = {"phase_d": phases_d, "phase_h": phases_h}
        outer = self.planes | {
            "filter_tile": tiling.chunk_tiles,
            "row_tile": self.row_tiles,
            "phase_w": phases_w,
        }

        # The next task that reads another patch.
        grid = {axis: count for axis, count in task.grid.items() if axis != "chunk" or self.patch.grouped}
        number = flatten([task[axis] for axis in grid], list(grid.values())) + 1
        self.following = Coordinates.of({}, 1, lambda _: number, list(grid.values()))
        self.fetches = self.patch.prefetches(outer, self._following_place) if tiling.source_per_tile else []

        steps = self._in_order_of_sum([sweep.taps for sweep in self.sweeps[1:]])
        self.sums = micro_kernel(outer, tiling, steps, tiling.word, self._factors, self.fetches)
        self.result = (
            self._turned_result() if tiling.turned else stage("result", self.sums.axes, self._result)
        )
        self.launch = self.operands.launch(task, self.result)

    def _summed_width(self) -> Expr | None:
        tiling = self.tiling
        if not tiling.skipping[3]:
            return None
        left, step = (
            lowered(self.sweeps[3].positions) - self.task.block_w * tiling.block[3],
            tiling.tile_width,
        )
        return (left + step - 1) // step * step

    def _tile_starts_inside(self, at: At) -> list[Expr]:
        firsts = self._in_volume(self._position(at.row_tile * self.tiling.rows, 0))
        places = zip(firsts, self.sweeps, self.tiling.skipping, strict=True)
        return [first < lowered(sweep.positions) for first, sweep, skips in places if skips]

    def _in_order_of_sum(self, taps: Sequence[int]) -> dict[str, int]:
        word = {"word": self.tiling.words}
        return word | each("tap", taps) if self.tiling.planar_patch else each("tap", taps) | word

    def _following_place(self, at: At) -> Place:
        task = At(zip(self.task.grid, self.following(at), strict=False))
        return task.each("block"), task.group, task.get("chunk", 0), 0

    def _packing(self) -> Launch:
        tiling, geometry = self.tiling, self.tiling.geometry
        task = Task(group=tiling.groups, panel=tiling.filter_tiles, run=tiling.words // tiling.packed_words)

        def pack(at: At) -> Expr:
            word = task.run * tiling.packed_words + at.word
            first = task.panel * tiling.tile_filters + at.column * tiling.filter_lanes
            # Filters past the last repeat it, or the last vector. Their sums are never stored.
            owner, end = task.group, tiling.filter_tiles * tiling.tile_filters
            if tiling.packed_words > 1:
                target = at_most(first, tiling.filters - tiling.lanes, end - tiling.lanes) + at.lane
            else:
                target = at_most(first + at.lane, tiling.filters - 1, end - 1)
            if tiling.across == "groups":
                owner, target = target // geometry.target_channels, target % geometry.target_channels
            value = self.operands.read_weight(tiling.word, owner, word, target, at.each("tap"))
            halves = (
                [tirx.reinterpret("float32", half) for half in (value, value << 16)]
                if self.borders and tiling.word.size > 1
                else [value]
            )
            stored = put(
                self.packed(at, **task, word=word, filter=at.column * tiling.filter_lanes + at.lane), value
            )
            return sum(map(Finding.SOME_TERMS.note_unless_finite, halves), stored) if self.borders else stored

        axes = each("tap", geometry.kernel) | {"column": tiling.columns, "word": tiling.packed_words}
        return Launch(task, stage("pack", axes | {"lane": tiling.filter_lanes}, pack))

    def _position(self, unit: Expr, lane: Expr) -> list[Expr]:
        """Within the block."""
        n, d, h, w = unflatten(unit, self.tiling.unit_block)
        return [n, d, h, w * self.tiling.lanes + lane if self.tiling.across == "width" else w]

    def _in_volume(self, position: Sequence[Expr]) -> list[Expr]:
        places = zip(self.task.each("block"), self.tiling.block, position, strict=True)
        return [block * size + within for block, size, within in places]

    def _filter(self, at: At) -> Expr:
        """Within the register tile."""
        return at.column if self.tiling.across == "width" else at.column * self.tiling.lanes + at.lane

    def _factors(self, at: At) -> Factors:
        tiling, sweeps, task = self.tiling, self.sweeps, self.task
        phases, taps, first_unit = (0, *at.each("phase")), (0, *at.each("tap")), at.row_tile * tiling.rows
        unit = at_most(first_unit + at.row, tiling.units - 1, round_up(tiling.units, tiling.rows) - 1)
        position, panel = (
            self._position(unit, at.lane),
            task.chunk * lowered(tiling.chunk_tiles) + at.filter_tile,
        )
        cells = [
            at_most(place, sweep.positions - 1, blocks * size - 1) * sweep.step
            + sweep.first(phase)
            + tap * sweep.spacing
            for sweep, blocks, size, place, phase, tap in zip(
                sweeps, tiling.blocks, tiling.block, self._in_volume(position), phases, taps, strict=True
            )
        ]
        if tiling.staged:
            source = self.patch.read(at, position, phases, taps, at.word, self._filter(at))
        elif tiling.across == "width":
            source = self._row_in_place(at, cells, self._in_volume(position)[3])
        else:
            channel = task.group * lowered(tiling.geometry.source_channels) + at.word * tiling.word.size
            source = self.source.cell((cells[0], channel, *cells[1:])).astype(word_dtype(tiling.word))
        kernel_taps = [sweep.tap(phase, tap) for sweep, phase, tap in zip(sweeps, phases, taps, strict=True)]
        weight = self.packed(
            at, **each("tap", kernel_taps[1:]), group=task.group, panel=panel, filter=self._filter(at)
        )

        needed = [first_unit < tiling.units, panel * tiling.tile_filters < lowered(tiling.filters)]
        needed += self._tile_starts_inside(at) if tiling.turned else []
        firsts = self._in_volume(self._position(first_unit, 0))
        for sweep, phase, tap in zip(sweeps, phases, taps, strict=True):
            needed += sweep.has_tap(phase, tap)
        if tiling.source_per_step and tiling.across != "width":
            weight = self._with_prefetches(at, firsts, weight)
        if tiling.fetches_weights:
            weight = self._fetching_weights(at.moved(**each("tap", kernel_taps[1:])), panel + 1, weight)
        return Factors(source, weight, needed)

    def _fetching_weights(self, at: At, panel: Expr, value: Expr) -> Expr:
        """Half of a block's row tiles share out the panel, since an open size may leave the rest empty."""
        tiling = self.tiling
        share = ceil_div(tiling.tile_filters, ceil_div(self.row_tiles, 2))
        first = (at.row_tile * lowered(tiling.words) + at.word) * share
        for line, offset in enumerate(range(0, share, LINE_BYTES // tiling.item_bytes)):
            cell = self.packed(at, group=self.task.group, panel=panel, word=0, filter=first + offset)
            value = fetching_cell(
                cell, all_of(tirx.EQ(at.row, index(line % tiling.rows)), at.column < 1), value
            )
        return value

    def _row_in_place(self, at: At, cells: Sequence[Expr], position: Expr) -> Expr:
        """A vector of one channel's cells, masked at the row's end. It fetches the same of a later block."""
        tiling, width, (n, d, h, _) = self.tiling, self.sweeps[3], cells
        channel = self.task.group * lowered(tiling.geometry.source_channels) + at.word
        w, (*_, down, along) = width.source_cell(position, at.tap_w), tiling.prefetch_distance
        value = self.source.read((n, channel, d, h, w), tiling.word.part, position < lowered(width.positions))
        later = (n, channel, d, h + down * self.sweeps[2].step, w + along)
        return fetching(self.source, later, at.column < 1, value) if tiling.source_per_step else value

    def _with_prefetches(self, at: At, firsts: Sequence[Expr], value: Expr) -> Expr:
        """The register tiles at the same positions share out the source of a later block's, in order."""
        tiling, width = self.tiling, self.sweeps[3]
        # Where their count is open, each tile of filters repeats the first one's prefetches.
        filter_tiles = {} if is_open(tiling.chunk_tiles) else {"filter_tile": tiling.chunk_tiles}
        turns = self.planes | filter_tiles | {"phase_w": width.phases, "tap_w": width.taps}
        share = ceil_div(tiling.rows * width.step * tiling.word.size, math.prod(turns.values()))
        step = flatten([*(at[axis] for axis in turns), at.word], [*turns.values(), tiling.words])
        n, d, h, w = (
            (first + distance) * sweep.step + sweep.first(0) + tap * sweep.spacing
            for sweep, first, distance, tap in zip(
                self.sweeps, firsts, tiling.prefetch_distance, (0, at.tap_d, at.tap_h, 0), strict=True
            )
        )
        lines, parts = [], self.source.behind(Box((1,) * 5, lambda _: ()))
        for view in [view for view, _ in parts] if parts[1:] else [self.source]:
            own = (
                ceil_div(share * view.strided.shape[1], self.source.strided.shape[1]) if parts[1:] else share
            )
            lines += lines_from(view, (n, step * lowered(own), d, h, w), share)
        return with_prefetches(tiling.rows, at, lines, value)

    def _target_cell(
        self, at: At, rows: Sequence[Expr], cell: Expr, filter_: Expr
    ) -> tuple[list[Expr], Expr]:
        """And whether it is the target's. `rows` and `cell` count in the block, and `filter_` in the task."""
        tiling, task = self.tiling, self.task
        n, d, h, _ = self._in_volume([*rows, 0])
        d, h = d * self.sweeps[1].phases + at.phase_d, h * self.sweeps[2].phases + at.phase_h
        filter_ = task.chunk * lowered(tiling.chunk_filters) + filter_
        place = [
            n,
            task.group * lowered(tiling.filters) + filter_,
            d,
            h,
            task.block_w * tiling.row_cells + cell,
        ]
        return place, all_of(
            filter_ < tiling.filters if tiling.groups > 1 else True, self.operands.target.inside(place)
        )

    def _cell_of_sum(self, at: At) -> tuple[list[Expr], Expr]:
        unit = at.row_tile * self.tiling.rows + at.row
        *rows, w = self._position(unit, at.lane)
        filter_ = at.filter_tile * self.tiling.tile_filters + self._filter(at)
        place, inside = self._target_cell(at, rows, w * self.sweeps[3].phases + at.phase_w, filter_)
        return place, all_of(unit < self.tiling.units, inside)

    def _result(self, at: At) -> Expr:
        place, inside = self._cell_of_sum(at)
        needed = [*map(with_producers, self._tile_starts_inside(at))]
        if self.tiling.across == "width":  # even an empty masked store disturbs a line that is being streamed
            needed.append(self._cell_of_sum(at.moved(lane=0))[1])
        total = self._fetching_residual(place, self.sums(at))
        written = only_if(all_of(*needed), self.operands.finish(total, place, inside))
        if not self.operands.moments:
            return written
        # A column of the register tile is added up there, when its first row is written.
        rows = [at.moved(row=row) for row in range(self.tiling.rows)]
        sums = [(self.sums(row), self._cell_of_sum(row)[1]) for row in rows]
        in_group = place[1] < (self.task.group + 1) * lowered(self.tiling.filters)
        return written + self.operands.moments.added(place[1], sums, all_of(at.row < 1, in_group))

    def _fetching_residual(self, place: Sequence[Expr], value: Expr) -> Expr:
        """That of a later block. The hardware follows too few of a register tile's loads."""
        if not (self.operands.residual and self.tiling.fetches_residual):
            return value
        n, channel, d, h, w = place
        *_, down, along = self.tiling.prefetch_distance
        return fetching(self.operands.residual, (n, channel, d, h + down, w + along), True, value)

    def _turned_result(self) -> Stage:
        tiling, phases = self.tiling, self.sweeps[3].phases

        def gather(at: At) -> Expr:
            unit, within = at.position // tiling.width_lanes, at.filter % tiling.tile_filters
            return self.sums(
                at, filter_tile=at.filter // tiling.tile_filters, row_tile=unit // tiling.rows,
                row=unit % tiling.rows, column=within // tiling.filter_lanes,
                lane=(at.position if tiling.across == "width" else within) % tiling.lanes,
            )  # fmt: skip

        cells = {"position": self.row_tiles * tiling.rows * tiling.width_lanes, "phase_w": phases}
        filters = {"filter": tiling.chunk_filters}
        own = filters | cells if tiling.across == "width" else cells | filters
        self.block = stage("block", self.planes | own, gather, whole_from=next(iter(own)))

        def result(at: At) -> Expr:
            *rows, w = at.each("cell")
            cell = flatten(rows, tiling.block[:3]) * tiling.row_cells + w
            place, inside = self._target_cell(at, rows, w, at.filter)
            total = self.block(at, position=cell // phases, phase_w=cell % phases)
            written = self.operands.finish(total, place, all_of(w < tiling.row_cells, inside))
            target = tiling.geometry.target
            if not is_open(target.shape[4]):
                return written
            step = tiling.turn_lanes if target.planar else 4
            return only_if(
                with_producers(place[4] - w + w // step * step < lowered(target.shape[4])), written
            )

        row = round_up(tiling.row_cells, tiling.turn_lanes)
        return stage("result", self.planes | each("cell", (*tiling.block[:3], row)) | filters, result)

    def _moments(self) -> Moments | None:
        tiling, task = self.tiling, self.task
        if not tiling.problem.epilogue.has_moments:
            return None
        block, start = (
            flatten(task.each("block")[1:], tiling.blocks[1:]),
            task.group * lowered(tiling.filters),
        )
        filters = (
            start + task.chunk * lowered(tiling.chunk_filters),
            tiling.chunk_filters,
            start + lowered(tiling.filters),
        )
        return Moments(
            tiling.problem, math.prod(tiling.blocks[1:]), task.block_n, block, *filters, tiling.lanes
        )

    @property
    def channel_lanes(self) -> int:
        """Of a result that is turned from rows to channels."""
        filters, vector = self.tiling.chunk_filters, self.tiling.vector
        return filters if filters < vector else math.gcd(filters, vector)
