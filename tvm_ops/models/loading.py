"""`tvm_ops.load_model`."""

import os

from tvm_ops.export.reading import is_library
from tvm_ops.graph.open_program import ALGORITHMS, with_algorithm
from tvm_ops.models.model import Model
from tvm_ops.problem.arguments import one_of


def load_model(path: str | os.PathLike[str], *, algorithm: str = "auto") -> Model:
    """An ONNX file or an exported model as a function of arrays. Raises ValueError if it cannot be run.

    With `algorithm="direct"` no layer takes Winograd's. A library must have been exported so.
    """
    one_of("algorithm", algorithm, ALGORITHMS)
    if is_library(path):
        from tvm_ops.models.library import LibraryModel

        model = LibraryModel(path)
        if algorithm == "direct" and "winograd" in model.manifest.families:
            raise ValueError(f"{path} holds Winograd's kernels: export it again with algorithm='direct'")
        return model
    from tvm_ops.dispatch import expect_compiling

    expect_compiling()
    from tvm_ops.models.compiled import CompiledModel
    from tvm_ops.onnx.reading import read_model

    return CompiledModel(with_algorithm(read_model(path), algorithm))
