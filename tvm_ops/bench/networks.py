"""Times a whole network on tvm-ops and on its peers."""

import copy
import io
import os
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib.util import find_spec
from multiprocessing import get_context
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tvm_ops.bench.first_scans import Scans
from tvm_ops.bench.network_zoo import TOLERANCE, build

Run = Callable[[], Any]


@dataclass(frozen=True)
class Result:
    """Field names are the keys of `--json`."""

    network: str
    training: bool
    runner: str
    ms: float
    first_run_seconds: float
    error: float  # against PyTorch's output, as a share of its largest value
    peak_mb: float | None
    scans: Scans | None = None


def _in_torch(model: nn.Module, x: Tensor, training: bool) -> Run:
    def run() -> Tensor:
        with torch.set_grad_enabled(training):
            y = model(x)
        if training:
            model.zero_grad()
            y.square().mean().backward()
        return y.detach()

    return run


def _tvm_ops(model: nn.Module, x: Tensor, training: bool) -> Run:
    from tvm_ops.torch import optimize

    return _in_torch(optimize(model), x, training)


def _channels_last(model: nn.Module, x: Tensor, training: bool) -> Run:
    last = {"memory_format": torch.channels_last_3d}
    with torch.no_grad():  # or a copied TorchScript module's parameters would not be leaves
        model = copy.deepcopy(model).to(**last)
    for parameter in model.parameters():
        parameter.requires_grad_()
    return _in_torch(model, x.to(**last), training)


def _onnx(model: nn.Module, x: Tensor) -> bytes:
    saved = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model, (x,), saved, input_names=["x"], dynamo=False
        )  # the one that takes TorchScript
    return saved.getvalue()


def _onnxruntime(model: nn.Module, x: Tensor, training: bool) -> Run:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it would slow the next runner
    session = onnxruntime.InferenceSession(_onnx(model, x), options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, {"x": x.numpy()})[0]


def _openvino(model: nn.Module, x: Tensor, training: bool) -> Run:
    import openvino

    core, settings = openvino.Core(), {"INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
    settings["INFERENCE_NUM_THREADS"] = torch.get_num_threads()
    request = core.compile_model(core.read_model(_onnx(model, x)), "CPU", settings).create_infer_request()
    return lambda: request.infer([x.numpy()], share_inputs=True, share_outputs=True)[0]


RUNNERS: dict[str, Callable[[nn.Module, Tensor, bool], Run]] = {
    "tvm_ops": _tvm_ops,
    "eager": _in_torch,
    "channels_last": _channels_last,
    "compile": lambda model, x, training: _in_torch(torch.compile(model), x, training),
    "onnxruntime": _onnxruntime,
    "openvino": _openvino,
}


def why_not(runner: str, network: str, training: bool) -> str | None:
    if runner == "compile" and network == "deepbet":
        return "torch.compile does not take TorchScript"
    if runner not in ("onnxruntime", "openvino"):
        return None
    if training:
        return "it only runs inference"
    if not (find_spec(runner) and find_spec("onnx")):
        return f"pip install {runner} onnx"
    if runner == "openvino" and find_spec("openvino_telemetry"):
        return "importing it would send usage data: pip uninstall openvino-telemetry"
    return None


def _peak_mb(network: str, training: bool, runner: str, threads: int) -> float:
    torch.set_num_threads(threads)
    run = RUNNERS[runner](*build(network, training), training)
    for _ in range(3):
        run()
    with open("/proc/self/status") as status:  # getrusage would count the parent too
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024 / 1e6


def _seconds(run: Run) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def measure(network: str, training: bool, runners: Sequence[str], rounds: int, memory: bool) -> list[Result]:
    """The median of `rounds` in which the runners take turns. Raises rather than time a wrong result."""
    model, x = build(network, training)
    torch.manual_seed(0)  # of dropout
    expected = _in_torch(model, x, training)().numpy()
    runs, firsts, errors = {}, {}, {}
    for runner in runners:
        torch.manual_seed(0)
        start = time.perf_counter()
        runs[runner] = RUNNERS[runner](model, x, training)
        got = np.asarray(runs[runner]())
        firsts[runner] = time.perf_counter() - start
        errors[runner] = float(np.abs(got - expected).max() / np.abs(expected).max())
        del got
    if not errors.get("tvm_ops", 0) <= TOLERANCE:
        raise RuntimeError(f"{network} differs from PyTorch by {errors['tvm_ops']:.2g} of its largest output")
    timed = [{runner: _seconds(run) for runner, run in runs.items()} for _ in range(rounds)]
    results = []
    for runner in runners:
        peak = None
        if memory:
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                peak = process.submit(_peak_mb, network, training, runner, torch.get_num_threads()).result()
        ms = 1e3 * statistics.median(each[runner] for each in timed)
        results.append(Result(network, training, runner, ms, firsts[runner], errors[runner], peak))
    return results
