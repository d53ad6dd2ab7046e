"""Time `resample` beside scikit-image, and all of `sliding_window` but its model beside MONAI."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tvm_ops.bench.engines import peak_mb
from tvm_ops.bench.parts import run_parts
from tvm_ops.predict.resampling import resample
from tvm_ops.predict.sliding import sliding_window
from tvm_ops.runtime.memory import release_idle
from tvm_ops.tuning.timing import time_interleaved

SCAN, RESAMPLED = (96, 384, 384), (160, 179, 179)  # a chest CT, and the same at 1.5 mm
PATCH, CLASSES = 96, 25


def _random(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((1, *shape), np.float32)


def _compare(name: str, ours: Callable[[], Any], theirs: Callable[[], Any]) -> None:
    ours()  # which compiles
    own, peer = time_interleaved([ours, theirs], 0, 3)
    print(f"{name:28}{own * 1e3:7.0f} ms{peer * 1e3:7.0f} ms{peer / own:6.1f}x", flush=True)


def resampling(folder: Path) -> None:
    from skimage.transform import resize

    scan = _random(1, *SCAN)
    for order in (0, 1, 3):
        theirs = partial(resize, scan[0, 0], RESAMPLED, order, mode="edge", anti_aliasing=False)
        _compare(f"resample, order {order}", partial(resample, scan, RESAMPLED, order=order), theirs)


def windows(folder: Path) -> None:
    import torch
    from monai.inferers import sliding_window_inference

    x, logits = _random(1, *RESAMPLED), _random(CLASSES, *[PATCH] * 3)
    ours = partial(sliding_window, lambda _: logits, x, PATCH, progress=False)
    zeros = torch.zeros(logits.shape)  # MONAI weights a result in place, which would soon give denormals

    def by_monai() -> Any:
        return sliding_window_inference(torch.from_numpy(x), PATCH, 1, lambda _: zeros, 0.5, "gaussian")

    _compare("windows to logits", ours, by_monai)
    _compare(
        "windows to resampled labels",
        partial(ours, labels=True, size=SCAN),
        lambda: torch.nn.functional.interpolate(by_monai(), SCAN, mode="trilinear").argmax(1),
    )


def memory(folder: Path) -> None:
    logits = _random(CLASSES, *[PATCH] * 3)
    for depth in (RESAMPLED[0], 10 * RESAMPLED[0]):
        x = _random(1, depth, *RESAMPLED[1:])
        release_idle()
        Path("/proc/self/clear_refs").write_text("5")  # which starts the peak again
        before = peak_mb()
        result_bytes = sliding_window(lambda _: logits, x, PATCH, labels=True, progress=False).nbytes
        megabytes = peak_mb() - before - result_bytes / 2**20
        print(f"windows to labels, depth {depth}: {megabytes:.0f} MB beside the model, scan and result")


def main(argv: Sequence[str] | None = None) -> None:
    run_parts("volumes", __doc__, (resampling, windows, memory), argv)
