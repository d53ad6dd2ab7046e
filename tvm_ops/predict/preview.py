"""A picture of a mask over its scan: an axial, a coronal and a sagittal plane."""

import colorsys

import numpy as np

from tvm_ops.predict.formats import encoded
from tvm_ops.predict.scans import Channel

_EDGE = 384  # the pixels of the scan's longest side
_GAP = 4
_OPACITY = 0.4
_HUE_STEP = (5**0.5 - 1) / 2  # which keeps the hues of near labels far apart


def preview(channel: Channel, mask: np.ndarray) -> bytes:
    """A PNG. `mask` lies as the channel is stored. Each plane is the one that shows the most labels."""
    orientation = channel.to_ras()
    scan, mask = orientation.view(channel.stored), orientation.view(mask)
    lengths = np.linalg.norm(channel.stored_affine[:3, orientation.axes], axis=0)[::-1] * scan.shape
    pixels = np.maximum(1, np.round(lengths / lengths.max() * _EDGE)).astype(int)
    # Backwards, as radiologists look: the front or the head at the top, and the patient's right on the left.
    cells = [
        ((np.arange(count) + 0.5) * size / count).astype(int)[::-1]
        for size, count in zip(scan.shape, pixels, strict=True)
    ]
    planes = []
    for axis in range(3 if len(scan) > 1 else 1):
        values, labels = np.moveaxis(scan, axis, 0), np.moveaxis(mask, axis, 0)
        at, taken = _fullest(labels), np.ix_(*cells[:axis], *cells[axis + 1 :])
        planes.append((values[at][taken].astype(np.float32), labels[at][taken]))
    shown = np.concatenate([values.ravel() for values, _ in planes])
    # The least value often fills all that lies outside the field of view.
    low, high = np.percentile(shown[(shown > shown.min()) | (shown == shown.max())], [1, 99.5])
    colours = np.array([colorsys.hsv_to_rgb(n * _HUE_STEP % 1, 0.85, 1) for n in range(int(mask.max()) + 1)])
    height, panels = max(len(values) for values, _ in planes), []
    for values, labels in planes:
        grey = np.clip((values - low) / ((high - low) or 1), 0, 1)[..., None]
        panel = grey + _OPACITY * (labels[..., None] > 0) * (colours[labels] - grey)
        spare = height - len(panel)
        panels.append(np.pad(panel, [(spare // 2, spare - spare // 2), (_GAP, _GAP), (0, 0)]))
    return encoded(np.round(255 * np.hstack(panels)).astype(np.uint8), ".png")


def _fullest(planes: np.ndarray) -> int:
    def worth(at: int) -> tuple[int, int, int]:
        counts = np.bincount(planes[at].ravel())[1:]
        return int(np.count_nonzero(counts)), counts.sum(), -abs(at - len(planes) // 2)

    return max(range(len(planes)), key=worth)
