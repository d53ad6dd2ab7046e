"""Users' arrays, and the dense forms that kernels need them in."""

import contextlib
import ctypes
import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvm_ops.machine.system import plain_arithmetic
from tvm_ops.problem.arguments import shown
from tvm_ops.runtime import memory


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import ml_dtypes  # takes most of a second

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)


_pointer_at = ctypes.c_size_t.from_address
_DATA_FIELD = object.__basicsize__  # NumPy's C ABI puts it first in an array


def address_of(array: np.ndarray) -> int:
    """`array.ctypes.data`, which would be a quarter of a small call's time."""
    return _pointer_at(id(array) + _DATA_FIELD).value


@dataclass(frozen=True)
class Form:
    """A dense array as the user sees it. `order` lists its axes from slowest to fastest in memory."""

    shape: tuple[int, ...]
    dtype: str
    order: tuple[int, ...] | None = None  # None is C order
    fill_lanes: int = 0  # that end the last block of a blocked layout

    @functools.cached_property
    def numpy_dtype(self) -> np.dtype[Any]:
        return numpy_dtype(self.dtype)

    @functools.cached_property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.numpy_dtype.itemsize

    @functools.cached_property
    def strides(self) -> tuple[int, ...]:
        strides, step = [0] * len(self.shape), self.numpy_dtype.itemsize
        for axis in reversed(self.order or range(len(self.shape))):
            strides[axis] = step
            step *= max(self.shape[axis], 1)
        return tuple(strides)

    def holds(self, array: np.ndarray) -> bool:
        """Whether a kernel can use this array as it is."""
        same = array.shape == self.shape and array.dtype == self.numpy_dtype
        return same and array.flags.aligned and is_dense(array, self.order)

    def empty(self) -> np.ndarray:
        buffer = memory.allocate(self.nbytes) if self.nbytes >= memory.POOLED_FROM_BYTES else None
        return np.ndarray(self.shape, self.numpy_dtype, buffer, 0, self.strides)

    def copy_of(self, array: np.ndarray) -> np.ndarray:
        copy = self.empty()
        with contextlib.nullcontext() if array.dtype == copy.dtype else plain_arithmetic():
            np.copyto(copy, array, casting="unsafe")
        return copy


def is_dense(array: np.ndarray, order: tuple[int, ...] | None) -> bool:
    return array.transpose(order or tuple(range(array.ndim))).flags.c_contiguous


def as_array(name: str, value: Any) -> np.ndarray:
    """A NumPy view of a NumPy or DLPack array."""
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    if not hasattr(value, "__dlpack__"):
        raise TypeError(f"{name} must be a NumPy or DLPack array, not {type(value).__name__} {shown(value)}")
    from_torch = hasattr(value, "resolve_neg")
    if from_torch and (value.is_neg() or value.is_conj()):
        # PyTorch leaves the sign in a flag, which DLPack does not carry.
        if name == "out":
            raise ValueError("out is a lazily negated or conjugated view; expected a plain tensor")
        value = value.resolve_conj().resolve_neg()
    try:
        exporter = _Bfloat16AsUint16(value)
        array = np.from_dlpack(exporter)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a CPU array that DLPack can share: {error}") from None
    if from_torch and (strides := tuple(array.itemsize * step for step in value.stride())) != array.strides:
        # PyTorch 2.7 exports a unit axis with stride 1, so that one channel would pass for channels last.
        array = np.lib.stride_tricks.as_strided(array, strides=strides)
    return array.view(numpy_dtype("bfloat16")) if exporter.was_bfloat16 else array


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
# From dlpack.h: where the type's code lies in each kind of capsule, and two of the codes.
_TYPE_CODE_OFFSET = {b"dltensor": 20, b"dltensor_versioned": 52}
_UNSIGNED, _BFLOAT = 1, 4


class _Bfloat16AsUint16:
    """NumPy refuses DLPack's bfloat16, so it crosses under another name."""

    def __init__(self, array: Any) -> None:
        self.array, self.was_bfloat16 = array, False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.array.__dlpack__(**options)
        name = _capsule_name(capsule)
        code = ctypes.c_uint8.from_address(_capsule_pointer(capsule, name) + _TYPE_CODE_OFFSET[name])
        if code.value == _BFLOAT:
            code.value, self.was_bfloat16 = _UNSIGNED, True
        return capsule
