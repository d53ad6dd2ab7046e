"""Each way to run a saved network: ours, and its peers'.

It is also the script of a timed process, so each engine imports what it needs, and nothing else does.
"""

import json
import os
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Run = Callable[..., np.ndarray]  # from the inputs to the first output

_SAMPLED_EVERY = 97


class Setup(NamedTuple):
    """A network's files, and how to run it."""

    threads: int
    module: str = ""
    onnx: str = ""
    library: str = ""
    scripted: bool = False  # the module is TorchScript
    training: bool = False
    autocast: bool = False
    precision: str | None = None  # of our engines


def _eager(model: Any, setup: Setup, channels_last: bool = False) -> Run:
    import torch

    layout = torch.channels_last_3d if channels_last else torch.preserve_format
    model = model.to(memory_format=layout) if channels_last else model

    def run(x: np.ndarray) -> np.ndarray:
        with torch.set_grad_enabled(setup.training), torch.autocast("cpu", enabled=setup.autocast):
            y = model(torch.from_numpy(x).to(memory_format=layout))
        if setup.training:
            model.zero_grad()
            y.square().mean().backward()
        return y.detach().float().numpy()

    return run


def _optimize(model: Any, setup: Setup) -> Run:
    from tvm_ops.torch import optimize

    return _eager(optimize(model, precision=setup.precision), setup)


def _compile(model: Any, setup: Setup) -> Run:
    import torch

    return _eager(torch.compile(model), setup)


def _load_model(path: str, setup: Setup) -> Run:
    import tvm_ops

    tvm_ops.set_num_threads(setup.threads)
    model: Any = tvm_ops.load_model(path, precision=setup.precision)
    return lambda *arrays: model(*arrays)[0] if len(model.outputs) > 1 else model(*arrays)


def _onnxruntime(path: str, setup: Setup) -> Run:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = setup.threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it would slow the next engine
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    return lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)))[0]


def _openvino(path: str, setup: Setup, precision: str = "f32") -> Run:
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": precision, "ENABLE_CPU_PINNING": False}
    settings["INFERENCE_NUM_THREADS"] = setup.threads
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda *arrays: request.infer(list(arrays), share_inputs=True, share_outputs=True)[0]


class Engine(NamedTuple):
    file: str  # the field of Setup that it reads
    prepare: Callable[[Any, Setup], Run]
    tolerance: float = 5e-3  # of the largest output. On deepbet, even PyTorch's two layouts differ by 2e-4


ENGINES = {
    "tvm_ops": Engine("module", _optimize),
    "onnx": Engine("onnx", _load_model),
    "library": Engine("library", _load_model),
    "eager": Engine("module", _eager),
    "channels_last": Engine("module", lambda model, setup: _eager(model, setup, channels_last=True)),
    "compile": Engine("module", _compile),
    "onnxruntime": Engine("onnx", _onnxruntime),
    "openvino": Engine("onnx", _openvino, 3e-2),  # it is off by 1e-2 on a few of deepbet's voxels
    "single": Engine("module", lambda model, setup: _optimize(model, setup._replace(precision="single"))),
    "openvino_bf16": Engine("onnx", lambda path, setup: _openvino(path, setup, "bf16"), 0.1),
}
OURS = ("tvm_ops", "onnx", "library")
FOR_HALF = ("single", "openvino_bf16")  # the peers of half precision


def why_not(name: str, setup: Setup) -> str | None:
    if name == "compile" and setup.scripted:
        return "torch.compile does not take TorchScript"
    if ENGINES[name].file == "module":
        return None if setup.module else "it needs a PyTorch model"
    if setup.training or setup.autocast:
        return "it only runs inference, in float32"
    package = name.removesuffix("_bf16")
    if missing := [each for each in ("onnx", *[package] * (name not in OURS)) if not find_spec(each)]:
        return f"pip install {' '.join(missing)}"
    if package == "openvino" and find_spec("openvino_telemetry"):
        return "importing it would send usage data: pip uninstall openvino-telemetry"
    return None


def source_of(name: str, setup: Setup) -> Any:
    """What the engine starts from: PyTorch's loaded model, or a file's path."""
    if (file := ENGINES[name].file) != "module":
        return getattr(setup, file)
    import torch

    torch.set_num_threads(setup.threads)
    with warnings.catch_warnings(action="ignore"):
        model = (
            torch.jit.load(setup.module) if setup.scripted else torch.load(setup.module, weights_only=False)
        )
    torch.manual_seed(0)  # of dropout
    return model


def random_inputs(shapes: Sequence[Sequence[int]]) -> list[np.ndarray]:
    return [np.random.default_rng(0).standard_normal(shape, np.float32) for shape in shapes]


def error_of(
    name: str, got: np.ndarray, reference: str, expected: np.ndarray, in_16_bits: bool = False
) -> float:
    """As a share of the largest output. Raises rather than let a wrong result of ours be timed."""
    error = float(np.abs(got - expected).max() / np.abs(expected).max())
    if name in OURS and not error <= (0.1 if in_16_bits else ENGINES[reference].tolerance):
        raise RuntimeError(f"{name} differs from {reference} by {error:.2g} of its largest output")
    return error


def peak_mb() -> float:
    """Of this process. getrusage would count its parent's too."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) / 1024


def _main(name: str, fields: list[Any], calls: list[list[list[int]]], saved: str, started: float) -> None:
    """Makes each call twice. Prints its times, and saves a sample of the results."""
    setup, arrays = Setup(*fields), random_inputs(calls[0])
    source = source_of(name, setup)
    loaded = time.time() if ENGINES[name].file == "module" else started
    run, seconds, samples = ENGINES[name].prepare(source, setup), [], []
    ends: list[float] = []
    for shapes in calls:
        arrays = random_inputs(shapes) if ends else arrays
        for _ in range(2):
            before = time.time()
            result = run(*arrays)
            ends.append(time.time())
            seconds.append(ends[-1] - before)
            samples.append(result.flat[::_SAMPLED_EVERY])
            del result
    np.save(saved, np.concatenate(samples))
    further = seconds[2:] or seconds
    new, repeat = np.median(further[::2]), np.median(further[1::2])
    print(json.dumps([ends[0] - started, ends[0] - loaded, new, repeat, peak_mb()]))


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))
