"""All that is not yet as PyTorch would have it: results still to compute, and tensors in disguise."""

import threading
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from tvm_ops.torch import arena, deferred, internals
from tvm_ops.torch.admission import Admitted, is_readable
from tvm_ops.torch.disguise import Disguises
from tvm_ops.torch.reading import DeclinedError
from tvm_ops.torch.segment import Segment
from tvm_ops.torch.trail import Ran

_MOST_WAITING_NODES = 4096  # a segment keeps its inputs alive


class Backlog:
    def __init__(self, trail: list[Ran]) -> None:
        self.trail, self.disguises = trail, Disguises(trail)
        self.lock = threading.RLock()  # another thread may demand a result
        self._lent: set[int] = set()  # the storages that NumPy may have been given in this call
        self.in_script = False  # where no Python runs between operators
        self._segment: Segment | None = None
        self._forwarding: list[int] = []  # the ids of results that could not become ordinary tensors
        self._began_in_function = internals.is_in_custom_function()

    def may_grow(self) -> bool:
        """Not in a custom function, whose results get a history behind our back."""
        return self._began_in_function or not internals.is_in_custom_function()

    def is_pending(self, tensor: Tensor) -> bool:
        return self._segment is not None and self._segment.holds(tensor)

    def __contains__(self, tensor: Tensor) -> bool:
        return self.is_pending(tensor) or tensor in self.disguises

    def defer(self, admitted: Admitted) -> Tensor:
        if self._segment:
            long = len(self._segment.graph.nodes) > _MOST_WAITING_NODES
            if long or self._segment.inference != torch.is_inference_mode_enabled():
                self.compute()
        if admitted.call.in_place and not self.is_pending(admitted.call.operands[0]):
            raise DeclinedError("it overwrites a tensor that is already computed")
        self._segment = self._segment or Segment(self._demand, self._is_lent)
        return self._segment.add(admitted)

    def lend(self, tensors: Sequence[Tensor]) -> None:
        with internals.without_modes():
            self._lent |= {each.untyped_storage().data_ptr() for each in tensors if is_readable(each, self)}

    def _is_lent(self, storage: Any, is_parameter: bool) -> bool:
        """Memory shared with NumPy cannot be resized. Nor can our own, or a loaded parameter's."""
        if storage.data_ptr() in self._lent:
            return True
        return not (self.in_script or is_parameter or storage.resizable() or arena.holds(storage.data_ptr()))

    def compute(self, demanded: Collection[int] = ()) -> None:
        """Results come in disguise, unless their ids are `demanded`."""
        if self._segment:
            self._forwarding += self._segment.compute(demanded, self.disguises, self.trail)
            self._segment = None

    def concerns(self, tensors: Sequence[Tensor]) -> bool:
        """Whether what waits must be computed before PyTorch reads or writes these."""
        return self._segment is not None and any(map(self._segment.concerns, tensors))

    def reveal(self, tensors: Sequence[Tensor], computing_all: bool = False) -> None:
        """Makes them fit for any function of PyTorch's."""
        if computing_all or self.concerns(tensors):
            self.compute(set(map(id, tensors)))
        for tensor in tensors:
            self.disguises.reveal(tensor)

    def _demand(self, tensor: Tensor) -> None:
        """For a use that no session saw coming, as from another thread or from inside the dispatcher."""
        with self.lock, internals.unwatched():
            self.reveal([tensor], computing_all=True)

    def settle(self) -> None:
        with self.lock, internals.unwatched():
            self.compute(self._segment.results if self._segment else ())
            self.disguises.reveal_all()
            self._forwarding = [key for key in self._forwarding if not deferred.try_again(key)]
