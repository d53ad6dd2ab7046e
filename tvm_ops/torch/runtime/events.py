"""The profile of a call, for `report`."""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass(slots=True)
class Event:
    """One operator of PyTorch's, or several that one kernel of ours served."""

    operation: str
    shape: Sequence[int]
    operands: Sequence[int]  # the ids of its tensors, among which are the parameters that name it
    reason: str | None = None
    seconds: float = 0.0
    algorithms: list[str] = field(default_factory=list)
    backward_seconds: float = 0.0


event_log: ContextVar[list[Event] | None] = ContextVar("event_log", default=None)  # every call adds to it
