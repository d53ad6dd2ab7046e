"""The Dice score of each mask against PyTorch's: python compare.py SCAN.nii MASK.nii ..."""

import sys

import nibabel
import numpy as np
import torch
from export import NETWORKS, pretrained
from strip import Network, brain_mask


def on_pytorch(name: str) -> Network:
    return lambda x: pretrained(name)(torch.from_numpy(x)).numpy()


scan = nibabel.as_closest_canonical(nibabel.load(sys.argv[1])).get_fdata(dtype=np.float32)
with torch.no_grad():
    theirs = brain_mask(*map(on_pytorch, NETWORKS), np.nan_to_num(scan)) > 0
for path in sys.argv[2:]:
    ours = nibabel.load(path).get_fdata() > 0
    dice = 2 * (ours & theirs).sum() / (ours.sum() + theirs.sum())
    print(f"{path}: Dice {dice:.7f}; {(ours != theirs).sum()} of {theirs.sum()} voxels differ")
    if not dice >= 0.9999:
        sys.exit("that is too far from PyTorch's mask")
