"""An exported model folder. Its format is the manifest's keys, and the interface of each fold and kernel.

The manifest has the folder's `plans`, `dataset`, `training` and `checkpoint`, a model library's manifest for
each of its `folds`, and the `kernels` that run around the networks.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tvm_ops import dispatch
from tvm_ops.dispatch.choice import Choice, LoadedBundle, bundles
from tvm_ops.export import checksummed
from tvm_ops.export.bundle_manifest import Variant
from tvm_ops.export.loading import Bundle
from tvm_ops.export.model_manifest import Manifest, is_library
from tvm_ops.machine.detection import usable_machines
from tvm_ops.models.library import LinkedModel, load_copy
from tvm_ops.models.model import Model
from tvm_ops.predict.nnunet.model import Folds, TrainedModel, chosen_folds
from tvm_ops.predict.nnunet.plans import Plans, Recipe
from tvm_ops.runtime.kernel import Code

FORMAT = 1
KIND = checksummed.Kind("segmentation library", b"\xfftvm-ops segmentation manifest:", FORMAT)


class _Manifest(NamedTuple):
    plans: dict[str, Any]
    dataset: dict[str, Any]
    checkpoint: str
    configuration: str
    mirror: list[int]
    folds: dict[str, Manifest]
    kernels: list[Variant]

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "_Manifest":
        return _Manifest(
            fields["plans"],
            fields["dataset"],
            fields["checkpoint"],
            fields["training"]["configuration"],
            fields["training"]["mirror"],
            {fold: Manifest.from_json(each) for fold, each in fields["folds"].items()},
            [Variant.from_json(each["machine"], each) for each in fields["kernels"]],
        )


class ExportedFolder(TrainedModel):
    def __init__(self, path: Path, folds: Folds, checkpoint: str | None) -> None:
        if not is_library(path):
            raise ValueError(f"{path} is neither an nnU-Net model folder nor a library exported from one")
        manifest, _, self._library = load_copy(path, KIND, _Manifest.from_json, None)
        if checkpoint not in (None, manifest.checkpoint):
            raise ValueError(f"{path} was exported from {manifest.checkpoint}, not {checkpoint}")
        self.plans = Plans(str(path), manifest.plans, manifest.dataset)
        self.folds = chosen_folds(path, folds, list(manifest.folds))
        self._path, self._manifest = path, manifest
        self._bundle: Bundle | None = None

    def _load(self, probabilities: bool, progress: bool) -> tuple[Recipe, Sequence[Model]]:
        manifest = self._manifest
        networks = [LinkedModel(self._path, manifest.folds[fold], self._library) for fold in self.folds]
        bundles.insert(0, loaded := LoadedBundle({}, False, {"auto": self._choices()}))
        self._bundle = Bundle(loaded)
        dispatch.forget()
        return self.plans.recipe(manifest.configuration, manifest.mirror), networks

    def close(self) -> None:
        if self._bundle:
            self._bundle.unload()

    def _choices(self) -> list[tuple[int, Choice]]:
        """The best machine's first."""
        source, choices = f"library {self._path}", []
        for machine in usable_machines():
            for each in self._manifest.kernels:
                if each.machine == machine.name and each.kind:
                    code = Code(self._library, each.code.symbol)
                    choices.append((0, Choice("tvm", each.code.plan, source, each.kind, code)))
        return choices
