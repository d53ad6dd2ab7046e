"""What can be asked of all the convolutions of a model."""

from dataclasses import dataclass, replace

from tvm_ops.graph.open_program import OpenProgram
from tvm_ops.problem.arguments import one_of
from tvm_ops.problem.conv import PRECISIONS, Conv, in_precision

ALGORITHMS = ("auto", "direct")


@dataclass(frozen=True)
class Options:
    """The defaults ask for nothing. With no `precision`, only float16 and autocast allow half."""

    algorithm: str = "auto"
    precision: str | None = None

    @staticmethod
    def checked(algorithm: str = "auto", precision: str | None = None) -> "Options":
        return Options(
            one_of("algorithm", algorithm, ALGORITHMS),
            None if precision is None else one_of("precision", precision, PRECISIONS),
        )

    def within(self, outer: "Options") -> "Options":
        """These, and whatever only the outer ones ask for."""
        algorithm = outer.algorithm if self.algorithm == "auto" else self.algorithm
        return Options(algorithm, self.precision or outer.precision)

    def applied_to(self, source: OpenProgram) -> OpenProgram:
        steps = [
            step._replace(
                problem=in_precision(step.problem, self.precision or step.problem.precision),
                algorithm=step.algorithm if self.algorithm == "auto" else self.algorithm,
            )
            if isinstance(step.problem, Conv)
            else step
            for step in source.program.steps
        ]
        return replace(source, program=replace(source.program, steps=steps))
