"""`tvm_ops.export`: a library of workloads, of an ONNX model or of an nnU-Net model folder.

It lies outside export/ because predict/, which reads model folders, builds on that package.
"""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from tvm_ops.export.bundles import write_bundle
from tvm_ops.export.linking import Library
from tvm_ops.export.models import write_library
from tvm_ops.graph.options import Options
from tvm_ops.onnx.layers import is_onnx, shapes_at
from tvm_ops.problem import arguments
from tvm_ops.workloads.files import Workloads, layers_of


def export(
    workloads: Workloads,
    path: str | os.PathLike[str],
    *,
    isa: str | Iterable[str] | None = None,
    threads: int | None = None,
    any_size: bool = False,
    size: Sequence[int] | None = None,
    algorithm: str = "auto",
    precision: str | None = None,
    folds: int | str | Iterable[int | str] | None = None,
    checkpoint: str | None = None,
    progress: bool = True,
) -> Path:
    """Builds a model, or every pass of some workloads, into `path` (libNAME.so) and NAME.h.

    `isa` narrows the instruction sets, and `threads` is the count that plans are chosen for. With `any_size`
    the workloads' kernels take the batch and the spatial sizes as arguments. A model's always do, and `size`
    is a spatial size of its input to plan for beside the usual ones. With `algorithm="direct"` none of a
    model's layers takes Winograd's. A `precision` takes the place of each convolution's own. A model is an
    ONNX file, or an nnU-Net folder, whose `folds` and `checkpoint` are as for `segment`. Returns the
    library's path.
    """
    options, library = Options.checked(algorithm, precision), Library(path, isa, threads, progress)
    file = Path(workloads) if isinstance(workloads, str | os.PathLike) else None
    if file and file.is_dir():
        from tvm_ops.predict.nnunet.exporting import export_folder

        if size is not None:
            raise ValueError("size goes with an ONNX model; a model folder's plans give the patch's")
        export_folder(file, library, folds, checkpoint, options, progress)
    elif folds is not None or checkpoint is not None:
        raise ValueError("folds and checkpoint go with an nnU-Net model folder")
    elif file and is_onnx(file):
        from tvm_ops.onnx.reading import read_model

        source = options.applied_to(read_model(file))
        write_library(source, library, [] if size is None else [shapes_at(source, size)])
    elif size is not None:
        raise ValueError("size goes with an ONNX model; workloads have sizes of their own")
    elif options.algorithm != "auto":
        raise ValueError("algorithm goes with an ONNX model; each workload has one of its own")
    else:
        layers = layers_of(workloads)
        if options.precision:
            layers = [layer.in_precision(options.precision) for layer in layers]
        write_bundle(layers, library, arguments.flag("any_size", any_size))
    return library.path
