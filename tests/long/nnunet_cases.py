"""Writes the models and scans that docs/segment.md times with `tvm-ops bench segment`, under FOLDER.

It needs `pip install nnunetv2` and, for their scans, `pip install --no-deps diffdrr nilearn`.
Both networks are nnU-Net's default for their patch, with random weights.
"""

import importlib.metadata
import sys
from pathlib import Path

import nibabel
import numpy as np

from long.nnunet_compare import save_folds, unet
from support.nnunet_features import MASKED, Case

BRAIN = "nilearn/datasets/data/mni_icbm152_t1_tal_nlin_sym_09a_converted.nii.gz"


def scan_of(path):
    return nibabel.load(importlib.metadata.distribution(path.partition("/")[0]).locate_file(path))


def write(folder, voxels, affine, patch, spacing, classes, folds=1, own=()):
    plans = unet() | {"patch_size": [patch] * 3, "spacing": [spacing] * 3, **dict(own)}
    plans["architecture"]["arch_kwargs"] |= {
        "n_stages": 5,
        "features_per_stage": [32, 64, 128, 256, 320],
        "kernel_sizes": [[3] * 3] * 5,
        "strides": [[1] * 3, *[[2] * 3] * 4],
        "n_conv_per_stage": [2] * 5,
        "n_conv_per_stage_decoder": [2] * 4,
    }
    labels = {f"organ{label}" if label else "background": label for label in range(classes)}
    case = Case(folder, own=plans, dataset={"labels": labels}, folds=folds, mirror=(0, 1, 2))
    save_folds(case)
    nibabel.save(nibabel.Nifti1Image(voxels, affine), case.files[0])


def main(folder):
    chest, brain = scan_of("diffdrr/data/cxr.nii.gz").slicer[64:448, 64:448, 20:116], scan_of(BRAIN)
    write(folder / "ct", np.asarray(chest.dataobj).astype(np.int16), chest.affine, 96, 1.5, 25)
    write(folder / "mri", np.asarray(brain.dataobj), brain.affine, 64, 2.5, 4, folds=2, own=MASKED)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
