"""Convolution and deconvolution as layers."""

import functools
import itertools
from dataclasses import dataclass, replace
from typing import Any, Self

from tvm_ops.problem import arguments
from tvm_ops.problem.arguments import FLOATS, axis_letters
from tvm_ops.problem.axes import in_3d, simplest_layout, sliding_axes, transposed_axes
from tvm_ops.problem.base import Axis, Problem
from tvm_ops.problem.channelwise import ChannelSum
from tvm_ops.problem.conv import PRECISIONS, Conv, in_precision
from tvm_ops.problem.fusion import Activation, Epilogue
from tvm_ops.workloads.volume import WindowLayer, in_every_rank

QUANTISED_INPUTS = ("uint8", "int8")
QUANTISED_RESULTS = ("int32", "float32", "int8", "uint8")


@dataclass(frozen=True, kw_only=True)
class ConvLayer(WindowLayer):
    """`dtype` and `layout` hold for the input and its gradient, and the `out_` ones for the output's."""

    ops = in_every_rank("conv", "deconv")

    out_channels: int
    stride: Any = 1
    groups: int = 1
    output_padding: Any = None
    weight_dtype: Any = None
    out_layout: str | None = None
    weight_layout: str | None = None
    bias: bool = False
    scale: bool = False
    activation: Any = None
    precision: str = "single"

    def normalise(self) -> None:
        self.parse("bias", arguments.flag)
        self.parse("scale", arguments.flag)
        super().normalise()
        self.parse("out_channels", arguments.integer)
        self.parse("stride", arguments.per_axis, self.rank, 1, arguments.MAX_STEP)
        self.parse("groups", arguments.integer)
        self.parse("output_padding", arguments.per_axis, self.rank, 0)
        self.parse("out_layout", arguments.layout_of, self.rank)
        self.parse("activation", _activation_of)
        self.parse("precision", arguments.one_of, PRECISIONS)
        if self.weight_layout is not None:
            self.assign("weight_layout", arguments.weight_layout_of(self.weight_layout, self.rank))
        if any(self.output_padding or ()) and not self.transposed:
            raise ValueError(f"output_padding is for a deconvolution, not {self.op}")
        if self.in_channels % self.groups or self.out_channels % self.groups:
            raise ValueError(
                f"groups must divide the {self.in_channels} input and {self.out_channels} output "
                f"channels, and {self.groups} does not"
            )
        # What follows from the other fields is left unsaid, so that it follows a change to them too.
        for field, implied in self._implied.items():
            if getattr(self, field) == implied:
                self.assign(field, None)

    def normalise_types(self) -> None:
        self.parse("dtype", arguments.dtype_of, FLOATS + QUANTISED_INPUTS)
        self.parse("weight_dtype", arguments.dtype_of, ("int8",) if self.quantised else FLOATS)
        self.parse("out_dtype", arguments.dtype_of, QUANTISED_RESULTS if self.quantised else FLOATS)
        if not self.quantised:
            weight = self._given("weight_dtype")
            arguments.check_mixable(dtype=self.dtype, weight_dtype=weight, out_dtype=self.result_dtype)
        if self.scale and self.dtype == "float64":
            raise TypeError("scale is for float32, 16-bit and integer inputs, not float64")

    @property
    def transposed(self) -> bool:
        return self.op.startswith("deconv")

    @property
    def quantised(self) -> bool:
        return self.dtype in QUANTISED_INPUTS

    @property
    def _implied(self) -> dict[str, Any]:
        if self.quantised:
            result = "float32" if self.scale else "int32"
        else:
            result = self.dtype if self.weight_dtype in (None, self.dtype) else "float32"
        return {
            "weight_dtype": "int8" if self.quantised else self.dtype,
            "out_dtype": result,
            "out_layout": self.layout,
            "weight_layout": ("IO" if self.transposed else "OI") + axis_letters(self.rank),
            "output_padding": (0,) * self.rank,
        }

    def _given(self, field: str) -> Any:
        return getattr(self, field) or self._implied[field]

    @property
    def result_dtype(self) -> str:
        return self._given("out_dtype")

    @property
    def bias_dtype(self) -> str:
        if self.quantised:
            return "float32" if self.scale else "int32"
        return "float64" if self.dtype == "float64" else "float32"

    @property
    def axes(self) -> tuple[Axis, ...]:
        window = (self.size, self.kernel, self.stride, self.dilation, self.padding)
        return _axes_of(self.transposed, window, self.output_padding or (0,) * self.rank)

    @property
    def out_size(self) -> tuple[int, ...]:
        return tuple(axis.size if self.transposed else axis.out for axis in self.axes)

    @property
    def all_passes(self) -> tuple[str, ...]:
        return ("forward",) if self.quantised else ("forward", "data", "weights", "bias")

    @property
    def problems(self) -> dict[str, Problem]:
        usual = [which for which in self.all_passes if which != "bias" or self.bias]
        return {which: self.problem(which) for which in self.passes or usual}

    def problem(self, which: str) -> Problem:
        weight_dtype = self._given("weight_dtype")
        layout = simplest_layout(self.layout, self.in_channels, self.size)
        out_layout = simplest_layout(self._given("out_layout"), self.out_channels, self.out_size)
        if which == "bias":
            shape = (self.batch, self.out_channels, in_3d(self.out_size, 1))
            return ChannelSum(*shape, layout=out_layout, dtype=self.result_dtype, out_dtype=weight_dtype)
        x, y = (self.in_channels, layout, self.dtype), (self.out_channels, out_layout, self.result_dtype)
        contraction: Any = which
        if self.transposed:
            x, y, contraction = y, x, {"forward": "data", "data": "forward"}.get(which, which)
        epilogue = Epilogue()
        if which == "forward":
            slope = self.activation and (0.0 if self.activation == "relu" else self.activation[1])
            epilogue = Epilogue(
                self.bias_dtype if self.bias else None, self.scale, Activation.of_slope(slope)
            )
        problem = Conv(
            contraction, self.batch, x[0], y[0], in_3d(self.axes, Axis()), self.groups,
            x_layout=x[1], y_layout=y[1], weight_layout=self._weight_order(x[0], y[0]),
            x_dtype=x[2], y_dtype=y[2], weight_dtype=weight_dtype, epilogue=epilogue,
        )  # fmt: skip
        return in_precision(problem, self.precision)

    def in_precision(self, precision: str) -> Self:
        return replace(self, precision=precision)

    def algorithm_of(self, which: str) -> str:
        return "auto" if which == "bias" else self.algorithm

    def operand_names(self, which: str) -> list[str]:
        return {
            "forward": ["x", "weight", *["bias"] * self.bias, *["scale"] * self.scale, "y"],
            "data": ["grad_y", "weight", "grad_x"],
            "weights": [*(("grad_y", "x") if self.transposed else ("x", "grad_y")), "grad_weight"],
            "bias": ["grad_y", "grad_bias"],
        }[which]

    def _weight_order(self, channels: int, filters: int) -> str:
        """In the contraction's letters. Of the orders that differ only in unit axes, always the same one."""
        order = self._given("weight_layout")
        if self.transposed:
            order = order.translate(str.maketrans("OI", "IO"))
        extents = dict(zip("OIDHW", (filters, channels // self.groups, *in_3d(self.kernel, 1)), strict=True))
        return _first_order_with("".join(letter for letter in order if extents[letter] > 1))


@functools.cache
def _first_order_with(letters: str) -> str:
    orders = map("".join, itertools.permutations("OIDHW"))
    return next(each for each in orders if "".join(letter for letter in each if letter in letters) == letters)


@functools.lru_cache(64)
def _axes_of(transposed: bool, window: tuple[Any, Any, Any, Any, Any], extra: Any) -> tuple[Axis, ...]:
    """Checking one call asks for these twenty times."""
    return transposed_axes(*window, extra) if transposed else sliding_axes(*window)[0]


def _activation_of(name: str, value: Any) -> str | tuple[str, float]:
    if isinstance(value, str) and value.strip().lower() == "relu":
        return "relu"
    if isinstance(value, tuple | list) and len(value) == 2 and str(value[0]).lower() == "leaky_relu":
        return ("leaky_relu", arguments.real(f"the slope of {name}", value[1]))
    raise ValueError(f"{name} must be None, 'relu' or ('leaky_relu', slope), not {arguments.shown(value)}")
