"""A PyTorch model as one program for all of its sizes."""

import inspect
import tempfile
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tvm_ops.graph.open_program import OpenProgram
from tvm_ops.models.sampling import Sampler
from tvm_ops.onnx.reading import read_model
from tvm_ops.onnx.schema import messages

_OPSET = 20  # the newest that the tracing exporter writes
_AXES = ("depth", "height", "width")


def traced(model: nn.Module, example: tuple[Tensor, ...]) -> OpenProgram:
    """With the example's sizes fixed, and a warning, if the model's Python makes constants of them.

    Raises ValueError if it makes constants of the example's values, since the trace then fits no other.
    """
    messages()  # whose error names the extra to install
    with tempfile.TemporaryDirectory(prefix="tvm-ops-") as folder:
        path = Path(folder, f"{type(model).__name__}.onnx")
        try:
            return _with_open_sizes(model, example, path)
        except ValueError as error:  # fixed sizes ask for less, and say why if they fail too
            cause = str(error)
        graph, source = _write(model, example, path, opened=False), _read(model, path)
        others = _others(example, [each.shape for each in example])
        if (
            not isinstance(model, torch.jit.ScriptModule)
            and _write(model, others, path, opened=False) != graph
        ):
            raise ValueError(
                f"cannot export {type(model).__name__}: it turns values of its input into constants, as "
                ".item(), .data, .numpy() or a branch does. PyTorch's TracerWarning points at the line"
            )
    if any(each.ndim for each in example):
        warnings.warn(
            f"the library takes only the example's sizes. With open ones: {cause:.400}",
            stacklevel=3,
        )
    return source


def _with_open_sizes(model: nn.Module, example: tuple[Tensor, ...], path: Path) -> OpenProgram:
    graph, source = _write(model, example, path, opened=True), _read(model, path)
    if isinstance(model, torch.jit.ScriptModule):  # which is translated, not run
        return source
    shapes = Sampler(source).neighbour([each.shape for each in example])
    if not shapes or _write(model, _others(example, shapes), path, opened=True) != graph:
        raise ValueError(
            f"{type(model).__name__} turns a size into a constant, as int(x.shape[2]) or a branch does"
        )
    return source


def _others(example: tuple[Tensor, ...], shapes: Iterable[Sequence[int]]) -> tuple[Tensor, ...]:
    """Inputs with other values, from 0 to 1, which few models refuse."""
    generator = torch.Generator().manual_seed(0)
    drawn = (torch.rand(tuple(shape), generator=generator) for shape in shapes)
    return tuple(
        (values if each.is_floating_point() else values.round()).to(each.dtype)
        for each, values in zip(example, drawn, strict=True)
    )


def _read(model: nn.Module, path: Path) -> OpenProgram:
    try:
        return read_model(path, as_pytorch=True)
    except ValueError as error:
        raise ValueError(str(error).replace(f"load {path}", f"export {type(model).__name__}")) from None


def _write(model: nn.Module, example: tuple[Tensor, ...], path: Path, opened: bool) -> list[Any]:
    """Returns the graph's nodes and weights."""
    names = _input_names(model, len(example))
    axes = {name: _open_axes(each.ndim) for name, each in zip(names, example, strict=True) if opened}
    modes = {module: module.training for module in model.modules()}
    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore", DeprecationWarning)
            warnings.filterwarnings("ignore", category=UserWarning, module=r"torch\.onnx")
            # The other exporter needs onnxscript, and takes no TorchScript.
            torch.onnx.export(
                model, example, path, dynamo=False, opset_version=_OPSET, input_names=names, dynamic_axes=axes
            )
    except torch.onnx.OnnxExporterError as error:
        raise ValueError(f"cannot export {type(model).__name__}: {error!s:.1000}") from None
    finally:
        for module, mode in modes.items():  # the exporter gives them all the outermost one's
            module.training = mode
    graph = messages().ModelProto.FromString(path.read_bytes()).graph
    return [*graph.node, *graph.initializer]


def _input_names(model: nn.Module, count: int) -> list[str]:
    if isinstance(model, torch.jit.ScriptModule):
        names: Sequence[str] = [each.name for each in model.forward.schema.arguments[1:]]  # type: ignore[attr-defined]
    else:
        parameters = inspect.signature(model.forward).parameters.values()
        names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return [names[number] if number < len(names) else f"input_{number}" for number in range(count)]


def _open_axes(rank: int) -> dict[int, str]:
    """All but the channels."""
    spatial = zip(range(rank - 1, 1, -1), reversed(_AXES), strict=False)
    return {0: "batch", **dict(spatial)} if rank else {}
