"""Which convolutions must not take Winograd's algorithm."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import torch
from torch import Tensor

from tvm_ops.graph.convolution import Convolution
from tvm_ops.graph.open_program import ALGORITHMS
from tvm_ops.problem.arguments import one_of

# Winograd's error is about 3e-6 of the values. A normalisation would raise it past 3e-4 of a smaller spread.
_FLAT_SPREAD = 1e-2

requested_algorithm: ContextVar[str] = ContextVar("algorithm", default="auto")


@contextlib.contextmanager
def algorithm(name: str) -> Iterator[None]:
    """With "direct", the layers that run inside the block, and their gradients, never use Winograd's."""
    token = requested_algorithm.set(one_of("algorithm", name, ALGORITHMS))
    try:
        yield
    finally:
        requested_algorithm.reset(token)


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
