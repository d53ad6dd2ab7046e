"""What is worked out from a choice of kernels, and so holds only until records or bundles change."""

import weakref
from typing import Any, TypeVar

K = TypeVar("K")
V = TypeVar("V")

MAX_SOLVERS = 512
_memos: weakref.WeakValueDictionary[int, "Memo[Any, Any]"] = weakref.WeakValueDictionary()


class Memo(dict[K, V]):
    """Not an lru_cache, since a value is made from more than its key. Past `most`, the oldest go."""

    def __init__(self, most: int = MAX_SOLVERS) -> None:
        self._most, _memos[id(self)] = most, self

    def put(self, key: K, value: V) -> V:
        self[key] = value
        for old in list(self)[: -self._most]:
            self.pop(old, None)
        return value


def clear_memos() -> None:
    for reference in _memos.valuerefs():
        if memo := reference():
            memo.clear()
