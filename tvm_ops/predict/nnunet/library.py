"""An exported model folder. Its format is the manifest's keys, and the interface of each fold and kernel."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tvm_ops.export import checksummed, loading, reading
from tvm_ops.export.manifest import BundleManifest, ModelManifest
from tvm_ops.graph.options import Options
from tvm_ops.models.library import LinkedModel
from tvm_ops.models.model import Model
from tvm_ops.predict.nnunet.model import Folds, TrainedModel, chosen_folds
from tvm_ops.predict.nnunet.plans import Plans, Recipe


class FolderManifest(BundleManifest):
    """Its `functions` run around the networks. Each of its `folds` is as a model library."""

    KIND = checksummed.Kind("segmentation library", b"\xfftvm-ops segmentation manifest:", 1)

    def __init__(self, fields: dict[str, Any]) -> None:
        super().__init__(fields)
        self.plans, self.dataset, self.checkpoint = fields["plans"], fields["dataset"], fields["checkpoint"]
        self.configuration, self.mirror = fields["training"]["configuration"], fields["training"]["mirror"]
        self.folds = {fold: ModelManifest(each) for fold, each in fields["folds"].items()}


class ExportedFolder(TrainedModel):
    def __init__(self, path: Path, folds: Folds, checkpoint: str | None, options: Options) -> None:
        if not reading.is_library(path):
            raise ValueError(f"{path} is neither an nnU-Net model folder nor a library exported from one")
        manifest, _, self._library = reading.load(path, FolderManifest)
        if checkpoint not in (None, manifest.checkpoint):
            raise ValueError(f"{path} was exported from {manifest.checkpoint}, not {checkpoint}")
        self.plans = Plans(str(path), manifest.plans, manifest.dataset)
        self.folds = chosen_folds(path, folds, list(manifest.folds))
        for fold in self.folds:
            manifest.folds[fold].check(path, options)
        self._path, self._manifest = path, manifest
        self._bundle: loading.Bundle | None = None

    def _load(self, probabilities: bool, progress: bool) -> tuple[Recipe, Sequence[Model]]:
        manifest = self._manifest
        networks = [LinkedModel(self._path, manifest.folds[fold], self._library) for fold in self.folds]
        self._bundle = loading.serve(str(self._path), self._library, manifest.functions)
        return self.plans.recipe(manifest.configuration, manifest.mirror), networks

    def close(self) -> None:
        if self._bundle:
            self._bundle.unload()
