"""Pooling of every kind as layers."""

import math
from dataclasses import dataclass
from typing import Any

from tvm_ops.problem import arguments
from tvm_ops.problem.axes import in_3d, simplest_layout, sliding_axes
from tvm_ops.problem.base import Axis, Problem
from tvm_ops.problem.pool import AdaptivePool, Pool
from tvm_ops.workloads.volume import VolumeLayer, WindowLayer, in_every_rank


@dataclass(frozen=True, kw_only=True)
class PoolLayer(WindowLayer):
    """What pooling over sliding windows has in common. A subclass gives the fields of its own kind."""

    ceil_mode: bool = False

    def normalise(self) -> None:
        super().normalise()
        self.parse("ceil_mode", arguments.flag)
        # A window is nearly all padding by then, and no weight's size bounds the work, as in a convolution.
        if math.prod(self.kernel) > (most := max(2**20, 8 * math.prod(self.size))):
            raise ValueError(f"kernel {self.kernel} has too many taps: at most {most} for size {self.size}")
        if self.padding == "same":
            return
        for taps, gap, pad in zip(self.kernel, self.dilation, self.padding, strict=True):
            if isinstance(pad, int) and pad > ((taps - 1) * gap + 1) // 2:
                raise ValueError(f"padding must be at most half of kernel {self.kernel}, not {self.padding}")

    @property
    def windows(self) -> tuple[tuple[Axis, ...], tuple[int, ...]]:
        """The axes, and the padding after each."""
        stride = self.stride or self.kernel
        return sliding_axes(self.size, self.kernel, stride, self.dilation, self.padding, self.ceil_mode)

    @property
    def out_size(self) -> tuple[int, ...]:
        return tuple(axis.out for axis in self.windows[0])

    def pool(self, kind: Any, which: str, **fields: Any) -> Pool:
        return Pool(
            kind, self.batch, self.stored_channels, in_3d(self.windows[0], Axis()),
            backward=which.startswith("data"), x_dtype=self.dtype, y_dtype=self.result_dtype,
            layout=simplest_layout(self.layout, self.in_channels, self.size, self.out_size), **fields,
        )  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class MaxPoolLayer(PoolLayer):
    """Pass "argmax" is "forward" with indices. "data" reads those, and "data_from_x" finds them again."""

    ops = in_every_rank("max_pool")
    all_passes = ("forward", "argmax", "data", "data_from_x")

    def problem(self, which: str) -> Problem:
        return self.pool("max", which, indices=which in ("argmax", "data"))


@dataclass(frozen=True, kw_only=True)
class AvgPoolLayer(PoolLayer):
    ops = in_every_rank("avg_pool")
    all_passes = ("forward", "data")

    count_include_pad: bool = True
    divisor_override: int | None = None

    def normalise(self) -> None:
        super().normalise()
        self.parse("count_include_pad", arguments.flag)
        self.parse("divisor_override", arguments.integer, -arguments.MAX_EXTENT)
        if self.divisor_override == 0:
            raise ValueError("divisor_override must be None or an integer other than 0, not 0")

    def problem(self, which: str) -> Problem:
        counts_padding = self.count_include_pad and self.divisor_override is None
        counted_after = in_3d(self.windows[1], 0) if counts_padding else None
        return self.pool("avg", which, divisor=self.divisor_override, counted_after=counted_after)


@dataclass(frozen=True, kw_only=True)
class LpPoolLayer(PoolLayer):
    ops = in_every_rank("lp_pool")
    all_passes = ("forward", "data")

    p: float

    def normalise(self) -> None:
        super().normalise()
        self.parse("p", arguments.real)
        if self.p < 1e-6:
            raise ValueError(f"p must be positive, and at least 1e-06, not {self.p}")

    def problem(self, which: str) -> Problem:
        return self.pool("lp", which, power=self.p)


@dataclass(frozen=True, kw_only=True)
class AdaptivePoolLayer(VolumeLayer):
    """The passes are those of max and average pooling. None in `output_size` keeps that axis's size."""

    ops = in_every_rank("adaptive_avg_pool", "adaptive_max_pool")

    output_size: Any

    def normalise(self) -> None:
        super().normalise()
        given = zip(arguments.spread("output_size", self.output_size, self.rank), self.size, strict=True)
        self.assign(
            "output_size",
            tuple(size if out is None else arguments.integer("output_size", out) for out, size in given),
        )

    @property
    def out_size(self) -> tuple[int, ...]:
        return self.output_size

    @property
    def all_passes(self) -> tuple[str, ...]:
        return ("forward", "argmax", "data", "data_from_x") if "max" in self.op else ("forward", "data")

    def problem(self, which: str) -> Problem:
        is_max = "max" in self.op
        return AdaptivePool(
            "max" if is_max else "avg", self.batch, self.stored_channels,
            in_3d(self.size, 1), in_3d(self.out_size, 1),
            backward=which.startswith("data"), indices=is_max and which in ("argmax", "data"),
            layout=simplest_layout(self.layout, self.in_channels, self.size, self.out_size),
            x_dtype=self.dtype, y_dtype=self.result_dtype,
        )  # fmt: skip
