"""Groups nodes into fusions, each of which makes at most one pass over memory. Sizes play no part in it."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from tvm_ops.graph.convolution import Convolution
from tvm_ops.graph.movement import Concatenation, Resampling
from tvm_ops.graph.network import Fusion, Input, Node
from tvm_ops.graph.normalization import VolumeNorm
from tvm_ops.graph.pointwise import WHOLE, Activate, Pointwise, Prelu, Sum
from tvm_ops.graph.pooling import WindowPooling
from tvm_ops.problem.formula import MOST_INPUTS, MOST_WORDS, source

_MOST_PARTS = 4  # of a concatenation that is read in place; each is more code in the convolution's kernel


def users_of(nodes: Sequence[Node], outputs: Collection[int]) -> dict[int, list[int]]:
    """For each value that the outputs depend on, the nodes that read it."""
    users: dict[int, list[int]] = {value: [] for value in outputs}
    for value in reversed(range(len(nodes))):
        for read in nodes[value].inputs if value in users else ():
            if read is not None:
                users.setdefault(read, []).append(value)
    return users


def _is_relu_like(operator: Any) -> bool:
    return isinstance(operator, Activate) and operator.activation.slope is not None


def _has_given_statistics(operator: Any) -> bool:
    return isinstance(operator, VolumeNorm) and operator.statistics == "given"


def _is_plain_max(operator: Any) -> bool:
    return isinstance(operator, WindowPooling) and (operator.kind, operator.dilation) == ("max", (1, 1, 1))


class _Fuser:
    def __init__(self, nodes: Sequence[Node], outputs: Collection[int]) -> None:
        self.nodes, self.outputs = nodes, outputs
        self.users = users_of(nodes, outputs)
        self.fusion_of: dict[int, Fusion] = {}

    def fusions(self) -> list[Fusion]:
        fusions = []
        for value in sorted(self.users):
            if value not in self.fusion_of and not isinstance(self.nodes[value].operator, Input):
                fusions.append(fusion := Fusion(self.nodes[value], [value]))
                self._extend(fusion)
                self.fusion_of |= dict.fromkeys(fusion.values, fusion)
        fusions.sort(key=lambda fusion: fusion.result)
        for fusion in reversed(fusions):
            fusion.users = [self.fusion_of[user] for user in self.users[fusion.result]]
            fusion.in_prologue = self._fits_prologue(fusion)
        return fusions

    def _extend(self, fusion: Fusion) -> None:
        operator = fusion.head.operator
        if isinstance(operator, Convolution) and fusion.head.dtype != "float32":
            fusion.activation = self._absorb(fusion, _is_relu_like)
        elif isinstance(operator, Convolution):
            fusion.folded = self._absorb(fusion, _has_given_statistics)
            self._end(fusion, lambda each: isinstance(each, Activate))
            self._gather_moments(fusion)
        elif isinstance(operator, VolumeNorm):
            self._end(fusion, lambda each: _is_relu_like(each) or isinstance(each, Prelu))
            self._pool_first(fusion)
        elif isinstance(operator, Pointwise):
            self._chain(fusion)

    def _sole_user(self, value: int) -> int | None:
        users = self.users[value]
        return None if value in self.outputs or len(users) != 1 or users[0] in self.fusion_of else users[0]

    def _absorb(self, fusion: Fusion, accepts: Callable[[Any], bool]) -> Node | None:
        """Adds the only reader of its result to it, if that has such an operator."""
        user = self._sole_user(fusion.result)
        if user is None or not accepts(self.nodes[user].operator):
            return None
        fusion.values.append(user)
        return self.nodes[user]

    def _end(self, fusion: Fusion, is_fusable: Callable[[Any], bool]) -> None:
        fusion.added_first = self._add(fusion)
        fusion.activation = self._absorb(fusion, is_fusable)
        if fusion.activation and not fusion.added_first:
            self._add(fusion)

    def _add(self, fusion: Fusion) -> bool:
        if total := self._absorb(fusion, lambda each: isinstance(each, Sum)):
            (fusion.added,) = (each for each in total.inputs if each != fusion.values[-2])
        return total is not None

    def _chain(self, fusion: Fusion) -> None:
        words, inputs = len(fusion.head.operator.terms()[0]), len(fusion.head.inputs)
        while (user := self._sole_user(fusion.result)) is not None:
            if not isinstance((node := self.nodes[user]).operator, Pointwise):
                return
            formula, spans = node.operator.terms()
            at = node.inputs.index(fusion.result)
            words, inputs = len(formula) + (words - 1) * formula.count(*source(at)), inputs + len(spans) - 1
            if spans[at] != WHOLE or words > MOST_WORDS or inputs > MOST_INPUTS:
                return
            fusion.values.append(user)

    def _gather_moments(self, fusion: Fusion) -> None:
        for user in self.users[fusion.result] if len(fusion.values) == 1 and fusion.head.shape[1] > 1 else ():
            operator = self.nodes[user].operator
            if isinstance(operator, VolumeNorm) and operator.statistics == "item":
                fusion.moment_groups = operator.groups

    def _has_moments(self, norm: Node) -> bool:
        maker = self.fusion_of.get(norm.inputs[0])
        gathered = maker is not None and maker.moment_groups == norm.operator.groups
        return norm.operator.statistics == "given" or (norm.operator.statistics == "item" and gathered)

    def _pool_first(self, fusion: Fusion) -> None:
        last: Any = fusion.activation and fusion.activation.operator
        keeps_order = not last or (_is_relu_like(last) and last.activation.slope >= 0)
        rising = fusion.head.inputs[1] is None and keeps_order
        if rising and fusion.added is None and self._has_moments(fusion.head):
            fusion.pooled = self._absorb(fusion, _is_plain_max)

    def _fits_prologue(self, fusion: Fusion) -> bool:
        node, operator = fusion.head, fusion.head.operator
        if fusion.result in self.outputs or node.dtype != "float32" or node.shape[1] == 1:
            return False
        if isinstance(operator, VolumeNorm):
            plain = fusion.added is None and not fusion.pooled
            linear = not fusion.activation or _is_relu_like(fusion.activation.operator)
            possible = plain and linear and self._has_moments(node)
        elif isinstance(operator, Concatenation):
            possible = len(node.inputs) <= _MOST_PARTS
        elif isinstance(operator, Resampling):
            possible = bool(operator.repeats(self.nodes[node.inputs[0]].shape))
        else:  # overlapping tiles load each cell several times, which is too often for a curve
            possible = _is_relu_like(operator) and len(fusion.values) == 1
        return possible and all(self._loads(user, fusion) for user in fusion.users)

    def _loads(self, user: Fusion, fusion: Fusion) -> bool:
        node = user.head
        if isinstance(node.operator, Convolution):
            wide = self.nodes[node.inputs[1]].dtype == "float32"
            return wide and fusion.result != user.added and fusion.result not in node.inputs[1:]
        if isinstance(node.operator, VolumeNorm):  # a residual block's, of which this is the shortcut
            is_alike = node.operator == fusion.head.operator and not fusion.activation
            return is_alike and user.added == fusion.result != node.inputs[0] and self._has_moments(node)
        nested = isinstance(fusion.head.operator, Concatenation)
        return user.in_prologue and isinstance(node.operator, Concatenation | Resampling) and not nested


def fuse(nodes: Sequence[Node], outputs: Collection[int]) -> list[Fusion]:
    """In an order in which they can run. Nodes that no output depends on are left out."""
    return _Fuser(nodes, outputs).fusions()
