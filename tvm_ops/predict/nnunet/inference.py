"""nnU-Net's windows over one scan, and its mask and probabilities in the scan's own grid."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tvm_ops.predict.nnunet.plans import Recipe
from tvm_ops.predict.nnunet.preprocessing import Preprocessed, gathered
from tvm_ops.predict.scans import Scan
from tvm_ops.predict.taps import Taps
from tvm_ops.predict.windows import Network, Windows, predict

_SIGMAS_IN_PATCH = 8


class Inference:
    """`step` is the most between two windows, as a share of the patch."""

    def __init__(
        self, scan: Scan, recipe: Recipe, networks: Sequence[Network], step: float, mirrored: bool
    ) -> None:
        self._channel, self._recipe, self._input = scan.channels[0], recipe, Preprocessed(scan, recipe)
        flat = len(recipe.patch) == 2
        self._networks = [functools.partial(_on_one_plane, each) if flat else each for each in networks]
        self._mirror = tuple(axis + flat for axis in recipe.mirror) if mirrored else ()
        size = self._input.volume.shape[1:]
        starts = [_starts(*each, step) for each in zip(size[flat:], recipe.patch, strict=True)]
        weights = functools.reduce(np.multiply.outer, map(_gaussian, recipe.patch)).astype(np.float32)
        self._windows = (
            Windows([range(size[0]), *starts], weights[None]) if flat else Windows(starts, weights)
        )
        self.calls = len(self._windows) * len(networks) * 2 ** len(self._mirror)

    def mask(self, on_call: Callable[[], object], probabilities: np.ndarray | None = None) -> np.ndarray:
        """As the scan is stored. `probabilities` are zeros to fill, with the reader's axes."""
        recipe, given = self._recipe, self._input
        largest = max(recipe.regions or [recipe.classes - 1])
        mask = np.zeros(self._channel.stored.shape, np.uint8 if largest < 255 else np.uint16)
        labels = self._channel.orientation.view(mask).transpose(recipe.transpose)[given.box]
        if probabilities is not None:
            if not recipe.regions:
                probabilities[0] = 1
            probabilities = probabilities.transpose(0, *(1 + axis for axis in recipe.transpose))[
                :, *given.box
            ]
        apart = None if recipe.logits.order_apart else recipe.logits.apart(given.new_spacing, given.spacing)
        along = self._leanest_axis()
        volume = gathered(given.volume) if along else given.volume
        pairs = enumerate(zip(volume.shape[1:], given.cropped, strict=True))
        taps = [Taps.of(length, out, order=int(axis != apart)) for axis, (length, out) in pairs]
        for part in predict(along, self._networks, volume, self._windows, self._mirror, taps, on_call):
            labels[part.box] = part.labels(regions=recipe.regions)
            if probabilities is not None:
                probabilities[:, *part.box] = part.probabilities(sigmoid=bool(recipe.regions))
        return mask

    def _leanest_axis(self) -> int:
        """The one along which windows need the least memory. Any but the first needs the input whole."""
        channels, *size = self._input.volume.shape
        open_shares = (
            min(1, patch / edge) for patch, edge in zip(self._windows.weights.shape, size, strict=True)
        )
        floats = [
            (self._recipe.classes + channels) * share + channels * (axis > 0)
            for axis, share in enumerate(open_shares)
        ]
        return floats.index(min(floats))

    def properties(self) -> dict[str, Any]:
        """What nnU-Net keeps beside a case's probabilities."""
        return self._channel.properties() | {
            "shape_before_cropping": self._channel.voxels.transpose(self._recipe.transpose).shape,
            "bbox_used_for_cropping": [[each.start, each.stop] for each in self._input.box],
            "shape_after_cropping_and_before_resampling": self._input.cropped,
        }


def _on_one_plane(network: Network, window: np.ndarray) -> np.ndarray:
    return network(window[:, :, 0])[:, :, None]


def _starts(size: int, patch: int, step: float) -> list[int]:
    """Spread evenly. A volume under the patch lies in its middle."""
    if size <= patch:
        return [-((patch - size) // 2)]
    if patch * step < 1:
        raise ValueError(f"a step_size of {step} would put windows less than a voxel apart")
    gaps = math.ceil((size - patch) / (patch * step))
    return [round((size - patch) / gaps * number) for number in range(gaps + 1)]


def _gaussian(patch: int) -> np.ndarray:
    return np.exp(-0.5 * ((np.arange(patch) - patch // 2) * _SIGMAS_IN_PATCH / patch) ** 2)
