"""What each layer of a model ran on."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from tvm_ops.torch.capture.entry import model_info
from tvm_ops.torch.model import optimize
from tvm_ops.torch.runtime.events import Event, event_log


@dataclass(frozen=True)
class ReportRow:
    """`kernel` names our algorithms, or is None where PyTorch ran the layer, and then `reason` says why."""

    name: str
    operation: str
    shape: tuple[int, ...]
    kernel: str | None
    reason: str | None
    ms: float
    backward_ms: float  # in our kernels, if a backward pass has run


class Report(tuple[ReportRow, ...]):
    """The rows in the order that they ran. It prints as a table."""

    def __repr__(self) -> str:
        table = [("layer", "operation", "output", "ms", "backward", "kernel")]
        for row in self:
            backward = f"{row.backward_ms:.2f}" if row.backward_ms else ""
            what = row.kernel or f"PyTorch: {row.reason}"
            table.append(
                (row.name, row.operation, "x".join(map(str, row.shape)), f"{row.ms:.2f}", backward, what)
            )
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        line = "{:<%d}  {:<%d}  {:<%d}  {:>%d}  {:>%d}  {}" % tuple(widths[:-1])  # noqa: UP031
        ours, total = sum(row.ms for row in self if row.kernel), sum(row.ms for row in self)
        return "\n".join(
            [*(line.format(*cells) for cells in table), f"{total:.1f} ms, {ours:.1f} in tvm-ops"]
        )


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


def _row(event: Event, owners: dict[int, str]) -> ReportRow:
    name = next(
        (owners[each] for each in event.operands if each in owners), event.operation.partition(" ")[0]
    )
    kernel = ", ".join(dict.fromkeys(event.algorithms)) or None
    times = (event.seconds * 1e3, event.backward_seconds * 1e3)
    return ReportRow(name, event.operation, tuple(event.shape), kernel, event.reason, *times)
