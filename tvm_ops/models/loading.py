"""`tvm_ops.load_model`."""

import os

from tvm_ops.models.manifest import is_library
from tvm_ops.models.model import Model


def load_model(path: str | os.PathLike[str]) -> Model:
    """An ONNX file or an exported model as a function of arrays. Raises ValueError if it cannot be run."""
    if is_library(path):
        from tvm_ops.models.library import LibraryModel

        return LibraryModel(path)
    from tvm_ops.models.compiled import CompiledModel
    from tvm_ops.onnx.reading import read_model

    return CompiledModel(read_model(path))
