"""A model folder as one library: its folds, its plans, and the kernels around its networks."""

from pathlib import Path

from tvm_ops.export import models
from tvm_ops.export.linking import Library
from tvm_ops.export.manifest import Function
from tvm_ops.export.size_classes import SizeClass
from tvm_ops.graph.options import Options
from tvm_ops.machine.table import MACHINES
from tvm_ops.planning.classes import class_of
from tvm_ops.predict import kernels
from tvm_ops.predict.nnunet.folder import ModelFolder
from tvm_ops.predict.nnunet.library import FolderManifest
from tvm_ops.predict.nnunet.model import CHECKPOINT, Folds


def export_folder(
    path: Path, library: Library, folds: Folds, checkpoint: str | None, options: Options, progress: bool
) -> None:
    folder = ModelFolder(path, folds, checkpoint, options)
    training, programs = folder.programs(progress)
    recipe = folder.plans.recipe(training["configuration"], training["mirror"])
    networks = {
        fold: models.add_model(library, f"{library.name}_fold_{fold}", program)
        for fold, program in dict(zip(folder.folds, programs, strict=True)).items()
    }
    around = kernels.problems(recipe.classes, recipe.regions)
    wanted = [
        ("auto", {MACHINES[isa]: [SizeClass(class_of(each))] for isa in library.isas}) for each in around
    ]
    functions = [
        Function(problem.op, {}, "run", problem, "auto", variants).to_json()
        for problem, variants in zip(around, library.kernels.variants(wanted), strict=True)
    ]
    fields = {
        "plans": folder.plans.plans,
        "dataset": folder.plans.dataset,
        "checkpoint": checkpoint or CHECKPOINT,
        "training": training,
        "folds": networks,
        "functions": functions,
    }
    library.write(FolderManifest, fields)
