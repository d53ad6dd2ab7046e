"""One call of a model. Its own Python runs, and we see each function of PyTorch's that it calls.

Without gradients our operators wait in a lazy graph, until something else could read a result or write an
operand. With them each runs eagerly. Either way results stay channels last for as long as nothing can tell.
The model holds a placeholder meanwhile, and only while known code runs: see profile_hook.py.
"""

import contextlib
import functools
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tvm_ops.graph.network import PLANAR
from tvm_ops.torch import internals
from tvm_ops.torch.capture import attention
from tvm_ops.torch.capture.calls import DeclinedError, OperatorCall
from tvm_ops.torch.capture.function_info import FunctionInfo, function_info
from tvm_ops.torch.capture.huge_pages import large_result
from tvm_ops.torch.capture.pending import PendingState
from tvm_ops.torch.capture.profile_hook import ProfileHook
from tvm_ops.torch.capture.support_check import check_support, may_wait, settle_channels
from tvm_ops.torch.capture.training import FusableNorm, run_eagerly, run_on_last_axis
from tvm_ops.torch.runtime.events import Event
from tvm_ops.torch.runtime.tensors import PLAIN, has_storage, is_readable, needs_grad, strides_in, tensors_in
from tvm_ops.torch.torchscript import interpreter_for

_MOST_EVENTS = 1 << 16
_SCRIPT = FunctionInfo("TorchScript")
_WRAPPING_CODE = Tensor.__torch_function__.__code__
_PROFILED = "another profile function hides its Python from us, so no layers are fused"


class _Current(threading.local):
    session: "Session | None" = None


_current = _Current()


def active_session() -> "Session | None":
    """The session that will see this thread's next call of PyTorch."""
    session = _current.session
    return None if session is None or session.busy else session


