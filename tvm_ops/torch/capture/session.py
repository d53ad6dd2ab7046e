"""One call of a model. Its own Python runs, and we see each function of PyTorch's that it calls.

Without gradients our operators wait in a segment, until something else could read a result or write an
operand. With them each runs at once. Either way results stay channels last for as long as nothing can tell.
The model holds a placeholder meanwhile, and only while known code runs: see watch.py.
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
from tvm_ops.torch.capture.events import Ran
from tvm_ops.torch.capture.pending import Backlog
from tvm_ops.torch.capture.profile_hook import Watch
from tvm_ops.torch.capture.reading import Call, DeclinedError
from tvm_ops.torch.capture.roles import Role, role_of
from tvm_ops.torch.capture.support_check import admit, is_readable
from tvm_ops.torch.capture.training import Unread, run_at_once
from tvm_ops.torch.huge_pages import large_result
from tvm_ops.torch.script import interpreter
from tvm_ops.torch.tensors import PLAIN, needs_grad, strides_in, tensors_in

_MOST_ROWS = 1 << 16
_SCRIPT = Role("TorchScript")
_WRAPPING_CODE = Tensor.__torch_function__.__code__
_PROFILED = "another profile function hides its Python from us, so no layers are fused"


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
        self._backlog = Backlog(self.trail)
        self._unread: Unread | None = None
        self._has_ended = False  # after an interrupt, PyTorch may put us back on its stack of modes
        self._watch = Watch(self._backlog)
        self._profile: Any = None  # our profile function, while we are busy and have taken it off
        self._subclass: type | None = None  # that is handling a call

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if "torch._dynamo" in sys.modules:
            _keep_from_dynamo()
        outer, hear, results = _current.session, self._watch.hear, []
        try:
            _current.session = self
            self.__enter__()
            if sys.getprofile() is None:
                sys.setprofile(hear)
            else:  # one that is written in C could not be put back
                self.trail.append(Ran("model", (), (), _PROFILED))
            results.append(function(*args, **kwargs))
        except RuntimeError as error:
            if internals.is_about_a_placeholder(error):
                raise RuntimeError(internals.UNSEEN_USE) from error
            raise
        finally:
            _current.session, self._has_ended = outer, True
            try:
                self._end(hear)  # even after an error: the model may have stored results
            except BaseException as error:  # most interrupts land here. Only what is stored is still wanted
                results.clear()
                traceback.clear_frames(error.__traceback__)
                self._end(hear)
                raise
        return results[0]

    def _end(self, hear: Any) -> None:
        if sys.getprofile() is hear:
            sys.setprofile(None)
        internals.remove_mode(self)
        self._backlog.settle()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling() or self._has_ended:
            return func(*args, **(kwargs or {}))
        self._watch.hears = False
        profile, outer = sys.getprofile(), self._profile
        watched = self._watch.hears
        try:
            self.busy, self._profile = True, profile if watched else None
            if watched:
                sys.setprofile(None)  # it would slow our own Python
            return self._handle(func, args, kwargs or {}, types)
        finally:
            self.busy, self._profile = False, outer
            if watched:
                sys.setprofile(profile)
            elif self._backlog:
                self._settle()

    def _settle(self) -> None:
        self._backlog.settle()

    def _handle(self, func: Any, args: Any, kwargs: dict[str, Any], types: Any = ()) -> Any:
        backlog, role = (
            self._backlog,
            _SCRIPT if isinstance(func, internals.SCRIPT_CALLABLES) else role_of(func),
        )
        if role.is_query:
            if types and args and args[0] in backlog:
                with internals.without_subclasses():
                    return func(*args, **kwargs)
            return func(*args, **kwargs)
        unread, self._unread = self._unread, None
        if len(self.trail) > _MOST_ROWS:  # a method may hold a whole training loop
            del self.trail[: _MOST_ROWS // 2]
        if reason := internals.why_stand_aside():
            backlog.settle()
            return self._timed(role, func, args, kwargs, (), reason)
        if not role.is_known or (backlog and torch.is_grad_enabled() and internals.is_saving_hooked()):
            backlog.settle()
        ours = role.reader or role.takes_any_layout or isinstance(func, torch.ScriptMethod)
        if types and internals.are_subclasses_heard() and (kinds := set(types) - PLAIN):
            kind = kinds.pop()
            is_simple = not kinds and getattr(kind, "__torch_dispatch__", None) is Tensor.__torch_dispatch__
            if ours and is_simple:
                return self._through_subclass(kind, func, args, kwargs)
            if not is_simple:
                backlog.settle()
                reason = "its tensors are of a subclass that we cannot serve"
        if role is _SCRIPT:
            return self._script(func, args, kwargs, reason)
        tensors = tensors_in((*args, *kwargs.values()))
        with internals.without_subclasses():
            if not reason:
                try:
                    return self._ours(role.name, role.read(args, kwargs), unread)
                except DeclinedError as error:
                    reason = str(error)
                in_place = role.in_place or bool(kwargs.get("inplace"))
                if role.takes_any_layout and self._may_stay_disguised(tensors, kwargs, in_place):
                    return self._in_any_layout(role, func, args, kwargs, tensors, reason, in_place)
            backlog.reveal(tensors)
        return self._timed(role, func, args, kwargs, tensors, reason)

    def _timed(
        self, role: Role, func: Any, args: Any, kwargs: Any, tensors: Sequence[Tensor], reason: str
    ) -> Any:
        start = time.perf_counter()
        result = large_result(role.name, args, kwargs) if role.is_named and not role.in_place else None
        result = func(*args, **kwargs) if result is None else result
        seconds = time.perf_counter() - start
        if isinstance(result, Tensor | tuple | list | dict):
            with internals.without_subclasses():
                dense = isinstance(result, Tensor) and not result.is_nested
                shape = Tensor.size(result) if dense else ()  # a lazy parameter's `shape` raises
            self.trail.append(Ran(role.name, shape, list(map(id, tensors)), reason, seconds))
        return result

    def _ours(self, name: str, call: Call, unread: Unread | None) -> Tensor:
        """Raises DeclinedError, having changed nothing that PyTorch could see."""
        backlog, x = self._backlog, call.operands[0]
        if call.operator is None:
            if x in backlog and (name != "contiguous" or x.is_contiguous()):
                return x
            raise DeclinedError("we have no such kernel")
        if unread and unread.takes(name, call):
            return x
        if call.channels_come_last:  # a view cannot wait, so this runs at once on one
            if x in backlog or not is_readable(x):
                raise DeclinedError("it does not work on the channels of a volume")
            call.operands = (x.movedim(-1, 1), *call.operands[1:])
            result = run_at_once(admit(name, call, backlog), backlog)[0]
            backlog.reveal([result])
            return result.movedim(1, -1)
        admitted = admit(name, call, backlog)
        if needs_grad(*call.operands) or call.running:
            result, self._unread = run_at_once(admitted, backlog)
            return self._wrapped(result)
        return backlog.defer(admitted) if call.in_place else self._wrapped(backlog.defer(admitted))

    def _wrapped(self, result: Tensor) -> Tensor:
        """If Tensor.__torch_function__ is about to make a subclass of a placeholder, we do so for it."""
        if self._subclass and result in self._backlog:
            frame: Any = sys._getframe()
            while frame.f_code is not _WRAPPING_CODE and frame.f_globals.get("__name__", "").startswith(
                ("torch.", "tvm_ops.torch.")
            ):
                frame = frame.f_back
            if frame.f_code is _WRAPPING_CODE:
                with contextlib.suppress(TypeError):  # it has slots
                    result.__class__ = self._subclass
        return result

    def _may_stay_disguised(self, tensors: Sequence[Tensor], kwargs: dict[str, Any], in_place: bool) -> bool:
        backlog = self._backlog
        if "out" in kwargs or "memory_format" in kwargs or not any(each in backlog for each in tensors):
            return False
        if in_place and needs_grad(*tensors) and not tensors[0].requires_grad:
            return False  # its placeholder would have to change
        return all(is_readable(each) and each.is_contiguous() for each in tensors)

    def _in_any_layout(
        self,
        role: Role,
        func: Any,
        args: Any,
        kwargs: Any,
        tensors: Sequence[Tensor],
        reason: str,
        in_place: bool,
    ) -> Any:
        """PyTorch runs it on the real tensors behind disguises. It would have made a contiguous result."""
        backlog = self._backlog
        if backlog.concerns(tensors):
            backlog.compute()

        def run(given: list[Any]) -> Any:
            named = dict(zip(kwargs, given[len(args) :], strict=True))
            result = self._timed(role, func, given[: len(args)], named, tensors, reason)
            return backlog.disguises.real(tensors[0]) if result is given[first] else result

        # A volume that is in plain sight takes an alias too, so that its gradient is contiguous.
        operands, recorded = [*args, *kwargs.values()], needs_grad(*tensors)
        aliased = [
            recorded
            and isinstance(each, Tensor)
            and (each in backlog or (each.dim() > 2 and each.requires_grad))
            for each in operands
        ]
        first = next((at for at, each in enumerate(operands) if each is tensors[0]), 0)
        aliased[first] &= not in_place
        result = backlog.disguises.call(run, operands, aliased)
        if in_place or result is backlog.disguises.real(tensors[0]):
            return tensors[0]
        return self._wrapped(backlog.present(result, strides_in(PLANAR, result.shape)))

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
        backlog, program = self._backlog, interpreter.program_of(func)
        if reason := reason or program.obstacle or program.why_not(args, kwargs):
            backlog.settle()
            return self._timed(_SCRIPT, func, args, kwargs, (), reason)
        outer, self._subclass, backlog.in_script = self._subclass, None, True
        try:
            with internals.without_subclasses():
                result = program.run(func, self._handle, args, kwargs)
                backlog.reveal(tensors_in([result]), computing_all=True)
            return result
        finally:
            self._subclass, backlog.in_script = outer, False


@functools.cache
def _keep_from_dynamo() -> None:
    """A model may call a compiled function. TorchDynamo may trace through our mode, but not compile it."""
    internals.skip_in_dynamo(Session.__torch_function__)
    for name in ("_handle", "_settle"):
        setattr(Session, name, torch.compiler.disable(getattr(Session, name)))
