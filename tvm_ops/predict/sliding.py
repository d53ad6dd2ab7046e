"""`tvm_ops.sliding_window`: any model over a large volume, with the windows and weights of MONAI."""

import functools
import operator
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from tvm_ops.models.model import Model
from tvm_ops.predict import kernels
from tvm_ops.predict.progress import progress_bar
from tvm_ops.predict.resampling import check_real, check_scan, in_3d
from tvm_ops.predict.taps import Taps
from tvm_ops.predict.windows import Network, Windows, predict
from tvm_ops.problem import arguments
from tvm_ops.problem.base import Problem
from tvm_ops.runtime.arrays import Form, as_array, numpy_dtype

BLENDS = ("gaussian", "constant")
_SIGMA = 0.125  # of the patch
_LEAST_WEIGHT = 1e-3


def sliding_window(
    model: Any, x: Any, patch: int | Sequence[int], *, overlap: float | Sequence[float] = 0.5,
    blend: str = "gaussian", mirror: int | Sequence[int] = (), labels: bool = False,
    size: int | Sequence[int] | None = None, progress: bool = True,
) -> np.ndarray:  # fmt: skip
    """The weighted mean of a model, or of a list of them, over the windows of x (N, C, *spatial).

    A model is a loaded one, a PyTorch module or a function of arrays. It also runs on every mirror image
    along the spatial axes in `mirror`, counted from 0. `size` resamples the logits linearly. The result is
    float32 (N, classes, *size), or with `labels` its argmax (N, *size), which never holds all the logits.
    """
    as_tensor = _is_from_torch(x, "Tensor")
    x = as_array("x", x.detach() if as_tensor else x)
    sliding = SlidingWindow.of(x.shape, x.dtype, patch, overlap, blend, mirror, labels, size)
    networks, progress = networks_of(model, sliding.rank, as_tensor), arguments.flag("progress", progress)
    kernels.compile_together(sliding.problems(), progress)
    calls = len(x) * len(sliding.windows.read_by(sliding.taps)) * len(networks)
    calls *= 2 ** len(sliding.mirror)
    with progress_bar(progress, desc="Windows", total=calls, leave=False, disable=None) as bar:
        return sliding.run(networks, x, bar.update)


@dataclass(frozen=True)
class SlidingWindow:
    """A call's checked options, in 3D. `axis` is the one that windows run along."""

    rank: int
    windows: Windows
    mirror: tuple[int, ...]
    taps: Sequence[Taps]
    labels: bool
    axis: int

    @classmethod
    def of(
        cls, shape: Sequence[int], dtype: np.dtype[Any], patch: Any, overlap: Any, blend: Any, mirror: Any,
        labels: Any, size: Any,
    ) -> Self:  # fmt: skip
        check_scan(shape, dtype)
        if 0 in shape:
            raise ValueError(f"x is empty: its shape is {tuple(shape)}")
        rank = len(shape) - 2
        units, lengths = (1,) * (3 - rank), shape[2:]
        patch = units + arguments.per_axis("patch", patch, rank)
        size = units + arguments.per_axis(
            "size", lengths if size is None else size, rank, 1, arguments.MAX_EXTENT
        )
        arguments.check_fits("a window", (shape[1], *patch))
        arguments.check_fits("the result", (shape[0], *size))
        overlaps = [arguments.real("overlap", each) for each in arguments.spread("overlap", overlap, rank)]
        if not all(0 <= each < 1 for each in overlaps):
            raise ValueError(f"overlap must be at least 0 and below 1, not {arguments.shown(overlap)}")
        mirrored = {
            len(units) + arguments.integer("a spatial axis in mirror", each, 0, rank - 1)
            for each in (mirror if arguments.is_sequence(mirror) else [mirror])
        }
        lengths = (*units, *lengths)
        starts = list(map(_starts, lengths, patch, [0.0] * len(units) + overlaps))
        windows = Windows(starts, _weights(patch, arguments.one_of("blend", blend, BLENDS)))
        taps = [Taps.of(length, out, 1) for length, out in zip(lengths, size, strict=True)]
        # Along it the open means are the least share of the volume.
        axis = min(range(3), key=lambda axis: (patch[axis] + 1) / lengths[axis])
        return cls(rank, windows, tuple(mirrored), taps, arguments.flag("labels", labels), axis)

    def cells_behind(self, axis: int, outs: slice, length: int) -> slice:
        """The cells of x, which has that length, under the windows that those cells of the result read."""
        starts = self.windows.starts_over(axis, self.taps[axis][outs].span)
        return slice(max(starts[0], 0), min(starts[-1] + self.windows.weights.shape[axis], length))

    def within(self, box: Sequence[slice], origin: Sequence[int]) -> Self:
        """For a box of the result, from a block of x that starts at `origin`."""
        starts, taps = list(self.windows.starts), list(self.taps)
        for axis, (outs, first) in enumerate(zip(box, origin, strict=True), -self.rank):
            starts[axis] = [start - first for start in starts[axis]]
            taps[axis] = taps[axis][outs].counted_from(first)
        return replace(self, windows=replace(self.windows, starts=starts), taps=taps)

    def problems(self) -> list[Problem]:
        if self.labels:
            return [*kernels.window_problems(), kernels.labels_problem(2)]
        resamples = not all(axis.is_identity for axis in self.taps)
        return kernels.window_problems() + [kernels.resample_problem("float32")] * resamples

    def run(
        self, networks: Sequence[Network], x: np.ndarray, on_call: Callable[[], Any] = lambda: None
    ) -> np.ndarray:
        results: list[np.ndarray] = []  # one, once the model has told its classes

        def result_of(item: int, dtype: str, *classes: int) -> np.ndarray:
            if not results:
                size = [len(axis) for axis in self.taps][-self.rank :]
                results.append(Form((len(x), *classes, *size), dtype).empty())
            elif results[0].shape[1 : -self.rank] != classes:
                raise ValueError(f"a model gave {classes[0]} channels, after {results[0].shape[1]} before")
            return in_3d(results[0], 1 + len(classes))[item]

        in_place = not self.labels and all(axis.is_identity for axis in self.taps)
        for item, volume in enumerate(in_3d(x)):
            whole = functools.partial(result_of, item, "float32") if in_place else None
            parts = predict(self.axis, networks, volume, self.windows, self.mirror, self.taps, on_call, whole)
            for part in parts:
                if not in_place:
                    (d, h, w), values = part.box, part.labels() if self.labels else part.logits()
                    result_of(item, values.dtype.name, *values.shape[:-3])[..., d, h, w] = values
                del part  # or the next item's means would be held beside these
        return results[0]


