"""The operators that wait to be fused, and the tensors that wait for them."""

import functools
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tvm_ops.graph.convolution import Convolution
from tvm_ops.graph.lowering import Output
from tvm_ops.graph.network import PLANAR, Graph, Node
from tvm_ops.problem.base import Operand
from tvm_ops.torch import deferred
from tvm_ops.torch.admission import Admitted
from tvm_ops.torch.disguise import Disguises
from tvm_ops.torch.exactness import is_flat, keeps_flat
from tvm_ops.torch.execution import Timing, execute
from tvm_ops.torch.launch import conformed
from tvm_ops.torch.tensors import dtype_name, form_of, layout_of, shape_in_3d, strides_in
from tvm_ops.torch.trail import Ran


class _Pending(NamedTuple):
    value: int
    layout: str  # PyTorch's


class Segment:
    def __init__(self, demand: Callable[[Tensor], None], is_lent: Callable[[Any, bool], bool]) -> None:
        """`is_lent` says of a storage, which may be a parameter's, whether NumPy may write to it unseen."""
        self.graph, self.inference = Graph(), torch.is_inference_mode_enabled()
        self._demand, self._is_lent = demand, is_lent
        self._pending: dict[int, _Pending] = {}  # by the id of a deferred tensor, which may since have died
        self._inputs: dict[int, Tensor] = {}
        self._known: dict[int, tuple[int, Tensor]] = {}  # by an input's id: its value, and it to keep the id
        self._storages: dict[int, Any] = {}  # of the inputs, by address
        self._volumes: list[Tensor] = []
        self._keeps_flat = False
        self._labels: dict[int, Ran] = {}

    @property
    def results(self) -> Collection[int]:
        """Their ids."""
        return self._pending.keys()

    def holds(self, tensor: Tensor) -> bool:
        return id(tensor) in self._pending and deferred.waiting(id(tensor)) is tensor

    def concerns(self, tensor: Tensor) -> bool:
        """Whether it is a result to come, or shares memory with an operand."""
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ or tensor.layout != torch.strided:
            return True
        return tensor.is_cpu and tensor.untyped_storage().data_ptr() in self._storages

    def add(self, admitted: Admitted) -> Tensor:
        name, call, shape, dtype, layout = admitted
        convolves = isinstance(call.operator, Convolution)
        values = [
            None if each is None else self._value(each, at < call.volumes, convolves and at == 1)
            for at, each in enumerate(call.operands)
        ]
        value = self.graph.add(call.operator, *values)
        self._keeps_flat |= convolves and keeps_flat(call.operator, call.operands[1])
        self._labels[value] = Ran(name, shape, list(map(id, call.operands[call.volumes :])))
        if call.in_place:
            result, layout = call.operands[0], self._pending[id(call.operands[0])].layout
        else:
            result = deferred.defer(shape, strides_in(layout, shape), dtype, self._demand)
        self._pending[id(result)] = _Pending(value, layout)
        return result

    def _value(self, tensor: Tensor, is_volume: bool, is_weight: bool) -> int:
        if self.holds(tensor):
            return self._pending[id(tensor)].value
        if id(tensor) in self._known:
            return self._known[id(tensor)][0]
        layout, storage, held = layout_of(tensor), tensor.untyped_storage(), tensor.detach()
        if not layout or self._is_lent(storage, isinstance(tensor, nn.Parameter)):
            layout = layout or PLANAR
            held = self._snapshot(held, layout)
        else:
            self._storages[storage.data_ptr()] = storage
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

    def compute(self, demanded: Collection[int], disguises: Disguises, trail: list[Ran]) -> list[int]:
        """Fills every result that is still alive, and returns the ids of those that only forward.

        One whose id is not `demanded` may come in disguise.
        """
        alive = [
            (tensor, each)
            for key, each in self._pending.items()
            if (tensor := deferred.waiting(key)) is not None
        ]
        if not alive:
            return []
        alive.sort(key=lambda entry: entry[1].value)
        outputs = tuple(
            Output(value, layout if id(tensor) in demanded else None, dtype_name(tensor.dtype))
            for tensor, (value, layout) in alive
        )
        with torch.inference_mode(self.inference), torch.no_grad():
            ranks = [tensor.dim() - 2 for tensor, _ in alive]
            results, timings = execute(self._nodes(), self._inputs, outputs, ranks)
            for (tensor, (_, layout)), real in zip(alive, results, strict=True):
                conform = functools.partial(_in_layout, layout)
                became = deferred.fulfil(tensor, real if layout == PLANAR else conform(real), conform)
                if became and layout == PLANAR:
                    disguises.add(tensor)
        trail += self._rows(timings)
        return [id(tensor) for tensor, _ in alive if isinstance(tensor, deferred.Deferred)]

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


def _in_layout(layout: str, tensor: Tensor) -> Tensor:
    """With exactly PyTorch's strides, even on axes of one cell."""
    operand = Operand("y", shape_in_3d(tensor.shape), dtype_name(tensor.dtype), layout)
    found, strides = conformed(tensor, form_of(operand, tensor.dim() - 2)), strides_in(layout, tensor.shape)
    return found if found.stride() == strides else found.as_strided(found.shape, strides).detach()
