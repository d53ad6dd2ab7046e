"""Resize."""

import functools
import math
from fractions import Fraction
from typing import Any, Literal

import numpy as np

from tvm_ops.graph.movement import Resampling
from tvm_ops.onnx.building import Builder
from tvm_ops.onnx.errors import Unsupported
from tvm_ops.onnx.operators.size_arithmetic import Ratio
from tvm_ops.onnx.registry import reads
from tvm_ops.onnx.values import Tensor, Value, axes_of, extents, volume_shape
from tvm_ops.problem.sizes import MAX_EXTENT, Extent, is_open, smaller

Target = tuple[Extent, float]  # an axis's new size, and its scale, or 0 for the ratio of the two sizes
_MOST_DENOMINATOR = 1000
_LONGEST = 2**20  # on a longer open axis, a product is rounded as it is at this length


def _as_written(scale: float) -> Fraction:
    """The simple fraction that was rounded to this float32, or else the float itself."""
    simple = Fraction(scale).limit_denominator(_MOST_DENOMINATOR)
    return simple if np.float32(float(simple)) == np.float32(scale) else Fraction(scale)


@functools.lru_cache(64)
def _rounds_like(fraction: Fraction, scale: float, dtype: str) -> bool:
    if fraction == scale and fraction.numerator * _LONGEST <= 2**24:  # no product needs rounding
        return True
    sizes = np.arange(_LONGEST)
    products = (sizes.astype(dtype) * np.array(scale, dtype)).astype(np.int64)
    return bool((products == sizes * fraction.numerator // fraction.denominator).all())


def _scaled_size(size: Extent, scale: float, dtype: str) -> Extent:
    """The product is rounded before its fraction is dropped.

    So 160 cells by float32's 0.9, which is a little less than 0.9, make 144.
    """
    if not is_open(size):
        return int(np.array(size, dtype) * np.array(scale, dtype))
    exact, simple = Fraction(scale), _as_written(scale)
    above, below = simple.as_integer_ratio()
    if _rounds_like(simple, scale, dtype):
        return size * above // below
    # A product rounds up to a whole number from half a unit in its last place below, and that doubles
    # with each power of two that it passes. Both corrections are counted in 1 / (below * unit).
    unit, digits = exact.denominator, np.finfo(dtype).nmant + 1
    correction, reached = size * int((exact - simple) * below * unit), 0
    for power in range(-1, math.ceil(math.log2(_LONGEST * scale))):
        half_place = math.floor(Fraction(2) ** (power - digits) * below * unit)
        correction += (half_place - reached) * smaller(size // (2 ** Fraction(power) // exact + 1), 1)
        reached = half_place
    return (size * above + correction // unit) // below


def _by_scale(builder: Builder, size: Extent, scale: Any) -> Target:
    if isinstance(scale, Ratio):
        out = scale.numerator if scale.denominator == size else size * scale.numerator // scale.denominator
        failure = "a scale that depends on open sizes must give a whole number of cells"
        builder.require(out * scale.denominator, size * scale.numerator, failure, equal=True)
        return out, 0.0
    if not isinstance(scale, float) or not 1 / MAX_EXTENT <= scale <= MAX_EXTENT:
        raise ValueError(f"a scale must be a positive float, not {scale!s:.40}")
    if builder.as_pytorch:
        scale = float(_as_written(scale))
    return _scaled_size(size, scale, "float64" if builder.as_pytorch else "float32"), scale


def _keeping_ratio(policy: str, sizes: list[Extent], outs: list[Extent]) -> list[Target]:
    if any(map(is_open, (*sizes, *outs))):
        raise Unsupported("keep_aspect_ratio_policy on open sizes")
    scale = (min if policy == "not_larger" else max)(np.array(outs, "f") / np.array(sizes, "f"))
    return [(math.floor(float(scale * np.float32(size)) + 0.5), float(scale)) for size in sizes]


def _resampled(builder: Builder, x: Tensor, targets: dict[int, Target], **options: Any) -> Tensor:
    """Along at most three axes. The options are those of Resampling."""
    axis_map = builder.spatial_axis_map(x, list(targets))
    on_volume = {axis_map[axis]: target for axis, target in targets.items()}
    whole = volume_shape(x.shape, axis_map)
    size, scales = zip(*(on_volume.get(axis, (whole[axis], 0.0)) for axis in (2, 3, 4)), strict=True)
    operator = Resampling(
        size, scales=scales, single=builder.as_pytorch, onnx_runtime=not builder.as_pytorch, **options
    )
    return builder.applied_in(axis_map, operator, x)


@reads("Resize")
def _resize(
    builder: Builder, x: Value, roi: Value | None = None, scales: Value | None = None,
    sizes: Value | None = None, *, antialias: Literal[0] = 0, axes: list[int] | None = None,
    coordinate_transformation_mode: Literal[
        "half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "tf_half_pixel_for_nn", "asymmetric",
        "align_corners",
    ] = "half_pixel",
    cubic_coeff_a: float = -0.75, exclude_outside: int = 0, extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"] = "round_prefer_floor",
) -> Value:  # fmt: skip
    along = list(range(x.ndim)) if axes is None else axes_of(axes, x.ndim)
    given = [each for each in (scales, sizes) if each is not None and each.shape != (0,)]
    if len(given) != 1 or given[0].shape != (len(along),):
        raise ValueError(f"it needs either scales or sizes, with {len(along)} numbers")
    own = [x.shape[axis] for axis in along]
    if given[0] is sizes:
        outs = extents(given[0], "a size")
        stretched = keep_aspect_ratio_policy == "stretch"
        found = (
            [(out, 0.0) for out in outs] if stretched else _keeping_ratio(keep_aspect_ratio_policy, own, outs)
        )
    elif isinstance(given[0], Tensor):
        raise Unsupported("scales that depend on the values of an input")
    else:
        found = [_by_scale(builder, *pair) for pair in zip(own, given[0].tolist(), strict=True)]
    if coordinate_transformation_mode == "align_corners":  # which goes by whole cells, whatever the scale
        found = [(out, 0.0) for out, _ in found]
    changed = [
        (axis, (out, scale))
        for axis, size, (out, scale) in sorted(zip(along, own, found, strict=True), key=lambda row: -row[0])
        if out != size or scale not in (0, 1)
    ]
    options: dict[str, Any] = {
        "mode": nearest_mode if mode == "nearest" else mode,
        "coordinates": coordinate_transformation_mode,
    }
    if mode == "cubic":
        options |= {"cubic_coefficient": cubic_coeff_a, "exclude_outside": bool(exclude_outside)}
    for first in range(0, len(changed), 3):
        x = _resampled(builder, builder.tensor(x), dict(changed[first : first + 3]), **options)
    return x
