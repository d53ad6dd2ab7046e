"""One call of a model, traced.

The tracer is off while the model's Python runs, so that it takes the branches that it always does. It is on
only inside each of PyTorch's functions that depends on the inputs. Anything that is not known to be recorded
in full fixes the sizes that it was given, and is refused if it gives Python more than tensors.
"""

import contextlib
import functools
import hashlib
import itertools
import math
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tvm_ops.problem.arguments import MAX_ELEMENTS
from tvm_ops.problem.sizes import argument
from tvm_ops.torch import internals
from tvm_ops.torch.torchscript import intercept
from tvm_ops.torch.tracer import scripts
from tvm_ops.torch.tracer.arguments import IN_PLACE, as_tensor, is_operator, leaves, mapped, with_traced_sizes
from tvm_ops.torch.tracer.lines import current_line, current_module
from tvm_ops.torch.tracer.rewrites import REWRITES, with_affine
from tvm_ops.torch.tracer.side_effects import (
    READS_VALUES,
    UNTRACEABLE,
    RefusedError,
    SideEffectMode,
    memory_of,
)
from tvm_ops.torch.tracer.sizes import Conditions, OpenNumber, fixed, open_int

_C = torch._C
END_OF_PATH = "@"  # in a node's name. The exporter puts a count after it
_SAME_IN_EVERY_CALL = {
    "dim", "ndim", "ndimension", "dtype", "device", "layout", "names", "element_size", "itemsize",
    "get_device", "requires_grad", "grad", "grad_fn", "is_leaf", "result_type", "is_floating_point",
    "is_complex", "is_signed", "is_conj", "is_neg", "is_inference", "is_cpu", "is_cuda", "is_meta", "is_mps",
    "is_xpu", "is_mkldnn", "is_nested", "is_quantized", "is_sparse", "has_names",
}  # fmt: skip
_FOLLOW_FROM_ALL_SIZES = {
    "stride", "is_contiguous", "storage_offset", "nbytes", "is_same_size", "squeeze_", "unbind_copy",
    "split_copy",
}  # fmt: skip
_READ_ONE_VALUE = ("__bool__", "__complex__", "__float__", "__index__", "__int__")
_COPY_LISTS = ("tensor", "as_tensor", "asarray", "new_tensor", "new")


class _Traced(NamedTuple):
    number: int
    writes: int  # to its memory, of which the trace knows
    sizes: tuple[OpenNumber, ...] | None  # all that it depends on, unless that includes values


def _name_of(func: Any) -> str:
    if is_operator(func):
        return str(func._schema.name.removeprefix("aten::").removeprefix("prim::"))
    name = getattr(func, "__name__", "")
    return str(func.__self__.__name__ if name == "__get__" else name)


@functools.cache
def _body_of(function: Any) -> Callable[..., Any]:
    """One of PyTorch's Python functions, without the test by which it hands itself to a mode."""
    tests = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    names = function.__globals__ | dict.fromkeys(tests, lambda *_: False)
    body = types.FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    body.__kwdefaults__ = function.__kwdefaults__
    return body


def _digest(tensor: Tensor) -> tuple[Any, ...]:
    content = tensor.detach().contiguous().flatten().view(torch.uint8).numpy()
    return tensor.dtype, tuple(tensor.shape), hashlib.sha1(content, usedforsecurity=False).digest()


