"""Kernels that cannot be had, as where a bundle lacks them and there is no compiler."""

import warnings
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

from tvm_ops.dispatch.choice import bundles
from tvm_ops.dispatch.solver import MAX_SOLVERS, prepared_calls
from tvm_ops.problem.base import Problem
from tvm_ops.problem.conv import Conv
from tvm_ops.torch.garbage_collection import collector_paused

T = TypeVar("T")


class UnavailableError(RuntimeError):
    """Its message is the cause."""


def loaded(key: Hashable, load: Callable[[], T]) -> T:
    """load(), kept until records or bundles change. So is its failure, which may take seconds to repeat."""
    found = prepared_calls.get(key)
    if found is None:
        try:
            with collector_paused():
                found = load()
        except (ImportError, OSError, RuntimeError, ValueError) as error:
            found = str(error)
        prepared_calls[key] = found
        for old in list(prepared_calls)[:-MAX_SOLVERS]:
            prepared_calls.pop(old, None)
    if isinstance(found, str):
        raise UnavailableError(found)
    return found


def _unfused(problem: Conv) -> tuple[Any, ...]:
    return problem.contraction, problem.batch, problem.channels, problem.filters, problem.groups, problem.axes


def fall_back(error: UnavailableError, problems: Iterable[Problem]) -> str:
    """Warns once that PyTorch steps in, and returns the reason.

    A strict bundle must hold each convolution in some form, since it may be older than our fusions.
    """
    if any(bundle.strict for bundle in bundles):
        held = {_unfused(each) for bundle in bundles for each, _ in bundle.choices if isinstance(each, Conv)}
        if any(isinstance(each, Conv) and _unfused(each) not in held for each in problems):
            raise RuntimeError(str(error)) from None
    if prepared_calls.setdefault(fall_back, error) is error:
        warnings.warn(f"PyTorch runs the layers that tvm-ops has no kernel for: {error}", stacklevel=2)
    return f"its kernel cannot be had: {error}"
