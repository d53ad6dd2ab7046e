"""One call of a model. Its own Python runs, and we see each function of PyTorch's that it calls.

Without gradients our operators wait in a segment, until something else could read a result or write an
operand. With them each runs at once. Either way results stay channels last for as long as nothing can tell.
"""

import functools
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tvm_ops.graph.network import PLANAR
from tvm_ops.torch import deferred, internals, script
from tvm_ops.torch.admission import admit, is_readable
from tvm_ops.torch.backlog import Backlog
from tvm_ops.torch.huge_pages import large_result
from tvm_ops.torch.reading import Call, DeclinedError
from tvm_ops.torch.roles import Role, role_of
from tvm_ops.torch.tensors import PLAIN, needs_grad, tensors_in
from tvm_ops.torch.trail import Ran
from tvm_ops.torch.training import Unread, run_at_once

_LENDING = {"numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage", "storage"}
_CALLING_BACK = {"backward", "grad", "apply_", "map_"}  # they run Python that we do not see
_MOST_ROWS = 1 << 16
_SCRIPT = Role("TorchScript")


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
        self._wrapped: list[Tensor] | None = None  # our disguised results, while a subclass handles a call

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if "torch._dynamo" in sys.modules:
            _keep_from_dynamo()
        outer, _current.session = _current.session, self
        try:
            with self:
                result = function(*args, **kwargs)
        except Exception:
            self._backlog.settle()  # it may have stored results
            raise
        finally:
            _current.session = outer
        self._backlog.settle()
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
        backlog, role = (
            self._backlog,
            _SCRIPT if isinstance(func, internals.SCRIPT_CALLABLES) else role_of(func),
        )
        if role.is_query:
            if args and backlog.is_pending(args[0]):
                with internals.without_subclasses():
                    return func(*args, **kwargs)
            return func(*args, **kwargs)
        unread, self._unread = self._unread, None
        if len(self.trail) > _MOST_ROWS:  # a method may hold a whole training loop
            del self.trail[: _MOST_ROWS // 2]
        if reason := internals.why_stand_aside():
            backlog.settle()
            return self._timed(role, func, args, kwargs, (), reason)
        ours = role.reader or role.takes_any_layout or isinstance(func, torch.ScriptMethod)
        if types and ours and internals.are_subclasses_heard():
            kinds = {getattr(kind, "becomes", kind) for kind in types} - PLAIN
            reason = "its tensors are of a subclass that we cannot serve" if kinds else None
            if len(kinds) == 1 and (kind := kinds.pop()).__torch_dispatch__ is Tensor.__torch_dispatch__:
                return self._through_subclass(kind, func, args, kwargs)
        if role is _SCRIPT:
            return self._script(func, args, kwargs, reason)
        tensors = tensors_in((*args, *kwargs.values()))
        with backlog.lock, internals.without_subclasses():
            if not reason:
                try:
                    return self._ours(role.name, role.read(args, kwargs), unread)
                except DeclinedError as error:
                    reason = str(error)
                if role.takes_any_layout and self._may_stay_disguised(tensors, kwargs):
                    return self._in_any_layout(role, func, args, kwargs, tensors, reason)
            if role.name in _CALLING_BACK:
                backlog.settle()
            backlog.reveal(tensors)
        if role.name in _LENDING:
            backlog.lend(tensors)
        return self._timed(role, func, args, kwargs, tensors, reason)

    def reveal(self, tensors: Sequence[Tensor]) -> None:
        """Before a function that tells no mode makes an alias of them.

        The wrapper that a subclass puts round a new result takes over its disguise instead.
        """
        tensors = [each for each in tensors if not any(each is new for new in self._wrapped or ())]
        if any(each in self._backlog for each in tensors):
            with self._backlog.lock, internals.unwatched():
                self._backlog.reveal(tensors)

    def _timed(
        self, role: Role, func: Any, args: Any, kwargs: Any, tensors: Sequence[Tensor], reason: str
    ) -> Any:
        start = time.perf_counter()
        result = None if role.in_place else large_result(role.name, args, kwargs, tensors)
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
            if x in backlog and (name != "contiguous" or x in backlog.disguises or x.is_contiguous()):
                return x
            raise DeclinedError("we have no such kernel")
        if unread and unread.takes(name, call):
            return x
        if call.channels_come_last:  # a view cannot wait, so this runs at once on one
            if x in backlog or not is_readable(x, backlog) or not backlog.may_grow():
                raise DeclinedError("it does not work on the channels of a volume")
            call.operands = (x.movedim(-1, 1), *call.operands[1:])
            return run_at_once(admit(name, call, backlog), backlog)[0].movedim(1, -1)
        admitted = admit(name, call, backlog)
        if needs_grad(*call.operands) or call.running or not backlog.may_grow():
            result, self._unread = run_at_once(admitted, backlog)
            return self._disguised(result) if admitted.layout == PLANAR else result
        result = backlog.defer(admitted)
        if self._wrapped is not None and not call.in_place:
            deferred.being_wrapped.tensor = result
        return result

    def _disguised(self, result: Tensor) -> Tensor:
        if self._backlog.disguises.add(result) and self._wrapped is not None:
            self._wrapped.append(result)
        return result

    def _may_stay_disguised(self, tensors: Sequence[Tensor], kwargs: dict[str, Any]) -> bool:
        backlog = self._backlog
        if "out" in kwargs or "memory_format" in kwargs or not any(each in backlog for each in tensors):
            return False
        return backlog.may_grow() and all(
            is_readable(each, backlog) and (each in backlog.disguises or each.is_contiguous())
            for each in tensors
        )

    def _in_any_layout(
        self, role: Role, func: Any, args: Any, kwargs: Any, tensors: Sequence[Tensor], reason: str
    ) -> Any:
        """PyTorch runs it on tensors in disguise. It would have made a contiguous result."""
        backlog = self._backlog
        if backlog.concerns(tensors):
            backlog.compute()
        if role.in_place or kwargs.get("inplace"):
            self._timed(role, func, args, kwargs, tensors, reason)
            return tensors[0]
        if needs_grad(*tensors):
            alias = backlog.disguises.alias
            args = [alias(each) if isinstance(each, Tensor) and each in backlog else each for each in args]
        result = self._timed(role, func, args, kwargs, tensors, reason)
        return result if any(result is each for each in tensors) else self._disguised(result)

    def _through_subclass(self, kind: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The subclass, such as MONAI's MetaTensor, calls the function again, and then we run it."""
        made, disguises = list[Tensor](), self._backlog.disguises
        outer, self._wrapped, self.busy = self._wrapped, made, False
        try:
            with self:
                result = kind.__torch_function__(func, (kind,), args, kwargs)
        finally:
            self._wrapped, self.busy, deferred.being_wrapped.tensor = outer, True, None
        with internals.without_subclasses():
            for tensor in made if type(result) is kind else ():
                if tensor is not result and tensor in disguises and result.is_set_to(tensor):
                    disguises.hand_over(tensor, result)
        return result

    def _script(self, func: Any, args: Any, kwargs: dict[str, Any], reason: str | None) -> Any:
        backlog, program = self._backlog, script.program_of(func)
        if reason := reason or program.obstacle or program.why_not(args, kwargs):
            backlog.settle()
            return self._timed(_SCRIPT, func, args, kwargs, (), reason)
        outer, self._wrapped, backlog.in_script = self._wrapped, None, True
        try:
            with internals.without_subclasses():
                result = program.run(func, self._handle, args, kwargs)
                backlog.reveal(tensors_in([result]), computing_all=True)
            return result
        finally:
            self._wrapped, backlog.in_script = outer, False


@functools.cache
def _keep_from_dynamo() -> None:
    """A model may call a compiled function. TorchDynamo may trace through our mode, but not compile it."""
    internals.skip_in_dynamo(Session.__torch_function__)
    Session._handle = torch.compiler.disable(Session._handle)  # type: ignore[method-assign]
