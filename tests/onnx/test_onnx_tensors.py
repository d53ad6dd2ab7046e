"""Integers, truths, many axes and open sizes, against NumPy."""

import ctypes
import itertools
import operator

import numpy as np
import onnx
import pytest

import tvm_ops
from support import guarded
from support.onnx_models import OPEN, Sketch, assert_close, interpreted, volume
from tvm_ops.machine.detection import host_machine
from tvm_ops.onnx.reading import read_model
from tvm_ops.planning.planner import default_plan
from tvm_ops.problem.base import INTEGERS
from tvm_ops.problem.elementwise import Elementwise

FLOAT, INT32, INT64, BOOL, END = 1, 6, 7, 9, 2**62
MACHINES = list(guarded.runnable_machines().values())


def saved(folder, build, *inputs):
    """Each input is a declared shape and an array."""
    s = Sketch()
    made = build(s, *(s.input(f"x{at}", shape, x.dtype) for at, (shape, x) in enumerate(inputs)))
    return s.save(
        folder / "m.onnx", *made if isinstance(made, tuple) else [made], dtype=onnx.TensorProto.UNDEFINED
    )


def scan(dtype, *shape):
    return (volume(*shape) * 500).astype(np.int64).astype(dtype)


def assert_same(got, want):
    np.testing.assert_array_equal(got, want, strict=True)


def size(s, x, axis):
    return s.Gather(s.Shape(x), axis)


def arange(s, x, axis):
    return s.Range(0, size(s, x, axis), 1)


def assigned(x, where, value):
    y = x.copy()
    y[where] = value
    return y


def to_slice(s, x):
    """y[..., 1:3] = -x[..., :2], as the TorchScript exporter writes it."""
    ranges = [*(arange(s, x, axis) for axis in range(4)), s.Slice(arange(s, x, 4), [1], [3], [0])]
    spread = [s.Reshape(each, [-1] + [1] * (4 - axis)) for axis, each in enumerate(ranges)]
    shape = s.Shape(s.Sum(*spread))
    indices = s.Concat(*(s.Unsqueeze(s.Expand(each, shape), [-1]) for each in spread), axis=-1)
    return s.ScatterND(x, indices, s.Reshape(s.Neg(s.Slice(x, [0], [2], [4])), shape))


def to_channel(s, x):
    """y[:, -1] = 2, as torch.export writes it."""
    shape = s.Shape(s.Slice(x, [0], [1], [1]))
    return s.ScatterElements(x, s.Expand(-1, shape), s.Expand(2.0, shape), axis=1)


def under_mask(s, x, value):
    mask = s.Greater(x, 0.5)
    places = s.Transpose(s.NonZero(mask), perm=[1, 0])
    count = s.ReduceSum(s.Cast(s.Reshape(mask, [-1]), to=INT64))
    return s.ScatterND(x, places, s.Reshape(s.Expand(value(places), count), [-1]))


def keras_flip(s, x):
    y = s.Transpose(x, perm=[2, 0, 1, 3, 4])
    lengths = s.Expand(s.Shape(y, end=1), s.Shape(y, start=1, end=2))
    return s.Transpose(s.ReverseSequence(y, lengths), perm=[1, 2, 0, 3, 4])


