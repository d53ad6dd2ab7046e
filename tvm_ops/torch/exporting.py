"""A PyTorch model as a model library, by way of PyTorch's tracer and ONNX exporter."""

import os
from collections.abc import Iterable
from pathlib import Path

from torch import Tensor, nn

from tvm_ops.graph.options import Options
from tvm_ops.machine.detection import usable_machines
from tvm_ops.problem.conv import is_half
from tvm_ops.torch.model import Optimized
from tvm_ops.torch.options import requested


def export(
    model: nn.Module,
    example: Tensor | tuple[Tensor, ...],
    path: str | os.PathLike[str],
    *,
    isa: str | Iterable[str] | None = None,
    threads: int | None = None,
    algorithm: str = "auto",
    precision: str | None = None,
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
    options = _options_of(model, Options.checked(algorithm, precision))
    library = Library(path, isa, threads, progress)
    source = options.applied_to(traced(model, tensors))
    half = any(is_half(step.problem) for step in source.program.steps)

    def check(draft: Path) -> None:
        if any(machine.isa in library.isas for machine in usable_machines()):
            check_on_example(LibraryModel(draft), model, tensors, half)

    write_library(source, library, [[tuple(each.shape) for each in tensors]], check)
    return library.path


def _options_of(model: nn.Module, given: Options) -> Options:
    """A library has one set of options. What any part of the model rules out is ruled out for all of it."""
    own = model._tvm_ops_options if isinstance(model, Optimized) else Options()
    whole = own.within(requested.get())
    asked = [whole, *(each._tvm_ops_options for each in model.modules() if isinstance(each, Optimized))]
    algorithm = "direct" if any(each.algorithm == "direct" for each in asked) else "auto"
    precision = "single" if any(each.precision == "single" for each in asked) else whole.precision
    return given.within(Options(algorithm, precision))
