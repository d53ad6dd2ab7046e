"""Which arguments of PyTorch's functions the tracer follows when they are sizes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tvm_ops.problem.sizes import evaluated
from tvm_ops.torch.tracer.sizes import OpenNumber, fixed

_OPERATIONS = ("add", "sub", "rsub", "mul", "div", "truediv", "true_divide")
IN_PLACE = {form.format(name) for name in _OPERATIONS for form in ("{}_", "__i{}__")}
_ARITHMETIC = IN_PLACE | {form.format(name) for name in _OPERATIONS for form in ("{}", "__{}__", "__r{}__")}
_ALL, _FIRST, _SECOND = slice(None), slice(0, 1), slice(1, 2)
# By position. The tracer makes a constant of any float argument, and of what a binding reads by itself.
_FOLLOWED = {
    **dict.fromkeys(("view", "reshape", "expand", "broadcast_to", "repeat", "tile", "unflatten"), _ALL),
    **dict.fromkeys(("narrow", "select", "zeros", "ones", "new_zeros", "new_ones"), _ALL),
    **dict.fromkeys(("__getitem__", "pad", "constant_pad_nd", "new_full", *_ARITHMETIC), _SECOND),
    **{f"upsample_{kind}": _SECOND for kind in ("linear1d", "bilinear2d", "trilinear3d")},
    **{f"upsample_nearest{rank}d": _SECOND for rank in (1, 2, 3)},
    "full": _FIRST,
}
_FOLLOWED_KEYWORDS = ("size", "shape")
_SCHEMA_DEFAULTS = {"alpha": 1, "implicit": False}


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, slice):
        return slice(*map(function, (tree.start, tree.stop, tree.step)))
    if isinstance(tree, dict):
        return {key: mapped(function, each) for key, each in tree.items()}
    if isinstance(tree, list | tuple):
        return (list if isinstance(tree, list) else tuple)(mapped(function, each) for each in tree)
    return function(tree)


def leaves(tree: Any, kind: type = object) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, tree)
    return [each for each in found if isinstance(each, kind)]


def is_operator(func: Any) -> bool:
    """As TorchScript calls them, rather than a binding for Python."""
    return isinstance(func, torch._ops.OpOverload)


def with_traced_sizes(name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, Any]:
    """The same call, with each size fixed that the tracer would not follow."""

    def followed(value: Any) -> Any:
        if not isinstance(value, OpenNumber) or value.conditions.is_over:
            return fixed(value)
        if name in _ARITHMETIC:  # with another type, a tensor would promote otherwise than a number does
            return value if getattr(args[0], "dtype", None) == torch.float32 else value.fixed()
        return value if isinstance(value, int) else value.fixed()

    positions = range(len(args))[_FOLLOWED.get(name, slice(0))]
    if is_operator(func) and leaves(args, OpenNumber):
        # Only the bindings tell the tracer of sizes, and their keywords differ.
        if positions and all(each == _SCHEMA_DEFAULTS.get(key) for key, each in kwargs.items()):
            homes = (torch._C.TensorBase, torch._C._nn, torch)
            func, kwargs = next(getattr(home, name) for home in homes if hasattr(home, name)), {}
        else:
            positions = range(0)
    given = [mapped(followed if at in positions else fixed, each) for at, each in enumerate(args)]
    if name == "__getitem__":
        index = given[1]
        given[1] = tuple(map(_index, index)) if isinstance(index, tuple) else _index(index)
    keywords = _FOLLOWED_KEYWORDS if name in _FOLLOWED and not is_operator(func) else ()
    return (
        func,
        given,
        {key: mapped(followed if key in keywords else fixed, each) for key, each in kwargs.items()},
    )


def _index(index: Any) -> Any:
    """A list of indices becomes a constant tensor."""
    return mapped(fixed, index) if isinstance(index, Sequence) else index


def as_tensor(sizes: Any, value: Any) -> Any:
    """An open number as the tracer's arithmetic on the sizes that it follows from, which go by slot."""
    if not isinstance(value, OpenNumber):
        return value
    operators = {
        # The exporter rounds a quotient of integers towards zero.
        "quotient": lambda a, b: (_scalar(a).double() / _scalar(b).double()).floor().long(),
        "smaller": lambda a, b: torch.minimum(_scalar(a), _scalar(b)),
    }
    dividend, divisor = (
        _scalar(evaluated(each, sizes, operators)) for each in (value.dividend, value.divisor)
    )
    return dividend if isinstance(value, int) else dividend.float() / divisor.float()


def _scalar(number: Any) -> Tensor:
    return number if isinstance(number, Tensor) else torch.tensor(number)
