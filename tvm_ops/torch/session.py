"""One call of a model. Its own Python runs, and we see each function of PyTorch's that it calls.

Without gradients our operators wait in a segment, until something else could read a result or write an
operand. With them each runs at once. Either way results stay channels last for as long as nothing can tell.
"""

import math
import threading
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tvm_ops.graph.convolution import Convolution
from tvm_ops.graph.movement import Concatenation
from tvm_ops.graph.network import CHANNELS_LAST, PLANAR
from tvm_ops.graph.normalization import ResponseNorm, VolumeNorm
from tvm_ops.graph.pooling import AdaptivePooling, WindowPooling
from tvm_ops.torch import arena, deferred, internals, script
from tvm_ops.torch.availability import UnavailableError, give_up
from tvm_ops.torch.disguise import Disguises, alias
from tvm_ops.torch.eager import Applying, Convolving
from tvm_ops.torch.exactness import algorithm_for, is_flat, keeps_flat
from tvm_ops.torch.launch import solvers_for
from tvm_ops.torch.reading import Call, DeclinedError
from tvm_ops.torch.results import result_dtype, result_layout
from tvm_ops.torch.roles import Role, role_of
from tvm_ops.torch.rules import RULES
from tvm_ops.torch.segment import Segment
from tvm_ops.torch.tensors import PLAIN, layout_of, needs_grad, shape_in_3d, strides_in, tensors_in
from tvm_ops.torch.trail import Ran

_MOST_WAITING_NODES = 4096  # a segment keeps its inputs alive
_LEAST_FLAT_FLOPS = 20e6  # of a 1D or 2D convolution; PyTorch is done with less before we have begun
_LENDING = {"numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage", "storage"}
_CALLING_BACK = {"backward", "grad", "apply_", "map_"}  # they run Python that we do not see
# These are quicker than PyTorch's on any volume. The rest pay only beside one of them.
_WORTH_STARTING = (VolumeNorm, ResponseNorm, WindowPooling, AdaptivePooling)


class _Current(threading.local):
    session: "Session | None" = None


_current = _Current()


def listening() -> "Session | None":
    """The session that will see this thread's next call of PyTorch."""
    session = _current.session
    return None if session is None or session.busy else session


