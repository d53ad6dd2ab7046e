"""An exported model folder. The manifest's keys, and each fold's interface as a model library's, are its format.

It holds `plans`, `dataset` and `training` as the folder did, the `checkpoint`'s name, for each of its `folds` a
model's manifest, and the `kernels` that run around the networks.
"""

import ctypes
from collections.abc import Sequence
from pathlib import Path

from tvm_ops import dispatch
from tvm_ops.deploy import sealed
from tvm_ops.deploy.loading import Bundle
from tvm_ops.deploy.manifest import Variant
from tvm_ops.dispatch.choice import Choice, LoadedBundle, bundles
from tvm_ops.machine.detection import usable_machines
from tvm_ops.models import library as libraries
from tvm_ops.models import manifest as manifests
from tvm_ops.models.model import Model
from tvm_ops.models.workspace import Workspaces
from tvm_ops.predict.nnunet.model import Folds, TrainedModel, chosen_folds
from tvm_ops.predict.nnunet.plans import Plans, Recipe
from tvm_ops.runtime.kernel import Code

FORMAT = 1
KIND = sealed.Kind("segmentation library", b"\xfftvm-ops segmentation manifest:", FORMAT)


class ModelLibrary(TrainedModel):
    def __init__(self, path: Path, folds: Folds, checkpoint: str | None) -> None:
        if not manifests.is_library(path):
            raise ValueError(f"{path} is neither an nnU-Net model folder nor a library exported from one")
        self._path = path
        self._bundle: Bundle | None = None
        with path.open("rb") as file:
            with manifests.reading(KIND, path, file) as (fields, digest):
                self._manifests = {
                    fold: manifests.Manifest.from_json(each) for fold, each in fields["folds"].items()
                }
                self._kernels = [Variant.from_json(each["machine"], each) for each in fields["kernels"]]
                plans, dataset, held = fields["plans"], fields["dataset"], fields["checkpoint"]
                self._training = fields["training"]["configuration"], fields["training"]["mirror"]
            self._library = libraries.loaded(file, digest)
        if checkpoint not in (None, held):
            raise ValueError(f"{path} was exported from {held}, not {checkpoint}")
        self.plans, self.folds = (
            Plans(str(path), plans, dataset),
            chosen_folds(path, folds, list(self._manifests)),
        )

    def load(self, probabilities: bool, progress: bool) -> tuple[Recipe, Sequence[Model]]:
        workspaces = Workspaces()
        networks = {
            fold: libraries.LibraryModel(self._path, self._manifests[fold], self._library, workspaces)
            for fold in self.folds
        }
        bundles.insert(0, loaded := LoadedBundle({}, False, {"auto": self._choices(self._library)}))
        self._bundle = Bundle(loaded)
        dispatch.forget()
        return self.plans.recipe(*self._training), [networks[fold] for fold in self.folds]

    def close(self) -> None:
        if self._bundle:
            self._bundle.unload()

    def _choices(self, library: ctypes.CDLL) -> list[tuple[int, Choice]]:
        """The best machine's first."""
        return [
            (
                0,
                Choice(
                    "tvm", each.code.plan, f"library {self._path}", each.kind, Code(library, each.code.symbol)
                ),
            )
            for machine in usable_machines()
            for each in self._kernels
            if each.machine == machine.name and each.kind
        ]
