"""Sizes that a model or a layer takes, found by trying many at once."""

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tvm_ops.graph.open_program import Requirement
from tvm_ops.problem.sizes import Extent, evaluator

# The lengths that are tried on each axis: all short ones, and some around each further power of two.
_LENGTHS = np.array(
    sorted({*range(1, 1100), *((1 << bits) + by for bits in range(11, 31) for by in range(64))}), float
)
_DRAWS, _MOST_ITEMS = 3000, 16
USUAL_VOLUMES = tuple(edge**3 for edge in (64, 96, 128, 192, 256))  # of an input


class Samples:
    """Rows of a program's arguments, as floats: those cannot wrap round, and are exact where it counts."""

    def __init__(self, rows: Any) -> None:
        self.rows = np.asarray(rows, float)
        operators: Any = {
            "quotient": lambda a, b: np.floor_divide(a, np.maximum(b, 1)),
            "smaller": np.minimum,
        }
        self._evaluate: Callable[[Extent], Any] = functools.cache(evaluator(list(self.rows.T), operators))

    def values(self, extent: Extent) -> np.ndarray:
        return np.broadcast_to(self._evaluate(extent), len(self.rows))

    def where(self, conditions: Iterable[Extent]) -> np.ndarray:
        """In which rows none of these is negative."""
        found = np.ones(len(self.rows), bool)
        for condition in conditions:
            found &= self.values(condition) >= 0
        return found

    def evaluator(self, row: int) -> Callable[[Extent], int]:
        return lambda extent: int(self.values(extent)[row])


class Sampler:
    def __init__(self, shapes: Sequence[Sequence[int | str]], requirements: Sequence[Requirement]) -> None:
        """The arguments are the axes of these shapes, in which an open one has a name."""
        self._first, self._requirements = shapes[0], requirements
        axes = [(axis, size) for shape in shapes for axis, size in enumerate(shape)]
        self._fixed = np.array([size if isinstance(size, int) else 1 for _, size in axes], float)
        # The open axes at one place in several inputs mostly have to agree.
        self._groups: dict[int, list[int]] = collections.defaultdict(list)
        for slot, (axis, size) in enumerate(axes):
            if not isinstance(size, int):
                self._groups[axis].append(slot)
        self._edges = [slot for axis, slots in self._groups.items() if axis for slot in slots]

    def usual(self, asked: Sequence[Sequence[int]]) -> np.ndarray:
        """For each usual volume the nearest row with equal edges, of the fewest items that it takes if any.

        An axis that the model keeps short, or at another batch, stays as in the first row that is `asked`.
        """
        base, edges = self._fixed.copy(), self._edges
        for row in self._taken(np.array(asked[:1], float)) if asked else ():
            held = [
                slot
                for slots in self._groups.values()
                if self._taken(self._swept(row, slots))[:, slots].max(initial=0) < 2 * row[slots].max()
                for slot in slots
            ]
            # Edges that must equal each other only seem held.
            edges = [slot for slot in edges if slot not in held] or edges
            base[held] = row[held]
        rows = self._of_fewest_items(self._swept(base, edges))
        own = rows[:, : len(self._first)]
        channels = next((size for size in self._first[1:] if isinstance(size, int)), 1)
        positions = own.prod(axis=1) / channels
        return rows[[np.abs(np.log(positions / volume)).argmin() for volume in USUAL_VOLUMES]]

    def varied(self, known: np.ndarray) -> np.ndarray:
        """Rows of every kind that the model takes, given some `known` ones. Those with no short edge come
        first, since their classes are the most general."""
        base, random = known[0], np.random.default_rng(0)
        # With no size that it is known to take, every size has to be provided for.
        taken = functools.partial(self._taken, equalities=len(self._taken(known[:1])) > 0)
        found, drawn = [taken(known)], np.tile(base, (_DRAWS, 1))
        for slots in self._groups.values():
            found += [taken(self._swept(base, [slot])) for slot in slots if len(slots) > 1]
            found.append(swept := taken(self._swept(base, slots)))
            # Evenly in the logarithm of the rank, so that the shortest lengths meet each other often.
            ranks = np.exp(random.uniform(0, np.log(len(swept) + 1), _DRAWS)).astype(int) - 1
            drawn[:, slots] = swept[ranks][:, slots] if len(swept) else base[slots]
        if any(len(slots) > 1 for slots in self._groups.values()):  # one input may broadcast against another
            found.append(taken(np.where(random.random(drawn.shape) < 0.5, self._fixed, drawn)))
        rows = np.unique(np.concatenate([*found, taken(drawn)]), axis=0)
        edges = rows[:, self._edges]
        shortest = edges.min(axis=1, initial=np.inf)
        return rows[np.lexsort((edges.max(axis=1, initial=0), -shortest))]

    def _of_fewest_items(self, rows: np.ndarray) -> np.ndarray:
        """A model may take its batch in pairs. The rows stay as they are if it takes none."""
        more, batch = rows.copy(), self._groups.get(0, [])
        for items in range(1, _MOST_ITEMS + 1 if batch else 2):
            more[:, batch] = np.maximum(rows[:, batch], items)
            if len(taken := self._taken(more)):
                return taken
        return rows

    def _swept(self, base: np.ndarray, slots: list[int]) -> np.ndarray:
        rows = np.tile(base, (len(_LENGTHS), 1))
        rows[:, slots] = _LENGTHS[:, None]
        return rows

    def _taken(self, rows: np.ndarray, equalities: bool = True) -> np.ndarray:
        samples, met = Samples(rows), np.ones(len(rows), bool)
        for left, right, equal, _ in self._requirements:
            if equalities or not equal:
                met &= (np.equal if equal else np.less_equal)(samples.values(left), samples.values(right))
        return rows[met]
