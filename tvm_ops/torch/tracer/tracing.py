"""A PyTorch model as one program for all of the sizes at which its Python does the same."""

import contextlib
import inspect
import itertools
import re
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import BaseTorchFunctionMode

from tvm_ops.graph.open_program import OpenProgram
from tvm_ops.onnx.document import Document, OnnxNode, ValueInfo, read_document
from tvm_ops.onnx.parsing import messages
from tvm_ops.onnx.reading import Importer
from tvm_ops.onnx.values import extents
from tvm_ops.problem.sizes import Extent, evaluator, is_open, larger, surely
from tvm_ops.runtime.program import Requirement
from tvm_ops.torch.model import unoptimized
from tvm_ops.torch.runtime.tensors import dtype_name
from tvm_ops.torch.torchscript import UnsupportedScriptError
from tvm_ops.torch.tracer.side_effects import RefusedError, SideEffectMode
from tvm_ops.torch.tracer.sizes import Condition
from tvm_ops.torch.tracer.state import in_evaluation, state_of
from tvm_ops.torch.tracer.trace_mode import END_OF_PATH, TraceMode, results_of
from tvm_ops.torch.tracer.unseen_calls import instructions_near_type, refusing_unseen_calls

_OPSET = 20  # the newest that the tracing exporter writes
_AXES = ("depth", "height", "width")


def traced(model: nn.Module, example: tuple[Tensor, ...]) -> OpenProgram:
    """It requires of sizes whatever the model's Python asked of them, and warns where that fixes one.

    Raises ValueError if values steer the Python, or if one call differs from the next.
    """
    messages()  # whose error names the extra to install
    example = _plain(example)
    with contextlib.suppress(RefusedError):  # which the trace repeats, with the line of a script too
        evaluated(model, example)  # so that no cache of the model's gets an open size
    try:
        source, lines = _program(model, example, opened=True)
        limit = lines and f"only some sizes: Python takes the example's at {'; '.join(lines):.600}"
    except Exception as error:  # fixed sizes ask for less, and say why if they fail too
        limit = f"only the example's sizes. With open ones: {error!s:.400}"
        try:
            source, _ = _program(model, example, opened=False)
        except (ValueError, torch.onnx.errors.OnnxExporterError) as cause:
            raise ValueError(f"cannot export {type(model).__name__}: {cause!s:.1000}") from None
    if limit and any(each.ndim for each in example):
        warnings.warn(f"the library takes {limit}", stacklevel=3)
    return source


def evaluated(model: nn.Module, example: tuple[Tensor, ...]) -> list[Tensor]:
    """The results of PyTorch's own kernels, in evaluation. The model and the example stay as they are."""
    example = _plain(example)
    # tvm_ops.torch.enable() leaves a call under a function mode to PyTorch.
    with _evaluating(model) as plain, SideEffectMode() as effects, BaseTorchFunctionMode():
        try:
            return results_of(plain(*(each.clone() for each in example)))
        except Exception as error:  # TorchScript wraps a refusal
            raise effects.refused or error from None


