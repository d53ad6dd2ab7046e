"""A PyTorch model as a model library, by way of PyTorch's tracer and ONNX exporter."""

import os
from collections.abc import Iterable
from pathlib import Path

from torch import Tensor, nn

from tvm_ops.graph.open_program import ALGORITHMS, with_algorithm
from tvm_ops.machine.detection import usable_machines
from tvm_ops.problem.arguments import one_of
from tvm_ops.torch import algorithms
from tvm_ops.torch.model import Optimized


def export(
    model: nn.Module,
    example: Tensor | tuple[Tensor, ...],
    path: str | os.PathLike[str],
    *,
    isa: str | Iterable[str] | None = None,
    threads: int | None = None,
    algorithm: str = "auto",
    progress: bool = True,
) -> Path:
    """Builds the model, as it runs in evaluation, into `path` (libNAME.so) and NAME.h.

    `example` holds the arguments of one call. Their batch and spatial sizes stay open, as far as the model's
    Python does the same at others, and are planned for beside the usual ones. The other options are those of
    `tvm_ops.export`. Returns the library's path. Raises ValueError, and writes nothing, if a library would
    not do what the model does.
    """
    # Late, since a program that only runs models should not pay for these.
    from tvm_ops.export.linking import Library
    from tvm_ops.export.models import write_library
    from tvm_ops.models.library import LibraryModel
    from tvm_ops.torch.tracer.comparison import check_on_example
    from tvm_ops.torch.tracer.tracing import traced

    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    tensors = tuple(example) if isinstance(example, tuple | list) else (example,)
    if not tensors or not all(isinstance(each, Tensor) for each in tensors):
        raise TypeError(f"example must be a tensor or a tuple of tensors, not {example!r:.60}")
    algorithm = _algorithm_of(model, one_of("algorithm", algorithm, ALGORITHMS))
    library = Library(path, isa, threads, progress)
    source = with_algorithm(traced(model, tensors), algorithm)

    def check(draft: Path) -> None:
        if any(machine.isa in library.isas for machine in usable_machines()):
            check_on_example(LibraryModel(draft), model, tensors)

    write_library(source, library, [[tuple(each.shape) for each in tensors]], check)
    return library.path


def _algorithm_of(model: nn.Module, given: str) -> str:
    """Direct if it was asked for in any way, for any part of the model."""
    of_parts = (each._tvm_ops_algorithm for each in model.modules() if isinstance(each, Optimized))
    return "direct" if "direct" in (given, algorithms.requested_algorithm.get(), *of_parts) else "auto"