TABLE = np.array([5, -9, 200], np.int16)
CASES = {
    "a CT": (
        "int16",
        lambda s, x: s.Clip(s.Cast(x, to=FLOAT), -900.0, 400.0),
        lambda x: x.astype("f").clip(-900, 400),
    ),
    "frames": (
        "uint8",
        lambda s, x: s.Pad(s.Concat(s.Slice(x, [-1], [-END], [4], [-1]), x, axis=2), [0] * 9 + [1]),
        lambda x: np.pad(np.concatenate([x[..., ::-1], x], 2), [(0, 0)] * 4 + [(0, 1)]),
    ),
    "one label": (
        "float32",
        lambda s, x: s.Equal(s.ArgMax(x, axis=1), 2),
        lambda x: x.argmax(1, keepdims=True) == 2,
    ),
    "a table": (
        "float32",
        lambda s, x: s.Gather(TABLE, s.ArgMin(x, axis=1, keepdims=0)),
        lambda x: TABLE[x.argmin(1)],
    ),
    "a count": (
        "uint16",
        lambda s, x: s.ReduceSum(s.Cast(s.Greater(x, np.uint16(99)), to=INT64), [0, 2, 4], keepdims=0),
        lambda x: (x > 99).sum((0, 2, 4)),
    ),
    "the least": ("int8", lambda s, x: s.ReduceMin(x, [1, 3], keepdims=0), lambda x: x.min((1, 3))),
    "truths": ("bool", lambda s, x: s.Xor(x, s.ReduceMax(x, [1])), lambda x: x ^ x.any(1, keepdims=True)),
    "float64": ("float64", lambda s, x: s.Cast(s.Mul(x, x), to=FLOAT), lambda x: (x * x).astype("f")),
    "a range": (
        "float32",
        lambda s, x: s.Add(x, s.Cast(arange(s, x, -1), to=FLOAT)),
        lambda x: x + np.arange(x.shape[-1], dtype="f"),
    ),
    "a root of a size": (
        "float32",
        lambda s, x: s.Div(x, s.Sqrt(s.Cast(size(s, x, 2), to=FLOAT))),
        lambda x: x / np.sqrt(np.float32(x.shape[2])),
    ),
    "its shape": ("float32", lambda s, x: s.Shape(x), lambda x: np.array(x.shape)),
    "to a slice": ("float32", to_slice, lambda x: assigned(x, np.s_[..., 1:3], -x[..., :2])),
    "to a channel": ("float32", to_channel, lambda x: assigned(x, np.s_[:, -1], 2)),
    "a number under a mask": (
        "float32",
        lambda s, x: under_mask(s, x, lambda _: 7.0),
        lambda x: assigned(x, x > 0.5, 7),
    ),
    "cells under a mask": (
        "float32",
        lambda s, x: under_mask(s, x, lambda places: s.Mul(s.GatherND(x, places), 2.0)),
        lambda x: assigned(x, x > 0.5, x[x > 0.5] * 2),
    ),
    "a roll by nothing": (
        "float32",
        lambda s, x: s.Concat(s.Slice(x, [0], [END], [2]), s.Slice(x, [0], [0], [2]), axis=2),
        lambda x: x,
    ),
    "labels of six axes": (
        "float32",
        lambda s, x: s.ArgMax(s.Unsqueeze(x, [0]), axis=2, keepdims=0),
        lambda x: x.argmax(1)[None],
    ),
    "a sum of truths": (
        "bool",
        lambda s, x: s.Not(s.ScatterND(x, [[1]], s.Slice(x, [0], [1]), reduction="add")),
        lambda x: ~assigned(x, 1, x[0] | x[1]),
    ),
    "a last part": (
        "int32",
        lambda s, x: s.SequenceAt(s.SplitToSequence(x, 4, axis=3), -1),
        lambda x: x[:, :, :, 4:],
    ),
    "a listed part": (
        "float32",
        lambda s, x: s.SequenceAt(s.SplitToSequence(x, [1, 2], axis=1), 1),
        lambda x: x[:, 1:],
    ),
    "a flip": ("float32", keras_flip, lambda x: x[:, :, ::-1]),
}


