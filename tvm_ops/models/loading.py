"""`tvm_ops.load_model`."""

import os

from tvm_ops.models.model import Model


def load_model(path: str | os.PathLike[str]) -> Model:
    """An ONNX file as a function of arrays. Raises ValueError for a model that cannot be run."""
    from tvm_ops.models.compiled import CompiledModel
    from tvm_ops.onnx.reading import read_model

    return CompiledModel(read_model(path))
