"""How a problem is to be solved."""

from collections.abc import Mapping
from dataclasses import dataclass

Knobs = Mapping[str, int]
HALF_WINOGRAD = "winograd_half"  # named here, since a warm process imports no algorithm


@dataclass(frozen=True)
class Plan:
    """An algorithm's name and its knobs. With a problem and a machine, it fixes a kernel's code."""

    algorithm: str
    settings: tuple[tuple[str, int], ...]

    @staticmethod
    def of(algorithm: str, knobs: Knobs) -> "Plan":
        return Plan(algorithm, tuple(sorted(knobs.items())))

    @property
    def knobs(self) -> dict[str, int]:
        return dict(self.settings)
