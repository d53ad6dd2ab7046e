"""The operators that wait to be fused, and the tensors that wait for them."""

import weakref
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from tvm_ops.graph.convolution import Convolution
from tvm_ops.graph.lowering import Output
from tvm_ops.graph.network import PLANAR, Graph, Node
from tvm_ops.torch import internals
from tvm_ops.torch.capture.calls import SupportedCall
from tvm_ops.torch.capture.execution import Timing, execute
from tvm_ops.torch.capture.lazy_layout import LazyLayouts
from tvm_ops.torch.options import is_flat, must_stay_flat
from tvm_ops.torch.runtime.events import Event
from tvm_ops.torch.runtime.packing import note_copy
from tvm_ops.torch.runtime.tensors import (
    dtype_name,
    has_storage,
    layout_of,
    shape_in_3d,
    strides_in,
    volume_spec,
)


class _Deferred(NamedTuple):
    value: int
    layout: str  # PyTorch's
    placeholder: "weakref.ref[Tensor]"
    made_with_grad: bool


class LazyGraph:
    def __init__(self, layouts: LazyLayouts) -> None:
        self.graph, self.inference = Graph(), torch.is_inference_mode_enabled()
        self._layouts = layouts
        self._deferred: dict[int, _Deferred] = {}  # by the id of a placeholder, which may since have died
        self._inputs: dict[int, Tensor] = {}
        self._known: dict[int, tuple[int, Tensor]] = {}  # by an input's id: its value, and it to keep the id
        self._addresses: set[int] = set()  # of the inputs' storages
        self._volumes: list[Tensor] = []
        self._must_stay_flat = False
        self._unfused: dict[int, Event] = {}

    @property
    def results(self) -> Collection[int]:
        """Their ids."""
        return self._deferred.keys()

    def holds(self, tensor: Tensor) -> bool:
        return (found := self._deferred.get(id(tensor))) is not None and found.placeholder() is tensor

    def depends_on(self, tensor: Tensor) -> bool:
        """Whether it is a result to come, or shares memory with an operand."""
        if self.holds(tensor):
            return True
        tensor = self._layouts.real(tensor)
        if not has_storage(type(tensor)) or tensor.layout != torch.strided:
            return True
        return tensor.is_cpu and tensor.untyped_storage().data_ptr() in self._addresses

    def add(self, supported: SupportedCall, in_script: bool) -> Tensor:
        """A script runs to its end before anything else can write to memory."""
        name, call, shape, dtype, layout = supported
        convolves = isinstance(call.operator, Convolution)
        values = [
            None if each is None else self._value(each, at < call.volumes, convolves and at == 1, in_script)
            for at, each in enumerate(call.operands)
        ]
        value = self.graph.add(call.operator, *values)
        self._must_stay_flat |= convolves and must_stay_flat(call.operator, call.operands[1])
        self._unfused[value] = Event(name, shape, list(map(id, call.operands[call.volumes :])))
        if call.in_place:
            result = call.operands[0]
            self._deferred[id(result)] = self._deferred[id(result)]._replace(value=value)
        else:
            result = internals.placeholder(shape, strides_in(layout, shape), dtype)
            self._deferred[id(result)] = _Deferred(
                value, layout, weakref.ref(result), torch.is_grad_enabled()
            )
        return result

    def _value(self, tensor: Tensor, is_volume: bool, is_weight: bool, in_script: bool) -> int:
        if self.holds(tensor):
            return self._deferred[id(tensor)].value
        private, tensor = in_script or tensor in self._layouts, self._layouts.real(tensor)
        if id(tensor) in self._known:
            return self._known[id(tensor)][0]
        layout, address = layout_of(tensor), tensor.untyped_storage().data_ptr()
        if layout and (private or address in self._addresses or not internals.is_shared(tensor)):
            self._addresses.add(address)
            held = tensor.detach()
        else:
            layout = layout or PLANAR
            held = self._snapshot(tensor.detach(), layout)
            if is_weight:
                note_copy(held, tensor)
        if is_volume:
            value = self.graph.input(shape_in_3d(tensor.shape), dtype_name(tensor.dtype), layout)
            self._volumes.append(held)
        elif is_weight:
            order = "OIDHW" if layout == PLANAR else "ODHWI"
            value = self.graph.input(shape_in_3d(tensor.shape), dtype_name(tensor.dtype), order)
        else:
            value = self.graph.input(tuple(tensor.shape), dtype_name(tensor.dtype))
        self._inputs[value] = held
        if is_volume and held.data_ptr() == tensor.data_ptr():
            self._known[id(tensor)] = (value, tensor)
        return value

    @staticmethod
    def _snapshot(tensor: Tensor, layout: str) -> Tensor:
        if tensor.dim() < 3:
            return tensor.clone(memory_format=torch.contiguous_format)
        return volume_spec(tensor, layout).empty_in_arena().copy_(tensor)

    def compute(self, demanded: Collection[int], events: list[Event]) -> None:
        """Computes every result that is still alive, in PyTorch's layout if its id is `demanded`."""
        alive = [
            (tensor, each) for each in self._deferred.values() if (tensor := each.placeholder()) is not None
        ]
        if not alive:
            return
        alive.sort(key=lambda entry: entry[1].value)
        outputs = tuple(
            Output(each.value, each.layout if id(tensor) in demanded else None, dtype_name(tensor.dtype))
            for tensor, each in alive
        )
        with internals.inference_mode(self.inference):
            torch.set_grad_enabled(False)
            ranks = [tensor.dim() - 2 for tensor, _ in alive]
            results, timings = execute(self._nodes(), self._inputs, outputs, ranks)
        events += self._events(timings)
        for (tensor, each), real in zip(alive, results, strict=True):
            self._layouts.add(tensor, real, each.made_with_grad)
            del self._deferred[id(tensor)]
            if real.stride() == tensor.stride() and tensor.is_contiguous() and type(tensor) is Tensor:
                self._layouts.materialize(tensor)  # it is already as PyTorch's

    def _nodes(self) -> tuple[Node, ...]:
        nodes = self.graph.nodes
        if not self._must_stay_flat or not any(map(is_flat, self._volumes)):
            return tuple(nodes)
        return tuple(
            node._replace(operator=replace(node.operator, algorithm="direct"))
            if isinstance(node.operator, Convolution)
            else node
            for node in nodes
        )

    def _events(self, timings: list[Timing]) -> list[Event]:
        found, served = [], set[int]()
        for values, seconds, algorithms, reason in timings:
            unfused = [self._unfused[value] for value in values]
            again = values[-1] in served  # then it only gives a result its layout
            served.add(values[-1])
            operation = "reorder" if again else " + ".join([event.operation for event in unfused])
            heads = [event for event in unfused if event.operation.startswith(("conv", "_conv"))] or unfused
            operands = [] if again else [each for event in heads for each in event.operands]
            found.append(Event(operation, unfused[-1].shape, operands, reason, seconds, algorithms))
        return found
