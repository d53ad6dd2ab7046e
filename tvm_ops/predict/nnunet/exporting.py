"""A model folder as one library: its folds, its plans, and the kernels around its networks."""

from pathlib import Path

from tvm_ops.export.bundle_manifest import Variant
from tvm_ops.export.linking import Library, versions
from tvm_ops.export.models import Contents
from tvm_ops.graph.algorithms import with_algorithm
from tvm_ops.machine.table import MACHINES
from tvm_ops.planning.classes import class_of
from tvm_ops.predict import kernels
from tvm_ops.predict.nnunet.folder import ModelFolder
from tvm_ops.predict.nnunet.library import FORMAT, KIND
from tvm_ops.predict.nnunet.model import CHECKPOINT, Folds


def export_folder(
    path: Path, library: Library, folds: Folds, checkpoint: str | None, algorithm: str, progress: bool
) -> None:
    folder, contents = ModelFolder(path, folds, checkpoint), Contents(library, progress)
    training, programs = folder.programs(progress)
    recipe = folder.plans.recipe(training["configuration"], training["mirror"])
    manifests = {
        fold: contents.add_model(
            f"{library.name}_fold_{fold}", with_algorithm(program, algorithm), []
        ).to_json()
        for fold, program in dict(zip(folder.folds, programs, strict=True)).items()
    }
    around = map(class_of, kernels.problems(recipe.classes, recipe.regions))
    jobs = [(kind, "auto", MACHINES[isa]) for kind in around for isa in library.isas]
    variants = [
        Variant(machine.name, linkable.built, kind)
        for (kind, _, machine), linkable in zip(jobs, contents.build(jobs), strict=True)
    ]
    manifest = {
        "format": FORMAT,
        "name": library.name,
        "made_by": versions(),
        "threads": library.threads,
        "isas": library.isas,
        "plans": folder.plans.plans,
        "dataset": folder.plans.dataset,
        "checkpoint": checkpoint or CHECKPOINT,
        "training": training,
        "folds": manifests,
        "kernels": [each.to_json() for each in variants],
    }
    contents.write(KIND, manifest, [f"{each.code.symbol}_*" for each in variants])