def _starts(length: int, patch: int, overlap: float) -> list[int]:
    """A step apart, and the last moved back to end with the volume. A short volume is centred."""
    if length <= patch:
        return [-((patch - length) // 2)]
    return [*range(0, length - patch, max(int(patch * (1 - overlap)), 1)), length - patch]


def _weights(patch: Sequence[int], blend: str) -> np.ndarray:
    weights = Form(tuple(patch), "float32").empty()
    if blend == "constant":
        weights[...] = 1
        return weights
    d, h, w = np.ix_(*(np.exp(-0.5 * ((np.arange(n) - (n - 1) / 2) / (_SIGMA * n)) ** 2) for n in patch))
    return np.maximum(np.multiply(d * h, w, weights), _LEAST_WEIGHT, out=weights)


def networks_of(model: Any, rank: int, as_tensor: bool) -> list[Network]:
    """Each model as a function of 3D windows. A plain function gets tensors if `as_tensor`."""
    is_list = isinstance(model, list | tuple) or _is_from_torch(model, "nn.ModuleList")
    models = list(model) if is_list else [model]
    if not models:
        raise ValueError("model is an empty list")
    for each in models:
        if not callable(each):
            raise TypeError(
                f"model must be a loaded model, a PyTorch module or a function, not {arguments.shown(each)}"
            )
    return [functools.partial(_call, each, rank, as_tensor) for each in models]


def _call(model: Any, rank: int, as_tensor: bool, window: np.ndarray) -> np.ndarray:
    window = window.reshape(*window.shape[:2], *window.shape[-rank:])
    if isinstance(model, Model):
        result = model(kernels.dense(window, numpy_dtype(model.inputs[0].dtype)))
    elif (is_module := _is_from_torch(model, "nn.Module")) or as_tensor:
        torch = sys.modules["torch"]
        floats = (
            each.dtype for each in (model.parameters() if is_module else ()) if each.is_floating_point()
        )
        with torch.no_grad():
            result = model(torch.from_numpy(window).to(next(floats, torch.float32)))
    else:
        result = model(window)
    if isinstance(result, tuple | list | dict):
        raise TypeError(
            f"the model gave a {type(result).__name__}; wrap it in a function that picks one array"
        )
    result = as_array("the model's result", result.detach() if _is_from_torch(result, "Tensor") else result)
    check_real("the model's result", result.dtype)
    shape, patch = result.shape, window.shape[2:]
    if len(shape) != window.ndim or (shape[0], *shape[2:]) != (1, *patch) or not shape[1]:
        expected = ", ".join(map(str, (1, "classes", *patch)))
        raise ValueError(f"the model gave {shape} for a window of {window.shape}; expected ({expected})")
    return in_3d(result)


def _is_from_torch(value: Any, kind: str) -> bool:
    """Without importing PyTorch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, operator.attrgetter(kind)(torch))
