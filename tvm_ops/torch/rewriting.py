"""Turns a studied graph's operators into our steps: fusion, then layouts, then reuse of buffers."""

from typing import Any

import torch
from torch import Tensor, fx

from tvm_ops.torch import steps
from tvm_ops.torch.facts import Facts, facts, is_private, name_of, origin, readers, storages, value_of
from tvm_ops.torch.reading import Declined, Operation, read
from tvm_ops.torch.tensors import CHANNELS_LAST, layout_of

# By how their names start. Their input's order in memory decides their speed, whether they copy, or which
# random number goes where.
_ORDERED = (
    "softmax", "log_softmax", "reshape", "flatten", "ravel", "contiguous", "to", "as_strided",
    "rand", "bernoulli", "normal", "uniform",
)  # fmt: skip
_RANDOM_MASKS = ("dropout", "alpha_dropout", "rrelu")


def is_ours(node: fx.Node) -> bool:
    return getattr(node.target, "__module__", None) == steps.__name__


def rewrite(graph: fx.Graph) -> None:
    """Leaves each node a meta["operation"], and those that PyTorch still runs a meta["reason"]."""
    operations: dict[fx.Node, Operation] = {}
    for node in graph.nodes:
        node.meta["operation"] = name_of(node).lstrip("_") or getattr(
            node.target, "__name__", str(node.target)
        )
        try:
            operations[node] = read(node)
            node.meta["reason"] = "no kernel of ours that it could be fused into comes just before it"
        except Declined as reason:
            node.meta["reason"] = str(reason)
    for node in list(operations):
        if node in operations and operations[node].kind in ("conv", "normalize", "pool", "concat"):
            _Chain(node, operations).fuse(graph)
    _choose_layouts(graph)
    if not any(facts(node).requires_grad for node in graph.nodes if node.op != "placeholder"):
        _reuse_buffers(graph)


class _Chain:
    """An operation, and those that follow it and can run in the same kernel."""

    def __init__(self, first: fx.Node, operations: dict[fx.Node, Operation]) -> None:
        self.operations, self.nodes, self.head = operations, [first], operations[first]
        self.options = dict(self.head.options)

    def fuse(self, graph: fx.Graph) -> None:
        if self.head.kind == "conv":
            self._fold_norm()
            self._take_activation()
        elif self.head.kind == "normalize":
            added = self._take_residual("before")
            if self._take_activation() and not added:
                self._take_residual("after")
        *inner, last = self.nodes
        last.meta["operation"] = " + ".join(node.meta["operation"] for node in self.nodes)
        last.meta["reason"] = None
        last.op, last.target = "call_function", getattr(steps, self.head.kind)
        last.args, last.kwargs = self.head.args, self.options
        facts(last).in_place_of, facts(last).written = None, set()
        for node in reversed(inner):
            graph.erase_node(node)
        for node in self.nodes:
            del self.operations[node]

    def _next(self, kind: str, after: fx.Node | None = None) -> tuple[fx.Node, Operation] | None:
        """The only user of the chain's result, if the whole chain may wait until that runs."""
        last = after or self.nodes[-1]
        user = next(iter(last.users)) if len(last.users) == 1 else None
        operation = self.operations.get(user)
        if not operation or operation.kind != kind or facts(user).grad_enabled != facts(last).grad_enabled:
            return None
        if last not in operation.args[: 2 if kind == "add" else 1]:
            return None
        if (target := facts(user).in_place_of) and not is_private(target):
            return None
        needed = storages([facts(source).value for node in self.nodes for source in node.all_input_nodes])
        between = last.next
        while between is not user:
            if facts(between).written & needed:
                return None
            between = between.next
        return user, operation

    def _fold_norm(self) -> None:
        if not (found := self._next("normalize")):
            return
        node, norm = found
        foldable = norm.options["statistics"] == "given" and value_of(node).dtype == torch.float32
        # Before a residual, the normalisation's own kernel does all three jobs in one pass.
        if foldable and not facts(node).requires_grad and not self._next("add", node):
            self.options["folded"] = (*norm.args[1:], *norm.options["running"], norm.options["eps"])
            self.nodes.append(node)

    def _take_activation(self) -> bool:
        if not (found := self._next("activation")):
            return False
        node, options = found[0], found[1].options
        if "slopes" in options and (facts(node).requires_grad or self.head.kind == "conv"):
            node.meta["reason"] = "PReLU is fused only into a normalisation, and only for inference"
            return False
        if not 0 <= options.get("slope", 0) < float("inf"):
            return False
        self.options |= options
        self.nodes.append(node)
        return True

    def _take_residual(self, where: str) -> bool:
        found = self._next("add")
        others = [each for each in found[1].args if each is not self.nodes[-1]] if found else []
        if found and others:
            self.options |= {"added": others[0], "residual": where}
            self.nodes.append(found[0])
        return bool(others)


