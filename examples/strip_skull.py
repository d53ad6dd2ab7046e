"""Strips the skull from a T1-weighted scan with deepbet's pretrained networks, and saves a picture.

pip install ".[torch,demo]" deepbet
python examples/strip_skull.py [scan.nii.gz] [--compare]
"""

import argparse
import time
from pathlib import Path

import matplotlib.pyplot as plt
import nibabel
import numpy as np
from deepbet.bet import BrainExtraction

from tvm_ops.torch import optimize


def load(path: Path | None) -> nibabel.spatialimages.SpatialImage:
    if path is None:
        from nilearn.datasets import load_mni152_template

        return load_mni152_template(resolution=1)
    scan = nibabel.squeeze_image(nibabel.load(path))
    if scan.ndim != 3:
        raise ValueError(f"expected one 3D volume, not shape {scan.shape}")
    return scan


def timed_run(label: str, extractor: BrainExtraction, scan: nibabel.spatialimages.SpatialImage) -> tuple:
    start = time.perf_counter()
    brain, mask, millilitres = extractor.run(scan)
    print(f"{label}: {time.perf_counter() - start:.1f} s, {millilitres:.0f} ml of brain")
    return brain, mask


def draw(scan: nibabel.spatialimages.SpatialImage, mask: nibabel.Nifti1Image, path: Path) -> None:
    upright = nibabel.as_closest_canonical(scan)
    head, inside = upright.get_fdata(), nibabel.as_closest_canonical(mask).get_fdata()
    centre, zooms = np.argwhere(inside).mean(axis=0).astype(int), upright.header.get_zooms()
    figure, panels = plt.subplots(2, 3, figsize=(10, 7), facecolor="black", layout="constrained")
    for axis, (before, after) in enumerate(panels.T):
        plane, outline = (volume.take(centre[axis], axis).T for volume in (head, inside))
        across, up = np.delete(zooms, axis)
        style = {"cmap": "gray", "origin": "lower", "aspect": up / across, "vmax": np.nanmax(plane)}
        before.imshow(plane, **style)
        before.contour(outline, [0.5], colors="orange", linewidths=1)
        after.imshow(plane * outline, **style)
        before.set_axis_off()
        after.set_axis_off()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "scan", nargs="?", type=Path, help="a NIfTI file (default: nilearn's MNI152 template)"
    )
    parser.add_argument("--out", type=Path, default=Path("build/skull"), help="folder for the results")
    parser.add_argument("--compare", action="store_true", help="also run PyTorch, and print the Dice score")
    args = parser.parse_args()
    try:
        scan = load(args.scan)
        args.out.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError, nibabel.filebasedimages.ImageFileError) as error:
        parser.error(str(error))
    name = args.scan.name.partition(".")[0] if args.scan else "mni152"

    extractor = BrainExtraction(no_gpu=True)
    extractor.model, extractor.bbox_model = optimize(extractor.model), optimize(extractor.bbox_model)
    brain, mask = timed_run("tvm-ops, first run", extractor, scan)
    nibabel.save(brain, args.out / f"{name}_brain.nii.gz")
    nibabel.save(mask, args.out / f"{name}_mask.nii.gz")
    draw(scan, mask, args.out / f"{name}.png")
    print(f"Saved the brain, its mask and {name}.png in {args.out}")

    if args.compare:
        timed_run("tvm-ops", extractor, scan)
        _, expected = timed_run("PyTorch", BrainExtraction(no_gpu=True), scan)
        ours, theirs = mask.get_fdata() > 0, expected.get_fdata() > 0
        dice = 2 * (ours & theirs).sum() / (ours.sum() + theirs.sum())
        print(f"Dice {dice:.7f}; {(ours != theirs).sum()} of {theirs.sum()} voxels differ")


if __name__ == "__main__":
    main()
