"""Weights that do not change."""

from typing import Any

import numpy as np

from tvm_ops.runtime.arrays import as_array
from tvm_ops.runtime.kernel import PackedForms


class Constant:
    """A read-only snapshot of a weight, with its packed forms. `constant` makes one."""

    def __init__(self, weight: Any) -> None:
        array = as_array("weight", weight)
        self._array = array.astype(array.dtype.newbyteorder("="), order="K")
        self._array.flags.writeable = False
        self._packed: PackedForms = {}

    @property
    def shape(self) -> tuple[int, ...]:
        return self._array.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._array.dtype

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._array.view(), dtype, copy=copy)

    def __reduce__(self) -> tuple[Any, ...]:
        return Constant, (self._array,)  # packed forms suit only this process's kernels

    def __repr__(self) -> str:
        return f"constant(shape={self.shape}, dtype={self.dtype})"


def constant(weight: Any) -> Constant:
    """A snapshot of a weight that is packed once instead of on every call. Use it wherever a weight goes."""
    return weight if isinstance(weight, Constant) else Constant(weight)
