"""The script that model_scans.py times. It imports only the runner that it is asked for."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

_SAMPLED_EVERY = 97


def _first_output(runner: str, path: str) -> Any:
    if runner == "openvino":
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
        import openvino

        compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        return lambda arrays: compiled(arrays)[0]
    import tvm_ops

    model = tvm_ops.load_model(path)
    return lambda arrays: model(*arrays)[0] if len(model.outputs) > 1 else model(*arrays)


def main(runner: str, path: str, calls: list[list[list[int]]], saved: str, started: float) -> None:
    run, start, samples, seconds = _first_output(runner, path), 0.0, [], []
    for shapes in calls:
        arrays = [np.random.default_rng(0).standard_normal(shape, np.float32) for shape in shapes]
        for _ in range(2):
            before = time.perf_counter()
            samples.append(run(arrays).ravel()[::_SAMPLED_EVERY].copy())
            seconds.append(time.perf_counter() - before)
            start = start or time.time() - started
    np.save(saved, np.concatenate(samples))
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    further = seconds[2:] or seconds
    peak_mb = int(status["VmHWM"].split()[0]) / 1024
    print(json.dumps([start, np.median(further[::2]), np.median(further[1::2]), peak_mb]))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
