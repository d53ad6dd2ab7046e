"""Exports deepbet's two networks into the current folder, and saves nilearn's MNI152 template beside them."""

import importlib.metadata
import sys

import nibabel
import numpy as np
import torch
from nilearn.datasets import load_mni152_template

import tvm_ops.torch

# One finds the brain in the whole scan, and the other outlines it.
NETWORKS = {"finder": ("bbox_model.pt", 128), "outliner": ("model.pt", 256)}


def pretrained(name: str) -> torch.nn.Module:
    path = importlib.metadata.distribution("deepbet").locate_file(f"data/models/{NETWORKS[name][0]}")
    return torch.jit.load(str(path)).eval()


if __name__ == "__main__":
    for name, (_, edge) in NETWORKS.items():
        example = torch.zeros(1, 1, edge, edge, edge)
        print(tvm_ops.torch.export(pretrained(name), example, f"lib{name}.so", isa=sys.argv[1:] or None))
    scan = nibabel.as_closest_canonical(load_mni152_template(resolution=1))
    nibabel.save(nibabel.Nifti1Image(scan.get_fdata(dtype=np.float32), scan.affine), "mni152.nii")
