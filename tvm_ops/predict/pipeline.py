"""Takes cases from their files to their masks, in this process."""

import contextlib
import errno
import math
import os
import pickle
import tempfile
import zipfile
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tvm_ops.graph.options import Options
from tvm_ops.predict.cases import Case, ending_of
from tvm_ops.predict.formats import encoded
from tvm_ops.predict.nnunet.inference import Inference
from tvm_ops.predict.nnunet.model import Folds, TrainedModel
from tvm_ops.predict.nnunet.plans import Recipe
from tvm_ops.predict.preview import preview
from tvm_ops.predict.progress import progress_bar
from tvm_ops.predict.scans import Scan, read_scan
from tvm_ops.predict.windows import Network
from tvm_ops.runtime.folders import replacing, write_atomically

Outcomes = Generator[tuple[Case, str | None], None, None]  # each case, with the reason if it got no mask


class Pipeline(NamedTuple):
    """All that is the same for every case."""

    model: Path
    folds: Folds
    checkpoint: str | None
    options: Options
    step: float
    mirrored: bool
    probabilities: bool
    preview: bool
    cascaded: bool

    def open_model(self) -> TrainedModel:
        if not self.model.exists():
            raise FileNotFoundError(errno.ENOENT, "there is no such model", str(self.model))
        if self.model.is_dir():
            from tvm_ops.predict.nnunet.folder import ModelFolder

            return ModelFolder(self.model, self.folds, self.checkpoint, self.options)
        from tvm_ops.predict.nnunet.library import ExportedFolder

        return ExportedFolder(self.model, self.folds, self.checkpoint, self.options)

    def load(self, trained: TrainedModel, progress: bool) -> tuple[Recipe, Sequence[Network]]:
        recipe, networks = trained.load(self.probabilities, progress)
        if recipe.previous and not self.cascaded:
            raise ValueError(f"{self.model} is a cascade's later stage, and needs prev_stage_predictions")
        if self.cascaded and not recipe.previous:
            raise ValueError(f"{self.model} is no cascade's later stage, so takes no prev_stage_predictions")
        return recipe, networks

    def results(self, case: Case) -> list[Path]:
        endings = [".npz", ".pkl"] * self.probabilities + [".png"] * self.preview
        return [case.mask, *map(case.beside_mask, endings)]

    def run(
        self, case: Case, scan: Scan, recipe: Recipe, networks: Sequence[Network], progress: bool
    ) -> str | None:
        """Why it failed, if it did. The mask is written last, so that it stands for the rest."""
        first = scan.channels[0]
        try:
            inference = Inference(scan, recipe, networks, self.step, self.mirrored)
            shape = (recipe.classes, *first.voxels.shape)
            probabilities = _zeros_on_disk(shape, case.mask.parent) if self.probabilities else None
            with progress_bar(
                progress, desc=case.mask.name, total=inference.calls, unit="window", leave=None
            ) as bar:
                mask = inference.mask(bar.update, probabilities)
            if probabilities is not None:
                _save_npz(case.beside_mask(".npz"), probabilities)
                write_atomically(case.beside_mask(".pkl"), pickle.dumps(inference.properties()))
            if self.preview:
                write_atomically(case.beside_mask(".png"), preview(first, mask))
            stored = mask.reshape(first.image.voxels.shape)
            write_atomically(case.mask, encoded(stored, ending_of(case.mask), first.image))
        except (MemoryError, OSError, RuntimeError, ValueError) as error:
            return f"{first.path}: {error}"
        return None


def segment_here(
    pipeline: Pipeline, trained: TrainedModel, cases: Sequence[Case], progress: bool
) -> Outcomes:
    """Each scan is read while the one before it runs. The model is loaded for the first that can be read."""
    loaded = None
    with (
        contextlib.closing(trained),
        ThreadPoolExecutor(1) as background,
        progress_bar(progress and len(cases) > 1, desc="Scans", total=len(cases), unit="scan") as bar,
    ):
        ahead = background.submit(read_scan, cases[0], trained.plans.reader)
        for case, following in zip(cases, [*cases[1:], None], strict=True):
            reading = ahead
            if following:
                ahead = background.submit(read_scan, following, trained.plans.reader)
            if isinstance(error := reading.exception(), ValueError):
                yield case, str(error)
            else:
                if error:
                    raise error
                loaded = loaded or pipeline.load(trained, progress)
                yield case, pipeline.run(case, reading.result(), *loaded, progress)
            bar.update()


def _zeros_on_disk(shape: Sequence[int], folder: Path) -> np.ndarray:
    """For probabilities, which may be more than memory holds. Its nameless file ends with the array."""
    with tempfile.TemporaryFile(dir=folder) as file:
        os.posix_fallocate(file.fileno(), 0, 4 * math.prod(shape))  # else a full disk would be a SIGBUS
        return np.asarray(np.memmap(file, np.float32, "r+", shape=tuple(shape)))


def _save_npz(path: Path, probabilities: np.ndarray) -> None:
    """As `np.savez_compressed`, whose level takes several times as long."""
    with (
        replacing(path) as file,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("probabilities.npy", "w", force_zip64=True) as entry,
    ):
        np.lib.format.write_array(entry, probabilities)