@pytest.mark.parametrize("opened", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_a_line_of_model_code(name, opened, tmp_path):
    dtype, build, right = CASES[name]
    x = scan(dtype, 2, 3, 4, 5, 6) if dtype != "bool" else volume(2, 3, 4, 5, 6) > 0.5
    path = saved(tmp_path, build, (("n", 3, "d", "h", "w") if opened else x.shape, x))
    assert_same(interpreted(path, x)[0], right(x))
    steps = [step.problem.op for step in read_model(path).program.steps]
    assert not {"scatter_rows", "gather_rows"} & {*steps} or name == "a table"
    assert steps == ["elementwise"] or not ("CT" in name or "mask" in name)


def test_cells_under_another_mask_are_refused(tmp_path):
    def build(s, x):
        others = s.Transpose(s.NonZero(s.Less(x, 0.0)))
        return under_mask(s, x, lambda _: s.GatherND(x, others))

    with pytest.raises(ValueError, match="not supported: NonZero"):
        read_model(saved(tmp_path, build, (OPEN, volume(1))))


@pytest.mark.parametrize(
    "shape", [(2, 3, 3, 4, 5, 6), ("n", "v", 3, 4, 5, 6), ("n", "v", "c", "t", "h", "w")]
)
def test_a_clip_of_six_axes_comes_and_goes(shape, tmp_path):
    def build(s, x):
        y = s.Sub(s.Cast(x, to=FLOAT), s.ReduceMean(s.Cast(x, to=FLOAT), [1]))
        return s.Pad(s.Transpose(y, perm=[0, 2, 1, 3, 4, 5]), [0, 0, 1] + [0] * 9), s.Flatten(x, axis=2)

    x = scan("uint8", 2, 3, 3, 4, 5, 6)
    centred, rows = interpreted(saved(tmp_path, build, (shape, x)), x)
    assert_close(
        centred,
        np.pad((x - x.mean(1, keepdims=True)).swapaxes(1, 2), [(0, 0), (0, 0), (1, 0)] + [(0, 0)] * 3),
    )
    assert_same(rows, x.reshape(6, -1))


def test_a_first_layer_says_how_many_channels_an_open_axis_holds(tmp_path):
    def build(s, x):
        return s.Conv(s.Clip(s.Cast(x, to=FLOAT), -900.0, 400.0), s.weight(2, 3, 1, 1, 1))

    (port,) = read_model(saved(tmp_path, build, (tuple("ncdhw"), scan("int16", 1)))).inputs
    assert port.shape == ("n", 3, "d", "h", "w")


def test_eight_axes_may_alternate(tmp_path):
    def build(s, x):
        return s.Sub(x, s.ReduceMean(x, [3, 5, 7])), s.ReduceMax(x, [0, 3, 5, 7])

    x = volume(2, 3, 2, 2, 3, 2, 4, 2)
    centred, largest = interpreted(saved(tmp_path, build, (("n", 3, "d", 2, "h", 2, "w", 2), x)), x)
    assert_close(centred, x - x.mean((3, 5, 7), keepdims=True))
    assert_same(largest, x.max((0, 3, 5, 7), keepdims=True))


def test_open_axes_broadcast_when_they_are_one(tmp_path):
    def build(s, x, y):
        return s.Add(s.Mul(s.Sub(x, y), y), np.ones((4, 1, 1), "f"))

    path = saved(tmp_path, build, (("a", 2, "b", "c", 3), volume(1)), (("p", 2, "q", "r", 3), volume(1)))
    for a, b, p, q, r in itertools.product((1, 4), repeat=5):
        x, y = volume(a, 2, b, 4, 3), volume(p, 2, q, r, 3, seed=2)
        assert_close(interpreted(path, x, y)[0], (x - y) * y + np.ones((4, 1, 1)))
    with pytest.raises(ValueError, match="differ on axis 0"):
        interpreted(path, volume(2, 2, 4, 4, 3), volume(3, 2, 4, 4, 3))


def test_axes_of_one_name_take_no_copy(tmp_path):
    path = saved(tmp_path, lambda s, x, y: s.Add(x, y), (OPEN, volume(1)), (OPEN, volume(1)))
    assert [step.problem.op for step in read_model(path).program.steps] == ["elementwise"]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda s, x: s.Conv(x, s.weight(2, 1, 1, 1, 1)), "Conv with a tensor of int16"),
        (lambda s, x: s.Add(x, s.Cast(x, to=FLOAT)), "cannot mix the types float32 and int16"),
        (lambda s, x: s.Concat(x, s.Cast(x, to=INT32), axis=1), "the types int16, int32"),
        (lambda s, x: s.Neg(s.Slice(x, [0], [0], [2])), "an axis would be empty"),
        (lambda s, x: s.Exp(x), "exp is not defined on int16"),
        (lambda s, x: s.Gather(x, s.Cast(x, to=FLOAT)), "indices must be integers"),
        (lambda s, x: s.Gather(x, [0, 0, 0, 1, 0], axis=1), "out of range"),
    ],
)
def test_operands_that_do_not_fit_are_refused(build, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read_model(saved(tmp_path, build, (OPEN, scan("int16", 1))))


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else 0


EXACT = {
    "x0 x1 mul x0 add x1 sub": lambda a, b: a * b + a - b,
    "x0 x1 div": quotient,
    "x0 x1 fmod x0 x1 mod bitwise_xor": lambda a, b: (a - quotient(a, b) * b) ^ (a % b) if b else 0,
    "x0 x1 less x0 abs x1 neg where": lambda a, b: abs(a) if a < b else -b,
    "x0 x1 right_shift": lambda a, b: operator.rshift(a, b if 0 <= b < 64 else 64),
}


@pytest.mark.parametrize("dtype", INTEGERS)
def test_kernels_wrap_and_divide_as_python_s_integers_cut_to_the_type(dtype):
    low, high, turn = np.iinfo(dtype).min, np.iinfo(dtype).max, INTEGERS.index(dtype)
    pairs = list(
        itertools.product(
            {low, low + 1, high, high - 1, high // 3, 0, 1, 7, max(low, -1), max(low, -7)}, repeat=2
        )
    )
    inputs = list(np.array(pairs, dtype).T.reshape(2, 1, 1, 1, 1, -1))
    for number, (text, right) in enumerate(EXACT.items()):
        machine = MACHINES[(turn + number) % len(MACHINES)]
        problem = Elementwise(
            1, 1, (1, 1, len(pairs)), tuple(text.split()), ("NCDHW",) * 2,
            dtypes=(dtype,) * 2, out_dtype=dtype, wraps=True,
        )  # fmt: skip
        code = guarded.compiled(problem, default_plan(problem, machine, 1), machine)
        _, (got,) = guarded.run_guarded(code, problem, inputs, True, 1)
        assert got.ravel().tolist() == [(right(*pair) - low) % (high - low + 1) + low for pair in pairs], text


CELLS = {
    "first": (lambda s, n: ([0], [1]), 0),
    "second": (lambda s, n: ([1], [2]), 1),
    "last": (lambda s, n: ([-1], [END]), -1),
    "last but one": (lambda s, n: ([-2], [-1]), -2),
    "narrowed": (lambda s, n: (s.Sub(n, [1]), n), -1),
    "middle": (lambda s, n: (s.Div(n, [2]), s.Add(s.Div(n, [2]), [1])), 2),
}


@pytest.mark.parametrize("name", CELLS)
def test_one_cell_of_an_open_axis_broadcasts_along_it(name, tmp_path):
    """As in DETR's position embedding, y / y[:, -1:]."""
    (bounds, cell), x = CELLS[name], volume(1, 1, 2, 6, 3)

    def build(s, x):
        y = s.MaxPool(x, kernel_shape=[1, 2, 1])
        return s.Sub(y, s.Slice(y, *bounds(s, size(s, y, [3])), [3]))

    path, y = saved(tmp_path, build, (OPEN, x)), np.maximum(x[..., 1:, :], x[..., :-1, :])
    assert_same(interpreted(path, x)[0], y - y[..., [cell], :])
    if cell in (1, -2):
        with pytest.raises(ValueError, match="an axis would be empty"):
            interpreted(path, x[..., :2, :])


def test_kernels_keep_the_digits_of_powers_angles_and_remainders(tmp_path):
    def build(s, base, exponent, x):
        return s.Pow(base, exponent), s.Sin(x), s.Cos(x), s.Atan(x), s.Mod(x, -0.7, fmod=1)

    pairs = [(base, power) for base in range(-40, 41) for power in range(46) if abs(base**power) <= 2**45]
    x = np.array([0, 1e-30, -0.3, np.pi, -np.pi / 2, 999.5, 1e6, np.inf, np.nan], np.float32)
    arrays = [*np.array(pairs).T, x]
    powers, *others = tvm_ops.load_model(saved(tmp_path, build, *((each.shape, each) for each in arrays)))(
        *arrays
    )
    assert powers.tolist() == [base**power for base, power in pairs]
    with np.errstate(invalid="ignore"):
        wanted = [f(x.astype(float)) for f in (np.sin, np.cos, np.arctan)] + [np.fmod(x, np.float32(-0.7))]
    np.testing.assert_allclose(others, wanted, rtol=1e-7)


class Port(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("type", ctypes.c_char_p),
        ("item_bytes", ctypes.c_size_t),
        ("rank", ctypes.c_int),
    )


def test_a_library_has_the_new_types_and_works_out_what_follows_from_sizes(tmp_path):
    def build(s, x, shift):
        index = s.Add(s.Add(s.Cast(x, to=INT64), shift), arange(s, x, -1))
        return s.Gather(TABLE, index), s.Less(s.CumSum(index, -1), 0)

    x, shift = scan("int16", 2, 1, 1, 2, 3, 5) // 200, np.array([[-(2**63)], [0], [2**32]])
    path = saved(tmp_path, build, (("n", 1, 1, 2, "h", "w"), x), (("rows", 1), shift))
    tvm_ops.export(path, library := tmp_path / "libm.so", isa=[host_machine().isa], progress=False)
    model = tvm_ops.load_model(library)
    for first, second in ((x, shift), (x[..., :2], shift[1:2]), (x[:1, ..., :1, :], shift)):
        index = first + second + np.arange(first.shape[-1])
        inside = (index >= -3) & (index < 3)
        found, negative = model(first, second)
        assert_same(found, TABLE[index * inside] * inside)
        assert_same(negative, index.cumsum(-1) < 0)
    functions = ctypes.CDLL(library)
    functions.m_input.restype = functions.m_output.restype = ctypes.POINTER(Port)
    ports = functions.m_input(0).contents, functions.m_output(1).contents
    assert [(each.type, each.item_bytes, each.rank) for each in ports] == [(b"int16", 2, 6), (b"bool", 1, 6)]
