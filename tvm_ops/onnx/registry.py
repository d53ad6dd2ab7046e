"""The ONNX operators that can be read.

Each is a function of a Builder and the node's inputs, with None for one that is left out. Its keyword-only
parameters are the attributes that it honours, and their annotations say which values. An input
that older opsets give as an attribute is annotated `Integers`.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, Literal, TypeVar, get_args, get_origin

import numpy as np

from tvm_ops.onnx.errors import Unsupported, quoted, supported
from tvm_ops.onnx.nodes import OnnxNode
from tvm_ops.onnx.values import Integers

Reader = TypeVar("Reader", bound=Callable[..., Any])
ON_TENSORS: dict[str, Callable[..., Any]] = {}
ON_KNOWN: dict[str, Callable[..., Any]] = {}  # these take over when no input is a Tensor
# By the operator of their last node. Each takes that node's inputs, and gives None if it does not match.
PATTERNS: dict[str, Callable[..., Any]] = {}


def _registering(table: dict[str, Any], *operators: str, **variants: Any) -> Callable[[Reader], Reader]:
    """A decorator. Each of `variants` names an operator, for which the function takes that argument first."""

    def register(function: Reader) -> Reader:
        table.update(dict.fromkeys(operators, function))
        table.update({name: functools.partial(function, first) for name, first in variants.items()})
        return function

    return register


reads, folds = functools.partial(_registering, ON_TENSORS), functools.partial(_registering, ON_KNOWN)
completes = functools.partial(_registering, PATTERNS)
_signature = functools.cache(inspect.signature)


def check_node(node: OnnxNode, function: Callable[..., Any]) -> None:
    """Of its inputs and attributes, as far as the function's signature tells."""
    signature = _signature(function)
    parameters = signature.parameters
    for name, value in node.attributes.items():
        supported(value)
        wanted = parameters[name].annotation if name in parameters else None
        if wanted == Integers:
            wanted = list[int]
        elif wanted is None or parameters[name].kind != inspect.Parameter.KEYWORD_ONLY:
            raise Unsupported(f"the attribute {quoted(name)}")
        if get_origin(wanted) is Literal:
            if not isinstance(value, int | str) or value not in get_args(wanted):
                raise Unsupported(f"{name}={value!a:.40}")
        elif not _is_a(value, wanted):
            raise ValueError(f"its attribute {name} has the wrong type: {value!a:.40}")
    try:
        given = signature.bind(None, *node.inputs, **node.attributes).arguments
    except TypeError as error:
        raise ValueError(f"it has {len(node.inputs)} inputs, and {error}") from None
    for name, value in given.items():
        if name not in node.attributes and parameters[name].default is inspect.Parameter.empty:  # noqa: SIM102
            if value == "" or (isinstance(value, tuple) and "" in value):
                raise ValueError(f"its input {name} is missing")


def _is_a(value: Any, wanted: Any) -> bool:
    if isinstance(wanted, types.UnionType):
        return any(_is_a(value, each) for each in get_args(wanted))
    if get_origin(wanted) is list:
        return isinstance(value, list) and all(isinstance(each, get_args(wanted)) for each in value)
    return isinstance(value, np.ndarray if get_origin(wanted) is np.ndarray else wanted)
