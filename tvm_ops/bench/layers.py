"""Times one pass of one layer."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

from tvm_ops import dispatch
from tvm_ops.bench.multiplications import float32_flops
from tvm_ops.bench.onednn_peer import onednn_calls
from tvm_ops.bench.peak import Peak, traffic_calls
from tvm_ops.bench.report import Row
from tvm_ops.machine.detection import host_machine
from tvm_ops.tuning.jobs import label
from tvm_ops.tuning.test_inputs import TestInputs
from tvm_ops.tuning.timing import time_interleaved
from tvm_ops.workloads.layer import Layer

_MAIN_PASSES = ("forward", "data", "weights", "run")
_SECONDS = 0.1  # for each call that is timed


def passes_of(layer: Layer) -> list[str]:
    return list(layer.passes or (which for which in layer.problems if which in _MAIN_PASSES))


def measure(layer: Layer, which: str, threads: int, peak: Peak, peers: bool) -> Row:
    """Raises RuntimeError rather than time a wrong result."""
    problem, machine = layer.problem(which), host_machine()
    inputs = TestInputs(problem)
    solver = dispatch.kernel_for(problem, threads, layer.algorithm_of(which), "tvm")
    calls: dict[str, Callable[[], Any]] = {
        "ready": functools.partial(solver.run, inputs.addresses, {}),
        "plain": functools.partial(
            dispatch.run_problem, problem, inputs.inputs, algorithm=layer.algorithm_of(which), backend="tvm"
        ),
    }
    calls["ready"]()
    if wrong := inputs.check(inputs.take_results()):
        raise RuntimeError(f"{label(layer)} {which} gives a wrong result: {wrong}")
    onednn = {f"onednn {at}": call for at, call in enumerate(onednn_calls(problem, threads) if peers else ())}
    read, written = (sum(each.nbytes for each in side) for side in (problem.inputs, problem.outputs))
    traffic = {
        f"traffic {at}": call for at, call in enumerate(traffic_calls(machine, threads, read, written))
    }
    calls |= onednn | traffic
    if peers and importlib.util.find_spec("torch"):
        from tvm_ops.bench.torch_peer import torch_call

        if call := torch_call(layer, which, threads):
            calls["torch"] = call
    seconds = dict(zip(calls, time_interleaved([*calls.values()], _SECONDS * len(calls), 3), strict=True))

    gflops, gbytes = (amount / seconds["ready"] / 1e9 for amount in (problem.flops, problem.nbytes))
    doubles = problem.outputs[0].dtype == "float64"
    share_of_peak = max(gflops / peak.gflops * (2 if doubles else 1), gbytes / peak.gbytes)
    limits = {
        "arithmetic": float32_flops(problem, solver.choice.plan, machine) / peak.gflops / 1e9,
        "memory": min(seconds[each] for each in traffic),
    }
    bound = max(limits, key=limits.__getitem__)
    return Row(
        label(layer), layer.family, which, getattr(layer, "layout", ""), solver.choice.plan.algorithm,
        seconds["ready"] * 1e3, seconds["plain"] * 1e3, gflops, gbytes, bound,
        limits[bound] * 1e3, limits[bound] / seconds["ready"], share_of_peak,
        min(seconds[each] for each in onednn) / seconds["ready"] if onednn else None,
        seconds["torch"] / seconds["plain"] if "torch" in seconds else None,
    )  # fmt: skip
