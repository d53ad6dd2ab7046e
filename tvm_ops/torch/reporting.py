"""What each layer of a model ran on."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from tvm_ops.graph.report import Report
from tvm_ops.torch.capture.entry import model_info
from tvm_ops.torch.model import optimize
from tvm_ops.torch.runtime.events import Event, event_log


@dataclass(frozen=True)
class LayerRow:
    """`kernel` names our algorithms, or is None where PyTorch ran the layer, and then `reason` says why."""

    name: str
    operation: str
    shape: tuple[int, ...]
    kernel: str | None
    reason: str | None
    ms: float
    backward_ms: float  # in our kernels, if a backward pass has run

    def cells(self) -> dict[str, str]:
        return {
            "layer": self.name,
            "operation": self.operation,
            "output": "x".join(map(str, self.shape)),
            "ms": f"{self.ms:.2f}",
            "backward": f"{self.backward_ms:.2f}" if self.backward_ms else "",
            "kernel": self.kernel or f"PyTorch: {self.reason}",
        }


def report(model: nn.Module, *args: Any, **kwargs: Any) -> Report:
    """Each layer's kernel and time, or why PyTorch ran it, in an optimised model's last call.

    Given arguments, it first calls the model with them twice, and then takes any model, compiled or not.
    """
    events: list[Event] | None
    if args or kwargs:
        runnable = model if hasattr(model, "_orig_mod") else optimize(model)
        runnable(*args, **kwargs)
        token = event_log.set(events := [])
        try:
            runnable(*args, **kwargs)
        finally:
            event_log.reset(token)
    else:
        wrapped = isinstance(model, nn.parallel.DistributedDataParallel)
        events = model_info(model).last_run or (model_info(model.module).last_run if wrapped else None)
    if events is None:
        raise ValueError(
            "report needs a model from optimize() that has run, or else example inputs: report(model, x)"
        )
    state = model.state_dict(keep_vars=True)
    owners = {id(tensor): name.rpartition(".")[0] or name for name, tensor in state.items()}
    return Report(_row(each, owners) for each in events)


def _row(event: Event, owners: dict[int, str]) -> LayerRow:
    name = next(
        (owners[each] for each in event.operands if each in owners), event.operation.partition(" ")[0]
    )
    kernel = ", ".join(dict.fromkeys(event.algorithms)) or None
    times = (event.seconds * 1e3, event.backward_seconds * 1e3)
    return LayerRow(name, event.operation, tuple(event.shape), kernel, event.reason, *times)