def _plain(example: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(each.as_subclass(Tensor).detach().contiguous() for each in example)


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[nn.Module]:
    """The model as it was before any part of it was optimised."""
    with in_evaluation(model), torch.no_grad():
        for module in list(model.modules()):
            if isinstance(module._modules, dict):
                module._modules.update({name: unoptimized(each) for name, each in module._modules.items()})
        yield unoptimized(model)


def _program(model: nn.Module, example: tuple[Tensor, ...], opened: bool) -> tuple[OpenProgram, list[str]]:
    """And the lines that fix a size."""
    inputs = [
        ValueInfo(name, dtype_name(each.dtype), _axes(each.shape, opened))
        for name, each in zip(_input_names(model, len(example)), example, strict=True)
    ]
    with _evaluating(model) as plain, warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        warnings.simplefilter("ignore", torch.jit.TracerWarning)
        warnings.filterwarnings("ignore", category=UserWarning, module=r"torch\.onnx")
        mode = TraceMode(plain, opened)
        try:
            function = _trace(plain, mode, example, opened)
        except (UnsupportedScriptError, RuntimeError) as error:
            # At fixed sizes, the exporter translates a script that keeps no state or else refuses it.
            graph = plain.inlined_graph if isinstance(plain, torch.jit.ScriptModule) else None
            if opened or not graph or graph.findNode("prim::SetAttr"):
                raise RefusedError(f"it cannot be traced: {error}") from error
            evaluated(plain, example)
            function = plain
        document = _translated(function, example, inputs)
    count = len(document.outputs) - len(mode.sizes)
    # The importer forgets a value after its last reader, so each size gets a name that nothing reads.
    named = [
        OnnxNode(
            name="", operator="Identity", inputs=(each.name,), outputs=(f"size {number}",), attributes={}
        )
        for number, each in enumerate(document.outputs[count:])
    ]
    document = replace(document, nodes=[*document.nodes, *named], outputs=document.outputs[:count])
    importer = Importer(replace(document, inputs=inputs), as_pytorch=True)  # the exporter drops unused inputs
    sizes = [extents(importer.values[each.outputs[0]], "a size")[0] for each in named]
    source, lines = _with_conditions(importer.program(), mode.conditions.found.values(), sizes)
    source.at([each.shape for each in example])  # which fails if an open axis of one cell was broadcast
    return source, lines


def write_onnx(model: Any, example: tuple[Tensor, ...], file: Any, **options: Any) -> None:
    """By PyTorch's tracing exporter. The other one needs onnxscript, and takes no TorchScript."""
    torch.onnx.export(model, example, file, dynamo=False, opset_version=_OPSET, **options)


def _translated(function: Any, example: tuple[Tensor, ...], inputs: list[ValueInfo]) -> Document:
    axes = {
        each.name: {axis: size for axis, size in enumerate(each.shape or ()) if isinstance(size, str)}
        for each in inputs
    }
    with tempfile.TemporaryDirectory(prefix="tvm-ops-") as folder:
        path = Path(folder, "model.onnx")
        write_onnx(function, example, path, input_names=[*axes], dynamic_axes=axes)
        document = read_document(path)
    nodes = [replace(each, name=re.sub(rf"{END_OF_PATH}(_\d+)?", "", each.name)) for each in document.nodes]
    return replace(document, nodes=nodes)


def _trace(model: nn.Module, mode: TraceMode, example: tuple[Tensor, ...], opened: bool) -> Any:
    """Of a first call. The next must do the same, and leave the model as it found it."""
    function = torch.jit.trace(lambda *inputs: mode.trace(*inputs), example, check_trace=False)
    between, again = state_of(model), mode.next_call()
    others = tuple(map(_other_values, example))
    with refusing_unseen_calls(opened), instructions_near_type() as instructions:
        torch.jit.trace(lambda *inputs: again.trace(*inputs), others, check_trace=False)
    after = state_of(model)
    if changed := [path for path in after | between if after.get(path) != between.get(path)]:
        raise RefusedError(f"{changed[0].replace('._modules', '')} changes with each call")
    for first, second in itertools.zip_longest(mode.steps, again.steps):
        if not first or not second or first[0] != second[0]:
            raise RefusedError(f"at {(first or second)[1]}, one call differs from the next")
    if opened and instructions:
        with instructions_near_type() as with_ints:
            evaluated(model, example)
        for ours, right in itertools.zip_longest(instructions, with_ints):
            if ours != right:
                raise RefusedError(f"in {(ours or right)[2]}, it branches on the type of a size")
    mode.conditions.found |= again.conditions.found
    if mode.sizes:
        _forget_sizes(function.graph)
    return function


def _other_values(tensor: Tensor) -> Tensor:
    """They show what an extension read of the input through its address, where no mode can watch."""
    values = 1000 * torch.randn(tensor.shape, generator=torch.Generator().manual_seed(0))
    return (values if tensor.is_floating_point() else values > 0).to(tensor.dtype)


def _forget_sizes(graph: Any) -> None:
    """Where the exporter cannot infer a size, it would take the example's."""
    for node in graph.nodes():
        for value in node.outputs() if node.kind() != "prim::Constant" else ():
            if value.isCompleteTensor():
                value.setType(value.type().with_sizes([None] * value.type().dim()))


def _with_conditions(
    source: OpenProgram, conditions: Iterable[Condition], sizes: Sequence[Extent]
) -> tuple[OpenProgram, list[str]]:
    value, fixing = evaluator(sizes), dict[str, None]()
    requirements = {each[:3]: each for each in source.requirements}
    for condition in conditions:
        left, right, equal = value(condition.left), value(condition.right), condition.relation == "=="
        failure = "a size must be at most another, as in the example"
        if equal:
            failure = (
                "a size must be as in the example"
                if condition.fixes
                else "two sizes must be equal, as in the example"
            )
        elif condition.relation == "!=":
            gap = left - right
            left, right = 1, gap if surely(0, gap) else -gap if surely(gap, 0) else larger(gap, -gap)
            failure = "two sizes must differ, as in the example"
        if left == right or (not equal and surely(left, right)):
            continue
        if condition.fixes and is_open(left - right):
            fixing[condition.line] = None
        text = f"at {condition.line}, {failure}"
        requirements.setdefault((left, right, equal), Requirement(left, right, equal, text))
    return replace(source, requirements=tuple(requirements.values())), list(fixing)


def _input_names(model: nn.Module, count: int) -> list[str]:
    if isinstance(model, torch.jit.ScriptModule):
        names: Sequence[str] = [each.name for each in model.forward.schema.arguments[1:]]  # type: ignore[attr-defined]
    else:
        parameters = inspect.signature(model.forward).parameters.values()
        names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return [names[number] if number < len(names) else f"input_{number}" for number in range(count)]


def _axes(shape: Sequence[int], opened: bool) -> tuple[int | str, ...]:
    """If `opened`, with a name for each but the channels."""
    names = {0: "batch", **dict(zip(range(len(shape) - 1, 1, -1), reversed(_AXES), strict=False))}
    return tuple(names.get(axis, size) if opened else size for axis, size in enumerate(shape))
