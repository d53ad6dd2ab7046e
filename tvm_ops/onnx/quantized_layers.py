"""Joins each convolution with the quantisation before and after it, so that it reads and writes bytes."""

from collections.abc import Collection
from typing import Any

import numpy as np

from tvm_ops.graph.convolution import Convolution
from tvm_ops.graph.fusion import users_of
from tvm_ops.graph.network import Node
from tvm_ops.graph.normalization import VolumeNorm
from tvm_ops.graph.open_program import Label
from tvm_ops.graph.pointwise import Activate
from tvm_ops.graph.quantization import Dequantization, Quantization, ScaledConvolution
from tvm_ops.onnx.building import Builder

_MOST_SUM = 2**31 - 1
_NARROW = 32  # channels. With fewer, signed bytes lose to the larger tiles of float32's Winograd.
_TIE_BITS = 16


class _Layers:
    def __init__(self, builder: Builder, outputs: Collection[int]) -> None:
        self._builder, self._nodes, self._outputs = builder, builder.graph.nodes, outputs
        self._users = users_of(self._nodes, outputs)

    def join(self) -> None:
        for value in sorted(self._users):
            if isinstance(self._nodes[value].operator, Convolution):
                weight = self._nodes[value].inputs[1]
                if weight in self._builder.constants and self._users[weight] == [value]:
                    self._join(value)

    def _constant(self, value: int | None, absent: float = 0.0) -> Any:
        return np.float64(absent) if value is None else self._builder.constants[value].astype("d").squeeze()

    def _next(self, chain: list[int], kind: type) -> Node | None:
        """The only reader of the chain's result, if it is of that kind."""
        users = self._users[chain[-1]]
        node = self._nodes[users[0]] if len(users) == 1 and chain[-1] not in self._outputs else None
        return node if node and isinstance(node.operator, kind) else None

    def _join(self, value: int) -> None:
        convolution, (x, weight, *bias) = self._nodes[value][:2]
        source, chain, activation = self._nodes[x], [value], None
        scale, shift, zero_point, integers = 1.0, self._constant(*bias or [None]), 0, None
        if isinstance(source.operator, Dequantization):
            step, zero = map(self._constant, source.inputs[1:])
            integers = self._integer_weight(value, zero)
            if integers is not None or not zero:
                x, scale, zero_point = source.inputs[0], step, int(zero)
        if integers is not None:
            taps, steps = (self._by_filter(value, each) for each in integers)
            scale = scale * steps[:, 0]
            shift = shift - zero_point * taps.sum(1) * scale
        if (norm := self._next(chain, VolumeNorm)) and norm.operator.statistics == "given":
            gamma, (beta, mean, variance) = (
                self._constant(norm.inputs[1], 1),
                map(self._constant, norm.inputs[2:]),
            )
            factor = gamma / np.sqrt(variance + norm.operator.eps)
            scale, shift, chain = (
                scale * factor,
                (shift - mean) * factor + beta,
                chain + self._users[chain[-1]],
            )
        if activate := self._next(chain, Activate):
            activation, chain = activate.operator.activation, chain + self._users[chain[-1]]
        if quantize := self._next(chain, Quantization):
            step, zero = map(self._constant, quantize.inputs[1:])
            if _rounds_alike(scale / step, step, zero, activation):
                scale, shift, chain = scale / step, shift / step + zero, chain + self._users[chain[-1]]
        if integers is None and self._nodes[chain[-1]].dtype == "float32":
            return
        if integers is not None:
            self._nodes[weight] = self._nodes[weight]._replace(dtype="int8")
            self._builder.constants[weight] = integers[0]
        scales, shifts = (tuple(np.ravel(each).tolist()) for each in (scale, shift))
        operator = ScaledConvolution(convolution, scales, shifts, activation, zero_point)
        self._nodes[chain[-1]] = self._nodes[chain[-1]]._replace(operator=operator, inputs=(x, weight))
        labels = self._builder.labels
        labels[chain[-1]] = Label(labels[value].name, "+".join(labels[each].operation for each in chain))

    def _by_filter(self, value: int, array: np.ndarray) -> np.ndarray:
        """An array that lies as that convolution's weight does, with a row for each filter."""
        convolution, weight = self._nodes[value].operator, self._nodes[self._nodes[value].inputs[1]]
        layout = weight.operator.layout
        array = array.reshape([weight.shape["OIDHW".index(letter)] for letter in layout])
        array = array.transpose([*map(layout.index, "OIDHW")])
        if convolution.transposed:
            array = array.reshape(convolution.groups, -1, *array.shape[1:]).swapaxes(1, 2)
        return array.reshape(self._nodes[value].shape[1], -1)

    def _integer_weight(self, value: int, zero_point: float) -> tuple[np.ndarray, np.ndarray] | None:
        """With its scales, if the int8 kernels can run that convolution and are the faster."""
        convolution, (x, weight, *_), shape, _ = self._nodes[value]
        found = self._builder.quantized_weights.get(id(self._builder.constants[weight]))
        # A deconvolution's cells meet different taps, so no one shift takes a zero point out.
        if found is None or (convolution.transposed and zero_point):
            return None
        taps, scales = (self._by_filter(value, each) for each in found[1:])
        if (scales != scales[:, :1]).any() or 255 * np.abs(taps.astype(np.int16)).sum(1).max() > _MOST_SUM:
            return None
        source = self._nodes[self._nodes[x].inputs[0]]
        overlaps = max(convolution.stride) == 1 < max(self._nodes[weight].shape[2:])
        narrow = convolution.groups == 1 and min(source.shape[1], shape[1]) < _NARROW
        return None if source.dtype == "int8" and overlaps and narrow else found[1:]


def _rounds_alike(scale: Any, step: float, zero_point: float, activation: Any) -> bool:
    """Whether a kernel may take the step and the zero point into its own scale and shift.

    It then adds the zero point before it rounds, and an odd one would send a tie to the other side. Only a
    scale that is a short binary fraction gives ties that are exact.
    """
    if activation:
        return bool(activation.slope is not None and step > 0 and not zero_point)
    return bool(step > 0 and (zero_point % 2 == 0 or (scale * 2**_TIE_BITS % 1).all()))


def join_quantized_layers(builder: Builder, outputs: Collection[int]) -> None:
    if any(isinstance(node.operator, Quantization | Dequantization) for node in builder.graph.nodes):
        with np.errstate(all="ignore"):
            _Layers(builder, outputs).join()
