"""`tvm_ops.segment`."""

import contextlib
import errno
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from tvm_ops.graph.options import Options
from tvm_ops.predict.cases import Case, find_cases
from tvm_ops.predict.nnunet.model import Folds
from tvm_ops.predict.pipeline import Pipeline, segment_here
from tvm_ops.problem import arguments
from tvm_ops.runtime.folders import write_atomically

AnyPath = str | os.PathLike[str]


class ScansFailed(ValueError):
    """`failures` has a message for each case that got no mask, and `masks` the others' paths."""

    def __init__(self, failures: list[str], masks: list[Path]) -> None:
        super().__init__(failures, masks)
        self.failures, self.masks = failures, masks
        self.summary = f"{len(failures)} of {len(failures) + len(masks)} scans got no mask"

    def __str__(self) -> str:
        return "\n".join([f"{self.summary}:", *self.failures])


def segment(
    model: AnyPath,
    scans: AnyPath,
    masks: AnyPath,
    *,
    folds: Folds = None,
    step_size: float = 0.5,
    disable_tta: bool = False,
    checkpoint: str | None = None,
    save_probabilities: bool = False,
    continue_prediction: bool = False,
    prev_stage_predictions: AnyPath | None = None,
    precision: str | None = None,
    preview: bool = False,
    scheduler: str | None = None,
    progress: bool = True,
    on_failure: Callable[[str], object] | None = None,
) -> list[Path]:
    """Writes a mask for each scan, as nnU-Net would, and returns their paths.

    `model` is an nnU-Net model folder or a library exported from one. `scans` is a folder or one file, and
    `masks` a folder, or a file for one case. A bad scan stops no other: `on_failure` gets its message at
    once, and ScansFailed, a ValueError, is raised at the end. docs/segment.md describes the options.
    """
    if not 0 < arguments.real("step_size", step_size) <= 1:
        raise ValueError(f"step_size must be above 0 and at most 1, not {step_size}")
    previous = None if prev_stage_predictions is None else Path(prev_stage_predictions)
    pipeline = Pipeline(
        Path(model),
        folds,
        checkpoint,
        Options.checked(precision=precision),
        float(step_size),
        mirrored=not arguments.flag("disable_tta", disable_tta),
        probabilities=arguments.flag("save_probabilities", save_probabilities),
        preview=arguments.flag("preview", preview),
        cascaded=previous is not None,
    )
    resumed = arguments.flag("continue_prediction", continue_prediction)
    trained, failures = pipeline.open_model(), []

    def fail(message: str) -> None:
        failures.append(message)
        if on_failure:
            on_failure(message)

    cases, misnamed = find_cases(
        Path(scans), Path(masks), previous, trained.plans.channels, trained.plans.ending
    )
    for message in misnamed:
        fail(message)
    waiting = [case for case in cases if not (resumed and all(map(Path.is_file, pipeline.results(case))))]
    failed: set[Case] = set()
    if waiting:
        _make_writable(folder := waiting[0].mask.parent)
        # nnU-Net's ensembling looks for these beside the probabilities.
        if pipeline.probabilities and not (pipeline.model.is_dir() and pipeline.model.samefile(folder)):
            for name, content in (
                ("plans.json", trained.plans.plans),
                ("dataset.json", trained.plans.dataset),
            ):
                write_atomically(folder / name, json.dumps(content, indent=4).encode())
        if scheduler is None:
            outcomes = segment_here(pipeline, trained, waiting, progress)
        else:
            from tvm_ops.predict.cluster import segment_on_cluster

            pipeline = pipeline._replace(folds=tuple(trained.folds))
            outcomes = segment_on_cluster(arguments.text("scheduler", scheduler), pipeline, waiting, progress)
        with contextlib.closing(outcomes):
            for case, failure in outcomes:
                if failure:
                    failed.add(case)
                    fail(failure)
    written = [case.mask for case in cases if case not in failed]
    if failures:
        raise ScansFailed(failures, written)
    return written


def _make_writable(folder: Path) -> None:
    """Or fails now, and not after the first scan has run."""
    try:
        if folder.exists() and not folder.is_dir():
            raise OSError(errno.ENOTDIR, "it is a file")
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(error.errno, f"cannot write masks in {folder}: {error.strerror}") from None
