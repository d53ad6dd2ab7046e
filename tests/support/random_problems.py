"""Seeded problems and plans for every algorithm, with sizes at, below and above vectors and tiles."""

import itertools
import math
from dataclasses import replace

import numpy as np

from support import random_products, random_volumes
from tvm_ops.kernels.conv.refusals import why_not_fused
from tvm_ops.planning.classes import class_of
from tvm_ops.planning.planner import best_plan_of
from tvm_ops.problem.across_channels import ArgMax, LayerNorm, Softmax
from tvm_ops.problem.base import INTEGERS, LAYOUTS, Axis
from tvm_ops.problem.channelwise import ChannelSum, ItemSum, Lrn, Reorder
from tvm_ops.problem.concat import Concat
from tvm_ops.problem.conv import Conv, in_precision
from tvm_ops.problem.copies import PAD_MODES, Pad, StridedCopy
from tvm_ops.problem.elementwise import Elementwise
from tvm_ops.problem.formula import CASTS, CURVES, SLOPES, applied, constant, source
from tvm_ops.problem.fusion import ACTIVATIONS, Activation, Epilogue, Normalization, Part, Prologue
from tvm_ops.problem.grid_sample import PADDINGS, TAPS, GridSample
from tvm_ops.problem.normalize import Normalize
from tvm_ops.problem.plan import Plan
from tvm_ops.problem.pool import AdaptivePool, Pool, Pooling
from tvm_ops.problem.resize import BLENDED_TAPS, COORDINATES, MODES, Resize
from tvm_ops.problem.rows import REDUCTIONS, GatherRows, ScatterRows
from tvm_ops.problem.sequences import Accumulate, Arange
from tvm_ops.problem.sizes import evaluated, is_open

CHANNELS = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 65, 96, 130)
EXTENTS = (
    (1, 1, 2, 3, 5, 8, 9),
    (1, 2, 4, 6, 7, 13),
    (1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 33, 64, 67, 140, 700),
)
WIDTHS = (16, 32, 48, 64, 80, 128, 208)  # in whole vectors
FLOATS = ("float32",) * 5 + ("float64", "bfloat16", "float16")
MAX_ELEMENTS, MAX_FLOPS = 300_000, 1e8  # so that the reference takes a fraction of a second


def volume(random):
    return tuple(random.choice(extents) for extents in EXTENTS)


def float_types(random, count):
    """One type throughout, or float32 mixed with one 16-bit type."""
    dtype = random.choice(FLOATS)
    mixed = dtype.endswith("16") and random.random() < 0.5
    return [random.choice((dtype, "float32")) if mixed else dtype for _ in range(count)]


