"""A model as a function of arrays."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tvm_ops.graph.open_program import Port
from tvm_ops.graph.report import Report
from tvm_ops.models.workspace import Workspaces
from tvm_ops.problem.arguments import suggestion
from tvm_ops.runtime import memory
from tvm_ops.runtime.arrays import Form, address_of, as_array
from tvm_ops.runtime.threads import get_num_threads

Shapes = tuple[tuple[int, ...], ...]


class Row(NamedTuple):
    """One kernel's run. `name` is that of its first node, and `operation` lists all that it fused."""

    name: str
    operation: str
    shape: tuple[int, ...]  # of its result, as NCDHW
    kernel: str
    ms: float

    def cells(self) -> dict[str, str]:
        return {
            "node": ascii(self.name)[1:-1][-60:],
            "operation": self.operation,
            "output": "x".join(map(str, self.shape)),
            "ms": f"{self.ms:.2f}",
            "kernel": self.kernel,
        }


# Takes the addresses of the inputs, the outputs and the workspace. What it returns describes the run, and
# must not refer to the model, or a dropped model would not free its workspaces at once.
Run = Callable[[list[int], list[int], int], Callable[[], Iterable[Row]]]


class Model(ABC):
    """Takes arrays by position or by name, and gives one array, or a tuple if it has several outputs."""

    def __init__(self, inputs: tuple[Port, ...], outputs: tuple[Port, ...]) -> None:
        self.inputs, self.outputs = inputs, outputs
        self._workspaces = Workspaces()
        self._shapes: Shapes | None = None
        self._last: Callable[[], Iterable[Row]] | None = None

    @abstractmethod
    def _sized(self, shapes: Shapes, threads: int) -> tuple[Sequence[tuple[int, ...]], int, Run]:
        """With the outputs' shapes and the workspace's bytes. Raises ValueError for sizes that fail."""

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        inputs = list(map(_dense, self.inputs, self._in_order(arrays, named)))
        shapes = tuple(array.shape for array in inputs)
        output_shapes, workspace_bytes, run = self._sized(shapes, get_num_threads())
        forms = zip(output_shapes, self.outputs, strict=True)
        outputs = [Form(shape, port.dtype).empty() for shape, port in forms]
        # Or the pool would keep results of every size. Those of a near size have just been taken from it.
        if shapes != self._shapes:
            self._shapes = shapes
            memory.release_idle()
        with self._workspaces.lease(workspace_bytes) as workspace:
            self._last = run(list(map(address_of, inputs)), list(map(address_of, outputs)), workspace)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def share_workspace(self, other: "Model") -> None:
        """For models that run in turn, which then hold one between them."""
        self._workspaces = other._workspaces

    def report(self) -> Report:
        """Each kernel of the last call, with its time."""
        if not self._last:
            raise ValueError("report() describes the last call, and the model has not been called")
        return Report(self._last())

    def __repr__(self) -> str:
        return f"Model({', '.join(map(str, self.inputs))}) -> {', '.join(map(str, self.outputs))}"

    def _in_order(self, arrays: tuple[Any, ...], named: dict[str, Any]) -> list[Any]:
        names = [port.name for port in self.inputs]
        if len(arrays) > len(names):
            raise TypeError(f"the model takes the inputs {names}, and was given {len(arrays)} arrays")
        for name in named:
            if name not in names:
                raise TypeError(f"the model has the inputs {names}, not {name!r}{suggestion(name, names)}")
            if name in names[: len(arrays)]:
                raise TypeError(f"input {name!r} was given twice")
        if missing := [name for name in names[len(arrays) :] if name not in named]:
            raise TypeError(f"input {missing[0]!r} is missing")
        return [*arrays, *(named[name] for name in names[len(arrays) :])]


def _dense(port: Port, value: Any) -> np.ndarray:
    array = as_array(f"input {port.name!r}", value)
    if array.dtype.name != port.dtype:
        raise TypeError(f"input {port.name!r} must be {port.dtype}, not {array.dtype}")
    port.check(array.shape)
    form = Form(array.shape, port.dtype)
    return array if form.holds(array) else form.copy_of(array)
