"""The script that first_scans.py times. It imports tvm_ops only after the clock has started."""

import json
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import torch

_SAMPLED_EVERY = 97


def main(runner: str, threads: int, shapes: list[list[int]]) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    scripted = Path("script.pt").exists()
    model = torch.jit.load("script.pt") if scripted else torch.load("module.pt", weights_only=False)
    seconds, samples = [], []
    for shape in shapes:
        x = torch.rand(shape, generator=torch.Generator().manual_seed(0))
        start = time.perf_counter()
        if runner == "tvm_ops":
            from tvm_ops.torch import optimize

            model = optimize(model)
        y = model(x)
        seconds.append(time.perf_counter() - start)
        samples.append(y.numpy().ravel()[::_SAMPLED_EVERY].copy())
        del x, y
    np.save(f"{runner}.npy", np.concatenate(samples))
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    print(json.dumps([seconds, int(status["VmHWM"].split()[0]) * 1024 / 1e6]))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
