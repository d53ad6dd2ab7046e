"""Bounds the memory and the time that a file can make its loading take."""

import weakref

import numpy as np

# Constants that are computed at load may take this much at once, and some times what the file stores.
_SPARE_BYTES, _SPARE_COPIES = 256 << 20, 8
_MOST_REUSES = 3  # of that memory, which bounds the time
_LEAST_REFUND = 4096


class Budget:
    """In bytes. Time is paid for in them too."""

    def __init__(self, stored_bytes: int) -> None:
        self.spent = 0
        self._limit = _SPARE_BYTES + _SPARE_COPIES * stored_bytes
        self._refundable = _MOST_REUSES * self._limit

    def allows(self, nbytes: int) -> bool:
        return self.spent + nbytes <= self._limit

    def spend(self, nbytes: int) -> None:
        if not self.allows(nbytes):
            raise ValueError(
                f"it would make a constant of {nbytes:,} bytes, too large for a file of this size"
            )
        self.spent += nbytes

    def refund_with(self, array: np.ndarray, nbytes: int) -> None:
        """That much can be spent again once the array's memory is freed."""
        if nbytes >= _LEAST_REFUND:
            weakref.finalize(
                array.base if isinstance(array.base, np.ndarray) else array, self._refund, nbytes
            )

    def _refund(self, nbytes: int) -> None:
        refunded = min(nbytes, self._refundable)
        self._refundable -= refunded
        self._limit += refunded