def _takes_any_layout(node: fx.Node) -> bool:
    if is_ours(node):
        return True
    name, value = name_of(node), value_of(node)
    if not name or name.startswith(_ORDERED) or name in _RANDOM_MASKS:
        return False
    return isinstance(value, Tensor) and value.layout == torch.strided and not facts(node).views


def _choose_layouts(graph: fx.Graph) -> None:
    """Convolutions write channels last. Any tensor whose strides could be observed gets PyTorch's."""
    observed = {node for node in graph.nodes if not all(map(_takes_any_layout, readers(node)))}
    leaving: set[fx.Node] = set()  # whose layout only passes on to observed tensors
    for node in reversed(graph.nodes):
        if node in observed or all(user in leaving and user.target is not steps.conv for user in node.users):
            leaving.add(node)
    changed: set[fx.Node] = set()
    for node in list(graph.nodes):
        if node.target is steps.concat and (node in leaving or not changed.intersection(node.args)):
            node.target, node.args = torch.cat, (list(node.args), 1)
            node.meta["reason"] = "its tensors are not channels last"
        if node.target is steps.conv:
            node.update_kwarg("out_layout", layout_of(value_of(node)) if node in leaving else CHANNELS_LAST)
        if not is_ours(node) and not changed.intersection(node.all_input_nodes):
            continue
        if node not in observed or origin(node) is not node or not isinstance(value_of(node), Tensor):
            changed.add(node)
            continue
        with graph.inserting_after(node):
            restored = graph.call_function(steps.restore, (node, value_of(node).stride()))
        restored.meta = {"tvm_ops": Facts(value_of(node)), "operation": "reorder", "reason": None}
        for user in list(node.users):
            if user is not restored:
                user.replace_input_with(node, restored)
                if facts(user).in_place_of is node:
                    facts(user).in_place_of = restored


def _softmax_in_place(input: Tensor, dim: int, _stacklevel: Any = None, dtype: None = None) -> Tensor:
    return torch._softmax(input, dim, False, out=input if input.is_contiguous() else None)


_IN_PLACE: dict[str, Any] = {
    "add": Tensor.add_, "mul": Tensor.mul_, "sigmoid": Tensor.sigmoid_, "tanh": Tensor.tanh_,
    "relu": lambda x, *_, **__: x.relu_(), "softmax": _softmax_in_place,
}  # fmt: skip


def _has_in_place_form(node: fx.Node) -> bool:
    if name_of(node) == "softmax":
        return isinstance((*node.args, node.kwargs.get("dim"))[1], int)
    return name_of(node) in _IN_PLACE and "out" not in node.kwargs


def _form(value: Any) -> Any:
    dense = isinstance(value, Tensor) and value.layout == torch.strided
    return dense and (value.shape, value.stride(), value.dtype)


def _reuse_buffers(graph: fx.Graph) -> None:
    """Without gradients, a result may overwrite an input that nothing reads later."""
    order = {node: number for number, node in enumerate(graph.nodes)}
    for node in graph.nodes:
        x = node.args[0] if node.args else None
        if not isinstance(x, fx.Node) or facts(node).in_place_of or not is_private(x):
            continue
        before, after = value_of(x), value_of(node)
        alike = _form(before) and _form(before) == _form(after) and (is_ours(origin(x)) or name_of(origin(x)))
        if not alike or max(order[reader] for reader in readers(origin(x))) > order[node]:
            continue
        if node.target is steps.normalize:
            node.update_kwarg("overwrite", True)
        elif _has_in_place_form(node):
            node.op, node.target = "call_function", _IN_PLACE[name_of(node)]
            facts(node).in_place_of = x
