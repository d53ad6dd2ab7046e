"""Groups nodes into tasks, each of which makes at most one pass over memory. Sizes play no part in it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tvm_ops.graph.convolution import Convolution
from tvm_ops.graph.movement import Concatenation, Padding, Resampling
from tvm_ops.graph.network import Input, Node
from tvm_ops.graph.normalization import VolumeNorm
from tvm_ops.graph.pointwise import WHOLE, Activate, Pointwise, Prelu, Sum
from tvm_ops.graph.pooling import WindowPooling
from tvm_ops.problem.formula import MOST_INPUTS, MOST_WORDS, source

_MOST_PARTS = 4  # of a concatenation that is read in place; each is more code in the convolution's kernel


@dataclass(eq=False)
class Task:
    """The node `head`, and those after it that its kernel applies before it stores."""

    head: Node
    values: list[int]  # all of its nodes in order, of which only the last is stored
    folded: Node | None = None  # a normalisation by given statistics
    added: int | None = None  # a residual
    added_first: bool = False  # before the activation
    activation: Node | None = None
    pooled: Node | None = None  # a maximum, which is taken first since the rest keeps the order of values
    moment_groups: int = 0  # of the statistics that a convolution gathers for the normalisation after it
    loaded: bool = False  # then it has no kernel, and the convolutions that read it apply it as they load
    users: list["Task"] = field(default_factory=list, repr=False)

    @property
    def result(self) -> int:
        return self.values[-1]

    @property
    def residual(self) -> Any:
        return None if self.added is None else "before" if self.added_first else "after"


def users_of(nodes: Sequence[Node], outputs: Collection[int]) -> dict[int, list[int]]:
    """For each value that the outputs depend on, the nodes that read it."""
    users: dict[int, list[int]] = {value: [] for value in outputs}
    for value in reversed(range(len(nodes))):
        for read in nodes[value].inputs if value in users else ():
            if read is not None:
                users.setdefault(read, []).append(value)
    return users


def _is_straight(operator: Any) -> bool:
    return isinstance(operator, Activate) and operator.activation.slope is not None


class _Fuser:
    def __init__(self, nodes: Sequence[Node], outputs: Collection[int], basic: bool) -> None:
        self.nodes, self.outputs, self.basic = nodes, outputs, basic
        self.users = users_of(nodes, outputs)
        self.task_of: dict[int, Task] = {}

    def tasks(self) -> list[Task]:
        tasks = []
        for value in sorted(self.users):
            if value not in self.task_of and not isinstance(self.nodes[value].operator, Input):
                tasks.append(task := Task(self.nodes[value], [value]))
                self._extend(task)
                self.task_of |= dict.fromkeys(task.values, task)
        tasks.sort(key=lambda task: task.result)
        for task in reversed(tasks):
            task.users = [self.task_of[user] for user in self.users[task.result]]
            task.loaded = not self.basic and self._can_be_loaded(task)
        return tasks

    def _extend(self, task: Task) -> None:
        operator, full = task.head.operator, not self.basic and task.head.dtype == "float32"
        if isinstance(operator, Convolution):
            self._fold(task)
            if not full:
                self._activate(task, _is_straight)
                return
            self._end(task, lambda each: isinstance(each, Activate))
            self._gather_moments(task)
        elif isinstance(operator, VolumeNorm):
            self._end(task, lambda each: _is_straight(each) or isinstance(each, Prelu))
            self._pool_first(task)
        elif isinstance(operator, Pointwise):
            self._chain(task)

    def _sole_user(self, value: int, kind: Any = object) -> Any:
        users = self.users[value]
        if value in self.outputs or len(users) != 1 or users[0] in self.task_of:
            return None
        return users[0] if isinstance(self.nodes[users[0]].operator, kind) else None

    def _fold(self, task: Task) -> None:
        user = self._sole_user(task.result, VolumeNorm)
        if user is None or self.nodes[user].operator.statistics != "given" or task.head.dtype != "float32":
            return
        if not self.basic or self._sole_user(user, Sum) is None:  # else the normalisation takes the residual
            task.folded = self.nodes[user]
            task.values.append(user)

    def _end(self, task: Task, is_fusable: Any) -> None:
        task.added_first = self._add(task)
        if self._activate(task, is_fusable) and not task.added_first:
            self._add(task)

    def _activate(self, task: Task, is_fusable: Any) -> bool:
        user = self._sole_user(task.result)
        if user is None or not is_fusable(self.nodes[user].operator):
            return False
        task.activation = self.nodes[user]
        task.values.append(user)
        return True

    def _add(self, task: Task) -> bool:
        if (user := self._sole_user(task.result, Sum)) is not None:
            (task.added,) = (each for each in self.nodes[user].inputs if each != task.result)
            task.values.append(user)
        return user is not None

    def _chain(self, task: Task) -> None:
        words, inputs = len(task.head.operator.terms()[0]), len(task.head.inputs)
        while (user := self._sole_user(task.result, Pointwise)) is not None:
            node = self.nodes[user]
            formula, spans = node.operator.terms()
            at = node.inputs.index(task.result)
            words, inputs = len(formula) + (words - 1) * formula.count(*source(at)), inputs + len(spans) - 1
            if spans[at] != WHOLE or words > MOST_WORDS or inputs > MOST_INPUTS:
                return
            task.values.append(user)

    def _gather_moments(self, task: Task) -> None:
        for user in self.users[task.result] if len(task.values) == 1 and task.head.shape[1] > 1 else ():
            operator = self.nodes[user].operator
            if isinstance(operator, VolumeNorm) and operator.statistics == "item":
                task.moment_groups = operator.groups

    def _has_moments(self, norm: Node) -> bool:
        maker = self.task_of.get(norm.inputs[0])
        gathered = maker is not None and maker.moment_groups == norm.operator.groups
        return norm.operator.statistics == "given" or (norm.operator.statistics == "item" and gathered)

    def _pool_first(self, task: Task) -> None:
        user, bend = self._sole_user(task.result, WindowPooling), task.activation
        if self.basic or user is None or task.added is not None or not self._has_moments(task.head):
            return
        rising = task.head.inputs[1] is None and (
            not bend or (_is_straight(bend.operator) and bend.operator.activation.slope >= 0)
        )
        pool = self.nodes[user].operator
        if rising and pool.kind == "max" and pool.dilation == (1, 1, 1):
            task.pooled = self.nodes[user]
            task.values.append(user)

    def _can_be_loaded(self, task: Task) -> bool:
        node, operator = task.head, task.head.operator
        if task.result in self.outputs or node.dtype != "float32" or node.shape[1] == 1:
            return False
        if isinstance(operator, VolumeNorm):
            plain = task.added is None and not task.pooled
            bent = not task.activation or _is_straight(task.activation.operator)
            possible = plain and bent and self._has_moments(node)
        elif isinstance(operator, Concatenation):
            possible = len(node.inputs) <= _MOST_PARTS
        elif isinstance(operator, Resampling):
            possible = bool(operator.repeats(self.nodes[node.inputs[0]].shape))
        else:  # overlapping tiles load each cell several times, which is too often for a curve
            possible = _is_straight(operator) and len(task.values) == 1
        return possible and all(self._loads(user, task) for user in task.users)

    def _loads(self, user: Task, task: Task) -> bool:
        node = user.head
        if isinstance(node.operator, Convolution):
            wide = self.nodes[node.inputs[1]].dtype == "float32"
            return wide and task.result != user.added and task.result not in node.inputs[1:]
        nested = isinstance(task.head.operator, Concatenation)
        return user.loaded and isinstance(node.operator, Concatenation | Resampling) and not nested


def without_empty_padding(nodes: Sequence[Node]) -> list[Node]:
    """U-Nets pad to fit each skip connection, mostly by nothing. Readers then take the unpadded volume."""
    found, unpadded = [], dict[int, int]()
    for value, node in enumerate(nodes):
        if not unpadded.keys().isdisjoint(node.inputs):
            node = node._replace(inputs=tuple(unpadded.get(each, each) for each in node.inputs))
        if isinstance(node.operator, Padding) and node.operator.is_empty:
            unpadded[value] = node.inputs[0]
        found.append(node)
    return found


def without_zero_padding(nodes: Sequence[Node]) -> list[Node]:
    """Each convolution does for itself any padding with zeros that comes just before it."""
    found = list(nodes)
    for value, node in enumerate(nodes):
        convolves = isinstance(node.operator, Convolution) and not node.operator.transposed
        if convolves and isinstance(pad := nodes[node.inputs[0]].operator, Padding) and pad.adds_zeros:
            before: Any = tuple(map(int.__add__, pad.before, node.operator.before))
            after: Any = tuple(map(int.__add__, pad.after, node.operator.after))
            operator, x = replace(node.operator, before=before, after=after), nodes[node.inputs[0]].inputs[0]
            found[value] = node._replace(operator=operator, inputs=(x, *node.inputs[1:]))
    return found


def fuse(nodes: Sequence[Node], outputs: Collection[int], basic: bool = False) -> list[Task]:
    """In an order in which they can run. Nodes that no output depends on are left out.

    With `basic`, tasks are those that the bundles of release 0.1 hold kernels for.
    """
    return _Fuser(nodes, outputs, basic).tasks()
