"""Keeps packed weights between calls."""

import ctypes
import weakref
from typing import Any

from torch import Tensor

# Of a packed form. A larger one comes from memory either way, so packing it again costs little more.
_MOST_KEPT_BYTES = 4 << 20

# By storage, then by the weight's place in it: a copy of its bytes, and its packed forms. The copies
# of a weight share one more such dict.
_packed: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def note_copy(copy: Tensor, weight: Tensor) -> None:
    """The copy finds the weight's packed forms."""
    place = (weight.storage_offset(), weight.nbytes)
    _packed[copy.untyped_storage()] = _packed.setdefault(weight.untyped_storage(), {}).setdefault(
        (*place, "copy"), {}
    )


def packed_forms(weight: Tensor, packed_bytes: int) -> dict[Any, Any] | None:
    """Judged by the weight's bytes: an edit through `.data` or NumPy moves no version counter."""
    if packed_bytes > _MOST_KEPT_BYTES:
        return None
    current = (ctypes.c_char * weight.nbytes).from_address(weight.data_ptr())
    known, place = _packed.setdefault(weight.untyped_storage(), {}), (weight.storage_offset(), weight.nbytes)
    entry = known.get(place)
    if entry is None or entry[0] != current:
        entry = known[place] = (bytearray(current), {})
    return entry[1]


def forget_packed(weight: Tensor) -> None:
    _packed.pop(weight.untyped_storage(), None)
