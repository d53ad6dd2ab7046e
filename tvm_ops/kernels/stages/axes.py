"""Stages of tensor expressions whose axes have names.

A compute describes one task. The task's place in its grid is a few free variables, so a stage has only the
axes that loop within a task. A stage reads another by those names, and a schedule finds loops by them.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tvm import ir, te, tirx

from tvm_ops.kernels.stages.markers import Expr, index, lowered, only_if, with_conditions_hidden
from tvm_ops.problem.sizes import Extent, is_open

Axes = dict[str, Extent]  # slowest first
WHOLE = "tvm_ops.whole"
_LETTERS = "ndhw"


def each(name: str, values: Sequence[Any]) -> dict[str, Any]:
    """One axis for each of depth, height and width, and with four values for the batch: name_d, name_h..."""
    letters = _LETTERS[len(_LETTERS) - len(values) :]
    return {f"{name}_{letter}": value for letter, value in zip(letters, values, strict=True)}


class At(dict[str, Any]):
    """A value for each axis: its index in a compute, or its loop in a schedule."""

    def __getattr__(self, axis: str) -> Any:
        try:
            return self[axis]
        except KeyError:
            raise AttributeError(f"there is no axis {axis!r} among {', '.join(self)}") from None

    def each(self, name: str) -> list[Any]:
        return [self[axis] for letter in _LETTERS if (axis := f"{name}_{letter}") in self]

    def moved(self, **indices: Expr) -> "At":
        return At(self | indices)


@dataclass(frozen=True, eq=False)
class Stage:
    """`over` holds the axes that it reduces."""

    tensor: Any
    axes: Axes
    over: Axes = field(default_factory=dict)

    @property
    def name(self) -> str:
        return str(self.tensor.op.name)

    def __call__(self, at: Mapping[str, Expr] = {}, /, **moved: Expr) -> Expr:
        """Its value at the indices that `at` has for its axes, except those `moved`."""
        return self.tensor(*(index(moved[axis] if axis in moved else at[axis]) for axis in self.axes))

    def named(self, loops: Sequence[Any]) -> At:
        """Its own loops, which are the innermost wherever it is placed."""
        names = [*self.axes, *self.over]
        return At(zip(names, loops[-len(names) :], strict=True))


def stage(
    name: str, axes: Axes, body: Callable[[At], Expr], over: Axes | None = None, whole_from: str = "",
    reducer: Any = te.sum,
) -> Stage:  # fmt: skip
    """`body` at each index, or its reduction `over` further axes.

    Wherever the stage is placed, its axes from `whole_from` on are computed in full, even if its consumers
    read only part of them. That keeps them a multiple of the vector width.
    """
    reduced = {axis: te.reduce_axis((index(0), index(extent)), axis) for axis, extent in (over or {}).items()}

    def indexed(*indices: Expr) -> Expr:
        value = body(At(zip(axes, indices, strict=True), **{axis: it.var for axis, it in reduced.items()}))
        value = with_conditions_hidden(value)
        return reducer(value, axis=list(reduced.values())) if reduced else value

    attrs = {WHOLE: len(axes) - list(axes).index(whole_from)} if whole_from else None
    shape = [index(extent) for extent in axes.values()]
    return Stage(te.compute(shape, indexed, name, varargs_names=list(axes), attrs=attrs), axes, over or {})


def memory(name: str, axes: Axes, dtype: str) -> Stage:
    """An operand of that name, or else scratch that launches share. Results reach it through `put`."""
    return Stage(te.placeholder([index(extent) for extent in axes.values()], dtype, name), axes)


OWN = "own_"


def own_memory(name: str, axes: Axes, dtype: str) -> Stage:
    """Scratch that only one task uses."""
    return memory(OWN + name, axes, dtype)


class Task(At):
    """The place of the task being described, in a grid of tasks that threads share out."""

    def __init__(self, **grid: Extent) -> None:
        super().__init__(
            {axis: index(0) if count == 1 else ir.Var(axis, "int64") for axis, count in grid.items()}
        )
        self.grid = grid


def flatten(coordinates: Sequence[Expr], extents: Sequence[Extent]) -> Expr:
    return sum(at * lowered(math.prod(extents[axis + 1 :])) for axis, at in enumerate(coordinates))


def unflatten(number: Expr, extents: Sequence[Extent]) -> list[Expr]:
    """Row-major coordinates. The first is not wrapped, so a number past the end stays out of range."""
    inner = [lowered(math.prod(extents[axis + 1 :])) for axis in range(len(extents))]
    first = next((axis for axis, extent in enumerate(extents) if extent != 1), 0)
    return [
        number // step if axis == first else index(0) if extent == 1 else number // step % lowered(extent)
        for axis, (extent, step) in enumerate(zip(extents, inner, strict=True))
    ]


def unflatten_unsigned(number: Expr, extents: Sequence[Extent]) -> list[Expr]:
    """The same, where nothing need be proved of the result. TVM cannot tell an open extent's sign, and
    spends seconds on the cases of a signed division."""
    rest = number.astype("uint64")
    found: list[Expr] = []
    first = next((axis for axis, extent in enumerate(extents) if extent != 1), 0)
    for extent in reversed(extents[first + 1 :]):
        divisor = index(extent).astype("uint64")
        found.insert(0, index(0) if extent == 1 else tirx.truncmod(rest, divisor).astype("int64"))
        rest = rest if extent == 1 else tirx.truncdiv(rest, divisor)
    return [*[index(0)] * first, rest.astype("int64"), *found]


def chosen(which: Expr, values: Sequence[Expr]) -> Expr:
    """values[which]. Unrolling the axis folds the selection away."""
    found = values[-1]
    for place in reversed(range(len(values) - 1)):
        found = tirx.Select(tirx.EQ(which, index(place)), values[place], found)
    return found


@dataclass(frozen=True)
class Coordinates:
    """A small table of unflattened numbers, since a division by an open size is too slow to repeat."""

    table: Stage
    extents: Sequence[Extent]

    @staticmethod
    def of(
        outer: Axes,
        entries: int,
        number: Callable[[At], Expr],
        extents: Sequence[Extent],
        used: Extent = None,
    ) -> "Coordinates":
        """Entry e holds the coordinates of `number` + e. Only so many may be `used`."""

        def coordinate(at: At) -> Expr:
            value = chosen(at.coordinate, unflatten_unsigned(number(at) + at.entry, extents))
            return only_if(at.entry < lowered(used) if is_open(used) else True, value)

        axes = outer | {"entry": entries, "coordinate": len(extents)}
        return Coordinates(stage("coordinates", axes, coordinate, whole_from="entry"), extents)

    def __call__(self, at: At, entry: Expr = 0) -> list[Expr]:
        first = next((axis for axis, extent in enumerate(self.extents) if extent != 1), 0)
        return [
            index(0) if extent == 1 and axis != first else self.table(at, entry=entry, coordinate=axis)
            for axis, extent in enumerate(self.extents)
        ]
