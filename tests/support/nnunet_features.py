"""Tiny nnU-Net models and scans, one for each feature of the plans. It needs no nnU-Net."""

import copy
import json
from pathlib import Path

import nibabel
import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from support.paths import ROOT

FROZEN = ROOT / "tests" / "frozen" / "nnunet_results.npz"
SAMPLED = 61  # one probability in so many is frozen
INTENSITIES = {"mean": 60.0, "std": 150.0, "percentile_00_5": -200.0, "percentile_99_5": 300.0}
REGIONS = {
    "labels": {"background": 0, "whole": [1, 2, 3], "core": [2, 3], "centre": 3, "ignore": 4},
    "regions_class_order": [1, 3, 2],
}
TURNED = np.array([[0, 0, -1], [-1, 0, 0], [0, 1, 0]])
OBLIQUE = TURNED @ [[0.96, -0.28, 0], [0.28, 0.96, 0], [0, 0, 1]]
CASCADE = {"previous_stage": "3d_lowres"}
MASKED = {"normalization_schemes": ["ZScoreNormalization"], "use_mask_for_norm": [True]}
FLAT = {"patch_size": [16, 16], "spacing": [1.3, 1.2]}


def resamplers(name="resample_data_or_seg_to_shape", **changes):
    made = {}
    for kind, order in {"data": 3, "seg": 1, "probabilities": 1}.items():
        orders = {"order": order, "order_z": 0} if name.endswith("shape") else {}
        options = {"is_seg": kind == "seg", "force_separate_z": None, **orders, **changes.get(kind, {})}
        made |= {f"resampling_fn_{kind}": name, f"resampling_fn_{kind}_kwargs": options}
        if name == "no_resampling_hack":
            options.clear()
    return made


def reader(name):
    return {"plans": {"image_reader_writer": name}}


FEATURES = {
    "ct": {},
    "no resampling": {"spacing": (1.2, 1.3, 1.5)},
    "padding": {"shape": (9, 31, 6)},
    "step size": {"step": 0.8, "mirror": None},
    "folds": {"folds": 3, "mirror": (0, 2)},
    "transposed": {"plans": {"transpose_forward": [2, 0, 1], "transpose_backward": [1, 2, 0]}, "body": True},
    "masked z-score": {"own": MASKED, "body": True},
    "each normalisation": {
        "own": {
            "normalization_schemes": [
                f"{each}Normalization" for each in ("ZScore", "No", "RescaleTo01", "RGBTo01")
            ],
            "use_mask_for_norm": [False] * 4,
        },
        "dtype": "uint8",
        "body": True,
    },
    "thick scan": {"spacing": (0.8, 0.9, 4.1), "shape": (27, 25, 7)},
    "thick along x": {"spacing": (4.5, 0.9, 1.0), "shape": (6, 25, 21)},
    "thick plans": {"own": {"spacing": [1.0, 4.0, 1.1]}},
    "two thick axes": {"spacing": (0.7, 2.5, 2.5), "shape": (27, 12, 11)},
    "linear across slices": {
        "own": resamplers(data={"order": 1, "order_z": 1}, probabilities={"order_z": 1}),
        "spacing": (0.8, 0.9, 4.1),
        "shape": (27, 25, 7),
    },
    "forced apart": {
        "own": resamplers(data={"force_separate_z": True}, probabilities={"force_separate_z": True})
    },
    "torch resampler": {
        "own": resamplers("resample_torch_fornnunet"),
        "spacing": (0.8, 0.9, 4.1),
        "shape": (27, 25, 7),
    },
    "no resampler": {"own": resamplers("no_resampling_hack")},
    "regions": {"dataset": REGIONS, "body": True},
    "2d": {"own": FLAT, "mirror": (0, 1), "shape": (27, 14, 5), "spacing": (1, 1.1, 5)},
    "2d image": {"own": FLAT | MASKED, "mirror": (1,), "shape": (31, 27), "ending": ".mha", "body": True},
    "cascade": {"own": CASCADE | MASKED, "body": True},
    "thick cascade": {"own": CASCADE, "spacing": (0.6, 0.65, 4.1), "shape": (28, 26, 7)},
    "torch cascade": {"own": CASCADE | resamplers("resample_torch_fornnunet")},
    "older plans": {"older": True},
    "scaled integers": {"scaled": True},
    "nrrd": {"ending": ".nrrd", "direction": OBLIQUE, "dtype": "float64"},
    "itk reoriented": {**reader("SimpleITKIOWithReorient"), "direction": OBLIQUE, "body": True},
    "itk reoriented mha": {**reader("SimpleITKIOWithReorient"), "direction": TURNED.T, "ending": ".mha"},
    "nibabel": {**reader("NibabelIO"), "direction": TURNED, "ending": ".nii", "scaled": True},
    "nibabel reoriented": {**reader("NibabelIOWithReorient"), "direction": OBLIQUE, "body": True},
}