class Session(TorchFunctionMode):
    def __init__(self) -> None:
        self.trail: list[Ran] = []
        self.busy = False  # inside a function of PyTorch's, where a mode hears nothing
        self._segment: Segment | None = None
        self._disguises = Disguises(self.trail)
        self._forwarding: list[int] = []  # the ids of results that could not become ordinary tensors
        self._lock = threading.RLock()  # another thread may demand a result
        self._in_function = internals.is_in_custom_function()
        self._has_lent = self._scripted = False
        self._wrapped: list[Tensor] | None = None  # our results, while a subclass handles a call

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        outer, _current.session = _current.session, self
        try:
            with self:
                result = function(*args, **kwargs)
        except Exception:
            self._settle()  # it may have stored results
            raise
        finally:
            _current.session = outer
        self._settle()
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        self.busy = True
        try:
            return self._handle(func, args, kwargs or {}, types)
        finally:
            self.busy = False

    def _handle(self, func: Any, args: Any, kwargs: dict[str, Any], types: Any = ()) -> Any:
        scripted = isinstance(func, internals.SCRIPT_CALLABLES)
        role = Role("TorchScript") if scripted else role_of(func)
        if role.is_query:
            if args and self._is_pending(args[0]):
                with internals.without_subclasses():
                    return func(*args, **kwargs)
            return func(*args, **kwargs)
        if reason := internals.why_stand_aside():
            self._settle()
            return self._timed(role, func, args, kwargs, (), reason)
        ours = role.reader or role.takes_any_layout or isinstance(func, torch.ScriptMethod)
        if types and ours and internals.are_subclasses_heard():
            kinds = {getattr(kind, "becomes", kind) for kind in types} - PLAIN
            if len(kinds) == 1 and (kind := kinds.pop()).__torch_dispatch__ is Tensor.__torch_dispatch__:
                return self._through_subclass(kind, func, args, kwargs)
            reason = "its tensors are of several subclasses" if kinds else None
        if scripted:
            return self._script(role, func, args, kwargs, reason)
        tensors = tensors_in((*args, *kwargs.values()))
        with self._lock, internals.without_subclasses():
            if not reason:
                try:
                    return self._ours(role.name, role.read(args, kwargs))
                except DeclinedError as error:
                    reason = str(error)
                if role.takes_any_layout and self._may_stay_disguised(tensors, kwargs):
                    return self._in_any_layout(role, func, args, kwargs, tensors, reason)
            self._reveal(tensors, role.name in _CALLING_BACK)
        self._has_lent |= role.name in _LENDING
        return self._timed(role, func, args, kwargs, tensors, reason)

    def _timed(
        self, role: Role, func: Any, args: Any, kwargs: Any, tensors: Sequence[Tensor], reason: str
    ) -> Any:
        start = time.perf_counter()
        result = func(*args, **kwargs)
        seconds = time.perf_counter() - start
        if isinstance(result, Tensor | tuple | list | dict):
            with internals.without_subclasses():
                shape = result.shape if isinstance(result, Tensor) and not result.is_nested else ()
            self.trail.append(Ran(role.name, shape, list(map(id, tensors)), reason, seconds))
        return result

    # What is not yet as PyTorch would have it.

    def _is_pending(self, tensor: Tensor) -> bool:
        return self._segment is not None and self._segment.holds(tensor)

    def _is_ours(self, tensor: Tensor) -> bool:
        return self._is_pending(tensor) or tensor in self._disguises

    def _compute(self, demanded: Collection[int] = ()) -> None:
        if self._segment:
            self._forwarding += self._segment.compute(demanded, self._disguises, self.trail)
            self._segment = None

    def _reveal(self, tensors: Sequence[Tensor], everything: bool = False) -> None:
        if self._segment and (everything or any(map(self._segment.concerns, tensors))):
            self._compute(set(map(id, tensors)))
        for tensor in tensors:
            self._disguises.reveal(tensor)

    def _demand(self, tensor: Tensor) -> None:
        """For a use that we did not see coming, perhaps from another thread or from inside the dispatcher."""
        with self._lock, internals.without_modes():
            self._reveal([tensor], True)

    def _settle(self) -> None:
        with self._lock, internals.without_modes():
            if self._segment:
                self._compute(self._segment.results)
            self._disguises.reveal_all()
            self._forwarding = [key for key in self._forwarding if not deferred.try_again(key)]

    def _may_disguise(self) -> bool:
        """Not in a custom function, whose results get a history behind our back."""
        return self._in_function or not internals.is_in_custom_function()

    def _disguised(self, result: Tensor) -> Tensor:
        if self._disguises.add(result) and self._wrapped is not None:
            self._wrapped.append(result)
        return result

    # PyTorch's operators that need no change of layout.

    def _may_stay_disguised(self, tensors: Sequence[Tensor], kwargs: dict[str, Any]) -> bool:
        if "out" in kwargs or "memory_format" in kwargs or not any(map(self._is_ours, tensors)):
            return False
        readable = all(self._is_readable(each) for each in tensors)
        planar = readable and all(each in self._disguises or each.is_contiguous() for each in tensors)
        return planar and self._may_disguise()

    def _in_any_layout(
        self, role: Role, func: Any, args: Any, kwargs: Any, tensors: Sequence[Tensor], reason: str
    ) -> Any:
        if self._segment and any(map(self._segment.concerns, tensors)):
            self._compute()
        if role.in_place or kwargs.get("inplace"):
            self._timed(role, func, args, kwargs, tensors, reason)
            return tensors[0]
        if needs_grad(*tensors):
            args = [
                alias(each) if isinstance(each, Tensor) and each in self._disguises else each for each in args
            ]
        result = self._timed(role, func, args, kwargs, tensors, reason)
        return result if any(result is each for each in tensors) else self._disguised(result)

    # Our operators.

    def _is_readable(self, tensor: Any) -> bool:
        if type(tensor) not in PLAIN:
            if not isinstance(tensor, Tensor):
                return False
            if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
                return self._is_pending(tensor)
        return (
            tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_neg() and not tensor.is_nested
        )

    def _ours(self, name: str, call: Call) -> Tensor:
        """Raises DeclinedError, having changed nothing that PyTorch could see."""
        operator, operands = call.operator, call.operands
        if operator is None:
            x = operands[0]
            if self._is_ours(x) and (name != "contiguous" or x in self._disguises or x.is_contiguous()):
                return x
            raise DeclinedError("we have no such kernel")
        given = [each for each in (*operands, *call.running[:2]) if each is not None]
        if not all(map(self._is_readable, given)) or not all([each.numel() for each in given]):
            raise DeclinedError("its tensors are not dense and on the CPU, or one is empty")
        if any(map(self._is_pending, given[call.volumes :])):
            self._compute()
        shape = self._result_shape(call)
        self._check_worth(call, shape)
        dtype = result_dtype(call)
        strides = [self._disguises.strides(each) for each in operands[: call.volumes]]
        layout = result_layout(name, call, strides, shape)
        if (
            isinstance(operator, Convolution)
            and (algorithm := algorithm_for(operator, operands[1])) != "auto"
        ):
            call.operator = replace(operator, algorithm=algorithm)
        if needs_grad(*given) or call.running or not self._may_disguise():
            return self._at_once(name, call, shape, dtype, layout)
        if call.in_place and not (self._is_pending(operands[0]) and operands[0].dtype == dtype):
            raise DeclinedError("it overwrites a tensor that is already computed")
        segment = self._segment
        if segment and (
            segment.inference != torch.is_inference_mode_enabled()
            or len(segment.graph.nodes) > _MOST_WAITING_NODES
        ):
            self._compute()
            return self._ours(name, call)
        segment = self._segment = segment or Segment(self._demand)
        result = segment.add(name, call, shape, dtype, layout, self._is_lent)
        if self._wrapped is not None and not call.in_place:
            deferred.being_wrapped.tensor = result
        return result

    @staticmethod
    def _result_shape(call: Call) -> tuple[int, ...]:
        volumes = call.volumes + isinstance(call.operator, Convolution)
        shapes = [
            None if each is None else shape_in_3d(each.shape) if at < volumes else tuple(each.shape)
            for at, each in enumerate(call.operands)
        ]
        try:
            shape = call.operator.shape(*shapes)
        except ValueError as error:
            raise DeclinedError(str(error)) from None
        return shape[:2] + shape[7 - call.operands[0].dim() :]

    def _check_worth(self, call: Call, shape: tuple[int, ...]) -> None:
        if any(map(self._is_ours, call.operands[: call.volumes])):
            return
        if isinstance(call.operator, Convolution):
            cells = call.operands[0].shape if call.operator.transposed else shape
            flops = 2 * call.operands[1].numel() * cells[0] * math.prod(cells[2:])
            if len(shape) < 5 and flops < _LEAST_FLAT_FLOPS:
                raise DeclinedError("it is too little work to gain")
        elif len(shape) < 5 or not isinstance(call.operator, _WORTH_STARTING):
            raise DeclinedError("no kernel of ours comes just before it")

    def _is_lent(self, storage: Any) -> bool:
        """Memory that PyTorch shares with NumPy cannot be resized. Nor can our own."""
        if self._scripted or storage.resizable():
            return False
        return self._has_lent or not arena.holds(storage.data_ptr())

    def _at_once(self, name: str, call: Call, shape: tuple[int, ...], dtype: Any, layout: str) -> Tensor:
        operator, convolves = call.operator, isinstance(call.operator, Convolution)
        if call.in_place or not (convolves or type(operator) in RULES):
            raise DeclinedError("we have no gradient for it")
        if needs_grad(*call.operands) and internals.is_saving_hooked():
            # A checkpoint runs again without us, and must then save the same tensors.
            alike = convolves and (operator.transposed or operator.before == operator.after)
            if not alike or torch.is_autocast_enabled("cpu"):
                raise DeclinedError("hooks, such as a checkpoint's, watch what it saves")
        self._compute()
        inputs = tuple(
            alias(each) if each is not None and (type(each) not in PLAIN or each in self._disguises) else each
            for each in call.operands
        )
        job: Any
        if convolves:
            if keeps_flat(operator, inputs[1]) and is_flat(inputs[0]):
                operator = replace(operator, algorithm="direct")
            job = Convolving(operator, inputs, dtype, CHANNELS_LAST if self._may_disguise() else layout)
        elif isinstance(operator, Concatenation) and CHANNELS_LAST not in map(layout_of, inputs):
            raise DeclinedError("its tensors are not channels last")
        else:
            job = Applying(operator, inputs, dtype)
        try:
            solvers_for(*job.kernels)
        except UnavailableError as error:
            raise DeclinedError(give_up(error, (problem for problem, _ in job.kernels))) from None
        ran, start = Ran(name, shape, list(map(id, call.operands))), time.perf_counter()
        result, *moments = job.run(ran)
        if call.running:
            _update_running(moments, math.prod(shape) // shape[1], *call.running)
        ran.seconds = time.perf_counter() - start
        self.trail.append(ran)
        if layout == PLANAR and self._may_disguise():
            return self._disguised(result)
        if result.stride() != (strides := strides_in(layout, shape)):
            result.data = result.detach().new_empty_strided(shape, strides).copy_(result.detach())
        return result

    # Code that calls PyTorch on our behalf.

    def _through_subclass(self, kind: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The subclass, such as MONAI's MetaTensor, calls the function again, and then we run it."""
        made: list[Tensor] = []
        outer, self._wrapped, self.busy = self._wrapped, made, False
        try:
            with self:
                result = kind.__torch_function__(func, (kind,), args, kwargs)
        finally:
            self._wrapped, self.busy, deferred.being_wrapped.tensor = outer, True, None
        with internals.without_subclasses():
            for tensor in made if type(result) is kind else ():
                if tensor is not result and tensor in self._disguises and result.is_set_to(tensor):
                    self._disguises.hand_over(tensor, result)
        return result

    def _script(self, role: Role, func: Any, args: Any, kwargs: dict[str, Any], reason: str | None) -> Any:
        program = script.program_of(func)
        reason = reason or program.obstacle or program.why_not(args, kwargs)
        if reason:
            self._settle()
            return self._timed(role, func, args, kwargs, (), reason)
        outer, self._scripted, self._wrapped = (self._scripted, self._wrapped), True, None
        try:
            with internals.without_subclasses():
                result = program.run(func, self._handle, args, kwargs)
                self._reveal(tensors_in([result]), True)
            return result
        finally:
            self._scripted, self._wrapped = outer


def _update_running(
    moments: Sequence[Tensor], count: int, mean: Tensor, variance: Tensor, momentum: float
) -> None:
    """Like PyTorch's own kernel, this leaves the version counters alone."""
    mean.data.lerp_(moments[0].to(mean.dtype), momentum)
    variance.data.lerp_((moments[1] * (count / (count - 1))).to(variance.dtype), momentum)


def _announced(call: Callable[..., Any]) -> Callable[..., Any]:
    def announcing(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not listening():
            return call(self, *args, **kwargs)
        return torch.overrides.handle_torch_function(self, tensors_in((args, kwargs)), *args, **kwargs)

    return announcing


# TorchScript tells no function mode of its calls, though it reads and writes tensors like any other code.
for _kind in internals.SCRIPT_CALLABLES:
    _kind.__call__ = _announced(_kind.__call__)
