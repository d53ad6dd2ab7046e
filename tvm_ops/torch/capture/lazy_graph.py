"""The operators that wait to be fused, and the tensors that wait for them."""

import weakref
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from tvm_ops.graph.convolution import Convolution
from tvm_ops.graph.lowering import Output
from tvm_ops.graph.network import CHANNELS_LAST, PLANAR, Graph, Node
from tvm_ops.torch import internals
from tvm_ops.torch.capture.calls import SupportedCall
from tvm_ops.torch.capture.execution import Timing, execute
from tvm_ops.torch.capture.lazy_layout import LazyLayouts
from tvm_ops.torch.options import is_flat, must_stay_flat
from tvm_ops.torch.runtime.events import Event
from tvm_ops.torch.runtime.launch import converted
from tvm_ops.torch.runtime.packing import note_copy
from tvm_ops.torch.runtime.tensors import (
    as_volume,
    channels_last,
    dtype_name,
    has_storage,
    layout_of,
    shape_in_3d,
    strides_in,
    volume_spec,
)

_HEADS = ("conv", "_conv", "linear")  # whose weights name a fused layer


class _Deferred(NamedTuple):
    value: int
    layout: str  # PyTorch's
    placeholder: "weakref.ref[Tensor]"
    made_with_grad: bool
    channels_come_last: bool


class LazyGraph:
    def __init__(self, layouts: LazyLayouts) -> None:
        self.graph, self.inference = Graph(), torch.is_inference_mode_enabled()
        self._layouts = layouts
        self._deferred: dict[int, _Deferred] = {}  # by the id of a placeholder, which may since have died
        self._inputs: dict[int, Tensor] = {}
        # By an input's id and whether its channels come last: its value, and it to keep the id.
        self._known: dict[tuple[int, bool], tuple[int, Tensor]] = {}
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

    def channels_come_last(self, tensor: Tensor) -> bool | None:
        return self._deferred[id(tensor)].channels_come_last if self.holds(tensor) else None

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
        last = call.volumes * call.channels_come_last
        values = [self._value_on_last_axis(each, in_script) for each in call.operands[:last]] + [
            None if each is None else self._value(each, at < call.volumes, convolves and at == 1, in_script)
            for at, each in enumerate(call.operands[last:], last)
        ]
        strides = strides_in(layout, shape)
        if call.channels_come_last:
            shape, strides = (channels_last(each, call.operands[0].dim()) for each in (shape, strides))
        value = self.graph.add(call.operator, *values)
        self._must_stay_flat |= convolves and not last and must_stay_flat(call.operator, call.operands[1])
        self._unfused[value] = Event(name, shape, list(map(id, call.operands[call.volumes :])))
        if call.in_place:
            result = call.operands[0]
            self._deferred[id(result)] = self._deferred[id(result)]._replace(value=value)
        else:
            result = internals.placeholder(shape, strides, dtype)
            self._deferred[id(result)] = _Deferred(
                value, layout, weakref.ref(result), torch.is_grad_enabled(), call.channels_come_last
            )
        return result

    def _value(self, tensor: Tensor, is_volume: bool, is_weight: bool, in_script: bool) -> int:
        if self.holds(tensor):
            return self._deferred[id(tensor)].value
        private, tensor = in_script or tensor in self._layouts, self._layouts.real(tensor)
        if known := self._known.get((id(tensor), False)):
            return known[0]
        if (layout := layout_of(tensor)) and self._watch(tensor, private):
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
            self._known[id(tensor), False] = (value, tensor)
        return value

    def _value_on_last_axis(self, tensor: Tensor, in_script: bool) -> int:
        """Linear layers and normalisations are quickest with the channels last in memory too."""
        if self.holds(tensor):
            return self._deferred[id(tensor)].value
        private, tensor = in_script or tensor in self._layouts, self._layouts.real(tensor)
        if known := self._known.get((id(tensor), True)):
            return known[0]
        is_watched, volume = self._watch(tensor, private), as_volume(tensor.detach())
        held = converted(volume, volume_spec(volume, CHANNELS_LAST))
        if held is volume and not is_watched:
            held = self._snapshot(volume, CHANNELS_LAST)
        value = self.graph.input(shape_in_3d(held.shape), dtype_name(held.dtype), CHANNELS_LAST)
        self._inputs[value] = held
        if is_watched:
            self._known[id(tensor), True] = (value, tensor)
        return value

    def _watch(self, tensor: Tensor, private: bool) -> bool:
        """Whether we would see any write to its memory. If so, the graph runs before that."""
        address = tensor.untyped_storage().data_ptr()
        if private or address in self._addresses or not internals.is_shared(tensor):
            self._addresses.add(address)
        return address in self._addresses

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
            Output(
                each.value,
                each.layout if id(tensor) in demanded or each.channels_come_last else None,
                dtype_name(tensor.dtype),
            )
            for tensor, each in alive
        )
        with internals.inference_mode(self.inference):
            torch.set_grad_enabled(False)
            ranks = [max(tensor.dim() - 2, 1) for tensor, _ in alive]
            results, timings = execute(self._nodes(), self._inputs, outputs, ranks)
            results = [
                real.as_strided(tensor.shape, tensor.stride()).detach() if each.channels_come_last else real
                for (tensor, each), real in zip(alive, results, strict=True)
            ]
        events += self._events(timings)
        for (tensor, each), real in zip(alive, results, strict=True):
            self._layouts.add(tensor, real, each.made_with_grad)
            del self._deferred[id(tensor)]
            is_final = each.channels_come_last or (
                real.stride() == tensor.stride() and tensor.is_contiguous()
            )
            if is_final and type(tensor) is Tensor:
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
            heads = [event for event in unfused if event.operation.startswith(_HEADS)] or unfused
            operands = [] if again else [each for event in heads for each in event.operands]
            found.append(Event(operation, unfused[-1].shape, operands, reason, seconds, algorithms))
        return found
