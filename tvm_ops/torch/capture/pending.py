"""All that is not yet as PyTorch would have it: results still to compute, and tensors in disguise."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from tvm_ops.torch import internals
from tvm_ops.torch.capture.events import Ran
from tvm_ops.torch.capture.lazy_graph import Segment
from tvm_ops.torch.capture.lazy_layout import Disguises
from tvm_ops.torch.capture.reading import DeclinedError
from tvm_ops.torch.capture.support_check import Admitted

_MOST_WAITING_NODES = 4096  # a segment keeps its inputs alive


class Backlog:
    """It contains the placeholders of both."""

    def __init__(self, trail: list[Ran]) -> None:
        self.trail, self.disguises = trail, Disguises(trail)
        self.in_script = False  # where no Python runs between operators
        self._segment: Segment | None = None

    def is_pending(self, tensor: Tensor) -> bool:
        return self._segment is not None and self._segment.holds(tensor)

    def __contains__(self, tensor: Tensor) -> bool:
        return self.is_pending(tensor) or tensor in self.disguises

    def __bool__(self) -> bool:
        return self._segment is not None or bool(self.disguises)

    def defer(self, admitted: Admitted) -> Tensor:
        if self._segment:
            long = len(self._segment.graph.nodes) > _MOST_WAITING_NODES
            if long or self._segment.inference != torch.is_inference_mode_enabled():
                self.compute()
        if admitted.call.in_place and not self.is_pending(admitted.call.operands[0]):
            raise DeclinedError("it overwrites a tensor that is already computed")
        self._segment = self._segment or Segment(self.disguises)
        return self._segment.add(admitted, self.in_script)

    def present(self, real: Tensor, strides: tuple[int, ...]) -> Tensor:
        """A computed result as the model's code may have it: a placeholder, unless it has nothing to hide."""
        if real.stride() == strides and real.is_contiguous() and real.untyped_storage().resizable():
            return real
        placeholder = internals.placeholder(real.shape, strides, real.dtype, real.requires_grad)
        self.disguises.add(placeholder, real, torch.is_grad_enabled())
        return placeholder

    def compute(self, demanded: Collection[int] = ()) -> None:
        """Results whose ids are `demanded` get PyTorch's layout. An interrupted call can be repeated."""
        if self._segment:
            try:
                self._segment.compute(demanded, self.trail)
            except RuntimeError:
                self._segment = None  # it would fail again. Its placeholders raise if they are read
                raise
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

    def settle(self) -> None:
        """Makes everything fit for any code."""
        if self:
            with internals.without_modes(), internals.without_transforms():
                try:
                    self.compute(self._segment.results if self._segment else ())
                finally:
                    self.disguises.reveal_all()
