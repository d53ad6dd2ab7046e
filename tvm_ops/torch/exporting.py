"""A PyTorch model as a model library, by way of PyTorch's ONNX exporter."""

import os
from collections.abc import Iterable
from pathlib import Path

from torch import Tensor, nn


def export(
    model: nn.Module,
    example: Tensor | tuple[Tensor, ...],
    path: str | os.PathLike[str],
    *,
    isa: str | Iterable[str] | None = None,
    threads: int | None = None,
    progress: bool = True,
) -> Path:
    """Builds the model, as it runs in evaluation, into `path` (libNAME.so) and NAME.h.

    `example` holds the arguments of one call. Their batch and spatial sizes stay open, and are planned for
    beside the usual ones. The other options are those of `tvm_ops.export`. Returns the library's path.
    """
    # Late, since a program that only runs models should not pay for these.
    from tvm_ops.deploy.linking import Library
    from tvm_ops.models.exporting import write_library
    from tvm_ops.torch.tracing import traced

    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    tensors = tuple(example) if isinstance(example, tuple | list) else (example,)
    if not tensors or not all(isinstance(each, Tensor) for each in tensors):
        raise TypeError(f"example must be a tensor or a tuple of tensors, not {example!r:.60}")
    library = Library(path, isa, threads)
    write_library(traced(model, tensors), library, [[tuple(each.shape) for each in tensors]], progress)
    return library.path
