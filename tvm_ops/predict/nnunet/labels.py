"""A cascade's previous mask at another size: each voxel takes the label that has the largest share of it.

Shares often tie, and in nnU-Net rounding then decides. So they are summed in float64, in SciPy's order. Only
the voxels between different labels need that, whatever the number of labels.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from tvm_ops.predict.nnunet.plans import Resampler
from tvm_ops.predict.taps import Taps

_TORCH_SCALE = 1000  # by which the PyTorch resampler multiplies a share, before it rounds to float16


def resampled_labels(
    labels: np.ndarray, size: Sequence[int], resampler: Resampler, apart: int | None
) -> np.ndarray:
    nearest = [Taps.of(*axis, 0).cells[:, 0] for axis in zip(labels.shape, size, strict=True)]
    result = labels[np.ix_(*nearest)]
    along_d, along_h, along_w = (
        _neighbours(length, len(cells))
        if resampler.order and axis != apart
        else [(cells, np.ones(len(cells)))]
        for axis, (length, cells) in enumerate(zip(labels.shape, nearest, strict=True))
    )
    corners = list(itertools.product(along_d, along_h, along_w))
    for at, plane in enumerate(result):
        around = np.stack([labels[d[at]][h][:, w] for (d, _), (h, _), (w, _) in corners])
        rows, columns = mixed = np.nonzero((around != around[0]).any(0))
        candidates = around[:, rows, columns]
        shares = np.zeros(candidates.shape)
        for label, ((_, d), (_, h), (_, w)) in zip(candidates, corners, strict=True):
            shares += (candidates == label) * (d[at] * h[rows] * w[columns])
        if resampler.by_torch:
            shares = (_TORCH_SCALE * shares).astype(np.float16)
        tied, near = shares == shares.max(0), plane[mixed]
        lowest = np.where(tied, candidates, np.iinfo(labels.dtype).max).min(0)
        keeps_nearest = (tied & (candidates == near)).any(0) & (not resampler.by_torch)
        plane[mixed] = np.where(keeps_nearest, near, lowest)
    return result


def _neighbours(length: int, count: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """The cell before each of `count` places and the one after it, each with its weight."""
    places = np.clip((np.arange(count) + 0.5) * (length / count) - 0.5, 0, length - 1)
    before = places.astype(int)
    weights = 1 - (places - before)
    return [(before, weights), (np.minimum(before + 1, length - 1), 1 - weights)]
