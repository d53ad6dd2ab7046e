"""A model folder as nnU-Net writes it. Its folds are converted once, and then found by their content."""

import hashlib
import importlib.util
import json
import re
import tempfile
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tvm_ops import dispatch
from tvm_ops.compiler import worker
from tvm_ops.graph.open_program import OpenProgram
from tvm_ops.graph.options import Options
from tvm_ops.models.compiled import CompiledModel
from tvm_ops.models.model import Model
from tvm_ops.onnx.reading import read_model
from tvm_ops.predict import kernels
from tvm_ops.predict.nnunet import cache
from tvm_ops.predict.nnunet.model import CHECKPOINT, Folds, TrainedModel, chosen_folds
from tvm_ops.predict.nnunet.plans import Plans, Recipe
from tvm_ops.predict.progress import progress_bar
from tvm_ops.runtime.process import Process, ProcessEnded
from tvm_ops.runtime.threads import get_num_threads

_CONVERSION = 1  # to raise when conversion.py would write another network for the same files


class ModelFolder(TrainedModel):
    def __init__(self, path: Path, folds: Folds, checkpoint: str | None, options: Options) -> None:
        self.path, self._options, checkpoint = path, options, checkpoint or CHECKPOINT
        self.plans = Plans(str(path), _read_json(path / "plans.json"), _read_json(path / "dataset.json"))
        names = (re.fullmatch(r"fold_([0-9]+|all)", each.name) for each in sorted(path.iterdir()))
        held = [name[1] for name in names if name and (path / name[0] / checkpoint).is_file()]
        if not held:
            raise ValueError(f"{path} holds no fold_N/{checkpoint}")
        self.folds = chosen_folds(path, folds, held)
        self._checkpoints = [path / f"fold_{fold}" / checkpoint for fold in self.folds]

    def _load(self, probabilities: bool, progress: bool) -> tuple[Recipe, Sequence[Model]]:
        training, programs = self.programs(progress)
        recipe = self.plans.recipe(training["configuration"], training["mirror"])
        steps = programs[0].at([(1, recipe.inputs, *recipe.patch)])[0].steps
        around = kernels.problems(recipe.classes, recipe.regions, probabilities)
        wanted = [*((step.problem, step.algorithm) for step in steps), *((each, "auto") for each in around)]
        dispatch.compile_ahead(wanted, get_num_threads(), progress)
        worker.stop_workers()  # each holds 300 MB, and nothing more will compile
        return recipe, list(map(CompiledModel, programs))

    def programs(self, progress: bool) -> tuple[dict[str, Any], list[OpenProgram]]:
        """What the checkpoints say of their training, and each one's network."""
        shared = json.dumps([_CONVERSION, self.plans.plans, self.plans.dataset])

        def look_up(checkpoint: Path) -> tuple[str, cache.Converted | None]:
            key = hashlib.sha256((shared + cache.digest_of(checkpoint)).encode()).hexdigest()
            return key, cache.read(key)

        with ThreadPoolExecutor(get_num_threads()) as pool:
            entries = list(pool.map(look_up, self._checkpoints))
        keys, found = [key for key, _ in entries], {key: entry for key, entry in entries if entry}
        missing = {key: path for key, path in zip(keys, self._checkpoints, strict=True) if key not in found}
        with tempfile.TemporaryDirectory(prefix="tvm-ops-") as spare:
            if missing:
                found |= self._convert(missing, Path(spare), progress)
                cache.trim(keys)
            training = found[keys[0]].training
            for key, path in zip(keys, self._checkpoints, strict=True):
                if found[key].training != training:
                    raise ValueError(
                        f"{path} was trained with {found[key].training}, and another fold with {training}"
                    )
            return training, [self._read_network(found[key]) for key in keys]

    def _read_network(self, converted: cache.Converted) -> OpenProgram:
        try:
            program = read_model(converted.path, as_pytorch=True)
        except ValueError as error:
            raise ValueError(str(error).replace(str(converted.path), f"the network of {self.path}")) from None
        recipe = self.plans.recipe(converted.training["configuration"], ())
        shapes, wanted = [port.shape for port in program.outputs], (1, recipe.classes, *recipe.patch)
        if shapes != [wanted]:
            raise ValueError(f"the network of {self.path} gives {shapes}, and its plans ask for {wanted}")
        return self._options.applied_to(program)

    def _convert(
        self, checkpoints: dict[str, Path], spare: Path, progress: bool
    ) -> dict[str, cache.Converted]:
        """In another process, which takes PyTorch's memory with it when it ends."""
        for package in ("nnunetv2", "torch", "onnx"):
            if not importlib.util.find_spec(package):
                raise ImportError(
                    f"the first run of {self.path} needs the {package} package: pip install {package}. A "
                    "library from `tvm-ops export` does not"
                )
        process, converted = Process(), {}
        try:
            with progress_bar(progress, desc="Converting folds", total=len(checkpoints), leave=False) as bar:
                for key, path in checkpoints.items():
                    made, error = process.call(f"{__package__}.conversion:convert", self.plans, path)
                    if error:
                        raise RuntimeError(f"cannot convert {path}: {error.args[0]}")
                    if isinstance(made, str):
                        raise ValueError(made)
                    converted[key] = _kept(spare, key, *made)
                    bar.update()
        except ProcessEnded as ended:
            raise RuntimeError(
                f"the process that converts {self.path} ended with status {ended.status}"
            ) from None
        finally:
            process.stop()
        return converted


def _kept(spare: Path, key: str, training: dict[str, Any], model: bytes) -> cache.Converted:
    try:
        return cache.write(cache.folder(), key, training, model)
    except OSError as error:
        warnings.warn(
            f"tvm-ops cannot write in {cache.folder()} ({error.strerror}), so the model will be converted "
            "again in each run. TVM_OPS_HOME names another folder.",
            RuntimeWarning,
            stacklevel=1,
        )
        return cache.write(spare, key, training, model)


def _read_json(path: Path) -> Any:
    if not path.is_file():
        inner = next(path.parent.glob(f"*/{path.name}"), None)
        hint = f"; did you mean {inner.parent}?" if inner else ""
        raise ValueError(f"{path.parent} is not a model folder of nnU-Net 2: it has no {path.name}{hint}")
    try:
        return json.loads(path.read_bytes())
    except (RecursionError, ValueError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
