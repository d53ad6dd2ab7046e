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
from tvm_ops.problem.base import Operand
from tvm_ops.torch import internals
from tvm_ops.torch.capture.events import Ran
from tvm_ops.torch.capture.exact_convolutions import is_flat, keeps_flat
from tvm_ops.torch.capture.execution import Timing, execute
from tvm_ops.torch.capture.lazy_layout import Disguises
from tvm_ops.torch.capture.support_check import Admitted
from tvm_ops.torch.packing import note_copy
from tvm_ops.torch.tensors import dtype_name, form_of, layout_of, shape_in_3d, strides_in


class _Pending(NamedTuple):
    value: int
    layout: str  # PyTorch's
    placeholder: "weakref.ref[Tensor]"
    made_with_grad: bool


class Segment:
    def __init__(self, disguises: Disguises) -> None:
        self.graph, self.inference = Graph(), torch.is_inference_mode_enabled()
        self._disguises = disguises
        self._pending: dict[int, _Pending] = {}  # by the id of a placeholder, which may since have died
        self._inputs: dict[int, Tensor] = {}
        self._known: dict[int, tuple[int, Tensor]] = {}  # by an input's id: its value, and it to keep the id
        self._addresses: set[int] = set()  # of the inputs' storages
        self._volumes: list[Tensor] = []
        self._keeps_flat = False
        self._labels: dict[int, Ran] = {}

    @property
    def results(self) -> Collection[int]:
        """Their ids."""
        return self._pending.keys()

    def holds(self, tensor: Tensor) -> bool:
        return (found := self._pending.get(id(tensor))) is not None and found.placeholder() is tensor

    def concerns(self, tensor: Tensor) -> bool:
        """Whether it is a result to come, or shares memory with an operand."""
        if self.holds(tensor):
            return True
        tensor = self._disguises.real(tensor)
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ or tensor.layout != torch.strided:
            return True
        return tensor.is_cpu and tensor.untyped_storage().data_ptr() in self._addresses

    def add(self, admitted: Admitted, in_script: bool) -> Tensor:
        """A script runs to its end before anything else can write to memory."""
        name, call, shape, dtype, layout = admitted
        convolves = isinstance(call.operator, Convolution)
        values = [
            None if each is None else self._value(each, at < call.volumes, convolves and at == 1, in_script)
            for at, each in enumerate(call.operands)
        ]
        value = self.graph.add(call.operator, *values)
        self._keeps_flat |= convolves and keeps_flat(call.operator, call.operands[1])
        self._labels[value] = Ran(name, shape, list(map(id, call.operands[call.volumes :])))
        if call.in_place:
            result = call.operands[0]
            self._pending[id(result)] = self._pending[id(result)]._replace(value=value)
        else:
            result = internals.placeholder(shape, strides_in(layout, shape), dtype)
            self._pending[id(result)] = _Pending(value, layout, weakref.ref(result), torch.is_grad_enabled())
        return result

    def _value(self, tensor: Tensor, is_volume: bool, is_weight: bool, in_script: bool) -> int:
        if self.holds(tensor):
            return self._pending[id(tensor)].value
        private, tensor = in_script or tensor in self._disguises, self._disguises.real(tensor)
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
        operand = Operand("x", shape_in_3d(tensor.shape), dtype_name(tensor.dtype), layout)
        return form_of(operand, tensor.dim() - 2).pooled().copy_(tensor)

    def compute(self, demanded: Collection[int], trail: list[Ran]) -> None:
        """Computes every result that is still alive, in PyTorch's layout if its id is `demanded`."""
        alive = [
            (tensor, each) for each in self._pending.values() if (tensor := each.placeholder()) is not None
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
        trail += self._rows(timings)
        for (tensor, each), real in zip(alive, results, strict=True):
            self._disguises.add(tensor, real, each.made_with_grad)
            del self._pending[id(tensor)]
            if real.stride() == tensor.stride() and tensor.is_contiguous() and type(tensor) is Tensor:
                self._disguises.reveal(tensor)  # it has nothing to hide

    def _nodes(self) -> tuple[Node, ...]:
        nodes = self.graph.nodes
        if not self._keeps_flat or not any(map(is_flat, self._volumes)):
            return tuple(nodes)
        return tuple(
            node._replace(operator=replace(node.operator, algorithm="direct"))
            if isinstance(node.operator, Convolution)
            else node
            for node in nodes
        )

    def _rows(self, timings: list[Timing]) -> list[Ran]:
        rows, served = [], set[int]()
        for values, seconds, algorithms, reason in timings:
            labels = [self._labels[value] for value in values]
            again = values[-1] in served  # then it only gives a result its layout
            served.add(values[-1])
            operation = "reorder" if again else " + ".join([label.operation for label in labels])
            heads = [label for label in labels if label.operation.startswith(("conv", "_conv"))] or labels
            operands = [] if again else [each for label in heads for each in label.operands]
            rows.append(Ran(operation, labels[-1].shape, operands, reason, seconds, algorithms))
        return rows
