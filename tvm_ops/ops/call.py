"""The way of every call: check its arguments once for each signature, then only find addresses and run.

An operator supplies a resolver, `resolve(arrays, *options) -> list[Request]`. It may read the arrays'
shapes, strides and types but not their values, because its answer is kept for later calls.
"""

import contextvars
import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np

from tvm_ops.dispatch.choice import BACKENDS
from tvm_ops.dispatch.explanation import Explanation, explanation
from tvm_ops.dispatch.memo import Memo
from tvm_ops.dispatch.precompile import compile_ahead
from tvm_ops.dispatch.recorder import note, open_recordings
from tvm_ops.dispatch.solver import Solver, kernel_for
from tvm_ops.ops.constant import Constant
from tvm_ops.problem.arguments import one_of, shown
from tvm_ops.problem.base import Problem
from tvm_ops.runtime.arrays import Form, address_of, as_array, is_dense
from tvm_ops.runtime.threads import get_num_threads
from tvm_ops.workloads.layer import Layer
from tvm_ops.workloads.volume import in_every_rank

P = ParamSpec("P")
R = TypeVar("R")
Arrays = dict[str, np.ndarray]
Ints = int | Sequence[int] | np.ndarray

_OPTIONAL_ARRAYS = ("out", "bias", "scale", "indices")
# While this holds a list, a call only adds itself to it.
_rehearsed: contextvars.ContextVar[list[Any] | None] = contextvars.ContextVar("rehearsed", default=None)


@dataclass(frozen=True)
class Request:
    """One pass of a layer. `inputs` names the arguments that its kernel reads, in the kernel's order."""

    layer: Layer
    which: str
    problem: Problem
    inputs: dict[str, Form]
    outputs: tuple[Form, ...]

    @staticmethod
    def of(layer: Layer, which: str, forms: dict[str, Form]) -> "Request":
        """`forms` goes by the layer's `operand_names`. A gradient has the form of its tensor."""
        names, problem = layer.operand_names(which), layer.problem(which)
        count = len(problem.inputs)
        found = [
            ("grad_output" if name == "grad_y" else name, forms[name.removeprefix("grad_")]) for name in names
        ]
        return Request(layer, which, problem, dict(found[:count]), tuple(form for _, form in found[count:]))


class _PreparedCall:
    def __init__(self, requests: list[Request], arrays: Arrays, backend: Any, threads: int) -> None:
        self.requests, self.backend, self.threads = requests, one_of("backend", backend, BACKENDS), threads
        inputs = {name: form for request in requests for name, form in request.inputs.items()}
        self.copied = {name: form for name, form in inputs.items() if not form.holds(arrays[name])}
        self.outputs = [form for request in requests for form in request.outputs]
        self.is_empty = not all(form.nbytes for form in inputs.values())
        self.solvers: list[Solver] = []
        if "out" in arrays:
            _check_out(arrays["out"], self.outputs[0])

    def find_solvers(self) -> list[Solver]:
        wanted = [(each.problem, each.layer.algorithm_of(each.which)) for each in self.requests]
        compile_ahead(wanted, self.threads, backend=self.backend)
        self.solvers = [kernel_for(problem, self.threads, family, self.backend) for problem, family in wanted]
        return self.solvers


_prepared_calls = Memo[tuple[Any, ...], _PreparedCall]()


def call(resolve: Callable[..., list[Request]], given: dict[str, Any], backend: str, *options: Any) -> Any:
    """Returns the requests' outputs, or the only one. The array named "out" takes the first."""
    arrays, packed, threads = {}, None, get_num_threads()
    # The text tells 1 from 1.0 and True, which a tuple would not, and serves lists too.
    signature: list[Any] = [resolve, threads, repr((backend, options))]
    for name, array in given.items():
        if type(array) is not np.ndarray:
            if array is None and name in _OPTIONAL_ARRAYS:
                continue
            if type(array) is Constant:
                packed = array._packed if name == "weight" else packed
                array = array._array
            else:
                array = as_array(name, array)
        arrays[name] = array
        signature += (name, array.shape, array.strides, array.dtype, array.flags.num)
    key = tuple(signature)
    prepared = _prepared_calls.get(key) or _prepared_calls.put(
        key, _PreparedCall(resolve(arrays, *options), arrays, backend, threads)
    )

    if (rehearsed := _rehearsed.get()) is not None:
        rehearsed.append((prepared, arrays))
        return None

    # Results come before compiling, so that one that cannot fit is refused at once.
    out = arrays.pop("out", None)
    if out is None:
        results = [form.empty() for form in prepared.outputs]
    else:
        _check_apart(out, arrays)
        results = [out, *[form.empty() for form in prepared.outputs[1:]]]
    if prepared.is_empty:
        for result in results:
            result[...] = 0
    else:
        _run(prepared, arrays, results, packed)
    return results[0] if len(results) == 1 else tuple(results)


