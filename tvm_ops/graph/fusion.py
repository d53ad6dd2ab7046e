"""Groups nodes into tasks, each of which makes one pass over memory. Sizes play no part in it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from tvm_ops.graph.convolution import Convolution
from tvm_ops.graph.network import Input, Node
from tvm_ops.graph.normalization import VolumeNorm
from tvm_ops.graph.pointwise import Activate, Prelu, Sum


@dataclass
class Task:
    """The node `head`, and those after it that its kernel applies before it stores."""

    head: Node
    values: list[int]  # all of its nodes in order, of which only the last is stored
    folded: Node | None = None  # a normalisation by given statistics
    added: int | None = None  # a residual
    added_first: bool = False  # before the activation
    activation: Node | None = None
    users: list["Task"] = field(default_factory=list, repr=False)

    @property
    def result(self) -> int:
        return self.values[-1]


def users_of(nodes: Sequence[Node], outputs: Collection[int]) -> dict[int, list[int]]:
    """For each value that the outputs depend on, the nodes that read it."""
    users: dict[int, list[int]] = {value: [] for value in outputs}
    for value in reversed(range(len(nodes))):
        for source in nodes[value].inputs if value in users else ():
            if source is not None:
                users.setdefault(source, []).append(value)
    return users


class _Fuser:
    def __init__(self, nodes: Sequence[Node], outputs: Collection[int]) -> None:
        self.nodes, self.outputs, self.users = nodes, outputs, users_of(nodes, outputs)
        self.task_of: dict[int, Task] = {}

    def tasks(self) -> list[Task]:
        tasks = []
        for value in sorted(self.users):
            if value not in self.task_of and not isinstance(self.nodes[value].operator, Input):
                tasks.append(task := Task(self.nodes[value], [value]))
                self._extend(task)
                self.task_of |= dict.fromkeys(task.values, task)
        for task in tasks:
            task.users = [self.task_of[user] for user in self.users[task.result]]
        return sorted(tasks, key=lambda task: task.result)

    def _extend(self, task: Task) -> None:
        operator = task.head.operator
        if isinstance(operator, Convolution):
            self._fold(task)
            self._activate(task, Activate)
        elif isinstance(operator, VolumeNorm):
            task.added_first = self._add(task)
            if self._activate(task, (Activate, Prelu)) and not task.added_first:
                self._add(task)

    def _sole_user(self, value: int, kinds: Any) -> int | None:
        users = self.users[value]
        if value in self.outputs or len(users) != 1 or users[0] in self.task_of:
            return None
        return users[0] if isinstance(self.nodes[users[0]].operator, kinds) else None

    def _fold(self, task: Task) -> None:
        user = self._sole_user(task.result, VolumeNorm)
        if user is None or self.nodes[user].operator.statistics != "given" or task.head.dtype != "float32":
            return
        # Before a residual, the normalisation's own kernel does all three jobs in one pass.
        if self._sole_user(user, Sum) is None:
            task.folded = self.nodes[user]
            task.values.append(user)

    def _activate(self, task: Task, kinds: Any) -> bool:
        if (user := self._sole_user(task.result, kinds)) is None:
            return False
        operator = self.nodes[user].operator
        if isinstance(operator, Activate) and operator.activation.slope is None:
            return False
        task.activation = self.nodes[user]
        task.values.append(user)
        return True

    def _add(self, task: Task) -> bool:
        if (user := self._sole_user(task.result, Sum)) is not None:
            (task.added,) = (each for each in self.nodes[user].inputs if each != task.result)
            task.values.append(user)
        return user is not None


def fuse(nodes: Sequence[Node], outputs: Collection[int], basic: bool = False) -> list[Task]:
    """In an order in which they can run. Nodes that no output depends on are left out."""
    return _Fuser(nodes, outputs).tasks()
