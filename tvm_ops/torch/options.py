"""The algorithm and the precision that a convolution takes: those that are asked for, and our own rules."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import replace

import torch
from torch import Tensor

from tvm_ops.graph.convolution import Convolution
from tvm_ops.graph.options import Options
from tvm_ops.problem.arguments import one_of
from tvm_ops.problem.conv import PRECISIONS

# Winograd's error is about 3e-6 of the values. A normalisation would raise it past 3e-4 of a smaller spread.
_FLAT_SPREAD = 1e-2

requested = ContextVar("options", default=Options())  # noqa: B039  (it is frozen)


@contextlib.contextmanager
def requesting(options: Options) -> Iterator[None]:
    token = requested.set(options)
    try:
        yield
    finally:
        requested.reset(token)


@contextlib.contextmanager
def algorithm(name: str) -> Iterator[None]:
    """With "direct", the layers that run inside the block, and their gradients, never use Winograd's."""
    with requesting(Options.checked(name, requested.get().precision)):
        yield


@contextlib.contextmanager
def precision(name: str) -> Iterator[None]:
    """With "half", the convolutions inside the block, and their input gradients, may multiply in 16 bits."""
    with requesting(replace(requested.get(), precision=one_of("precision", name, PRECISIONS))):
        yield


def as_requested(convolution: Convolution) -> Convolution:
    """Autocast allows half precision, which is more exact than the bfloat16 that it asks for."""
    options = requested.get()
    allowed = options.precision or ("half" if torch.is_autocast_enabled("cpu") else "single")
    if (options.algorithm, allowed) == (convolution.algorithm, convolution.precision):
        return convolution
    return replace(convolution, algorithm=options.algorithm, precision=allowed)


def _may_mix_cells(convolution: Convolution, weight: Tensor) -> bool:
    kernel = weight.shape[2:]
    return any(taps > step for taps, step in zip(kernel, convolution.stride[-len(kernel) :], strict=True))


def must_stay_flat(convolution: Convolution, weight: Tensor) -> bool:
    """Whether a flat field should stay flat, and might not. Zero padding gives it an edge anyway."""
    unpadded = not convolution.transposed and not any(convolution.before)
    return unpadded and convolution.algorithm == "auto" and _may_mix_cells(convolution, weight)


def is_flat(x: Tensor) -> bool:
    """Whether some item of the batch is nearly constant in each channel. A bias makes zero such a field."""
    cells = x.detach().flatten(2)
    for count in (7, 1021, cells.shape[2]):  # a few cells nearly always say no
        sample = cells[..., :: max(1, cells.shape[2] // count)]
        variance, mean = torch.var_mean(sample.float(), 2, correction=0)
        if not (variance.sum(1) <= _FLAT_SPREAD**2 * mean.square().sum(1)).any():
            return False
    return True
