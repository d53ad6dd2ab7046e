"""Strips the skull with the exported libraries, and with no PyTorch: python strip.py SCAN.nii MASK.nii"""

import sys
from collections.abc import Callable

import nibabel
import numpy as np

import tvm_ops

Network = Callable[[np.ndarray], np.ndarray]
MARGIN, LEAST_SHARE = 0.1, 0.02  # around the brain, and of a plane that counts as crossing it


def resized(x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    cells = ((2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(x.shape, shape, strict=True))
    return x[np.ix_(*cells)]


def segmented(network: Network, x: np.ndarray, edge: int, window: np.ndarray) -> np.ndarray:
    cube = resized(x, (edge,) * 3).clip(*window).astype(np.float64)
    cube = 0.226 * (cube - cube.mean()) / cube.std() + 0.449  # as the networks were trained
    return resized(network(cube[None, None].astype(np.float32))[0, 1] > 0.5, x.shape)


def brain_mask(finder: Network, outliner: Network, scan: np.ndarray) -> np.ndarray:
    tail = scan.size // 200
    window = np.sort(scan, axis=None)[[tail, -1 - tail]]
    rough, box = segmented(finder, scan, 128, window), []
    for others in ((1, 2), (0, 2), (0, 1)):
        (planes,) = np.nonzero(rough.mean(others) > LEAST_SHARE)
        if not planes.size:
            raise ValueError("found no brain")
        margin = int(MARGIN * (planes[-1] + 1 - planes[0]))
        box.append(slice(max(planes[0] - margin, 0), planes[-1] + 1 + margin))
    mask = np.zeros(scan.shape, np.uint8)
    mask[*box] = segmented(outliner, scan[*box], 256, window)
    return mask


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    scan = nibabel.as_closest_canonical(nibabel.load(sys.argv[1]))
    networks = tvm_ops.load_model("libfinder.so"), tvm_ops.load_model("liboutliner.so")
    mask = brain_mask(*networks, np.nan_to_num(scan.get_fdata(dtype=np.float32)))
    nibabel.save(nibabel.Nifti1Image(mask, scan.affine), sys.argv[2])
    print(f"Python: {mask.sum()} voxels of brain")