class Case:
    """FOLDER/model without its folds, FOLDER/scans, and FOLDER/previous for a cascade."""

    def __init__(self, folder, *, own=(), plans=(), dataset=(), older=False, **options):
        self.folder, self.step, self.folds = Path(folder), options.pop("step", 0.5), options.pop("folds", 1)
        self.mirror, self.ending = options.pop("mirror", (1,)), options.pop("ending", ".nii.gz")
        parent = {
            "preprocessor_name": "DefaultPreprocessor",
            "patch_size": [8, 16, 12],
            "spacing": [9, 9, 9],
            "normalization_schemes": ["CTNormalization"],
            "use_mask_for_norm": [False],
            "architecture": {
                "network_class_name": "torch.nn.Module",
                "arch_kwargs": {},
                "_kw_requires_import": [],
            },
            **resamplers(),
        }
        own = {"inherits_from": "parent", "spacing": [1.5, 1.3, 1.2], **copy.deepcopy(dict(own))}
        if "UNet_class_name" in own:
            del parent["architecture"]
        names = dict.fromkeys(map(str, range(len((parent | own)["normalization_schemes"]))), "scan")
        self.plans = {
            "image_reader_writer": "SimpleITKIO",
            "transpose_forward": [0, 1, 2],
            "transpose_backward": [0, 1, 2],
            "configurations": {"parent": parent, "own": own},
            f"foreground_intensity_properties_{'by_modality' if older else 'per_channel'}": dict.fromkeys(
                names, INTENSITIES
            ),
            **dict(plans),
        }
        self.dataset = {
            "modality" if older else "channel_names": names,
            "labels": {"background": 0, "liver": 1, "lung": 2},
            "file_ending": self.ending,
            **dict(dataset),
        }
        self.model, self.scans = self.folder / "model", self.folder / "scans"
        self.previous = self.folder / "previous" if "previous_stage" in own else None
        for each in filter(None, (self.model, self.scans, self.previous)):
            each.mkdir(parents=True)
        (self.model / "plans.json").write_text(json.dumps(self.plans))
        (self.model / "dataset.json").write_text(json.dumps(self.dataset))
        self.files = [self.scans / f"case_{int(name):04}{self.ending}" for name in names]
        self._write_scans(**options)

    def _write_scans(self, shape=(21, 24, 19), dtype="int16", body=False, scaled=False, **geometry):
        for seed, path in enumerate(self.files):
            values = 60 + 150 * smooth(shape, seed)
            if body:  # with a cavity, and a notch that is open to the outside
                radius = np.linalg.norm(np.moveaxis(np.indices(shape), 0, -1) / shape - 0.47, axis=-1)
                values[(radius > 0.4) | (radius < 0.12)] = 0
                values[:5, 10:13] = 0
            save(
                (values.clip(0, 255) if dtype == "uint8" else values).astype(dtype), path, scaled, **geometry
            )
        if self.previous:
            labels = np.digitize(smooth(shape, 9), [0, 0.7]).astype(np.uint8)
            save(labels, self.previous / f"case{self.ending}", **geometry)


def smooth(shape, seed):
    values = ndimage.gaussian_filter(np.random.RandomState(seed).standard_normal(shape), 1.5)
    return values / values.std()


def save(voxels, path, scaled=False, spacing=(1.0, 0.9, 2.1), direction=None):
    """`voxels` are x first."""
    rank, affine = voxels.ndim, np.eye(4)
    affine[:3] = np.c_[(np.eye(3) if direction is None else direction) * spacing, [5, -7, 11]]
    if ".nii" in path.name:
        image = nibabel.Nifti1Image(voxels, affine)
        if scaled:
            image.header.set_slope_inter(0.75, -20)
        return nibabel.save(image, path)
    image = sitk.GetImageFromArray(voxels.T)
    image.SetSpacing(spacing[:rank])
    image.SetOrigin(affine[:rank, 3])
    image.SetDirection((affine[:3, :3] / spacing)[:rank, :rank].ravel())
    return sitk.WriteImage(image, path, True)


def network(fold, classes=3):
    """It tells each axis, direction, channel and place of a window from the others."""

    def run(window):
        random, axes = np.random.RandomState(fold), range(2, window.ndim)
        terms = [np.sin(window), *(np.sin(np.roll(window, 1, axis)) for axis in axes)]
        terms += [np.indices(window.shape)[axis] / window.shape[axis] - 0.5 for axis in axes]
        terms = np.concatenate(terms, 1)
        weights = random.standard_normal((classes, terms.shape[1]))
        return np.einsum("kc,nc...->nk...", weights, terms).astype(np.float32, order="C")

    return run


def read(path):
    """A mask's voxels and its geometry, by ITK."""
    image = sitk.ReadImage(path)
    return sitk.GetArrayFromImage(image), [*image.GetSpacing(), *image.GetOrigin(), *image.GetDirection()]
