"""Keeps packed weights between calls."""

import ctypes
import weakref
from typing import Any

from torch import Tensor

# A packed weight is up to eight times its own size. Past this one, it is read from memory either way, and
# packing it again takes little longer than checking that it has not changed.
_MOST_KEPT_BYTES = 2 << 20
# By storage, then by the weight's place in it: a copy of its bytes, and its packed forms.
_packed: weakref.WeakKeyDictionary[Any, dict[Any, tuple[bytearray, dict[Any, Any]]]] = (
    weakref.WeakKeyDictionary()
)


def packed_forms(weight: Tensor) -> dict[Any, Any] | None:
    """Judged by the weight's bytes: an edit through `.data` or NumPy moves no version counter."""
    if weight.nbytes > _MOST_KEPT_BYTES:
        return None
    current = (ctypes.c_char * weight.nbytes).from_address(weight.data_ptr())
    known, place = _packed.setdefault(weight.untyped_storage(), {}), (weight.storage_offset(), weight.nbytes)
    entry = known.get(place)
    if entry is None or entry[0] != current:
        entry = known[place] = (bytearray(current), {})
    return entry[1]


def forget_packed(weight: Tensor) -> None:
    _packed.pop(weight.untyped_storage(), None)
