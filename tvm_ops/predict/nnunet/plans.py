"""What a model's plans.json and dataset.json ask for. Whatever we cannot match is refused by name."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tvm_ops.predict.cases import ENDINGS
from tvm_ops.predict.scans import READERS
from tvm_ops.problem import arguments

_NORMALIZATIONS = tuple(f"{kind}Normalization" for kind in ("CT", "ZScore", "No", "RescaleTo01", "RGBTo01"))
_DEFAULT, _TORCH, _NONE = "resample_data_or_seg_to_shape", "resample_torch_fornnunet", "no_resampling_hack"
# The orders within slices and across thick ones, by what is resampled.
_ORDERS = {"data": ((0, 1, 3), (0, 1, 3)), "seg": ((0, 1), (0,)), "probabilities": ((1,), (0, 1))}
_ANISOTROPY = 3


class Resampler(NamedTuple):
    order: int
    order_apart: int  # across thick slices
    force_apart: bool | None
    anisotropy: float  # the ratio of spacings past which slices are thick
    by_torch: bool  # which settles ties between labels in its own way

    def apart(self, spacing: Sequence[float], new_spacing: Sequence[float]) -> int | None:
        """The axis of thick slices, which is resampled apart from the other two."""
        if self.force_apart is None:
            uneven = [each for each in (spacing, new_spacing) if max(each) / min(each) > self.anisotropy]
        else:
            uneven = [spacing] if self.force_apart else []
        axes = [axis for each in uneven[:1] for axis in range(3) if each[axis] == max(each)]
        return axes[0] if len(axes) == 1 else None


class Normalization(NamedTuple):
    scheme: str
    masked: bool  # whether it leaves out the zeros around the body
    ct: tuple[float, ...]  # the least and the most that are kept, the mean and the standard deviation


@dataclass(frozen=True)
class Recipe:
    """One configuration. Its axes are the reader's after `transpose`, and a 2D network has the last two."""

    transpose: tuple[int, ...]
    spacing: tuple[float, ...]
    patch: tuple[int, ...]
    mirror: tuple[int, ...]
    normalizations: tuple[Normalization, ...]
    resamples: bool
    data: Resampler
    logits: Resampler
    previous: Resampler | None  # for the mask from a cascade's previous stage
    foreground: tuple[int, ...]
    regions: tuple[int, ...] | None  # the label of each of the network's outputs, if they overlap

    @property
    def classes(self) -> int:
        return len(self.regions) if self.regions else 1 + len(self.foreground)

    @property
    def inputs(self) -> int:
        return len(self.normalizations) + (len(self.foreground) if self.previous else 0)


