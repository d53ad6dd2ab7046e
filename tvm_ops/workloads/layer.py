"""An operator with its shapes and options: one entry of a workload file.

A call builds a Layer too and runs that layer's Problem, so a file describes exactly what calls run.
To add an operator, subclass Layer with `ops` and list it in registry.py.
"""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from tvm_ops.problem import arguments
from tvm_ops.problem.base import Problem
from tvm_ops.problem.conv import in_precision

ALGORITHM_FAMILIES = ("auto", "direct", "winograd")


@dataclass(frozen=True, kw_only=True)
class Layer(ABC):
    """Field names are the keys of the stored format: add fields with defaults, and never rename one."""

    ops: ClassVar[tuple[str, ...]]

    name: str = ""
    family: str = ""
    op: str
    passes: tuple[str, ...] | None = None  # None is all that the layer has
    algorithm: str = "auto"

    def __post_init__(self) -> None:
        self.parse("name", arguments.text)
        self.parse("family", arguments.text)
        self.parse("algorithm", arguments.one_of, ALGORITHM_FAMILIES)
        self.normalise()
        if self.passes is not None:
            given = self.passes if arguments.is_sequence(self.passes) else [self.passes]
            wanted = {arguments.one_of("passes", which, self.all_passes) for which in given}
            if not wanted:
                raise ValueError(f"passes must name at least one of {', '.join(self.all_passes)}")
            self.assign("passes", tuple(which for which in self.all_passes if which in wanted))
        first = self.problem((self.passes or self.all_passes)[0])  # later passes have no other shapes
        for operand in (*first.inputs, *first.outputs):
            arguments.check_fits(operand.name, operand.shape)

    @abstractmethod
    def normalise(self) -> None:
        """Checks each field and gives it its one spelling, through `parse` and `assign`."""

    @property
    @abstractmethod
    def all_passes(self) -> tuple[str, ...]:
        """Every pass that this layer has, "forward" first."""

    @abstractmethod
    def problem(self, which: str) -> Problem:
        """What one pass computes."""

    @property
    def problems(self) -> dict[str, Problem]:
        """The wanted passes, by name."""
        return {which: self.problem(which) for which in self.passes or self.all_passes}

    def algorithm_of(self, which: str) -> str:
        """The family that a pass must run."""
        return self.algorithm

    def in_precision(self, precision: str) -> Self:
        """Only a convolution has one."""
        return self

    def operand_names(self, which: str) -> list[str]:
        """What a user would call the inputs and outputs of a pass's problem, in that order."""
        problem = self.problem(which)
        return [operand.name for operand in (*problem.inputs, *problem.outputs)]

    @property
    def rank(self) -> int:
        """Of an operator whose name ends in 1d, 2d or 3d."""
        return int(self.op[-2])

    def assign(self, field: str, value: Any) -> None:
        object.__setattr__(self, field, value)

    def parse(self, field: str, parser: Callable[..., Any], *limits: Any) -> None:
        """Replaces a field by parser(field, value, *limits). None stays where it is the default."""
        value = getattr(self, field)
        if value is not None or self.__dataclass_fields__[field].default is not None:
            self.assign(field, parser(field, value, *limits))

    def to_json(self) -> dict[str, Any]:
        """Fields at their defaults are left out."""
        values = {field: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {field.name: value for field, value in values.items() if value != field.default}


@dataclass(frozen=True, kw_only=True)
class KernelLayer(Layer):
    """A Problem that no public function describes, such as a fused kernel of a PyTorch model."""

    ops = ("kernel",)
    all_passes = ("run",)

    op: str = "kernel"
    computes: Problem

    def normalise(self) -> None:
        if not isinstance(self.computes, Problem):
            self.assign("computes", problem_of("computes", self.computes))

    def problem(self, which: str) -> Problem:
        return self.computes

    def in_precision(self, precision: str) -> Self:
        return dataclasses.replace(self, computes=in_precision(self.computes, precision))

    def to_json(self) -> dict[str, Any]:
        return {"op": self.op, **super().to_json(), "computes": self.computes.to_json()}


def problem_of(name: str, fields: Any) -> Problem:
    """Problem.from_json for text that a user may have edited."""
    try:
        problem = Problem.from_json(fields)
        hash(problem)
        for operand in (*problem.inputs, *problem.outputs):
            if not all(type(extent) is int and extent > 0 for extent in operand.shape) or not operand.nbytes:
                raise ValueError(f"{operand.name} has shape {operand.shape}")
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"{name} does not describe a kernel: {error!r}") from None
    return problem