class Session(TorchFunctionMode):
    def __init__(self) -> None:
        self.events: list[Event] = []
        self.busy = False  # inside a function of PyTorch's, where a mode sees nothing
        self._pending = PendingState(self.events)
        self._fusable: FusableNorm | None = None
        self._has_ended = False  # after an interrupt, PyTorch may put us back on its stack of modes
        self._hook = ProfileHook(self._pending)
        self._profile: Any = None  # our profile function, while we are busy and have taken it off
        self._subclass: type | None = None  # that is handling a call

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if "torch._dynamo" in sys.modules:
            _keep_from_dynamo()
        outer, hook, results = _current.session, self._hook.on_event, []
        try:
            _current.session = self
            self.__enter__()
            if sys.getprofile() is None:
                sys.setprofile(hook)
            else:  # one that is written in C could not be put back
                self.events.append(Event("model", (), (), _PROFILED))
            results.append(function(*args, **kwargs))
        except (RuntimeError, SystemError) as error:
            if internals.is_about_a_placeholder(error):
                raise RuntimeError(internals.UNSEEN_USE) from error
            raise
        finally:
            _current.session, self._has_ended = outer, True
            try:
                self._end(hook)  # even after an error: the model may have stored results
            except BaseException as error:  # most interrupts land here. Only what is stored is still wanted
                results.clear()
                traceback.clear_frames(error.__traceback__)
                self._end(hook)
                raise
        return results[0]

    def _end(self, hook: Any) -> None:
        if sys.getprofile() is hook:
            sys.setprofile(None)
        internals.remove_mode(self)
        self._pending.materialize_all()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling() or self._has_ended:
            return func(*args, **(kwargs or {}))
        self._hook.is_active = False
        profile, outer = sys.getprofile(), self._profile
        hooked = self._hook.is_active
        try:
            self.busy, self._profile = True, profile if hooked else None
            if hooked:
                sys.setprofile(None)  # it would slow our own Python
            return self._handle(func, args, kwargs or {}, types)
        finally:
            self.busy, self._profile = False, outer
            if hooked:
                sys.setprofile(profile)
            elif self._pending:
                self._materialize_all()

    def _materialize_all(self) -> None:
        self._pending.materialize_all()

    def _handle(self, func: Any, args: Any, kwargs: dict[str, Any], types: Any = ()) -> Any:
        pending = self._pending
        info = _SCRIPT if isinstance(func, internals.SCRIPT_CALLABLES) else function_info(func)
        if info.is_query:
            if types and args and (args[0] in pending or args[0] in pending.calls):
                with internals.without_subclasses():
                    return func(*args, **kwargs)
            return func(*args, **kwargs)
        fusable, self._fusable = self._fusable, None
        if len(self.events) > _MOST_EVENTS:  # a method may hold a whole training loop
            del self.events[: _MOST_EVENTS // 2]
        if reason := internals.bypass_reason():
            pending.materialize_all()
            return self._timed(info, func, args, kwargs, (), reason)
        if not info.is_known or (pending and torch.is_grad_enabled() and internals.has_saved_tensors_hooks()):
            pending.materialize_all()
        tensors = tensors_in((*args, *kwargs.values()))
        attends = info.is_named and not info.in_place and self._may_attend(info.name, tensors)
        if not attends:
            pending.calls.materialize(tensors)
        ours = attends or info.converter or info.takes_any_layout or isinstance(func, torch.ScriptMethod)
        if types and internals.are_subclasses_enabled() and (kinds := set(types) - PLAIN):
            kind = kinds.pop()
            is_simple = not kinds and has_storage(kind)
            if ours and is_simple:
                return self._through_subclass(kind, func, args, kwargs)
            if not is_simple:
                pending.materialize_all()
                reason = "its tensors are of a subclass that we cannot serve"
        if info is _SCRIPT:
            return self._script(func, args, kwargs, reason)
        with internals.without_subclasses():
            if attends and not reason:
                try:
                    return self._wrapped(attention.take(info.name, args, kwargs, pending))
                except DeclinedError as error:
                    reason = None if info.converter else str(error)
                pending.calls.materialize(tensors)
            if not reason:
                try:
                    return self._run_operator(info.name, info.convert(args, kwargs), fusable)
                except DeclinedError as error:
                    reason = str(error)
                if info.takes_any_layout and self._may_stay_lazy(info, kwargs, tensors):
                    return self._in_any_layout(info, func, args, kwargs, tensors, reason)
            pending.materialize(tensors)
        return self._timed(info, func, args, kwargs, tensors, reason)

    def _may_attend(self, name: str, tensors: Sequence[Tensor]) -> bool:
        calls = self._pending.calls
        return name in attention.BEGINNINGS or (bool(calls) and any(each in calls for each in tensors))

    def _timed(
        self, info: FunctionInfo, func: Any, args: Any, kwargs: Any, tensors: Sequence[Tensor], reason: str
    ) -> Any:
        start = time.perf_counter()
        result = large_result(info.name, args, kwargs) if info.is_named and not info.in_place else None
        result = func(*args, **kwargs) if result is None else result
        seconds = time.perf_counter() - start
        if isinstance(result, Tensor | tuple | list | dict):
            with internals.without_subclasses():
                dense = isinstance(result, Tensor) and not result.is_nested
                shape = Tensor.size(result) if dense else ()  # a lazy parameter's `shape` raises
            self.events.append(Event(info.name, shape, list(map(id, tensors)), reason, seconds))
        return result

    def _run_operator(self, name: str, call: OperatorCall, fusable: FusableNorm | None) -> Tensor:
        """Raises DeclinedError, having changed nothing that PyTorch could see."""
        pending, x = self._pending, call.operands[0]
        if call.operator is None:
            if x in pending and (name != "contiguous" or x.is_contiguous()):
                return x
            raise DeclinedError("we have no such kernel")
        if fusable and fusable.fuse(name, call):
            return x
        settle_channels(call, pending)
        supported = check_support(name, call, pending)
        if call.channels_come_last and not may_wait(call):
            return run_on_last_axis(supported, pending)
        if needs_grad(*call.operands) or call.running:
            result, self._fusable = run_eagerly(supported, pending)
            return self._wrapped(result)
        return pending.defer(supported) if call.in_place else self._wrapped(pending.defer(supported))

    def _wrapped(self, result: Tensor) -> Tensor:
        """If Tensor.__torch_function__ is about to make a subclass of a placeholder, we do so for it."""
        if self._subclass and (result in self._pending or result in self._pending.calls):
            frame: Any = sys._getframe()
            while frame.f_code is not _WRAPPING_CODE and frame.f_globals.get("__name__", "").startswith(
                ("torch.", "tvm_ops.torch.")
            ):
                frame = frame.f_back
            if frame.f_code is _WRAPPING_CODE:
                with contextlib.suppress(TypeError):  # it has slots
                    result.__class__ = self._subclass
        return result

    def _may_stay_lazy(self, info: FunctionInfo, kwargs: dict[str, Any], tensors: Sequence[Tensor]) -> bool:
        pending = self._pending
        if "out" in kwargs or "memory_format" in kwargs or not any(each in pending for each in tensors):
            return False
        if info.overwrites(kwargs) and needs_grad(*tensors) and not tensors[0].requires_grad:
            return False  # its placeholder would have to change
        return all(is_readable(each) and each.is_contiguous() for each in tensors)

    def _in_any_layout(
        self, info: FunctionInfo, func: Any, args: Any, kwargs: Any, tensors: Sequence[Tensor], reason: str
    ) -> Any:
        """PyTorch runs it on the real tensors behind placeholders. It would have made a contiguous result."""
        pending, in_place = self._pending, info.overwrites(kwargs)
        if pending.depends_on(tensors):
            pending.compute()

        def run(given: list[Any]) -> Any:
            named = dict(zip(kwargs, given[len(args) :], strict=True))
            result = self._timed(info, func, given[: len(args)], named, tensors, reason)
            return pending.layouts.real(tensors[0]) if result is given[first] else result

        # A volume that is not lazy takes an alias too, so that its gradient is contiguous.
        operands, recorded = [*args, *kwargs.values()], needs_grad(*tensors)
        aliased = [
            recorded
            and isinstance(each, Tensor)
            and (each in pending or (each.dim() > 2 and each.requires_grad))
            for each in operands
        ]
        first = next((at for at, each in enumerate(operands) if each is tensors[0]), 0)
        aliased[first] &= not in_place
        result = pending.layouts.call(run, operands, aliased)
        if in_place or result is pending.layouts.real(tensors[0]):
            return tensors[0]
        return self._wrapped(pending.lazy_result(result, strides_in(PLANAR, result.shape)))

    def _through_subclass(self, kind: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The subclass, such as MONAI's MetaTensor, calls the function again, and then we run it."""
        outer, profile = self._subclass, self._profile
        try:
            self._subclass, self.busy = kind, False
            if profile:
                sys.setprofile(profile)
            with self:
                return kind.__torch_function__(func, (kind,), args, kwargs)
        finally:
            self._subclass, self.busy = outer, True
            if profile:
                sys.setprofile(None)

    def _script(self, func: Any, args: Any, kwargs: dict[str, Any], reason: str | None) -> Any:
        pending, interpreter = self._pending, reason or interpreter_for(func, args, kwargs)
        if isinstance(interpreter, str):
            pending.materialize_all()
            return self._timed(_SCRIPT, func, args, kwargs, (), interpreter)
        outer, self._subclass, pending.in_script = self._subclass, None, True
        try:
            with internals.without_subclasses():
                result = interpreter.run(func, self._handle, args, kwargs)
                pending.materialize(tensors_in([result]), computing_all=True)
            return result
        finally:
            self._subclass, pending.in_script = outer, False


@functools.cache
def _keep_from_dynamo() -> None:
    """A model may call a compiled function. TorchDynamo may trace through our mode, but not compile it."""
    internals.skip_in_dynamo(Session.__torch_function__)
    for name in ("_handle", "_materialize_all"):
        setattr(Session, name, torch.compiler.disable(getattr(Session, name)))
