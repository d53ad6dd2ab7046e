"""Compares an exported library with its model, in case PyTorch's exporter translated something wrongly."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tvm_ops.torch.tracer.tracing import evaluated

_TOLERANCE = {"float32": 1e-3, "float16": 3e-2}  # of a result's largest value. Other types must be equal
_HALF_TOLERANCE = 1e-2  # of a float32 result, where layers multiply in 16 bits
# Of the cells, since rounding tips some over a threshold or to another label.
_MOST_WRONG, _MOST_WRONG_IN_HALF = 1e-3, 1e-2
# A model may magnify rounding without bound, as normalisations of a flat field do. Noise of about the size of
# Winograd's error, added to the input, shows by how much.
_NOISE, _NOISE_IN_HALF, _MARGIN = 1e-5, 1e-3, 10


def check_on_example(
    library: Callable[..., Any], model: nn.Module, example: tuple[Tensor, ...], half: bool = False
) -> None:
    """Raises ValueError if they differ by more than rounding explains."""
    example = tuple(each.detach().as_subclass(Tensor) for each in example)
    _check(library, model, example, "the example", half)
    flat = [each.is_floating_point() and bool(each.min() == each.max()) for each in example]
    if any(flat):  # as zeros are, on which most mistakes do not show
        varied = (
            each + _noise(each).abs() if is_flat else each
            for each, is_flat in zip(example, flat, strict=True)
        )
        _check(library, model, tuple(varied), "random values", half)


def _check(
    library: Callable[..., Any], model: nn.Module, example: tuple[Tensor, ...], name: str, half: bool
) -> None:
    most_wrong, noise = (_MOST_WRONG_IN_HALF, _NOISE_IN_HALF) if half else (_MOST_WRONG, _NOISE)
    tolerances = _TOLERANCE | ({"float32": _HALF_TOLERANCE} if half else {})
    returned = library(*map(_array, example))
    results = returned if isinstance(returned, tuple) else (returned,)
    for number, (got, tensor) in enumerate(zip(results, evaluated(model, example), strict=True)):
        want, subject = (
            _array(tensor),
            f"cannot export {type(model).__name__}: on {name}, result {number}",
        )
        if (got.dtype, got.shape) != (want.dtype, want.shape):
            raise ValueError(
                f"{subject} of the library is {got.dtype}{list(got.shape)}, "
                f"and the model's is {want.dtype}{list(want.shape)}"
            )
        allowed = tolerances.get(want.dtype.name, 0) * float(_finite(want).max(initial=0))
        if _wrong(got, want, allowed) > most_wrong:
            moved = _array(evaluated(model, tuple(_with_noise(each, noise) for each in example))[number])
            with np.errstate(invalid="ignore"):
                spread = _finite(moved.astype(float) - want)
            allowed += _MARGIN * float(np.sqrt(np.square(spread).sum() / max(spread.size, 1)))
        if (wrong := _wrong(got, want, allowed)) > most_wrong:
            raise ValueError(
                f"{subject} of the library differs from the model's by over {allowed:.2g} "
                f"in {wrong:.1%} of its cells"
            )


def _array(tensor: Tensor) -> np.ndarray:
    return np.asarray(tensor.detach().numpy())


def _finite(values: np.ndarray) -> np.ndarray:
    """Their magnitudes."""
    return np.abs(values[np.isfinite(values)].astype(float))


def _wrong(got: np.ndarray, want: np.ndarray, allowed: float) -> float:
    return 1 - float(np.isclose(got, want, rtol=0, atol=allowed, equal_nan=True).mean())


def _with_noise(tensor: Tensor, noise: float) -> Tensor:
    if not tensor.is_floating_point():
        return tensor
    size = max(noise, torch.finfo(tensor.dtype).eps) * (float(_finite(_array(tensor)).max(initial=0)) or 1)
    return tensor + size * _noise(tensor, seed=1)


def _noise(like: Tensor, seed: int = 0) -> Tensor:
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(seed)).to(like.dtype)
