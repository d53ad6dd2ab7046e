"""Trains a small nnU-Net on made-up scans, then runs nnUNetv2_predict with and without `tvm-ops run`.

It needs `pip install nnunetv2` and is not part of CI. A step is skipped if FOLDER already holds its result.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import nibabel
import numpy as np

DATASET, TRAINER = "Dataset001_Balls", "nnUNetTrainer__nnUNetPlans__3d_fullres"
OURS = [sys.executable, "-m", "tvm_ops.cli", "run"]
TRAIN = """
import torch
from nnunetv2.run.run_training import get_trainer_from_args
trainer = get_trainer_from_args("1", "3d_fullres", "all", device=torch.device("cpu"))
trainer.num_epochs, trainer.num_iterations_per_epoch, trainer.num_val_iterations_per_epoch = 1, 30, 1
trainer.run_training()
"""


def scan(seed, shape):
    """Bright balls in noise, and their mask."""
    random, cells = np.random.default_rng(seed), np.indices(shape).transpose(1, 2, 3, 0)
    balls = (
        np.linalg.norm(cells - random.uniform(0, shape), axis=-1) < random.uniform(8, 16) for _ in "1234"
    )
    mask = np.any(list(balls), 0)
    return (mask + random.normal(2, 0.5, shape)).astype(np.float32), mask.astype(np.uint8)


def save(array, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(array, np.eye(4)), path)


def train(folder):
    raw, count = folder / "raw" / DATASET, 6
    for seed in range(count):
        image, mask = scan(seed, (64, 64, 64))
        save(image, raw / f"imagesTr/case{seed}_0000.nii.gz")
        save(mask, raw / f"labelsTr/case{seed}.nii.gz")
    description = {"channel_names": {"0": "MRI"}, "labels": {"background": 0, "ball": 1}}
    (raw / "dataset.json").write_text(
        json.dumps(description | {"numTraining": count, "file_ending": ".nii.gz"})
    )
    if not (folder / "preprocessed" / DATASET / "gt_segmentations").exists():
        options = ["-d", "1", "-c", "3d_fullres", "-np", "1", "-npfp", "1"]
        subprocess.run(["nnUNetv2_plan_and_preprocess", *options], check=True)
    subprocess.run(
        [*OURS, sys.executable, "-c", TRAIN], check=True, env=os.environ | {"nnUNet_n_proc_DA": "0"}
    )


def predict(folder, name, prefix):
    if not (timed := folder / name / "seconds").exists():
        options = ["-d", "1", "-c", "3d_fullres", "-f", "all", "-device", "cpu", "-npp", "1", "-nps", "1"]
        start = time.perf_counter()
        subprocess.run(
            [*prefix, "nnUNetv2_predict", "-i", folder / "scans", "-o", folder / name, *options], check=True
        )
        timed.write_text(f"{time.perf_counter() - start:.1f}")
    print(f"{name}: {timed.read_text()} s", flush=True)
    return np.asarray(nibabel.load(folder / name / "new.nii.gz").dataobj)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    folder = parser.parse_args().folder.resolve()
    os.environ |= {f"nnUNet_{each}": str(folder / each) for each in ("raw", "preprocessed", "results")}
    if not (folder / "results" / DATASET / TRAINER / "fold_all/checkpoint_final.pth").exists():
        train(folder)
    image, truth = scan(99, (64, 96, 96))
    save(image, folder / "scans/new_0000.nii.gz")
    first, ours, theirs = (
        predict(folder, *each) for each in [("first", OURS), ("tvm-ops", OURS), ("pytorch", [])]
    )
    dice = 2 * (theirs & truth).sum() / (theirs.sum() + truth.sum())
    print(f"{(ours != theirs).sum()} of {ours.size} voxels differ. Dice against the truth is {dice:.3f}.")
    return 0 if np.array_equal(first, ours) and np.array_equal(ours, theirs) and dice > 0.5 else 1


if __name__ == "__main__":
    sys.exit(main())
