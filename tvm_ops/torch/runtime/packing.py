"""Keeps packed weights between calls."""

import weakref
from typing import Any

from torch import Tensor

from tvm_ops.runtime.executor import Kept

# By storage, then by the weight's place in it, its Kept. The copies of a weight share one more such dict.
_packed: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def note_copy(copy: Tensor, weight: Tensor) -> None:
    """The copy finds the weight's packed form."""
    place = (weight.storage_offset(), weight.nbytes)
    _packed[copy.untyped_storage()] = _packed.setdefault(weight.untyped_storage(), {}).setdefault(
        (*place, "copy"), {}
    )


def kept_for(weight: Tensor) -> Kept:
    """The executor compares the weight's bytes: an edit through `.data` or NumPy moves no version counter."""
    known, place = _packed.setdefault(weight.untyped_storage(), {}), (weight.storage_offset(), weight.shape)
    return known.get(place) or known.setdefault(place, Kept(may_change=True))


def forget_packed(weight: Tensor) -> None:
    _packed.pop(weight.untyped_storage(), None)
