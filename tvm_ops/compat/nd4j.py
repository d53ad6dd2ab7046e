"""libnd4j's convolution, pooling and LRN operators, called by name with its argument lists."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import tvm_ops
from tvm_ops.problem import arguments
from tvm_ops.problem.sizes import ceil_div
from tvm_ops.runtime.arrays import as_array, numpy_dtype

__all__ = ["OPS", "run"]

# By name: our operator, and for each weight format its `weight_layout`.
_CONVS = {
    "conv3dnew": ("conv3d", ("DHWIO", "OIDHW", "ODHWI")),
    "deconv3d": ("deconv3d", ("DHWOI", "IODHW", "IDHWO")),
}
_POOLS = {
    "maxpool3dnew": "max_pool3d",
    "avgpool3dnew": "avg_pool3d",
    "maxpool2d": "max_pool2d",
    "avgpool2d": "avg_pool2d",
    "pnormpool2d": "lp_pool2d",
}
OPS = tuple(name + suffix for name in (*_CONVS, *_POOLS, "lrn") for suffix in ("", "_bp"))


def run(
    op: str,
    inputs: Sequence[Any],
    iargs: Sequence[int],
    targs: Sequence[float] = (),
    *,
    out_dtype: Any = None,
) -> list[np.ndarray]:
    """The outputs of one of OPS.

    `out_dtype` stands for the type of the arrays that libnd4j's caller would allocate for a convolution or
    a deconvolution. For their gradients it may list one type for each output.
    """
    op = arguments.one_of("op", op, OPS)
    context = _Context(op, inputs, iargs, targs)
    try:
        if context.name in _CONVS:
            return _conv(context, out_dtype)
        if out_dtype is not None:
            raise ValueError(f"out_dtype is for {' and '.join(_CONVS)} only")
        return [_lrn(context) if context.name == "lrn" else _pool(context)]
    except (TypeError, ValueError) as error:
        raise type(error)(f"{op}: {error}") from None


@dataclass(frozen=True)
class _Context:
    """A call's arguments, under libnd4j's name for them."""

    op: str
    inputs: Sequence[Any]
    iargs: Sequence[int]
    targs: Sequence[float]

    @property
    def name(self) -> str:
        return self.op.removesuffix("_bp")

    @property
    def backward(self) -> bool:
        return self.op != self.name

    def arrays(self, rank: int, *forms: tuple[str, ...]) -> dict[str, np.ndarray]:
        """The inputs, named by whichever of the forms has as many. A gradient takes gradO after them."""
        by_count = {len(form) + self.backward: (*form, "gradO") for form in forms}
        if not isinstance(self.inputs, list | tuple):
            raise TypeError(f"inputs must be a list of arrays, not {type(self.inputs).__name__}")
        names = by_count[len(_counted("inputs", self.inputs, min(by_count), max(by_count)))]
        found = {name: as_array(name, value) for name, value in zip(names, self.inputs, strict=False)}
        for name, array in found.items():
            if array.ndim not in ((1, 2) if name == "bias" else (rank,)):
                expected = "1 or 2" if name == "bias" else rank
                raise ValueError(
                    f"{name} has rank {array.ndim}, shape {array.shape}; expected rank {expected}"
                )
        return found

    def integers(self, least: int, most: int) -> list[int]:
        """With the optional ones filled in."""
        given = _counted("integer arguments", self.iargs, least, most)
        checked = [arguments.integer(f"iargs[{at}]", each, -(2**63), 2**63) for at, each in enumerate(given)]
        return checked + [0] * (most - len(given))

    def floats(self, least: int, most: int) -> list[float]:
        given = _counted("float arguments", self.targs, least, most)
        return [arguments.real(f"targs[{at}]", each) for at, each in enumerate(given)]


def _counted(what: str, items: Any, least: int, most: int) -> Any:
    if not arguments.is_sequence(items):
        raise TypeError(f"the {what} must be a list, not {arguments.shown(items)}")
    if not least <= len(items) <= most:
        raise ValueError(f"expected {least}{f' to {most}' if most > least else ''} {what}, got {len(items)}")
    return items


class _Window:
    """The integer arguments that convolution and pooling share, as our keywords.

    libnd4j's SAME pad is negative where the stride exceeds the window by two or more, and ours stops at
    zero. Ours then leaves that many more cells unused at the end of each axis, so rotating the larger
    volume moves the unused cells to where libnd4j has them.
    """

    def __init__(
        self, iargs: list[int], data_format: int, kernel: Sequence[int], x: np.ndarray, transposed: bool
    ):
        rank = len(kernel)
        stride, pads, dilation = (tuple(iargs[part * rank : (part + 1) * rank]) for part in (1, 2, 3))
        same, channels_last = iargs[4 * rank], arguments.integer("the data format", data_format, 0, 1)
        self.options = {
            "stride": arguments.per_axis("stride", stride, rank),
            "dilation": arguments.per_axis("dilation", dilation, rank),
            # As pairs, since a single number may not exceed half of a pooling window.
            "padding": "same" if same else tuple((pad, pad) for pad in pads),
            "layout": "NDHWC" if channels_last else "NCDHW",
        }
        self.channels = x.shape[-1 if channels_last else 1]
        self._axes = tuple(axis + (1 if channels_last else 2) for axis in range(rank))
        self._skipped = []
        for axis, taps, step, gap in zip(self._axes, kernel, stride, dilation, strict=True):
            size = x.shape[axis] * (step if transposed else 1)
            unused = size - (ceil_div(size, step) - 1) * step - (taps - 1) * gap - 1
            self._skipped.append(max(unused, 0) // 2 if same else 0)

    def to_ours(self, volume: np.ndarray) -> np.ndarray:
        return self._rotated(volume, [-cells for cells in self._skipped])

    def to_theirs(self, volume: np.ndarray) -> np.ndarray:
        return self._rotated(volume, self._skipped)

    def _rotated(self, volume: np.ndarray, shifts: list[int]) -> np.ndarray:
        return np.roll(volume, shifts, self._axes) if any(shifts) else volume


def _conv(context: _Context, out_dtype: Any) -> list[np.ndarray]:
    ours, weight_layouts = _CONVS[context.name]
    transposed = ours == "deconv3d"
    arrays, iargs = context.arrays(5, ("x", "weights"), ("x", "weights", "bias")), context.integers(13, 15)
    context.floats(0, 0)
    if not transposed and iargs[12] not in (0, 1):  # only here does libnd4j read it as more than a flag
        raise ValueError(
            f"the padding mode must be 0 or 1 (SAME), not {iargs[12]}: causal padding is not allowed"
        )
    x, weights, bias = arrays["x"], arrays["weights"], arrays.get("bias")
    letters = weight_layouts[arguments.integer("the weight format", iargs[14], 0, 2)]
    extents = dict(zip(letters, weights.shape, strict=True))
    kernel = [given if given > 0 else extents[letter] for given, letter in zip(iargs, "DHW", strict=False)]
    window = _Window(iargs, iargs[13], kernel, x, transposed)

    wanted = extents | dict(zip("DHW", kernel, strict=True)) | {"I": window.channels}
    if wanted != extents:
        raise ValueError(f"weights have shape {weights.shape}; expected {(*wanted.values(),)}, as {letters}")
    if bias is not None and bias.size != extents["O"]:
        raise ValueError(f"bias has length {bias.size}, shape {bias.shape}; expected length {extents['O']}")

    def operator(suffix: str, *operands: Any, **options: Any) -> Any:
        return getattr(tvm_ops, ours + suffix)(*operands, weight_layout=letters, **window.options, **options)

    if not transposed:
        x = window.to_ours(x)
    if not context.backward:
        y = _conv_forward(operator, x, weights, bias, out_dtype)
        return [window.to_theirs(y) if transposed else y]
    grad_y = window.to_ours(arrays["gradO"]) if transposed else arrays["gradO"]
    grad_x, *others = _conv_backward(operator, grad_y, x, weights, bias, out_dtype)
    return [grad_x if transposed else window.to_theirs(grad_x), *others]


def _conv_forward(
    operator: Callable[..., Any], x: np.ndarray, weights: np.ndarray, bias: np.ndarray | None, out_dtype: Any
) -> np.ndarray:
    scale = None
    if weights.dtype == np.int8:
        if bias is not None and bias.dtype.kind not in "iub":
            scale = 1.0  # a scaled integer sum is the kind that takes a float bias
    elif x.dtype.name in arguments.FLOATS and x.dtype.name != weights.dtype.name:
        x = x.astype(_wide_type(weights), copy=False)
    result = weights.dtype.name if out_dtype is None else out_dtype
    return operator("", x, weights, None if bias is None else bias.ravel(), scale=scale, out_dtype=result)


def _conv_backward(
    operator: Callable[..., Any], grad_y: np.ndarray, x: np.ndarray, weights: np.ndarray,
    bias: np.ndarray | None, out_dtype: Any,
) -> list[np.ndarray]:  # fmt: skip
    shapes = [array.shape for array in (x, weights, bias) if array is not None]
    own = arguments.dtype_of("the type of gradO", grad_y.dtype.name, arguments.FLOATS)
    given = own if out_dtype is None else out_dtype
    given = given if arguments.is_sequence(given) else [given] * len(shapes)
    _counted("types in out_dtype", given, len(shapes), len(shapes))
    dtypes = [arguments.dtype_of("out_dtype", each, arguments.FLOATS) for each in given]
    if {*dtypes, x.dtype.name, weights.dtype.name} != {own}:  # then round only once, at the end
        wide = _wide_type(grad_y)
        grad_y, x, weights = (
            each.astype(wide, casting="same_kind", copy=False) for each in (grad_y, x, weights)
        )
    if bias is None:
        grads = [
            operator("_backward_data", grad_y, weights, x.shape),
            operator("_backward_weights", grad_y, x, weights.shape),
        ]
    else:
        grads = operator("_backward", grad_y, x, weights)
    results = zip(grads, shapes, dtypes, strict=True)
    return [grad.reshape(shape).astype(numpy_dtype(dtype), copy=False) for grad, shape, dtype in results]


def _wide_type(array: np.ndarray) -> str:
    return "float64" if array.dtype.name == "float64" else "float32"


def _pool(context: _Context) -> np.ndarray:
    ours = _POOLS[context.name]
    rank = int(ours[-2])
    arrays = context.arrays(rank + 2, ("x",))
    iargs = context.integers(4 * rank + (1 if context.name == "maxpool2d" else 2), 4 * rank + 3)
    context.floats(0, 1 if context.op == "pnormpool2d_bp" else 0)
    *_, extra, data_format = iargs
    window = _Window(iargs, data_format, iargs[:rank], arrays["x"], transposed=False)
    options: dict[str, Any] = {"kernel_size": tuple(iargs[:rank]), **window.options}
    if ours.startswith("avg"):
        options["count_include_pad"] = arguments.integer("the divisor mode", extra, 0, 1)
    elif ours.startswith("lp"):
        options["p"] = extra
    x = window.to_ours(arrays["x"])
    if not context.backward:
        return getattr(tvm_ops, ours)(x, **options)
    return window.to_theirs(getattr(tvm_ops, f"{ours}_backward")(arrays["gradO"], x, **options))


def _lrn(context: _Context) -> np.ndarray:
    arrays = context.arrays(4, ("x",))
    (depth,), (bias, alpha, beta) = context.integers(1, 1), context.floats(3, 3)
    shape = arrays["x"].shape
    if context.backward and arrays["gradO"].shape != shape:
        raise ValueError(f"gradO has shape {arrays['gradO'].shape}; expected {shape}")
    size = 2 * min(arguments.integer("depth", depth, least=0), max(shape[-1] - 1, 0)) + 1
    rows = [array.reshape(math.prod(shape[:-1]), shape[-1]) for array in reversed(arrays.values())]
    operator: Any = tvm_ops.lrn_backward if context.backward else tvm_ops.lrn
    return operator(*rows, size, alpha=alpha * size, beta=beta, k=bias).reshape(shape)