class Plans:
    """`source` names the model in errors."""

    def __init__(self, source: str, plans: dict[str, Any], dataset: dict[str, Any]) -> None:
        self.source, self.plans, self.dataset = source, plans, dataset
        with self._reading():
            self.reader = READERS[_known("reader", plans["image_reader_writer"], READERS)]
            self.ending = _known("file ending", dataset["file_ending"].lower(), ENDINGS)
            self.channels = len(dataset["modality" if "modality" in dataset else "channel_names"])
            _known("label manager", plans.get("label_manager", "LabelManager"), ["LabelManager"])

    def recipe(self, configuration: str, mirror: Sequence[int]) -> Recipe:
        """Both arguments come from a checkpoint."""
        with self._reading():
            own = self._inherited(configuration)
            _known("preprocessor", own["preprocessor_name"], ["DefaultPreprocessor"])
            rank = arguments.integer("the number of the patch's axes", len(own["patch_size"]), 2, 3)
            spacing = tuple(arguments.real("spacing", each) for each in own["spacing"])
            if len(spacing) != rank or min(spacing) <= 0:
                raise ValueError(f"spacing must be {rank} positive numbers, not {own['spacing']}")
            transpose = tuple(self.plans["transpose_forward"])
            if [transpose[axis] for axis in self.plans["transpose_backward"]] != [0, 1, 2]:
                raise ValueError("transpose_backward does not undo transpose_forward")
            resamples = own["resampling_fn_data"] != _NONE
            kinds = ("data", "probabilities", *(["seg"] if own.get("previous_stage") else []))
            if resamples and any(own[f"resampling_fn_{kind}"] == _NONE for kind in kinds):
                raise ValueError(f"the resampler {_NONE!r} is supported only if the data has it too")
            return Recipe(
                transpose,
                spacing,
                arguments.whole_shape("patch_size", own["patch_size"], rank),
                tuple(arguments.integer("a mirrored axis", axis, 0, rank - 1) for axis in mirror),
                tuple(self._normalization(own, channel) for channel in range(self.channels)),
                resamples,
                _resampler(own, "data"),
                _resampler(own, "probabilities"),
                _resampler(own, "seg") if "seg" in kinds else None,
                *self._labels(),
            )

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except KeyError as error:
            raise ValueError(f"{self.source}: plans.json or dataset.json lacks the entry {error}") from None
        except (AttributeError, IndexError, TypeError) as error:
            raise ValueError(f"{self.source}: plans.json or dataset.json is malformed: {error}") from None
        except ValueError as error:
            raise ValueError(f"{self.source}: {error}") from None

    def _inherited(self, name: str, heirs: tuple[str, ...] = ()) -> dict[str, Any]:
        if name in heirs:
            raise ValueError(f"the configuration {name!r} inherits from itself")
        own = self.plans["configurations"][name]
        return self._inherited(own["inherits_from"], (*heirs, name)) | own if "inherits_from" in own else own

    def _normalization(self, own: dict[str, Any], channel: int) -> Normalization:
        scheme = _known("normalisation", own["normalization_schemes"][channel], _NORMALIZATIONS)
        if scheme != "CTNormalization":
            masked = scheme == "ZScoreNormalization" and bool(own["use_mask_for_norm"][channel])
            return Normalization(scheme, masked, ())
        older, newer = (f"foreground_intensity_properties_{end}" for end in ("by_modality", "per_channel"))
        found = self.plans[older if older in self.plans and newer not in self.plans else newer][str(channel)]
        keys = ("percentile_00_5", "percentile_99_5", "mean", "std")
        return Normalization(scheme, False, tuple(arguments.real(key, found[key]) for key in keys))

    def _labels(self) -> tuple[tuple[int, ...], tuple[int, ...] | None]:
        named = (each for name, each in self.dataset["labels"].items() if name != "ignore")
        groups = [list(map(int, each if isinstance(each, list) else [each])) for each in named]
        foreground = tuple(sorted({label for group in groups for label in group} - {0}))
        if max(map(len, groups)) == 1:
            return foreground, None
        order = tuple(
            arguments.integer("regions_class_order", int(each), 0, 2**16 - 1)
            for each in self.dataset["regions_class_order"]
        )
        if len(order) != sum(map(any, groups)):
            raise ValueError("regions_class_order must have one label for each region")
        return foreground, order


def _resampler(own: dict[str, Any], kind: str) -> Resampler:
    name = _known("resampler", own[f"resampling_fn_{kind}"], (_DEFAULT, _TORCH, _NONE))
    given = own[f"resampling_fn_{kind}_kwargs"]
    if name == _NONE:
        return Resampler(1, 0, False, _ANISOTROPY, False)

    def option(key: str, default: Any, supported: Collection[Any]) -> Any:
        return _known(f"{kind} resampler's {key}", given.get(key, default), supported)

    common = ("is_seg", "force_separate_z", "separate_z_anisotropy_threshold")
    option("is_seg", False, [kind == "seg"])
    anisotropy = arguments.real(common[2], given.get(common[2], _ANISOTROPY))
    if name == _DEFAULT:
        keys: tuple[str, ...] = ("order", "order_z")
        orders = option("order", 3, _ORDERS[kind][0]), option("order_z", 0, _ORDERS[kind][1])
    else:
        keys, orders = ("mode", "aniso_axis_mode", "memefficient_seg_resampling", "num_threads"), (1, 0)
        option("mode", "linear", ["linear"])
        option("aniso_axis_mode", "nearest-exact", ["nearest-exact"])
        if kind == "seg":
            option("memefficient_seg_resampling", False, [False])
    for key in given:
        _known(f"option of {name}", key, (*common, *keys))
    forced = option("force_separate_z", False if name == _DEFAULT else None, [None, False, True])
    return Resampler(*orders, forced, anisotropy, name == _TORCH)


def _known(what: str, value: Any, supported: Collection[Any]) -> Any:
    if value not in supported:
        listed = ", ".join(map(str, supported))
        raise ValueError(f"the {what} {value!r:.100} is not supported, only {listed}")
    return value
