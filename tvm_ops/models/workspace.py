"""The memory that holds a call's intermediate tensors."""

import contextlib
import ctypes
import mmap
from collections.abc import Iterator

from tvm_ops.machine.system import map_pages
from tvm_ops.problem.sizes import round_up
from tvm_ops.runtime import limits

_HUGE_PAGE = 2 << 20


class Workspaces:
    """One for each call that runs at the same time. Each only grows, and keeps the pages that it has."""

    def __init__(self) -> None:
        self._idle: list[mmap.mmap] = []

    @contextlib.contextmanager
    def lease(self, nbytes: int) -> Iterator[int]:
        """The address of that many bytes."""
        nbytes = round_up(nbytes + 1, _HUGE_PAGE)
        try:
            region = self._idle.pop()
        except IndexError:
            region = map_pages(_HUGE_PAGE)
        try:
            if len(region) < nbytes:
                limits.check_fits(nbytes - len(region), "the model's workspace at this size")
                region.resize(nbytes)
            yield ctypes.addressof(ctypes.c_char.from_buffer(region))
        finally:
            self._idle.append(region)