class TraceMode(TorchFunctionMode):
    """After `trace`, `sizes` holds the sizes that it read, which are the arguments of its `conditions`.

    `steps` holds each traced function with its arguments, and the line that called it.
    """

    def __init__(self, model: nn.Module, opened: bool, earlier: "TraceMode | None" = None) -> None:
        super().__init__()
        self.conditions = Conditions(current_line)
        self.sizes: dict[int, Tensor] = {}
        self.steps: list[tuple[Any, str]] = []
        self._model, self._opened, self._earlier = model, opened, earlier
        self._paths = {id(module): name for name, module in model.named_modules()}
        # By `_cdata`, which the tracer's weak references keep from being used again.
        self._traced: dict[int, _Traced] = {}
        self._effects = SideEffectMode(self._traced)
        # Each size's place among the arguments, by a tensor's number and an axis.
        self._slots: dict[tuple[int, int], int] = earlier._slots if earlier else {}
        self._numbers = itertools.count()
        self._entered: list[Any] = []
        self._failure: Exception | None = None  # with other inputs the model might not have caught it

    def trace(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """For torch.jit.trace. Gives the model's results, and then `sizes`."""
        self._state = _C._get_tracing_state()
        intercept(scripts.refusal.get, scripts.run)
        _C._set_tracing_state(None)
        token = scripts.refusal.set(self._effects.refusal)
        try:
            with self._effects:
                with self._tracing():
                    own = [each.clone() for each in inputs]  # which the model may write to
                self._effects.varying.update(map(memory_of, own))
                for each in own:
                    self._note(each)
                with self:
                    results = self._model(*own)
                if refused := self._effects.refused or self._failure:
                    raise refused
                outputs = [self._call(_output, [each], {}) for each in results_of(results)]
        except Exception as error:
            raise self._effects.refused or error from None
        finally:
            scripts.refusal.reset(token)
            self.conditions.is_over = True
            _C._set_tracing_state(self._state)
        return *outputs, *self.sizes.values()

    def next_call(self) -> "TraceMode":
        return TraceMode(self._model, self._opened, self)

    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name_of(func), kwargs or {}
        with internals.without_modes():
            varying = [each for each in leaves((args, kwargs), Tensor) if self._varies(each)]
        if not varying and not leaves((args, kwargs), OpenNumber):
            return func(*args, **kwargs)
        if isinstance(func, types.FunctionType) and func not in self._entered[-1:]:
            with self._entering(func):
                return _body_of(func)(*args, **kwargs)
        if name in REWRITES:
            with self._entering(func):
                parts = REWRITES[name](*args, **kwargs)
            return list(parts) if is_operator(func) and type(parts) is tuple else parts
        if name in ("shape", "size", "numel", "nelement"):
            return self._measured(name, *args, **kwargs)
        if name in _SAME_IN_EVERY_CALL or (name == "type" and len(args) + len(kwargs) == 1):
            return func(*args, **kwargs)
        listed = [each for each in (*args, *kwargs.values()) if not isinstance(each, Tensor)]
        if name in _READ_ONE_VALUE or (name in _COPY_LISTS and self._effects.varies(listed)):
            raise self._effects.refusal(READS_VALUES)
        if name == "__set__":
            raise self._effects.refusal(f"it sets an attribute of a tensor, {UNTRACEABLE}")
        if name in _FOLLOW_FROM_ALL_SIZES:
            mapped(fixed, [self._measured("shape", each) for each in varying])
        if name in ("batch_norm", "instance_norm") and any(each is None for each in args[1:3]):
            with self._entering(func):
                args = with_affine(*args)
        before = self._measured("shape", args[0]) if name in IN_PLACE else None
        result = self._call(Tensor.detach if name == "data" else func, args, kwargs)
        if before and result is args[0]:  # the exporter would let it grow by broadcasting
            operator.eq(before, self._measured("shape", result))  # for the conditions that this leaves
        return result

    @contextlib.contextmanager
    def _entering(self, func: Any) -> Iterator[None]:
        self._entered.append(func)
        try:
            with self:
                yield
        finally:
            self._entered.pop()

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        # The exporter begins a node's name with what follows the colons.
        self._state.push_scope(f"Module::{current_module(self._paths)}{END_OF_PATH}")
        _C._set_tracing_state(self._state)
        self._effects.is_traced = True
        try:
            yield
        finally:
            self._effects.is_traced = False
            _C._set_tracing_state(None)
            self._state.pop_scope()

    def _varies(self, tensor: Tensor) -> bool:
        """Whether it depends on the inputs. If so, the trace must hold its present value."""
        while self._effects.renamed:  # as autograd.Function does with an input that it returns
            original, alias = self._effects.renamed.pop(0)
            if known := self._traced.get(original._cdata):
                with self._tracing():
                    _C._set_value_trace(alias, _C._get_value_trace(original))
                self._traced[alias._cdata] = known
        if self._earlier and self._earlier._effects.varies(tensor):
            raise self._effects.refusal("it uses a tensor that it kept from an earlier call")
        if not self._effects.varies(tensor):
            return False
        known = self._traced.get(tensor._cdata)
        if not known or known.writes != self._effects.writes[memory_of(tensor)]:
            raise self._effects.refusal(
                f"it uses a tensor that was made or written through an alias, {UNTRACEABLE}"
            )
        return True

    def _note(self, tensor: Tensor, sizes: tuple[OpenNumber, ...] | None = None) -> None:
        writes = self._effects.writes[memory_of(tensor)]
        self._traced[tensor._cdata] = _Traced(next(self._numbers), writes, sizes)

    def _sizes_behind(self, tree: Any) -> tuple[OpenNumber, ...] | None:
        """None if it depends on values too."""
        found = {id(each): each for each in leaves(tree, OpenNumber)}
        for known in filter(None, (self._traced.get(each._cdata) for each in leaves(tree, Tensor))):
            if known.sizes is None:
                return None
            found |= {id(each): each for each in known.sizes}
        return tuple(found.values())

    def _as_weight(self, value: Any) -> Any:
        """A filter that was built from sizes, mostly of channels, is a constant for those."""
        if not isinstance(value, Tensor) or not (sizes := self._sizes_behind(value)):
            return value
        mapped(fixed, sizes)
        return self._effects.outside_modes(Tensor.clone, value)

    def _measured(self, name: str, input: Tensor, dim: int | None = None) -> Any:
        if dim is not None:
            return self._size(input, range(input.ndim)[dim])
        sizes = [self._size(input, axis) for axis in range(input.ndim)]
        return torch.Size(sizes) if name in ("shape", "size") else math.prod(sizes)

    def _size(self, tensor: Tensor, axis: int) -> Any:
        size = tensor.size(axis)
        if not self._opened or not self._varies(tensor):
            return size
        key = (self._traced[tensor._cdata].number, axis)
        if self._earlier and key not in self._slots:
            raise self._effects.refusal("it reads a size that its first call did not")
        if (slot := self._slots.setdefault(key, len(self._slots))) not in self.sizes:
            with self._tracing():
                self.sizes[slot] = tensor.size(axis)
        return open_int(self.conditions, size, argument(slot, size, min(size, 1), MAX_ELEMENTS))

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, writes = _name_of(func), self._effects.writes
        func, args, kwargs = with_traced_sizes(name, func, args, kwargs)
        if "conv" in name:
            args[1:], kwargs = mapped(self._as_weight, (args[1:], kwargs))
        tensors, sizes = leaves((args, kwargs), Tensor), self._sizes_behind((args, kwargs))
        constants = [each for each in tensors if not self._varies(each)]
        if len(constants) == len(tensors) and not leaves((args, kwargs), OpenNumber) and func is not _output:
            return func(*args, **kwargs)
        self.steps.append(((name, mapped(self._described, (args, kwargs))), current_line()))
        before = {memory: writes[memory] for memory in map(memory_of, constants)}
        if "conv" in name:  # the tracer records it further down than a dispatch mode lets it see
            func = functools.partial(self._effects.outside_modes, func)
        result = self._recorded(func, args, kwargs, constants)
        results = [args[0]] if name == "__setitem__" else leaves(result)
        if not all(isinstance(each, Tensor) for each in results):
            if name in _FOLLOW_FROM_ALL_SIZES or result is NotImplemented:
                return result
            raise self._effects.refusal(READS_VALUES)
        for each in results:
            if before.get(memory := memory_of(each)) != writes[memory]:
                self._effects.varying.add(memory)
            elif any(each is constant for constant in constants):  # as `to` returns it
                continue
            with self._tracing():
                is_lost = _C._get_value_trace(each).node().kind() == "prim::Constant"
            if is_lost:
                raise self._effects.refusal(f"it calls {name}, {UNTRACEABLE}")
            self._note(each, sizes)
        return result

    def _recorded(self, func: Any, args: Any, kwargs: Any, constants: list[Tensor]) -> Any:
        copies = [each.detach().clone() for each in constants]  # the model may yet write to its own
        try:
            with self._tracing():
                for constant, copy in zip(constants, copies, strict=True):
                    # Of a further copy, since the trace too may write to it.
                    _C._set_value_trace(constant, _C._get_value_trace(copy.clone()))
                args, kwargs = mapped(functools.partial(as_tensor, self.sizes), (args, kwargs))
                return func(*args, **kwargs)
        except Exception as error:
            self._failure = RefusedError(f"at {current_line()}, it catches {error!r:.200}")
            raise

    def _described(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return known.number if (known := self._traced.get(value._cdata)) else _digest(value)
        return (value.dividend, value.divisor) if isinstance(value, OpenNumber) else repr(value)


def _output(result: Tensor) -> Tensor:
    """The tracer takes only outputs that it has seen made."""
    return result.clone()


def results_of(returned: Any) -> list[Tensor]:
    results = [each for each in leaves(returned) if each is not None]
    if not results or not all(isinstance(each, Tensor) for each in results):
        raise RefusedError("it must return tensors, or tuples, lists or dicts of them")
    return results