def window(random, size, kernels):
    """An axis and its trailing padding. The last window may overhang, as with ceil_mode or output_padding."""
    while True:
        kernel = random.choice(kernels)
        stride, dilation = random.choice((1, 1, 1, 2, 2, 3, 5, kernel)), random.choice((1, 1, 1, 1, 2, 3))
        before, after = random.choice((0, 0, 1, kernel // 2, -1, 3)), random.choice((0, kernel // 2, 2))
        room = before + size + after - (kernel - 1) * dilation - 1 + random.choice((0, stride - 1))
        if room >= 0:
            return Axis(size, room // stride + 1, kernel, stride, dilation, before), after


def conv(random, layout):
    if (draw := random.random()) < 0.4:
        kernel = 3 if draw < 0.3 else 1
        axes = tuple(Axis(size, size, kernel, before=kernel // 2) for size in volume(random))
    else:
        axes = tuple(window(random, size, (1, 1, 2, 3, 3, 4, 5, 7))[0] for size in volume(random))
    groups = random.choice((1, 1, 1, 1, 2, 3, 8, 17))
    widths = (1, 1, 1, 2, 3, 4, 8, 9) if groups > 1 else CHANNELS
    contraction = random.choice(("forward", "data", "weights"))
    x_dtype, y_dtype, weight_dtype = float_types(random, 3)
    problem = Conv(
        contraction, random.choice((1, 2, 3)), *(groups * random.choice(widths) for _ in "xy"), axes, groups,
        x_layout=layout, y_layout=random.choice((layout, layout, layout, *LAYOUTS[:2])),
        weight_layout=random.choice(("OIDHW", "OIDHW", "DHWIO", "ODHWI", "IODHW")),
        x_dtype=x_dtype, y_dtype=y_dtype, weight_dtype=weight_dtype,
    )  # fmt: skip
    if contraction == "weights":
        return problem
    if random.random() < 0.25:
        return fused(random, problem)
    scaled = False
    if random.random() < 0.15:
        types = random.choice(("uint8", "int8")), random.choice(("int32", "float32", "int8", "uint8"))
        x_dtype, y_dtype = types if contraction == "forward" else reversed(types)
        scaled = types[1] != "int32" and random.random() < 0.8
        problem = replace(problem, x_dtype=x_dtype, y_dtype=y_dtype, weight_dtype="int8")
    bias_dtype = "float32" if scaled else problem.sum_dtype
    slope = random.choice((None, None, 0.0, 0.25))
    return replace(
        problem, epilogue=Epilogue(random.choice((None, bias_dtype)), scaled, Activation.of_slope(slope))
    )


def fused(random, problem):
    """With a random prologue and epilogue. Some are refused, and so drawn again."""
    types = dict.fromkeys(("x_dtype", "y_dtype", "weight_dtype"), "float32")
    problem = replace(problem, x_layout="NDHWC", y_layout="NDHWC", **types)

    def activation():
        kind = random.choice((None, "relu", "leaky_relu", random.choice(ACTIVATIONS)))
        return kind and Activation(kind, 0.3 if kind in ("leaky_relu", "elu") else 0.0)

    def part(count):
        norm = random.choice((None, Normalization(count), Normalization(1, 0.1, per_item=False)))
        return Part(
            count, norm, activation(), tuple(1 if cells % 2 else random.choice((1, 2)) for cells in size)
        )

    _, channels, *size = problem.source.shape
    first = random.choice((channels, channels // 2, channels // 16 * 16)) if problem.groups == 1 else channels
    prologue = Prologue(tuple(part(count) for count in (first, channels - first) if count))
    bias, residual = random.choice((None, "float32")), random.choice((None, "before", "after"))
    moments = Epilogue(bias, moment_groups=random.choice((1, problem.target.shape[1])))
    epilogue = random.choice((moments, Epilogue(bias, False, activation(), residual)))
    return replace(problem, prologue=random.choice((prologue, prologue, Prologue())), epilogue=epilogue)


def pooling(random, layout):
    kind, size, (x_dtype, y_dtype) = (
        random.choice(("max", "max", "avg", "lp")),
        volume(random),
        float_types(random, 2),
    )
    shape = (kind, random.choice((1, 2)), random.choice(CHANNELS))
    options = {"backward": random.random() < 0.5, "indices": kind == "max" and random.random() < 0.5}
    options |= {"layout": layout, "x_dtype": x_dtype, "y_dtype": y_dtype}
    if kind != "lp" and random.random() < 0.3:
        out = tuple(random.choice((1, 2, 3, 7, extent // 2 or 1, extent + 3)) for extent in size)
        return AdaptivePool(*shape, size, random.choice((out, out, (1, 1, 1))), **options)
    axes, after = zip(
        *(window(random, extent, (1, 2, 2, 3, 3, 4, 9, extent)) for extent in size), strict=True
    )
    if kind == "avg":
        options |= random.choice(({}, {"counted_after": after}, {"divisor": 5}))
    power = random.choice((0.5, 1.0, 1.7, 2.0, 3.0)) if kind == "lp" else None
    return Pool(*shape, axes, power=power, **options)


def channelwise(kind, random, layout, *fields):
    dtype, out_dtype = float_types(random, 2)
    shape = (random.choice((1, 2, 5)), random.choice(CHANNELS), volume(random))
    return kind(*shape, *fields, layout=layout, dtype=dtype, out_dtype=out_dtype)


def channel_sum(random, layout):
    if random.random() < 0.5:
        return channelwise(ChannelSum, random, layout)
    any_channels = layout == "NDHWC" and random.random() < 0.5
    return channelwise(ItemSum, random, layout, random.choice((1, 41)), any_channels)


def lrn(random, layout):
    before, after = random.choices((0, 1, 2, 2, 11), k=2)
    beta, backward = random.choice((0.75, 0.5, 0.6)), random.random() < 0.5
    return channelwise(Lrn, random, layout, before, after, 0.1, beta, 2.0, backward)


def reorder(random, layout):
    problem = channelwise(Reorder, random, layout, random.choice(LAYOUTS))
    whole = random.choice(("uint8", "int32", "int64"))
    return replace(problem, dtype=whole, out_dtype=whole) if random.random() < 0.2 else problem


def normalize(random, layout):
    groups, members, backward = random.choice(CHANNELS), random.choice((1, 1, 2, 5)), random.random() < 0.5
    dtype, learnt = random.choice(("float32", "float32", "float64")), not backward and random.random() < 0.2
    *size, width = volume(random)
    problem = Normalize(
        random.choice((1, 2, 3)), groups * members, (*size, width + 7), groups,
        random.choice(("item", "batch", "given", "given_by_item")),
        slope=None if learnt else random.choice((None, 0.0, 0.2)), learnt_slopes=learnt,
        residual=random.choice((None, "before", "after")), backward=backward,
        layout=layout if layout in LAYOUTS[:2] else "NDHWC", dtype=dtype, out_dtype=dtype,
    )  # fmt: skip
    can_normalize = problem.given and problem.residual and not backward
    return replace(problem, normalizes_residual=True) if can_normalize and width % 2 else problem


def concat(random, _):
    channels = tuple(random.choices(CHANNELS, k=random.choice((2, 3))))
    return Concat(2, channels, volume(random), random.choice(("float32", "float64")), random.random() < 0.5)


def on_integers(random, inputs):
    """A formula that casts its inputs to one integer type, and overflows that."""
    dtype, words = random.choice(INTEGERS), ("add", "sub", "mul", "div", "fmod", "mod", "min", "bitwise_xor")
    formula = applied("mul", applied(dtype, source(0)), constant(random.choice((3, -1, 2**31 - 1, 2**53))))
    for number in range(1, inputs):
        formula = applied(random.choice(words), formula, applied(dtype, source(number)))
    return applied(random.choice(("neg", "abs", "relu")), formula)


def arange(random, _):
    return Arange(random.choice((1, 7, 9000)), random.randint(-9, 9), random.choice((1, -1, 5)))


def accumulate(random, _):
    extents = random.choice((1, 3, 300)), random.choice((1, 2, 9)), random.choice((*CHANNELS, 1100))
    operator, dtype = random.choice(("add", "mul", "min", "max")), random.choice(CASTS)
    return Accumulate(*extents, operator, random.random() < 0.5, random.random() < 0.5, dtype)


def elementwise(random, layout):
    """Of operators that rounding cannot throw far off, whatever their operands."""
    spans = random.choices(
        ("NCDHW", "NCDHW", "C", "NC", "NDHW", "", "CDHW", "DW", "H"), k=random.randint(1, 3)
    )
    formula = applied("add", source(0), constant(0.5))
    for number in range(1, len(spans)):
        formula = applied(random.choice(("add", "sub", "mul", "min", "max")), formula, source(number))
    *dtypes, out_dtype = float_types(random, len(spans) + 1)
    if wraps := random.random() < 0.3:
        dtypes, out_dtype = random.choices((*INTEGERS, "float32"), k=len(spans)), random.choice(CASTS)
        formula = on_integers(random, len(spans))
    elif random.random() < 0.15:
        dtypes = random.choices(("uint8", "int8", "int64"), k=len(spans))
        out_dtype = random.choice(("uint8", "int8", "int32", "float32"))
    else:
        formula = applied(
            random.choice(("neg", "abs", "erf", "softplus", "sin", "cos", "atan", *CURVES, *SLOPES)), formula
        )
    shape = (random.choice((1, 2, 5)), random.choice(CHANNELS), volume(random))
    return Elementwise(
        *shape, formula, tuple(spans), layout=layout, dtypes=tuple(dtypes), out_dtype=out_dtype, wraps=wraps
    )


def softmax(random, layout):
    out_layout = random.choice((layout, *LAYOUTS[:2]))
    return channelwise(Softmax, random, layout, out_layout, random.random() < 0.4, random.random() < 0.4)


def resize(random, layout):
    size, backward = volume(random), random.random() < 0.4
    scales = [
        random.choice((1.0, 2.0, 2.0, 0.5, 1.7, 0.3, 3.0) if cells > 3 else (1.0, 2.0, 2.5)) for cells in size
    ]
    out = tuple(int(cells * scale) for cells, scale in zip(size, scales, strict=True))
    mode, rounding = random.choice(("linear", random.choice(MODES))), random.randrange(3)
    dtype = random.choice(
        FLOATS if backward or mode in BLENDED_TAPS else (*FLOATS, "uint8", "int16", "int64")
    )
    kinds = [kind for kind in COORDINATES if mode not in BLENDED_TAPS or kind != "tf_half_pixel_for_nn"]
    return Resize(
        random.choice((1, 2)), random.choice(CHANNELS), size, out, mode, random.choice(kinds),
        scales=random.choice((tuple(scales), (0.0, 0.0, 0.0))), single=rounding == 1,
        onnx_runtime=rounding == 2, cubic_coefficient=random.choice((-0.75, -0.5)),
        exclude_outside=random.random() < 0.5, backward=backward, layout=layout, dtype=dtype,
    )  # fmt: skip


def grid_sample(random, layout):
    rank = random.choice((1, 2, 3, 3))
    size, out = ((1,) * (3 - rank) + volume(random)[3 - rank :] for _ in range(2))
    return GridSample(
        random.choice((1, 2)), random.choice(CHANNELS), size, out, random.choice(list(TAPS)),
        random.choice(PADDINGS), random.random() < 0.5, rank=rank, layout=layout,
        grid_layout=random.choice(LAYOUTS[:2]),
    )  # fmt: skip


def any_shape(random):
    return (random.choice((1, 2)), *volume(random), random.choice(CHANNELS))[random.randrange(5) :]


def strided_copy(random, _):
    """A view as NumPy would make it, by slicing, broadcasting and transposing."""
    x = np.empty(any_shape(random), np.uint8)
    steps = random.choices((1, 1, 1, -1, 2, -3, 5), k=x.ndim)
    view = x[
        tuple(
            slice(random.choice((None, n // 2)), None, step) for n, step in zip(x.shape, steps, strict=True)
        )
    ]
    view = np.broadcast_to(view, [random.choice((1, 3, 20)) if n == 1 else n for n in view.shape])
    view = view.transpose(random.choice((range(x.ndim), random.sample(range(x.ndim), x.ndim))))
    dtype = random.choice((*FLOATS, "uint8", "int16", "int64"))
    return StridedCopy(x.size, view.shape, view.strides, view.ctypes.data - x.ctypes.data, dtype)


def pad(random, _):
    shape = any_shape(random)
    ends = [random.choice(((0, 0), random.choices((0, 1, 2, 11, -((n - 1) // 2)), k=2))) for n in shape]
    out = tuple(n + sum(pair) for n, pair in zip(shape, ends, strict=True))
    mode, dtype = random.choice(("constant", *PAD_MODES)), random.choice((*FLOATS, "uint8", "int16", "int64"))
    return Pad(shape, out, tuple(before for before, _ in ends), mode, random.choice((0.0, 3.0)), dtype)


def gather_rows(random, _):
    batch, count, rows = random.choice((1, 3)), random.choice((1, 7, 400)), random.randint(1, 50)
    dtype = random.choice((*FLOATS, "uint8", "int16", "int64"))
    return GatherRows(batch, count, rows, random.choice((1, 3, 8, 24, 37, 96)), dtype)


def scatter_rows(random, layout):
    like, width = gather_rows(random, layout), random.choice((1, 1, 3, 8, 37, 17000))
    options = (
        random.choice(("none", *REDUCTIONS)),
        random.random() < 0.5,
        random.choice((like.dtype, "int32")),
    )
    return ScatterRows(like.count, like.rows, width, *options, random.choice(("int32", "int64")))


GENERATORS = {
    Conv: conv,
    Pooling: pooling,
    ChannelSum: channel_sum,
    Lrn: lrn,
    Reorder: reorder,
    Normalize: normalize,
    Concat: concat,
    Elementwise: elementwise,
    Softmax: softmax,
    LayerNorm: lambda random, layout: channelwise(
        LayerNorm, random, layout, 0.1, random.random() < 0.5, random.random() < 0.5
    ),
    ArgMax: lambda random, layout: channelwise(ArgMax, random, layout, random.random() < 0.5),
    Resize: resize,
    GridSample: grid_sample,
    StridedCopy: strided_copy,
    Pad: pad,
    GatherRows: gather_rows,
    ScatterRows: scatter_rows,
    Arange: arange,
    Accumulate: accumulate,
    **random_volumes.GENERATORS,
    **random_products.GENERATORS,
}


def is_small(problem):
    operands = (*problem.inputs, *problem.outputs)
    taps = math.prod(axis.kernel for axis in getattr(problem, "axes", ()))
    work = problem.flops or taps * min(operand.elements for operand in operands) * 10
    return max(operand.elements for operand in operands) <= MAX_ELEMENTS and work <= MAX_FLOPS and taps < 3000


def other_sizes(random, problem, kind, count):
    """Problems of the class `kind`: the smallest, and edges at and beside vectors and tiles."""
    found = {problem: None}
    if type(problem) in random_products.GENERATORS:
        others = (random_products.of_class(random, problem, kind) for _ in range(500))
        return [problem, *itertools.islice(filter(is_small, others), count)]
    if isinstance(
        problem,
        (Resize, GridSample, ScatterRows, StridedCopy, Pad, Arange, Accumulate, *random_volumes.GENERATORS),
    ):
        drawn = (GENERATORS[type(problem)](random, "NCDHW").extents for _ in range(500))
        others = (problem.with_extents(extents) for extents in drawn if len(extents) == len(kind.extents))
        if isinstance(problem, GridSample):  # the axes beyond its rank have one cell
            others = (each for each in others if set(each.size[: 3 - each.rank]) <= {1})
        return [problem, *itertools.islice(filter(is_small, filter(kind.holds, others)), count)]
    for turn in range(40 * count):
        batch, size = (1, (1, 1, 1)) if turn == 0 else (random.choice((1, 2, 3, 9)), volume(random))
        extents = list(problem.extents)
        extents[0] = batch
        for slot, own in enumerate(kind.extents[1:], 1):
            if is_open(own):
                extents[slot] = (
                    size[(slot - 1) % 3]
                    if slot < len(extents) - channel_slots(problem)
                    else random.choice(WIDTHS)
                )
        if isinstance(problem, Conv):
            extents[8] = extents[7 if problem.is_depthwise else 8]
            extents[9:] = with_groups(random, problem.with_extents(extents), kind)
        # Sizes that follow from the outs, with cells to spare or overhanging where the class allows.
        for slot, axis in enumerate(getattr(problem, "axes", ()), 1):
            spare = random.randint(-axis.reach, axis.stride)
            extents[slot] = axis.span(extents[slot + 3]) - axis.before + spare
        other = problem.with_extents([evaluated(own, extents) for own in kind.extents])
        if min(other.extents) > 0 and kind.holds(other) and is_small(other) and is_whole(other):
            found[other] = None
        if len(found) > count:
            break
    return list(found)


def with_groups(random, problem, kind):
    """A convolution's extents after its filters, where each open count of groups divides its channels."""

    def groups(count, own, channels):
        return random.choice((1, 8, channels)) if is_open(own) else count

    moments = (problem.epilogue.moment_groups, kind.epilogue.moment_groups, problem.target.shape[1])
    found = [groups(*moments)] if problem.epilogue.has_moments else []
    for part, own in zip(problem.prologue.parts, kind.prologue.parts, strict=True):
        found.append(part.channels)
        if part.normalization:
            found.append(groups(part.normalization.groups, own.normalization.groups, part.channels))
    return found


def channel_slots(problem):
    return len(problem.extents) - (7 if isinstance(problem, Conv | Pooling) else 4)


def is_whole(problem):
    if isinstance(problem, Normalize):  # a variance of few values is too ill-conditioned to compare
        return problem.positions >= 8
    if isinstance(problem, Conv) and problem.epilogue.moment_groups and max(problem.target.shape[2:]) == 1:
        return False
    if not isinstance(problem, Conv):
        return True
    # A kernel's step of channels may have rounded a part down, but not its groups.
    parts = (part for part in problem.prologue.parts if part.normalization)
    return why_not_fused(problem) is None and not any(
        part.channels % part.normalization.groups for part in parts
    )


def random_case(random, algorithm, layout, machine, sampled, opened=False):
    """A problem that the algorithm accepts, with its default plan or one `sampled` as the tuner would.

    If `opened`, the problem is a class, and several of its sizes come third.
    """
    if algorithm.solves in random_volumes.GENERATORS | random_products.GENERATORS and layout != "NCDHW":
        return None
    for _ in range(20_000):
        problem = sized = in_precision(GENERATORS[algorithm.solves](random, layout), algorithm.precision)
        if not is_small(problem) or not is_whole(problem) or algorithm.declines(problem, machine):
            continue
        if opened and algorithm.declines(problem := class_of(sized), machine):
            continue
        threads = random.choice((1, 2, 64))
        choices = algorithm.choices(problem, machine, threads)
        drawn = ({knob: random.choice(values) for knob, values in choices.items()} for _ in range(50))
        for knobs in drawn if sampled else [best_plan_of(algorithm, problem, machine, threads).knobs]:
            if algorithm.estimate(problem, machine, knobs) is not None:
                assert problem.holds(sized), f"{sized} is not of its own class"
                sizes = other_sizes(random, sized, problem, 4) if opened else None
                return problem, Plan.of(algorithm.name, knobs), sizes
    return None


def network_layer(random, solves):
    """As networks have them: float32 with channels last, and in whole vectors except at the two ends."""
    size, channels, filters = volume(random), random.choice(WIDTHS[:5]), random.choice(WIDTHS[:5])
    kernel, stride, before = random.choice(((1, 1, 0), (1, 2, 0), (2, 2, 0), (4, 4, 0), (3, 1, 1), (3, 2, 1)))
    spare = random.choice((0, 0, stride - 1))
    axes = tuple(
        Axis((out - 1) * stride + kernel - 2 * before + spare, out, kernel, stride, 1, before) for out in size
    )
    if solves is Pooling:
        kind, backward = random.choice((("max", False), ("max", True), ("avg", False)))
        return Pool(kind, 2, channels, axes, backward=backward, indices=backward, layout="NDHWC")
    few, layouts, groups = random.choice((1, 2, 3, 14)), ["NDHWC", "NDHWC"], 1
    if (end := random.randrange(6)) < 2:
        channels, filters = (few, filters) if end else (channels, few)
        layouts[1 - end] = random.choice(LAYOUTS[:2])
    elif end == 2:
        groups = filters = channels
    contraction = random.choice(("forward", "forward", "data", "weights"))
    problem = Conv(
        contraction, random.choice((1, 2)), channels, filters, axes, groups, *layouts,
        weight_layout=random.choice(("OIDHW", "OIDHW", "DHWIO")),
    )  # fmt: skip
    if contraction == "weights":
        return problem
    return random.choice((fused(random, problem), replace(problem, epilogue=Epilogue("float32"))))


def shared_case(random, algorithm, machine, wanted=lambda problem: True):
    """As `random_case`, for a plan on the algorithm's menu. Its sizes have several widths."""
    for _ in range(2000 if algorithm.solves in (Conv, Pooling) else 0):
        sized = in_precision(network_layer(random, algorithm.solves), algorithm.precision)
        if not (is_small(sized) and is_whole(sized) and wanted(sized)):
            continue
        if algorithm.declines(kind := class_of(sized), machine):
            continue
        menu = algorithm.menu(kind, machine, random.choice((1, 2, 64)))
        if usable := [knobs for knobs in menu if algorithm.estimate(kind, machine, knobs)]:
            general = algorithm.generalized(kind, machine, knobs := random.choice(usable))
            assert general.holds(sized), f"{sized} is not served by its own kernel"
            return general, Plan.of(algorithm.name, knobs), other_sizes(random, sized, general, 4)
    return None
