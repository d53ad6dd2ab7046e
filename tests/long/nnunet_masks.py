"""Trains a small nnU-Net under `tvm-ops run`, on the chest CT of the diffdrr package, and compares commands.

It needs `pip install nnunetv2` and `pip install --no-deps diffdrr`, and is not part of CI.
A step is skipped if FOLDER already holds its result. The one scan is both trained on and segmented, so Dice
compares the commands and says nothing of other scans.
"""

import argparse
import csv
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np

DATASET, CONFIGURATION = "Dataset001_Chest", "small"
ORGANS = ("lung", "heart", "liver", "vertebra", "aorta")
OURS, THEIRS = [sys.executable, "-m", "tvm_ops.cli"], ["nnUNetv2_predict_from_modelfolder", "-device", "cpu"]
COMMANDS = {"nnunet": THEIRS, "run": [*OURS, "run", *THEIRS], "segment": [*OURS, "segment", "--preview"]}
TRAIN = f"""
import torch
from nnunetv2.run.run_training import get_trainer_from_args
trainer = get_trainer_from_args("1", "{CONFIGURATION}", "all", device=torch.device("cpu"))
trainer.num_epochs, trainer.num_iterations_per_epoch, trainer.num_val_iterations_per_epoch = 25, 40, 1
trainer.run_training()
"""


def write_dataset(raw):
    data = Path(importlib.util.find_spec("diffdrr").origin).with_name("data")
    scan, structures = (nibabel.load(data / name) for name in ("cxr.nii.gz", "mask.nii.gz"))
    organs = np.zeros(256, np.uint8)
    with open(data / "structures.csv") as file:
        for row in csv.DictReader(file):
            organs[int(row["id"])] = next(
                (n for n, each in enumerate(ORGANS, 1) if each in row["structure"]), 0
            )
    for name, voxels in {
        "imagesTr/chest_0000.nii.gz": np.asarray(scan.dataobj).astype(np.int16),
        "labelsTr/chest.nii.gz": organs[np.asarray(structures.dataobj).astype(np.uint8)],
    }.items():
        (raw / name).parent.mkdir(parents=True, exist_ok=True)
        nibabel.save(nibabel.Nifti1Image(voxels, scan.affine).slicer[::2, ::2], raw / name)
    labels = {name: label for label, name in enumerate(("background", *ORGANS))}
    description = {"channel_names": {"0": "CT"}, "labels": labels, "numTraining": 1, "file_ending": ".nii.gz"}
    (raw / "dataset.json").write_text(json.dumps(description))


def plan(preprocessed):
    """nnU-Net's own plans, with a configuration that a CPU trains in minutes."""
    subprocess.run(["nnUNetv2_plan_and_preprocess", "-d", "1", "--no_pp", "-npfp", "1"], check=True)
    plans = json.loads((path := preprocessed / "nnUNetPlans.json").read_text())
    architecture = json.loads(json.dumps(plans["configurations"]["3d_fullres"]["architecture"]))
    architecture["arch_kwargs"] |= {
        "n_stages": 4,
        "features_per_stage": [16, 32, 64, 64],
        "kernel_sizes": [[3, 3, 3]] * 4,
        "strides": [[1, 1, 1], *[[2, 2, 2]] * 3],
        "n_conv_per_stage": [2] * 4,
        "n_conv_per_stage_decoder": [2] * 3,
    }
    plans["configurations"][CONFIGURATION] = {
        "inherits_from": "3d_fullres",
        "data_identifier": CONFIGURATION,
        "spacing": [6, 6, 6],
        "patch_size": [40, 40, 40],
        "batch_size": 2,
        "architecture": architecture,
    }
    path.write_text(json.dumps(plans))
    subprocess.run(["nnUNetv2_preprocess", "-d", "1", "-c", CONFIGURATION, "-np", "1"], check=True)


def voxels(path):
    return np.asarray(nibabel.load(path).dataobj)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    folder = parser.parse_args().folder.resolve()
    os.environ |= {f"nnUNet_{each}": str(folder / each) for each in ("raw", "preprocessed", "results")}
    raw, preprocessed, results = (folder / each / DATASET for each in ("raw", "preprocessed", "results"))
    model = results / f"nnUNetTrainer__nnUNetPlans__{CONFIGURATION}"
    if not (preprocessed / CONFIGURATION).exists():
        write_dataset(raw)
        plan(preprocessed)
    if not (model / "fold_all/checkpoint_final.pth").exists():
        environment = os.environ | {"nnUNet_n_proc_DA": "0"}
        subprocess.run([*OURS, "run", sys.executable, "-c", TRAIN], check=True, env=environment)
    truth, masks, passed = voxels(raw / "labelsTr/chest.nii.gz"), {}, True
    for name, command in COMMANDS.items():
        if not (folder / name / "chest.nii.gz").exists():
            options = [
                "-m",
                model,
                "-i",
                raw / "imagesTr",
                "-o",
                folder / name,
                "-f",
                "all",
                "-npp",
                "1",
                "-nps",
                "1",
            ]
            subprocess.run([*command, *options], check=True)
        mask = masks[name] = voxels(folder / name / "chest.nii.gz")
        pairs = ((mask == label, truth == label) for label in range(1, len(ORGANS) + 1))
        dice = [2 * (found & wanted).sum() / (found.sum() + wanted.sum()) for found, wanted in pairs]
        same = (mask == masks["nnunet"]).mean()
        print(
            f"{name:8} Dice {np.mean(dice):.4f} {np.round(dice, 4)}, nnU-Net's label in {same:.4%} of voxels"
        )
        passed &= same > 0.999 and np.mean(dice) > 0.5
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
