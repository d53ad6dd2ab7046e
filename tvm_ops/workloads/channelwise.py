"""Local response normalisation and reordering as layers."""

from dataclasses import dataclass

from tvm_ops.problem import arguments
from tvm_ops.problem.arguments import FLOATS
from tvm_ops.problem.axes import in_3d, simplest_layout
from tvm_ops.problem.base import ITEM_BYTES, Problem
from tvm_ops.problem.channelwise import Lrn, Reorder
from tvm_ops.workloads.volume import VolumeLayer


@dataclass(frozen=True, kw_only=True)
class AnyRankLayer(VolumeLayer):
    """`size` lists one to three axes."""

    @property
    def rank(self) -> int:
        return min(max(len(self.size), 1), 3) if arguments.is_sequence(self.size) else 1


@dataclass(frozen=True, kw_only=True)
class LrnLayer(AnyRankLayer):
    """`window` is the argument that `lrn` calls size."""

    ops = ("lrn",)
    all_passes = ("forward", "data")

    window: int
    alpha: float = 1e-4
    beta: float = 0.75
    k: float = 1.0

    def normalise(self) -> None:
        super().normalise()
        self.parse("window", arguments.integer, 1, arguments.MAX_WINDOW)
        for name in ("alpha", "beta", "k"):
            self.parse(name, arguments.real)

    def problem(self, which: str) -> Problem:
        return Lrn(
            self.batch, self.stored_channels, in_3d(self.size, 1),
            self.window // 2, (self.window - 1) // 2, self.alpha / self.window, self.beta, self.k,
            backward=which == "data",
            layout=simplest_layout(self.layout, self.in_channels, self.size),
            dtype=self.dtype, out_dtype=self.result_dtype,
        )  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class ReorderLayer(AnyRankLayer):
    ops = ("reorder",)
    all_passes = ("forward",)

    out_layout: str

    def normalise(self) -> None:
        super().normalise()
        self.parse("out_layout", arguments.layout_of, self.rank)

    def normalise_types(self) -> None:
        self.parse("dtype", arguments.dtype_of, ITEM_BYTES)
        if self.dtype in FLOATS:
            super().normalise_types()
        else:
            self.parse("out_dtype", arguments.dtype_of, (self.dtype,))

    def problem(self, which: str) -> Problem:
        source, target = (
            simplest_layout(each, self.in_channels, self.size) for each in (self.layout, self.out_layout)
        )
        shape = (self.batch, self.in_channels, in_3d(self.size, 1))
        return Reorder(*shape, target, layout=source, dtype=self.dtype, out_dtype=self.result_dtype)
