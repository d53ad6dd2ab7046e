"""A formula at every cell of a volume."""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from tvm_ops.problem.base import Operand, Problem
from tvm_ops.problem.formula import CASTS, Formula, source, substituted
from tvm_ops.problem.sizes import Extent


@dataclass(frozen=True)
class Elementwise(Problem):
    """y = formula(x0, x1...), in float32, or in float64 if an operand is that or a wide integer.

    `spans` names the axes that each input has in full: "NCDHW" for a volume, "C" for a vector by channel, ""
    for a scalar. It is broadcast along the others. All operands share one layout. An integer result is
    rounded to even and saturated. y may be an input's memory, if that spans all axes and has y's type.

    If it `wraps`, types are ONNX's instead. Each input keeps its own, but for 16-bit floats, and the formula
    is `typed`. A cast to an integer is x86's, as in PyTorch and ONNX Runtime: the fraction is dropped, what
    32 bits cannot hold (for a wider type, 64) becomes their least value, and the low bits are kept.
    """

    op: ClassVar[str] = "elementwise"
    extent_fields = ("batch", "size", "channels")

    batch: Extent
    channels: Extent
    size: tuple[Extent, Extent, Extent]
    formula: Formula
    spans: tuple[str, ...] = ("NCDHW",)
    _: KW_ONLY
    layout: str = "NCDHW"
    dtypes: tuple[str, ...] = ()  # of the inputs; with none, all are float32
    out_dtype: str = "float32"
    wraps: bool = False

    def __post_init__(self) -> None:
        substituted(self.formula, [source(number) for number in range(len(self.spans))])
        if self.dtypes and len(self.dtypes) != len(self.spans):
            raise ValueError(f"{len(self.spans)} inputs cannot have {len(self.dtypes)} types")
        if not set("".join(self.spans)) <= set("NCDHW"):
            raise ValueError(f"an input spans some of the axes NCDHW, not {self.spans!r:.80}")

    @property
    def y(self) -> Operand:
        return Operand("y", (self.batch, self.channels, *self.size), self.out_dtype, self.layout)

    @property
    def inputs(self) -> tuple[Operand, ...]:
        def shape(span: str) -> tuple[Extent, ...]:
            return tuple(n if axis in span else 1 for axis, n in zip("NCDHW", self.y.shape, strict=True))

        pairs = zip(self.spans, self.dtypes or ("float32",) * len(self.spans), strict=True)
        return tuple(
            Operand(f"x{number}", shape(span), dtype, self.layout)
            for number, (span, dtype) in enumerate(pairs)
        )

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return (self.y,)

    @property
    def work_dtype(self) -> str:
        wide = {"float64", "int32", "int64"} & {*self.dtypes, self.out_dtype}
        return "float64" if wide and not self.wraps else "float32"

    @property
    def read_dtypes(self) -> list[str]:
        """The types in which the formula takes its inputs."""
        return [x.dtype if self.wraps and x.dtype in CASTS else self.work_dtype for x in self.inputs]
