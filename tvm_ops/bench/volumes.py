"""Times `resample` beside scikit-image, and all of `sliding_window` but its model beside MONAI.

python -m tvm_ops.bench.volumes
"""

import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tvm_ops.predict.resampling import resample
from tvm_ops.predict.sliding import sliding_window

SCAN, RESAMPLED = (96, 384, 384), (160, 179, 179)  # a chest CT, and the same at 1.5 mm
PATCH, CLASSES = 96, 25


def _compare(name: str, ours: Callable[[], Any], theirs: Callable[[], Any]) -> None:
    own, peer = (min(timeit.repeat(each, number=1, repeat=turns)) for each, turns in ((ours, 4), (theirs, 2)))
    print(f"{name:28}{own * 1e3:7.0f} ms{peer * 1e3:7.0f} ms{peer / own:6.1f}x", flush=True)


def main() -> None:
    import torch
    from monai.inferers import sliding_window_inference
    from skimage.transform import resize

    rng = np.random.default_rng(0)
    scan = rng.standard_normal((1, 1, *SCAN), np.float32)
    for order in (0, 1, 3):
        theirs = partial(resize, scan[0, 0], RESAMPLED, order, mode="edge", anti_aliasing=False)
        _compare(f"resample, order {order}", partial(resample, scan, RESAMPLED, order=order), theirs)

    x, logits = resample(scan, RESAMPLED), rng.standard_normal((1, CLASSES, *[PATCH] * 3), np.float32)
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


if __name__ == "__main__":
    main()
