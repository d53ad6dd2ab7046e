"""A trained model: its plans, and the networks of the folds that were chosen."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path

from tvm_ops.models.model import Model
from tvm_ops.predict.nnunet.plans import Plans, Recipe
from tvm_ops.problem import arguments

CHECKPOINT = "checkpoint_final.pth"
Folds = int | str | Iterable[int | str] | None


class TrainedModel(ABC):
    """It is quick to make. `load` does the slow work."""

    plans: Plans
    folds: list[str]

    def load(self, probabilities: bool, progress: bool) -> tuple[Recipe, Sequence[Model]]:
        """With all kernels at hand, and those for `probabilities` if they are asked for."""
        recipe, networks = self._load(probabilities, progress)
        for network in networks[1:]:
            network.share_workspace(networks[0])
        return recipe, networks

    @abstractmethod
    def _load(self, probabilities: bool, progress: bool) -> tuple[Recipe, Sequence[Model]]: ...

    def close(self) -> None:  # noqa: B027
        """Undoes what `load` did to this process."""


def chosen_folds(source: Path, asked: Folds, held: Sequence[str]) -> list[str]:
    """By default the numbered ones, or else the one that was trained on all cases."""
    if asked is None:
        return [fold for fold in held if fold != "all"] or list(held)
    folds = [str(each) for each in ([asked] if isinstance(asked, int | str) else asked)]
    folds = [str(int(each)) if each.isdecimal() else each for each in folds]
    if not folds:
        raise ValueError("folds must name at least one fold")
    for fold in folds:
        if fold not in held:
            raise ValueError(f"{source} has no fold {arguments.shown(fold)}, only {', '.join(held)}")
    return folds
