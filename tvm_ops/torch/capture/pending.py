"""All that is not yet as PyTorch would have it: results still to compute, and those in a lazy layout."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from tvm_ops.torch import internals
from tvm_ops.torch.capture.calls import DeclinedError, SupportedCall
from tvm_ops.torch.capture.deferred_calls import DeferredCalls
from tvm_ops.torch.capture.lazy_graph import LazyGraph
from tvm_ops.torch.capture.lazy_layout import LazyLayouts
from tvm_ops.torch.runtime.events import Event

_MOST_WAITING_NODES = 4096  # a lazy graph keeps its inputs alive


class PendingState:
    """It contains the placeholders of our operators. Those of PyTorch's own are in `calls`."""

    def __init__(self, events: list[Event]) -> None:
        self.events, self.layouts, self.calls = events, LazyLayouts(events), DeferredCalls(events)
        self.in_script = False  # where no Python runs between operators
        self._lazy_graph: LazyGraph | None = None

    def is_deferred(self, tensor: Tensor) -> bool:
        return self._lazy_graph is not None and self._lazy_graph.holds(tensor)

    def channels_come_last(self, tensor: Tensor) -> bool | None:
        """Of a deferred result. None for any other tensor."""
        return self._lazy_graph.channels_come_last(tensor) if self._lazy_graph else None

    def __contains__(self, tensor: Tensor) -> bool:
        return self.is_deferred(tensor) or tensor in self.layouts

    def __bool__(self) -> bool:
        return self._lazy_graph is not None or bool(self.layouts) or bool(self.calls)

    def defer(self, supported: SupportedCall) -> Tensor:
        if self._lazy_graph:
            long = len(self._lazy_graph.graph.nodes) > _MOST_WAITING_NODES
            if long or self._lazy_graph.inference != torch.is_inference_mode_enabled():
                self.compute()
        if supported.call.in_place and not self.is_deferred(supported.call.operands[0]):
            raise DeclinedError("it overwrites a tensor that is already computed")
        self._lazy_graph = self._lazy_graph or LazyGraph(self.layouts)
        return self._lazy_graph.add(supported, self.in_script)

    def lazy_result(self, real: Tensor, strides: tuple[int, ...]) -> Tensor:
        """A computed result as the model's code may have it: a placeholder, unless it is as PyTorch's."""
        if real.stride() == strides and real.is_contiguous() and real.untyped_storage().resizable():
            return real
        placeholder = internals.placeholder(real.shape, strides, real.dtype, real.requires_grad)
        self.layouts.add(placeholder, real, torch.is_grad_enabled())
        return placeholder

    def compute(self, demanded: Collection[int] = ()) -> None:
        """Results whose ids are `demanded` get PyTorch's layout. An interrupted call can be repeated."""
        if self._lazy_graph:
            try:
                self._lazy_graph.compute(demanded, self.events)
            except RuntimeError:
                self._lazy_graph = None  # it would fail again. Its placeholders raise if they are read
                raise
            self._lazy_graph = None

    def depends_on(self, tensors: Sequence[Tensor]) -> bool:
        """Whether what waits must be computed before PyTorch reads or writes these."""
        return self._lazy_graph is not None and any(map(self._lazy_graph.depends_on, tensors))

    def materialize(self, tensors: Sequence[Tensor], computing_all: bool = False) -> None:
        """Makes them fit for any function of PyTorch's."""
        self.calls.materialize(tensors)
        if computing_all or self.depends_on(tensors):
            self.compute(set(map(id, tensors)))
        for tensor in tensors:
            self.layouts.materialize(tensor)

    def materialize_all(self) -> None:
        """Makes everything fit for any code."""
        if self:
            with internals.without_modes(), internals.without_transforms():
                try:
                    self.compute(self._lazy_graph.results if self._lazy_graph else ())
                finally:
                    self.layouts.materialize_all()
                    self.calls.materialize_all()
