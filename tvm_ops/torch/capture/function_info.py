"""What each of PyTorch's functions is to us."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tvm_ops.torch.capture.calls import DeclinedError, OperatorCall
from tvm_ops.torch.capture.converters import CONVERTERS, functional_norm

# They read neither values nor strides.
_QUERIES = {
    "shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "len", "dtype", "device",
    "layout", "element_size", "requires_grad", "is_floating_point", "is_complex",
    "is_cpu", "is_cuda", "is_meta", "is_nested", "is_sparse", "is_quantized", "is_mkldnn",
}  # fmt: skip
# They run code that is none of their arguments.
_CALLING_BACK = {"backward", "grad", "apply_", "map_", "map2_"}
# They make no view, draw random numbers in no order that strides set, and are as quick with channels last.
_ANY_LAYOUT = {
    "add", "sub", "mul", "div", "true_divide", "__rsub__", "rsub", "neg", "abs", "exp", "sqrt", "square",
    "pow", "clamp", "clone", "mean", "relu", "relu6", "leaky_relu", "prelu", "elu", "celu", "selu", "gelu",
    "silu", "mish", "sigmoid", "tanh", "softplus", "hardswish", "hardsigmoid", "hardtanh",
    "dropout3d", "feature_dropout", "pad", "interpolate", "upsample_nearest3d", "upsample_trilinear3d",
}  # fmt: skip

_PYTORCH_MODULES = ("torch._C.", "torch._tensor", "torch.nn.", "torch.functional")


class FunctionInfo(NamedTuple):
    name: str
    is_query: bool = False
    takes_any_layout: bool = False
    in_place: bool = False
    converter: Callable[..., OperatorCall] | None = None
    is_known: bool = True  # that it touches no tensor but its arguments
    is_named: bool = False  # that it is the function which PyTorch has under this name

    def overwrites(self, kwargs: dict[str, Any]) -> bool:
        return self.in_place or bool(kwargs.get("inplace"))

    def convert(self, args: Any, kwargs: dict[str, Any]) -> OperatorCall:
        if not self.converter:
            raise DeclinedError("we have no such kernel")
        try:
            call = self.converter(self.name, *args, **kwargs)
        except (AttributeError, TypeError, ValueError):
            raise DeclinedError("it is called with arguments that we do not know") from None
        call.in_place |= self.in_place
        return call


@functools.lru_cache(4096)
def function_info(function: Any) -> FunctionInfo:
    name = getattr(function, "__name__", type(function).__name__)
    if name == "__get__":  # of a tensor's attribute
        name = getattr(function.__self__, "__name__", name)
        return FunctionInfo(name, name in _QUERIES)
    module = str(getattr(function, "__module__", None))
    is_operator = module in ("torch._ops.aten", "torch._ops.prim")
    name = name.partition(".")[0]
    if name in _CALLING_BACK:
        return FunctionInfo(name, is_known=False)
    if not is_operator and all(
        getattr(owner, name, None) != function for owner in (torch, functional, Tensor)
    ):
        return FunctionInfo(name, is_known=name == "__set__" or module.startswith(_PYTORCH_MODULES))
    in_place = name.endswith("_") and not name.endswith("__")
    name = name[:-1] if in_place else name
    converter = CONVERTERS.get(name)
    if name in ("batch_norm", "instance_norm") and inspect.isfunction(function):
        converter = functional_norm
    elif is_operator and name.startswith("adaptive_max_pool"):  # this spelling returns indices too
        converter = None
    return FunctionInfo(
        name, name in _QUERIES and not in_place, name in _ANY_LAYOUT, in_place, converter, is_named=True
    )
