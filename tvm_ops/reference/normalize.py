"""Normalisation by its definition."""

import numpy as np

from tvm_ops.problem.normalize import Normalize
from tvm_ops.reference.base import Arrays, definition, make_inputs, random_array

_CLEAR_OF_ZERO = 1e-3


def _group_mean(problem: Normalize, values: np.ndarray) -> np.ndarray:
    grouped = values.reshape(problem.batch, problem.groups, -1)
    return grouped.mean(axis=2 if problem.statistics == "item" else (0, 2)).ravel()


def _spread(problem: Normalize, per_group: np.ndarray) -> np.ndarray:
    repeated = per_group.reshape(-1, problem.groups).repeat(problem.channels // problem.groups, axis=1)
    return repeated[..., None, None, None]


def _standardised(problem: Normalize, given: dict[str, np.ndarray]) -> tuple[np.ndarray, ...]:
    """x with zero mean and unit variance, its deviation before, and that times gamma plus beta."""
    deviation = _spread(problem, np.sqrt(given["variance"] + problem.eps))
    unit = (given["x"] - _spread(problem, given["mean"])) / deviation
    return unit, deviation, unit * given["gamma"][:, None, None, None] + given["beta"][:, None, None, None]


def _leak(values: np.ndarray, where: np.ndarray, slope: float | None) -> np.ndarray:
    return values if slope is None else np.where(where, values * slope if slope else 0.0, values)


@definition
def _normalize(problem: Normalize, inputs: Arrays) -> tuple[np.ndarray, ...]:
    found = {each.name: array for each, array in zip(problem.inputs, inputs, strict=True)}
    if "mean" not in found:
        found["mean"] = _group_mean(problem, found["x"])
        found["variance"] = _group_mean(problem, (found["x"] - _spread(problem, found["mean"])) ** 2)
    unit, deviation, y = _standardised(problem, found)
    if problem.backward:
        grad = _leak(found["grad_y"], found.get("y", y) <= 0, problem.slope)
        scaled = grad * found["gamma"][:, None, None, None]
        if not problem.given:
            first, second = (_spread(problem, _group_mean(problem, v)) for v in (scaled, scaled * unit))
            scaled = scaled - first - unit * second
        found["grad_x"], found["grad_residual"] = scaled / deviation, grad
        found["grad_gamma"], found["grad_beta"] = (v.sum(axis=(0, 2, 3, 4)) for v in (grad * unit, grad))
    else:
        if problem.normalizes_residual:
            own = {name: found[f"residual_{name}"] for name in ("gamma", "beta", "mean", "variance")}
            found["residual"] = _standardised(problem, own | {"x": found["residual"]})[2]
        y = y + found["residual"] if problem.residual == "before" else y
        if problem.learnt_slopes:
            y = np.where(y < 0, y * found["slopes"][:, None, None, None], y)
        y = _leak(y, y < 0, problem.slope)
        found["y"] = y + found["residual"] if problem.residual == "after" else y
    return tuple(found[each.name] for each in problem.outputs)


@make_inputs.register
def _normalize_inputs(problem: Normalize, seed: int = 0, small_integers: bool = False) -> list[np.ndarray]:
    rng = np.random.default_rng(seed)
    found = {each.name: random_array(each, rng, small_integers) for each in problem.inputs}
    for name in found.keys() & {"variance", "residual_variance"}:
        found[name] = np.abs(found[name]) + 1
    if problem.backward:  # where the activation's input is near zero, rounding would decide the gradient
        found["grad_y"] *= np.abs(_standardised(problem, found)[2]) > _CLEAR_OF_ZERO
    return list(found.values())
