"""Runs one pass of a layer on tensors, real or fake, and keeps packed weights between calls."""

import ctypes
import functools
import json
import time
import weakref
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from tvm_ops import dispatch
from tvm_ops.problem.axes import in_3d
from tvm_ops.problem.base import Problem
from tvm_ops.torch import arena
from tvm_ops.torch.tensors import PLAIN, Form, dtype_name, layout_of
from tvm_ops.workloads.channelwise import ReorderLayer
from tvm_ops.workloads.layer import KernelLayer, Layer

Log = list[tuple[str, dispatch.Solver, float]]  # the pass, its kernel and its seconds

log: ContextVar[Log | None] = ContextVar("log", default=None)
wanted: ContextVar[list[Problem] | None] = ContextVar("wanted", default=None)  # by a run on fake tensors

# A packed weight is up to eight times its own size. Past this one, it is read from memory either way, and
# packing it again takes little longer than checking that it has not changed.
_MOST_KEPT_BYTES = 2 << 20
# By storage, then by the weight's place in it: a copy of its bytes, and its packed forms.
_packed: weakref.WeakKeyDictionary[Any, dict[Any, tuple[bytearray, dict[Any, Any]]]] = (
    weakref.WeakKeyDictionary()
)


@functools.lru_cache(4096)
def layer_of(kind: Any, **fields: Any) -> Any:
    """kind(**fields), validated only once."""
    return kind(**fields)


def volume_fields(x: Tensor) -> dict[str, Any]:
    batch, channels, *size = map(int, x.shape)
    found = {"batch": batch, "in_channels": channels, "size": tuple(size)}
    return found | {"dtype": dtype_name(x), "layout": layout_of(x)}


def size_in_3d(x: Tensor) -> tuple[int, int, int]:
    return in_3d(tuple(map(int, x.shape[2:])), 1)


def kernel(problem: Problem) -> Layer:
    return layer_of(KernelLayer, computes=problem)


class _Pass:
    """A layer's problem and operands, worked out once."""

    def __init__(self, layer: Layer, which: str, rank: int) -> None:
        self.layer, self.which, self.problem = layer, which, layer.problem(which)
        self.inputs = [Form(operand, rank) for operand in self.problem.inputs]
        self.outputs = [Form(operand, rank) for operand in self.problem.outputs]

    def conformed(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [_conformed(tensor, form) for tensor, form in zip(inputs, self.inputs, strict=True)]

    def run(
        self, inputs: Sequence[Tensor], keep_packed: bool = False, overwrite: bool = False
    ) -> list[Tensor]:
        if dispatch.recording():
            dispatch.note(self.layer, self.which)
        solver = dispatch.kernel_for(self.problem, torch.get_num_threads())
        packed = _packed_forms(inputs[1]) if keep_packed and inputs[1].nbytes <= _MOST_KEPT_BYTES else None
        room = arena.allocate(solver.packed_bytes) if solver.packed_bytes and packed is None else None
        outputs = [*inputs[:overwrite], *(form.pooled() for form in self.outputs[overwrite:])]
        start = time.perf_counter()
        addresses = [tensor.data_ptr() for tensor in (*inputs, *outputs)]
        solver.run(addresses, packed, 0 if room is None else room.ctypes.data)
        if (entries := log.get()) is not None:
            entries.append((self.which, solver, time.perf_counter() - start))
        return outputs


_pass = functools.lru_cache(4096)(_Pass)


def launch(
    layer: Layer, which: str, *inputs: Tensor, keep_packed: bool = False, overwrite: bool = False
) -> list[Tensor]:
    """The pass's outputs. An input that is not in its operand's layout and type is copied.

    With `overwrite`, the first output may take the first input's memory.
    """
    found = _pass(layer, which, inputs[0].dim() - 2)
    dense = found.conformed(inputs)
    if torch._C._len_torch_dispatch_stack() or not PLAIN.issuperset(map(type, dense)):
        return torch.ops.tvm_ops._launch(json.dumps(layer.to_json()), which, dense, keep_packed)
    return found.run(dense, keep_packed, overwrite)


def _conformed(tensor: Tensor, form: Form) -> Tensor:
    if tensor.shape != form.shape or not tensor.is_cpu:
        raise ValueError(
            f"{form.operand.name} must be on the CPU with shape {form.shape}, "
            f"not on {tensor.device} with shape {tuple(tensor.shape)}"
        )
    if form.holds(tensor):
        return tensor
    layout = form.operand.layout
    if layout.startswith("N") and tensor.dtype == form.dtype and layout_of(tensor, layout) != layout:
        return launch(
            layer_of(ReorderLayer, op="reorder", out_layout=layout, **volume_fields(tensor)),
            "forward",
            tensor,
        )[0]
    return tensor.new_empty_strided(form.shape, form.strides, dtype=form.dtype).copy_(tensor)


def _packed_forms(weight: Tensor) -> dict[Any, Any]:
    """Judged by the weight's bytes: an edit through `.data` or NumPy moves no version counter."""
    current = (ctypes.c_char * weight.nbytes).from_address(weight.data_ptr())
    known, place = _packed.setdefault(weight.untyped_storage(), {}), (weight.storage_offset(), weight.nbytes)
    entry = known.get(place)
    if entry is None or entry[0] != current:
        entry = known[place] = (bytearray(current), {})
    return entry[1]


def forget_packed(weight: Tensor) -> None:
    if type(weight) in PLAIN:
        _packed.pop(weight.untyped_storage(), None)


@functools.lru_cache(4096)
def _parsed(layer: str, which: str, rank: int) -> _Pass:
    return _pass(Layer.from_json(json.loads(layer)), which, rank)


@torch.library.custom_op("tvm_ops::_launch", mutates_args=(), device_types="cpu")
def _launch(layer: str, which: str, inputs: Sequence[Tensor], keep_packed: bool) -> list[Tensor]:
    """What tracers see of a kernel. A compiler may hand it other strides than it was traced with."""
    found = _parsed(layer, which, inputs[0].dim() - 2)
    return found.run(found.conformed(inputs), keep_packed)


@_launch.register_fake
def _(layer: str, which: str, inputs: Sequence[Tensor], keep_packed: bool) -> list[Tensor]:
    found = _parsed(layer, which, inputs[0].dim() - 2)
    if (problems := wanted.get()) is not None:
        problems.append(found.problem)
    return [form.fresh() for form in found.outputs]
