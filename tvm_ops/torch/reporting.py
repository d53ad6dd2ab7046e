"""What each layer of a model ran on."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from tvm_ops.torch.model import Optimized, optimize
from tvm_ops.torch.program import Ran, trail


@dataclass(frozen=True)
class Row:
    """`kernel` names our algorithms, or is None where PyTorch ran the layer, and then `reason` says why."""

    name: str
    operation: str
    shape: tuple[int, ...]
    kernel: str | None
    reason: str | None
    ms: float
    backward_ms: float  # in our kernels, if a backward pass has run


class Report(tuple[Row, ...]):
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
    if args or kwargs:
        runnable = model if isinstance(model, torch._dynamo.OptimizedModule) else optimize(model)
        runnable(*args, **kwargs)
        ran: list[Ran] | None = []
        token = trail.set(ran)
        try:
            runnable(*args, **kwargs)
        finally:
            trail.reset(token)
    else:
        inner = getattr(model, "module", None) if not isinstance(model, Optimized) else model  # as in DDP
        ran = inner._tvm_ops_forward.last_run if isinstance(inner, Optimized) else None
    if ran is None:
        raise ValueError(
            "report needs a model from optimize() that has run, or else example inputs: report(model, x)"
        )
    state = model.state_dict(keep_vars=True)
    owners = {id(tensor): name.rpartition(".")[0] or name for name, tensor in state.items()}
    return Report(_row(each, owners) for each in ran)


def _row(ran: Ran, owners: dict[int, str]) -> Row:
    kernels = ran.kernels or []
    later = [
        seconds
        for which, solver, seconds in kernels
        if which in ("data", "weights", "bias") or getattr(solver.problem, "backward", False)
    ]
    algorithms = ", ".join(dict.fromkeys(solver.choice.plan.algorithm for _, solver, _ in kernels))
    name = next((owners[each] for each in ran.inputs if each in owners), ran.name)
    return Row(
        name, ran.operation, ran.shape, algorithms or None, ran.reason, ran.seconds * 1e3, sum(later) * 1e3
    )
