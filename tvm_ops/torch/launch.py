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
from tvm_ops.problem.base import Problem
from tvm_ops.problem.geometry import in_3d
from tvm_ops.problem.layer import KernelLayer, Layer
from tvm_ops.problem.more_layers import ReorderLayer
from tvm_ops.problem.network import Digest
from tvm_ops.torch.tensors import Form, dtype_name, layout_of

Log = list[tuple[str, dispatch.Solver, float]]  # the pass, its kernel and its seconds

log: ContextVar[Log | None] = ContextVar("log", default=None)
wanted: ContextVar[list[Problem] | None] = ContextVar("wanted", default=None)  # by a run on fake tensors

_PLAIN = (Tensor, torch.nn.Parameter)
_HASHED_FROM_BYTES = 256 << 10  # a smaller weight is compared with a copy, which needs no kernel
# By storage, then by the weight's place in it: its fingerprint, and its packed forms.
_packed: weakref.WeakKeyDictionary[Any, dict[Any, tuple[bytes, dict[Any, Any]]]] = weakref.WeakKeyDictionary()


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


@functools.lru_cache(4096)
def _forms(layer: Layer, which: str, rank: int) -> tuple[Problem, list[Form], list[Form]]:
    problem = layer.problem(which)
    return problem, *([Form(operand, rank) for operand in side] for side in (problem.inputs, problem.outputs))  # type: ignore[return-value]


def launch(
    layer: Layer, which: str, *inputs: Tensor, keep_packed: bool = False, overwrite: bool = False
) -> list[Tensor]:
    """The pass's outputs. An input that is not in its operand's layout and type is copied.

    With `overwrite`, the first output may take the first input's memory.
    """
    _, forms, _ = _forms(layer, which, inputs[0].dim() - 2)
    dense = [_conformed(tensor, form) for tensor, form in zip(inputs, forms, strict=True)]
    if torch._C._len_torch_dispatch_stack() or any(type(tensor) not in _PLAIN for tensor in dense):
        return torch.ops.tvm_ops._launch(json.dumps(layer.to_json()), which, dense, keep_packed)
    return _run(layer, which, dense, keep_packed, overwrite)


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


def _run(
    layer: Layer, which: str, inputs: Sequence[Tensor], keep_packed: bool, overwrite: bool
) -> list[Tensor]:
    problem, _, forms = _forms(layer, which, inputs[0].dim() - 2)
    if dispatch.recording():
        dispatch.note(layer, which)
    solver = dispatch.kernel_for(problem, torch.get_num_threads())
    packed = _packed_forms(inputs[1]) if keep_packed else None
    outputs = [inputs[0] if overwrite and form is forms[0] else form.pooled() for form in forms]
    start = time.perf_counter()
    solver.run([tensor.data_ptr() for tensor in (*inputs, *outputs)], packed)
    if (entries := log.get()) is not None:
        entries.append((which, solver, time.perf_counter() - start))
    return outputs


def _digest_of(weight: Tensor) -> Digest | None:
    return (
        Digest(weight.nbytes // 4) if weight.nbytes >= _HASHED_FROM_BYTES and weight.itemsize >= 4 else None
    )


def _packed_forms(weight: Tensor) -> dict[Any, Any]:
    """Judged by the weight's bytes: an edit through `.data` or NumPy moves no version counter."""
    if digest := _digest_of(weight):
        (words,) = _run(kernel(digest), "run", [weight], False, False)
    else:
        words = weight
    fingerprint = ctypes.string_at(words.data_ptr(), words.nbytes)
    known, place = _packed.setdefault(weight.untyped_storage(), {}), (weight.storage_offset(), weight.nbytes)
    entry = known.get(place)
    if entry is None or entry[0] != fingerprint:
        entry = known[place] = (fingerprint, {})
    return entry[1]


def forget_packed(weight: Tensor) -> None:
    if type(weight) in _PLAIN:
        _packed.pop(weight.untyped_storage(), None)


@functools.lru_cache(4096)
def _parsed(layer: str) -> Layer:
    return Layer.from_json(json.loads(layer))


@torch.library.custom_op("tvm_ops::_launch", mutates_args=(), device_types="cpu")
def _launch(layer: str, which: str, inputs: Sequence[Tensor], keep_packed: bool) -> list[Tensor]:
    """What tracers see of a kernel. A compiler may hand it other strides than it was traced with."""
    _, forms, _ = _forms(_parsed(layer), which, inputs[0].dim() - 2)
    dense = [_conformed(tensor, form) for tensor, form in zip(inputs, forms, strict=True)]
    return _run(_parsed(layer), which, dense, keep_packed, False)


@_launch.register_fake
def _(layer: str, which: str, inputs: Sequence[Tensor], keep_packed: bool) -> list[Tensor]:
    problem, _, forms = _forms(_parsed(layer), which, inputs[0].dim() - 2)
    if (problems := wanted.get()) is not None:
        problems += filter(None, (problem, keep_packed and _digest_of(inputs[1])))
    return [form.fresh() for form in forms]