def _run(prepared: _PreparedCall, arrays: Arrays, results: list[np.ndarray], packed: Any) -> None:
    for name, form in prepared.copied.items():
        arrays[name] = form.copy_of(arrays[name])
    unfilled = iter(results)
    for request, solver in zip(prepared.requests, prepared.solvers or prepared.find_solvers()):  # noqa: B905
        addresses = [address_of(arrays[name]) for name in request.inputs]
        for form in request.outputs:
            result = next(unfilled)
            addresses.append(address_of(result))
            if form.fill_lanes:
                result[:, -1, ..., -form.fill_lanes :] = 0
        solver.run(addresses, packed)
        if open_recordings:
            note(request.layer, request.which)


def _check_out(out: np.ndarray, form: Form) -> None:
    if out.shape != form.shape:
        raise ValueError(f"out has shape {out.shape}; expected {form.shape}")
    if out.dtype != form.numpy_dtype:
        raise TypeError(f"out has type {out.dtype}; expected {form.dtype}")
    if not out.flags.writeable:
        raise ValueError("out is read-only; expected an array that can be written")
    if not is_dense(out, form.order):
        raise ValueError(
            f"out has the wrong memory order: its strides are {out.strides}; expected {form.strides}"
        )
    if not out.flags.aligned:
        raise ValueError(f"out is not aligned to its {out.itemsize}-byte elements")


def _check_apart(out: np.ndarray, inputs: Arrays) -> None:
    for name, array in inputs.items():
        if np.may_share_memory(out, array, 100_000):  # type: ignore[arg-type]  # the most steps to spend
            raise ValueError(f"out overlaps {name}; expected memory of its own")


def _rehearse(op: Callable[..., Any] | str, args: Any, kwargs: Any) -> tuple[_PreparedCall, Arrays]:
    function = operators.get(op) if isinstance(op, str) else op
    found: list[Any] = []
    token = _rehearsed.set(found)
    try:
        if callable(function):
            function(*args, **kwargs)
    finally:
        _rehearsed.reset(token)
    if not found:
        raise ValueError(f"op must be an operator of tvm_ops or its name, such as 'conv3d', not {shown(op)}")
    return found[0]


def resolved(op: Callable[..., Any] | str, /, *args: Any, **kwargs: Any) -> tuple[list[Request], Arrays]:
    """What a call asks for, without allocating or compiling anything."""
    prepared, arrays = _rehearse(op, args, kwargs)
    return prepared.requests, arrays


def explain(op: Callable[..., Any] | str, /, *args: Any, **kwargs: Any) -> Explanation:
    """How `op(*args, **kwargs)` would run, and why. `op` is an operator or its name. Nothing is computed."""
    prepared, _ = _rehearse(op, args, kwargs)
    if prepared.is_empty:
        return Explanation(prepared.requests[0].layer.op, "none", "none", {}, "an empty batch", 0, 0, {})
    first, *following = (
        explanation(f"{request.layer.op} {request.which}", solver)
        for request, solver in zip(prepared.requests, prepared.find_solvers(), strict=True)
    )
    return replace(first, following=tuple(following))


operators: dict[str, Callable[..., Any]] = {}


def public(function: Callable[P, R]) -> Callable[P, R]:
    """Makes an operator known to `explain` by its name."""
    operators[function.__name__] = function
    return function


def in_each_rank(generic: Callable[Concatenate[str, P], R]) -> list[Callable[P, R]]:
    """The 1D, 2D and 3D forms of `generic(op, ...)`: conv1d_backward and so on, for conv_backward."""
    signature = inspect.signature(generic)
    kind, *gradient = generic.__name__.partition("_backward")

    def in_rank(op: str) -> Callable[P, R]:
        @functools.wraps(generic)
        def operator(*args: P.args, **kwargs: P.kwargs) -> R:
            return generic(op, *args, **kwargs)

        operator.__name__ = operator.__qualname__ = "".join([op, *gradient])
        operator.__module__ = "tvm_ops"  # where pickle finds it
        parameters = list(signature.parameters.values())[1:]
        operator.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return public(operator)

    return [in_rank(op) for op in in_every_rank(kind)]
