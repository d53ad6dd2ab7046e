"""Reads a chain of Relax calls (an operator, then perhaps a bias and an activation) as one Problem."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from tvm import relax

from tvm_ops.problem.base import Axis, Problem
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.fusion import Activation, Epilogue
from tvm_ops.problem.pool import Pool

CONVS = ("relax.nn.conv3d", "relax.nn.conv3d_transpose")
POOLS = ("relax.nn.max_pool3d", "relax.nn.avg_pool3d")
ACTIVATIONS = ("relax.nn.relu", "relax.nn.leakyrelu")
ADD = "relax.add"

_FLOATS = ("float32", "bfloat16", "float16")  # Relax's integer operators wrap where oneDNN's saturate
_LAYOUTS = ("NCDHW", "NDHWC")


class NotOffloadable(Exception):
    """The calls have no Problem, and stay with TVM."""


def read(chain: Sequence[tuple[relax.Var, relax.Call]]) -> tuple[Problem, list[relax.Expr]]:
    """The problem of these bindings, in the order that they run, and the value of each of its inputs."""
    (result, first), *rest = chain
    if first.op.name in POOLS:
        return _pool(first), [first.args[0]]
    problem, inputs = _conv(first), list(first.args)
    for variable, call in rest:
        if call.op.name == ADD:
            bias = call.args[1] if call.args[0].same_as(result) else call.args[0]
            _require(_is_per_channel(bias, problem) and not bias.same_as(result))
            problem = dataclasses.replace(problem, epilogue=Epilogue(_dtype(bias)))
            inputs.append(bias)
        else:
            slope = 0.0 if call.op.name == "relax.nn.relu" else float(call.attrs.alpha)
            epilogue = dataclasses.replace(problem.epilogue, activation=Activation.of_slope(slope))
            problem = dataclasses.replace(problem, epilogue=epilogue)
        result = variable
    return problem, inputs


def _conv(call: relax.Call) -> Conv:
    attrs, (source, weight) = call.attrs, call.args
    sides = [(source, attrs.data_layout), (call, attrs.out_layout)]
    weight_layout, transposed = str(attrs.kernel_layout), call.op.name == CONVS[1]
    _require(sorted(weight_layout) == sorted("OIDHW"))
    if transposed:  # the gradient of a convolution, whose filters are this one's inputs
        sides.reverse()
        weight_layout = weight_layout.translate(str.maketrans("OI", "IO"))
    (x, x_layout), (y, y_layout) = sides
    (batch, channels, *size), (_, filters, *out) = _volume(x, x_layout), _volume(y, y_layout)
    kernel = _in_order(weight, weight_layout, "DHW")
    return Conv(
        "data" if transposed else "forward", batch, channels, filters, _axes(size, out, kernel, attrs),
        int(attrs.groups), str(x_layout), str(y_layout), weight_layout, _dtype(x), _dtype(y), _dtype(weight),
    )  # fmt: skip


def _pool(call: relax.Call) -> Pool:
    attrs, (x,) = call.attrs, call.args
    _require(attrs.layout == attrs.out_layout)
    (batch, channels, *size), (_, _, *out) = _volume(x, attrs.layout), _volume(call, attrs.layout)
    is_max = call.op.name == POOLS[0]
    depth, height, width = map(int, attrs.padding[3:])
    return Pool(
        "max" if is_max else "avg", batch, channels, _axes(size, out, attrs.pool_size, attrs),
        counted_after=(depth, height, width) if attrs.count_include_pad and not is_max else None,
        layout=str(attrs.layout), x_dtype=_dtype(x), y_dtype=_dtype(call),
    )  # fmt: skip


def _axes(size: list[int], out: list[int], kernel: Sequence[int], attrs: Any) -> tuple[Axis, Axis, Axis]:
    rows = zip(size, out, kernel, attrs.strides, attrs.dilation, attrs.padding[:3], strict=True)
    depth, height, width = (Axis(*map(int, row)) for row in rows)
    return depth, height, width


def _is_per_channel(bias: relax.Expr, problem: Conv) -> bool:
    result, shape = problem.outputs[0], _shape(bias)
    wanted = [result.shape[1] if letter == "C" else 1 for letter in result.layout]
    return [1] * (5 - len(shape)) + shape == wanted


def _volume(value: relax.Expr, layout: str) -> list[int]:
    _require(layout in _LAYOUTS)
    return _in_order(value, layout, "NCDHW")


def _in_order(value: relax.Expr, layout: str, letters: str) -> list[int]:
    return [_shape(value)[layout.index(letter)] for letter in letters]


def _shape(value: relax.Expr) -> list[int]:
    """A primitive is made for one shape, so every extent must be a positive constant."""
    extents = [getattr(extent, "value", 0) for extent in getattr(value.ty.shape, "values", [None])]
    _require(all(isinstance(extent, int) and extent > 0 for extent in extents))
    return extents


def _dtype(value: relax.Expr) -> str:
    _require(str(value.ty.dtype) in _FLOATS)
    return str(value.ty.dtype)


def _require(condition: bool) -> None:
    if not condition:
        raise NotOffloadable
