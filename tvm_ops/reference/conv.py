"""The three contractions, one tap at a time. A tap that falls on padding adds no term."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tvm_ops.problem.base import Axis
from tvm_ops.problem.conv import Conv
from tvm_ops.reference.base import Arrays, Sample, evaluate, make_inputs, random_array, sample, spread
from tvm_ops.reference.elementwise import activated


@evaluate.register
def _evaluate(problem: Conv, inputs: Arrays) -> tuple[np.ndarray, ...]:
    filters, channels, *size = problem.outputs[0].shape
    if problem.contraction == "weights":
        return (_weights_at(problem, inputs, np.arange(filters // problem.groups), np.arange(channels)),)
    target = _volume_at(problem, inputs, [np.arange(extent) for extent in size])
    if not problem.epilogue.moment_groups:
        return (target,)
    runs = target.reshape(problem.batch * problem.epilogue.moment_groups, -1)
    with np.errstate(invalid="ignore"):
        return target, runs.mean(axis=1), runs.var(axis=1)


@sample.register
def _sample(problem: Conv, inputs: Arrays) -> tuple[Sample, ...]:
    first, second, *size = problem.outputs[0].shape
    if problem.contraction == "weights":
        per_group = first // problem.groups
        filters, channels = spread(per_group, 6), spread(second, 6)
        in_every_group = np.add.outer(np.arange(0, first, per_group), filters).ravel()
        return ((np.ix_(in_every_group, channels), _weights_at(problem, inputs, filters, channels)),)
    if problem.epilogue.moment_groups:
        return tuple((..., output) for output in evaluate(problem, inputs))
    positions = [spread(extent, 10) for extent in size]
    return ((_on_last_axes(np.ix_(*positions)), _volume_at(problem, inputs, positions)),)


@make_inputs.register
def _make_inputs(problem: Conv, seed: int = 0, small_integers: bool = False) -> list[np.ndarray]:
    rng = np.random.default_rng(seed)
    arrays = {operand.name: random_array(operand, rng, small_integers) for operand in problem.inputs}
    terms, activation = problem.weight.elements // problem.outputs[0].shape[1], problem.epilogue.activation
    is_bounded = activation is not None and activation.kind in ("sigmoid", "tanh")
    if is_bounded and problem.sum_dtype != "int32" and not small_integers:
        # Sums near one, as a network has them. Large ones would saturate, and the rest keep their rounding.
        arrays["weight"] *= 2.0 ** -round(math.log2(terms) / 2)
    if problem.sum_dtype == "int32" and problem.epilogue.scaled:
        # Powers of two and quarters are exact in float32, so a tie rounds alike in any precision.
        # The scale brings most sums into the range of a byte and leaves some to saturate.
        exponent = 1 if small_integers else 7 + round(math.log2(terms) / 2)
        arrays["scale"] = np.exp2(-exponent - rng.integers(0, 3, arrays["scale"].shape)).astype(np.float32)
        if problem.epilogue.bias_dtype:
            arrays["bias"] = (rng.integers(-40, 40, arrays["bias"].shape) / 4).astype(
                problem.epilogue.bias_dtype
            )
    return [np.abs(array) + 1 if name.startswith("variance") else array for name, array in arrays.items()]


def _terms(axis: Axis, wanted: np.ndarray, forward: bool) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """For each tap with any term: which of the wanted results have one, and the source index of each."""
    for tap in range(axis.kernel):
        shift = tap * axis.dilation - axis.before
        if forward:
            source = wanted * axis.stride + shift
            real = (source >= 0) & (source < axis.size)
        else:
            source, rest = np.divmod(wanted - shift, axis.stride)
            real = (source >= 0) & (source < axis.out) & (rest == 0)
        if real.any():
            yield tap, np.flatnonzero(real), source[real]


@np.errstate(invalid="ignore", over="ignore")
def _volume_at(problem: Conv, inputs: Arrays, positions: list[np.ndarray]) -> np.ndarray:
    """The "forward" or "data" result on a grid of positions."""
    forward = problem.contraction == "forward"
    source = _grouped(problem, _source(problem, inputs))
    weight = inputs[1].reshape(problem.groups, -1, *inputs[1].shape[1:])
    weight = weight if forward else weight.swapaxes(1, 2)
    total = np.zeros((problem.batch, *weight.shape[:2], *map(len, positions)))
    per_axis = [_terms(axis, wanted, forward) for axis, wanted in zip(problem.axes, positions, strict=True)]
    for terms in itertools.product(*per_axis):
        tap, results, sources = zip(*terms, strict=True)
        cells = source[_on_last_axes(np.ix_(*sources))].astype(np.float64)
        product = weight[..., *tap].astype(np.float64) @ cells.reshape(*cells.shape[:3], -1)
        total[_on_last_axes(np.ix_(*results))] += product.reshape(*total.shape[:3], *cells.shape[3:])
    return _finish(problem, inputs, total.reshape(problem.batch, -1, *total.shape[3:]), positions)


def _named(problem: Conv, inputs: Arrays) -> dict[str, np.ndarray]:
    return {operand.name: array for operand, array in zip(problem.inputs, inputs, strict=True)}


def _source(problem: Conv, inputs: Arrays) -> np.ndarray:
    named, parts = _named(problem, inputs), []
    for part, operands in zip(problem.prologue.parts, problem.part_operands, strict=True):
        values, *tables = (named[operand.name].astype(np.float64) for operand in operands)
        if norm := part.normalization:
            gamma, beta = (table.reshape(-1, 1, 1, 1) for table in tables[:2])
            mean, variance = (
                table.reshape(-1, norm.groups, 1, 1, 1).repeat(part.channels // norm.groups, axis=1)
                for table in tables[2:]
            )
            values = (values - mean) / np.sqrt(variance + norm.eps) * gamma + beta
        values = activated(values, part.activation)
        for axis, factor in enumerate(part.upsampling, 2):
            values = values.repeat(factor, axis)
        parts.append(values)
    return np.concatenate(parts, axis=1) if parts else inputs[0]


def _finish(problem: Conv, inputs: Arrays, total: np.ndarray, positions: list[np.ndarray]) -> np.ndarray:
    named, epilogue = _named(problem, inputs), problem.epilogue
    residual = named["residual"][_on_last_axes(np.ix_(*positions))] if epilogue.residual else 0.0
    if epilogue.scaled:
        total = total * named["scale"].astype(np.float64).reshape(-1, 1, 1, 1)
    if epilogue.bias_dtype:
        total = total + named["bias"].astype(np.float64).reshape(-1, 1, 1, 1)
    if epilogue.residual == "before":
        total = total + residual
    total = activated(total, epilogue.activation)
    if epilogue.residual == "after":
        total = total + residual
    dtype = problem.outputs[0].dtype
    if "int" in dtype:
        return np.rint(total).clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
    return total


@np.errstate(invalid="ignore", over="ignore")
def _weights_at(problem: Conv, inputs: Arrays, filters: np.ndarray, channels: np.ndarray) -> np.ndarray:
    """The "weights" result for these filters and channels of every group."""
    x = _grouped(problem, inputs[0])[:, :, channels].astype(np.float64)
    y = _grouped(problem, inputs[1])[:, :, filters].astype(np.float64)
    total = np.zeros((problem.groups, len(filters), len(channels), *problem.weight.shape[2:]))
    for terms in itertools.product(*(_terms(axis, np.arange(axis.out), True) for axis in problem.axes)):
        tap, positions, cells = zip(*terms, strict=True)
        rows = y[_on_last_axes(map(_as_slice, positions))].reshape(*y.shape[:3], -1)
        columns = x[_on_last_axes(map(_as_slice, cells))].reshape(*x.shape[:3], -1)
        total[..., *tap] = (rows @ columns.swapaxes(2, 3)).sum(axis=0)
    return total.reshape(-1, *total.shape[2:])


def _grouped(problem: Conv, volume: np.ndarray) -> np.ndarray:
    return volume.reshape(problem.batch, problem.groups, -1, *volume.shape[2:])


def _on_last_axes(indices: Iterable[Any]) -> Any:
    return (..., *indices)


def _as_slice(evenly_spaced: np.ndarray) -> slice:
    step = evenly_spaced[1] - evenly_spaced[0] if len(evenly_spaced) > 1 else 1
    return slice(evenly_spaced[0], evenly_spaced[-1] + 1, step)
