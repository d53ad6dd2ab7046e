"""`tvm_ops.load_model`."""

import os

from tvm_ops.export.reading import is_library
from tvm_ops.graph.options import Options
from tvm_ops.models.model import Model


def load_model(
    path: str | os.PathLike[str], *, algorithm: str = "auto", precision: str | None = None
) -> Model:
    """An ONNX file or an exported model as a function of arrays. Raises ValueError if it cannot be run.

    With `algorithm="direct"` no layer takes Winograd's. With `precision="half"` convolutions may multiply in
    16 bits, as those of a float16 model do unless it is "single". A library runs as it was exported, and is
    refused if it holds a kernel that these options exclude.
    """
    options = Options.checked(algorithm, precision)
    if is_library(path):
        from tvm_ops.models.library import LibraryModel

        model = LibraryModel(path)
        model.manifest.check(path, options)
        return model
    from tvm_ops.dispatch import expect_compiling

    expect_compiling()
    from tvm_ops.models.compiled import CompiledModel
    from tvm_ops.onnx.reading import read_model

    return CompiledModel(options.applied_to(read_model(path)))
