"""Kernels that cannot be had, as where a bundle lacks them and there is no compiler."""

import warnings
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

from tvm_ops.dispatch.choice import bundles
from tvm_ops.dispatch.memo import Memo
from tvm_ops.problem.base import Problem
from tvm_ops.problem.conv import Conv
from tvm_ops.torch.garbage_collection import collector_paused

K = TypeVar("K")
T = TypeVar("T")


class UnavailableError(RuntimeError):
    """Its message is the cause."""


_failures = Memo[Hashable, str]()  # which may take seconds to repeat
_warned = Memo[str, UnavailableError]()


def loaded(memo: Memo[K, T], key: K, load: Callable[[], T]) -> T:
    """load(), or its failure, kept until records or bundles change."""
    if (found := memo.get(key)) is not None:
        return found
    if (failure := _failures.get(key)) is None:
        try:
            with collector_paused():
                return memo.put(key, load())
        except (ImportError, OSError, RuntimeError, ValueError) as error:
            failure = _failures.put(key, str(error))
    raise UnavailableError(failure)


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
    if _warned.setdefault("first", error) is error:
        warnings.warn(f"PyTorch runs the layers that tvm-ops has no kernel for: {error}", stacklevel=2)
    return f"its kernel cannot be had: {error}"
