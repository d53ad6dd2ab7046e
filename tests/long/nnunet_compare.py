"""Compares `tvm_ops.segment` with nnU-Net's own predictor, made to sum in float32, on real networks.

It needs `pip install nnunetv2` and is not part of CI. `--freeze` instead writes nnU-Net's results for each
feature of the plans, which test_segment.py compares with.
"""

import argparse
import contextlib
import functools
import io
import pickle
import sys
import tempfile
import warnings
from unittest import mock

import numpy as np
import torch
from nnunetv2.inference import predict_from_raw_data as nnunet
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

import tvm_ops
from support.nnunet_features import (
    CASCADE,
    FEATURES,
    FLAT,
    FROZEN,
    MASKED,
    REGIONS,
    SAMPLED,
    Case,
    network,
    read,
)


def unet(kind="PlainConvUNet", rank=3, norm="InstanceNorm"):
    depths = "n_conv_per_stage" if kind == "PlainConvUNet" else "n_blocks_per_stage"
    options = {
        "n_stages": 3,
        "features_per_stage": [8, 16, 16],
        "conv_op": f"torch.nn.Conv{rank}d",
        "kernel_sizes": [[1, 3, 3][-rank:], [3] * rank, [3] * rank],
        "strides": [[1] * rank, [1, 2, 2][-rank:], [2] * rank],
        depths: [1, 2, 1],
        "n_conv_per_stage_decoder": [1, 1],
        "conv_bias": True,
        "norm_op": f"torch.nn.{norm}{rank}d",
        "norm_op_kwargs": {"eps": 1e-5, "affine": True},
        "nonlin": "torch.nn.LeakyReLU",
        "nonlin_kwargs": {"inplace": True},
    }
    architecture = {
        "network_class_name": f"dynamic_network_architectures.architectures.unet.{kind}",
        "arch_kwargs": options,
        "_kw_requires_import": ["conv_op", "norm_op", "nonlin"],
    }
    return {"architecture": architecture}


OLDER_UNET = {
    "UNet_class_name": "PlainConvUNet",
    "UNet_base_num_features": 8,
    "unet_max_num_features": 16,
    "n_conv_per_stage_encoder": [1, 2, 1],
    "n_conv_per_stage_decoder": [1, 1],
    "num_pool_per_axis": [1, 2, 2],
    "pool_op_kernel_sizes": [[1, 1, 1], [1, 2, 2], [2, 2, 2]],
    "conv_kernel_sizes": [[1, 3, 3], [3, 3, 3], [3, 3, 3]],
}
NETWORKS = {
    "plain": {"own": unet() | MASKED, "folds": 2, "mirror": (0, 1, 2), "body": True},
    "older": {"own": OLDER_UNET, "older": True, **FEATURES["nibabel reoriented"]},
    "residual": {"own": unet("ResidualEncoderUNet"), "dataset": REGIONS, **FEATURES["itk reoriented"]},
    "2d": {**FEATURES["2d"], "own": unet(rank=2) | FLAT},
    "cascade": {"own": unet(norm="BatchNorm") | CASCADE | MASKED, "folds": 2, "body": True},
}


class Function(torch.nn.Module):
    """nnU-Net chooses a fold by loading its state."""

    def __init__(self):
        super().__init__()
        self.register_buffer("fold", torch.tensor(0))

    def forward(self, window):
        return torch.from_numpy(network(int(self.fold))(window.numpy()))


def managers(case):
    plans = nnunet.PlansManager(case.plans)
    return plans, plans.get_configuration("own")


def predict(case, initialize):
    """nnU-Net's mask, its geometry, the probabilities and the properties."""
    predictor = nnunet.nnUNetPredictor(case.step, device=torch.device("cpu"), allow_tqdm=False)
    initialize(predictor)
    (case.folder / "theirs").mkdir()
    gaussian = functools.cache(functools.partial(nnunet.compute_gaussian, dtype=torch.float32))
    with mock.patch("torch.half", torch.float32), mock.patch.object(nnunet, "compute_gaussian", gaussian):
        predictor.predict_from_files_sequential(
            [list(map(str, case.files))],
            str(case.folder / "theirs"),
            True,
            True,
            case.previous and str(case.previous),
        )
    return results(case, "theirs")


def results(case, name):
    stem = case.folder / name / "case"
    properties = pickle.loads(stem.with_suffix(".pkl").read_bytes())
    return *read(f"{stem}{case.ending}"), np.load(f"{stem}.npz")["probabilities"], properties


def frozen(name, case):
    folds = [{"fold": torch.tensor(fold)} for fold in range(case.folds)]
    given = (Function(), *managers(case), folds, case.dataset, "nnUNetTrainer", case.mirror)
    mask, _, probabilities, _ = predict(case, lambda predictor: predictor.manual_initialization(*given))
    return {f"{name}: mask": mask, f"{name}: probabilities": probabilities.ravel()[::SAMPLED]}


def save_folds(case):
    plans, configuration = managers(case)
    inputs = nnunet.determine_num_input_channels(plans, configuration, case.dataset)
    classes = plans.get_label_manager(case.dataset).num_segmentation_heads
    for fold in range(case.folds):
        torch.manual_seed(fold)
        weights = nnUNetTrainer.build_network_architecture(plans, configuration, inputs, classes).state_dict()
        for values in weights.values():
            if values.ndim == 1:  # or the last normalisation of a residual block would be zero
                values += 0.3 * torch.rand_like(values)
        (case.model / f"fold_{fold}").mkdir()
        checkpoint = {
            "network_weights": weights,
            "trainer_name": "nnUNetTrainer",
            "init_args": {"configuration": "own", "device": torch.device("cuda")},
            "inference_allowed_mirroring_axes": case.mirror,
        }
        torch.save(checkpoint, case.model / f"fold_{fold}" / "checkpoint_final.pth")


def check_properties(ours, theirs):
    assert ours.keys() >= theirs.keys() - {"class_locations"}
    for key, value in ours.items():
        if isinstance(value, dict):
            check_properties(value, theirs[key])
        else:
            assert (
                value == theirs[key] if isinstance(value, str) else np.allclose(value, theirs[key], atol=1e-4)
            ), key


def compare(case):
    save_folds(case)
    theirs = predict(case, lambda each: each.initialize_from_trained_model_folder(str(case.model), None))
    options = {"step_size": case.step, "prev_stage_predictions": case.previous, "progress": False}
    tvm_ops.segment(case.model, case.scans, case.folder / "ours", save_probabilities=True, **options)
    ours = results(case, "ours")
    np.testing.assert_allclose(ours[1], theirs[1], atol=1e-4)
    check_properties(ours[3], theirs[3])
    return (ours[0] == theirs[0]).mean(), abs(ours[2] - theirs[2]).max()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(NETWORKS), metavar="NETWORK")
    parser.add_argument("--freeze", action="store_true")
    args, arrays, failed = parser.parse_args(), {}, False
    warnings.simplefilter("ignore")
    for name in FEATURES if args.freeze else args.names:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            if args.freeze:
                arrays |= frozen(name, Case(folder, **FEATURES[name]))
                continue
            same, error = compare(Case(folder, **NETWORKS[name]))
        print(
            f"{name:10} the same label in {same:.4%} of voxels, probabilities within {error:.1e}", flush=True
        )
        failed |= same < 0.9995 or error > 1e-3
    if args.freeze:
        np.savez_compressed(FROZEN, **arrays)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
