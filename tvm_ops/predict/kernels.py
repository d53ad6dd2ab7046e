"""The few kernels around a network, as functions of dense arrays (channels, depth, height, width)."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tvm_ops import dispatch
from tvm_ops.predict.taps import Taps
from tvm_ops.problem.across_channels import Softmax
from tvm_ops.problem.base import Problem
from tvm_ops.problem.elementwise import Elementwise
from tvm_ops.problem.formula import applied, source
from tvm_ops.problem.resample import MinMax, Resample, ResampleLabels, Take, triple
from tvm_ops.problem.window_mean import WindowMean
from tvm_ops.runtime.arrays import Form, address_of
from tvm_ops.runtime.threads import get_num_threads
from tvm_ops.workloads.layer import KernelLayer

_CARRIERS = {1: "uint8", 2: "bfloat16", 4: "float32", 8: "float64"}  # of any type's bits, by its bytes
_SAMPLE = (8, 8, 8)


def problems(classes: int, regions: Sequence[int] | None = None, probabilities: bool = True) -> list[Problem]:
    """One of each class that a float32 scan of any size can meet on its way to labels."""
    return [
        MinMax(8, 8),
        resample_problem("float32"),
        *window_problems(),
        labels_problem(classes, regions),
        *[_probabilities_problem((classes, *_SAMPLE), regions is not None)] * probabilities,
    ]


def window_problems() -> list[Problem]:
    return [Take(1, _SAMPLE, _SAMPLE), WindowMean(1, _SAMPLE, _SAMPLE)]


def resample_problem(dtype: str) -> Problem:
    return Resample(1, _SAMPLE, _SAMPLE, (2, 2, 2), dtype)


def labels_problem(classes: int, regions: Sequence[int] | None = None) -> Problem:
    return ResampleLabels(classes, _SAMPLE, _SAMPLE, regions is not None, label_dtype(classes, regions))


def label_dtype(classes: int, regions: Sequence[int] | None = None) -> str:
    labels = (classes - 1,) if regions is None else regions
    return "uint8" if all(0 <= label < 256 for label in labels) else "int32"


def compile_together(samples: Sequence[Problem], progress: bool) -> None:
    dispatch.compile_ahead([(sample, "auto") for sample in samples], get_num_threads(), progress)


def dense(array: np.ndarray, dtype: Any) -> np.ndarray:
    """In C order and of that type, and a copy only if it must be."""
    if array.dtype == dtype and array.flags.c_contiguous and array.flags.aligned:
        return array
    return array.copy() if array.dtype == dtype else Form(array.shape, np.dtype(dtype).name).copy_of(array)


def take(x: np.ndarray, cells: Sequence[np.ndarray], y: np.ndarray) -> None:
    """`cells` are int32, and -1 stands for zero."""
    _run(Take(len(x), triple(x.shape[1:]), triple(y.shape[1:]), _CARRIERS[x.itemsize]), x, *cells, y)


def resample(x: np.ndarray, taps: Sequence[Taps], y: np.ndarray, limits: np.ndarray | None = None) -> None:
    if limits is None:
        limits = np.full((*y.shape[:2], 2), (-np.inf, np.inf), x.dtype)
    counts = triple([axis.count for axis in taps])
    problem = Resample(len(x), triple(x.shape[1:]), triple(y.shape[1:]), counts, x.dtype.name)
    _run(problem, x, *_tables(taps), dense(limits, x.dtype), y)


def resample_labels(x: np.ndarray, taps: Sequence[Taps], regions: Sequence[int] | None) -> np.ndarray:
    if regions is not None and len(regions) != len(x):
        raise ValueError(f"the network gives {len(x)} channels, and there are {len(regions)} regions")
    y = np.empty([len(axis) for axis in taps], label_dtype(len(x), regions))
    problem = ResampleLabels(len(x), triple(x.shape[1:]), triple(y.shape), regions is not None, y.dtype.name)
    labels = np.array(range(len(x)) if regions is None else regions, np.int32)
    _run(problem, x, *_tables([axis.paired() for axis in taps]), labels, y)
    return y


def plane_ranges(x: np.ndarray) -> np.ndarray:
    """The least and the largest value of each channel's each plane."""
    y = np.empty((*x.shape[:2], 2), x.dtype)
    _run(MinMax(y.size // 2, x[0, 0].size, x.dtype.name), x, y)
    return y


def add_window(
    x: np.ndarray, weights: np.ndarray, start: Sequence[int], flips: Sequence[bool],
    means: np.ndarray, totals: np.ndarray,
) -> None:  # fmt: skip
    problem = WindowMean(len(x), triple(weights.shape), triple(totals.shape))
    _run(problem, x, weights, np.array([start, flips], np.int32), means, totals, means, totals)


def probabilities_of(logits: np.ndarray, sigmoid: bool) -> np.ndarray:
    y = np.empty(logits.shape, np.float32)
    _run(_probabilities_problem(logits.shape, sigmoid), logits, y)
    return y


def _probabilities_problem(shape: Sequence[int], sigmoid: bool) -> Problem:
    if sigmoid:
        return Elementwise(1, shape[0], triple(shape[1:]), applied("sigmoid", source(0)))
    return Softmax(1, shape[0], triple(shape[1:]), "NCDHW")


def _tables(taps: Sequence[Taps]) -> list[np.ndarray]:
    return [table for axis in taps for table in (axis.cells, axis.weights)]


def _run(problem: Problem, *arrays: np.ndarray) -> None:
    """Unlike dispatch.run_problem, it writes into the caller's arrays."""
    for operand, array in zip((*problem.inputs, *problem.outputs), arrays, strict=True):
        assert array.nbytes == operand.nbytes and array.flags.c_contiguous, operand
    dispatch.kernel_for(problem, get_num_threads()).run(list(map(address_of, arrays)))
    if dispatch.recording():
        dispatch.note(KernelLayer(computes=problem), "run")
