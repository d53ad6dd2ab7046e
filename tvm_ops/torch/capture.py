"""Gets graphs out of Python modules, through TorchDynamo."""

from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.exc import TorchDynamoException
from torch.overrides import TorchFunctionMode

from tvm_ops.torch.program import Programs, Ran, copied, trail

_MAX_SHAPES = 256  # TorchDynamo's own limit for one function
_CONVOLUTIONS = {getattr(torch, f"conv{kind}{rank}d") for kind in ("", "_transpose") for rank in (1, 2, 3)}
# Hooks added after the first call must run, and a graph cut at DDP's buckets would change layout at each cut.
_SETTINGS = {"skip_nnmodule_hook_guards": False, "optimize_ddp": False}


def backend(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """The backend that torch.compile(model, backend="tvm_ops") uses."""
    return Programs(lambda inputs: copied(module)).__call__


_lone: dict[Any, Programs] = {}


@torch.compiler.disable
def _run_alone(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    # A checkpoint's second run happens outside the model's call, and must save the same tensors.
    if torch._C._autograd._top_saved_tensors_default_hooks(True) or kwargs:
        return function(*args, **kwargs)

    def trace(inputs: Sequence[Any]) -> fx.Graph:
        graph = fx.Graph()
        nodes = [graph.placeholder(f"input{number}") for number in range(len(inputs))]
        given = (node if isinstance(each, Tensor) else each for node, each in zip(nodes, inputs, strict=True))
        graph.output(graph.call_function(function, tuple(given)))
        return graph

    return _lone.setdefault(function, Programs(trace))(*args)


class _StrayConvolutions(TorchFunctionMode):
    """TorchDynamo gives up a whole loop, such as a Sequential's, that it cannot trace in one piece."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_compiling() and func in _CONVOLUTIONS:
            return _run_alone(func, args, kwargs)
        return func(*args, **(kwargs or {}))


torch._dynamo.eval_frame.skip_code(_StrayConvolutions.__torch_function__.__code__)


class PythonRunner:
    """Runs a module as one graph if it can, else in pieces, and else one convolution at a time."""

    def __init__(self, module: torch.nn.Module) -> None:
        def forward(*args: Any, **kwargs: Any) -> Any:
            return module.forward(*args, **kwargs)

        def compiled(fullgraph: bool) -> Any:
            # TorchDynamo keeps its graphs on the code object, so each model needs its own.
            own = FunctionType(forward.__code__.replace(), globals(), closure=forward.__closure__)
            options = {"dynamic": False, "fullgraph": fullgraph, "recompile_limit": _MAX_SHAPES}
            return torch.compile(own, backend=backend, **options)

        self._ways, self._way = (compiled(True), compiled(False), forward), 0
        self._reason: str | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        way, reason = self._way, self._reason
        while True:
            try:
                result = self._run(way, args, kwargs)
                break
            except (TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
                if way == len(self._ways) - 1:
                    raise
                way, reason = way + 1, str(error).strip().partition("\n")[0]
        self._way, self._reason = way, reason  # only now, since bad input also ends a trace
        if reason and (ran := trail.get()) is not None:
            ran.append(Ran("forward", "graph break", f"the model runs in pieces: {reason}"))
        return result

    def _run(self, way: int, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with torch._dynamo.config.patch(_SETTINGS):
            if not way:
                return self._ways[0](*args, **kwargs)
            with _StrayConvolutions():
                return self._ways[way](*args, **kwargs)
