"""The oneDNN backend, against the real library."""

import platform
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import tvm_ops
from tvm_ops import dispatch, dnnl, reference
from tvm_ops.dnnl import library
from tvm_ops.dnnl.support_check import _has_empty_window
from tvm_ops.machine import detection as cpu
from tvm_ops.planning import planner, records
from tvm_ops.planning.records.record import Record
from tvm_ops.problem.base import LAYOUTS, Axis
from tvm_ops.problem.channelwise import Lrn
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.fusion import Activation, Epilogue
from tvm_ops.problem.pool import Pool
from tvm_ops.runtime import memory

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the oneDNN wheel is for x86-64")

CUBE = (Axis(6, 6, 3, before=1),) * 3


def run(problem, inputs, threads=2):
    """The logical result, or None if the kernel reports non-finite values. Scratch starts as NaN."""
    kernel = dnnl.Kernel(problem, threads)
    packed, scratch = (memory.allocate(size + 1) for size in kernel.sizes[:2])
    packed[:] = scratch[:] = 0xFF
    arrays = [reference.to_memory(*pair) for pair in zip(problem.inputs, inputs, strict=True)]
    result = reference.blank(problem.outputs[0])
    addresses = [array.ctypes.data for array in (*arrays, result)]
    if kernel.sizes[0]:
        if kernel.pack(scratch.ctypes.data, threads, addresses[1], packed.ctypes.data):
            return None
        addresses.append(packed.ctypes.data)
    if kernel.run(scratch.ctypes.data, threads, *addresses):
        return None
    return reference.from_memory(problem.outputs[0], result)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@st.composite
def windows(draw):
    """Three axes, and the padding after each. Strides, dilations and both pads all differ by axis."""
    found = [(Axis(), 0)] * draw(st.integers(0, 2))
    while len(found) < 3:
        kernel, stride, dilation = (draw(st.integers(1, most)) for most in (4, 3, 2))
        reach = (kernel - 1) * dilation + 1
        before, after = (draw(st.integers(0, reach - 1)) for _ in range(2))
        size = draw(st.integers(0, 5)) + max(dilation, reach - before - after)
        out = (size + before + after - reach) // stride + 1
        found.append((Axis(size, out, kernel, stride, dilation, before), after))
    return tuple(zip(*found, strict=True))


@st.composite
def problems(draw):
    (axes, after), layout = draw(windows()), draw(st.sampled_from(LAYOUTS))
    batch, backward = draw(st.integers(1, 2)), draw(st.booleans())
    counts = st.sampled_from([16, 32] if layout.endswith("c") else [1, 3, 8, 17])
    kind, channels = draw(st.sampled_from(["forward", "data", "weights", "max", "avg", "lrn"])), draw(counts)
    if kind == "lrn":
        halves = [2, 1] if backward and layout == "NDHWC" else [2, 1, 4]
        half, beta = draw(st.sampled_from(halves)), draw(st.sampled_from([0.75, 0.5]))
        size = tuple(axis.size for axis in axes)
        return Lrn(batch, channels, size, half, half, 0.3, beta, 2.0, backward, layout=layout)
    if kind in ("max", "avg"):
        counted = after if kind == "avg" and draw(st.booleans()) else None
        return Pool(kind, batch, channels, axes, counted_after=counted, backward=backward, layout=layout)
    groups, order = draw(st.integers(1, 2)), "".join(draw(st.permutations("OIDHW")))
    conv = Conv(kind, batch, groups * channels, groups * draw(counts), axes, groups, layout, layout, order)
    if kind == "weights":
        return conv
    bias_dtype, slope = draw(st.sampled_from([None, "float32"])), draw(st.sampled_from([None, 0.0, 0.1]))
    return replace(conv, epilogue=Epilogue(bias_dtype, activation=Activation.of_slope(slope)))


def test_the_library_is_installed():
    assert dnnl.version().startswith("3.")


@settings(max_examples=250)
@given(problems(), st.booleans())
def test_gives_our_result(problem, small_integers):
    """Small integers make ties, of which max pooling must take the first."""
    assert dnnl.declines(problem) is None
    inputs = reference.make_inputs(problem, small_integers=small_integers)
    reference.assert_matches(problem, inputs, [run(problem, inputs)])


@settings(max_examples=200)
@given(problems(), st.sampled_from([np.nan, np.inf, -np.inf]), st.integers(0, 2), st.integers(0, 10**6))
def test_places_non_finite_values_as_we_do_or_reports_them(problem, value, which, position):
    inputs = reference.make_inputs(problem)
    spoilt = inputs[which % len(inputs)]
    spoilt.flat[position % spoilt.size] = value
    result = run(problem, inputs)
    assume(result is not None)
    with np.errstate(all="ignore"):
        reference.assert_matches(problem, inputs, [result])


def test_one_large_lrn_channel_does_not_spoil_the_later_ones():
    problem = Lrn(1, 32, (1, 4, 8), 2, 2, 0.3, 0.75, 1.0)
    (x,) = reference.make_inputs(problem)
    x[0, 3] = 1e6
    reference.assert_matches(problem, [x], [run(problem, [x])])


@pytest.mark.parametrize("contraction", ["forward", "data"])
@pytest.mark.parametrize("source", ["uint8", "int8"])
@pytest.mark.parametrize(("result", "groups"), [("int32", 1), ("float32", 2), ("int8", 1), ("uint8", 2)])
def test_integers(contraction, source, result, groups):
    """Small even weights are exact without VNNI too, so every CPU checks scales, bias and saturation."""
    x_dtype, y_dtype = (source, result) if contraction == "forward" else (result, source)
    scaled = result != "int32"
    problem = Conv(
        contraction, 1, 8, 12, (Axis(5, 3, 3, 2, 1, 1),) * 3, groups, x_dtype=x_dtype, y_dtype=y_dtype,
        weight_dtype="int8", epilogue=Epilogue("float32" if scaled else None, scaled),
    )  # fmt: skip
    inputs = reference.make_inputs(problem)
    if scaled:  # powers of two and whole numbers, so that no rounding comes before the last
        inputs[2][:], inputs[3][:] = inputs[2].round(), 2.0 ** -(7 + np.arange(len(inputs[3])) % 3)
    if library.uses_vnni():
        assert dnnl.declines(problem) is None
    else:
        assert "VNNI" in dnnl.declines(problem)
        inputs[1] = inputs[1] // 4 * 2
    reference.assert_matches(problem, inputs, [run(problem, inputs)])


@pytest.mark.parametrize("source", ["uint8", "int8"])
@pytest.mark.parametrize(
    "axes",
    [
        (Axis(), Axis(3, 3, 2, 1, 2, 2), Axis(4, 1, 3, 3, 1, 1)),
        (Axis(2, 2, 3), Axis(7, 3, 1, 3), Axis(42, 22, 3, 2, 1, 2)),
    ],
)
def test_integer_deconvolutions_with_short_rows_or_untouched_cells(source, axes):
    types = {"x_dtype": "float32", "y_dtype": source, "weight_dtype": "int8"}
    problem = Conv("data", 1, 3, 5, axes, epilogue=Epilogue(scaled=True), **types)
    if reason := dnnl.declines(problem):
        pytest.skip(reason)
    inputs = reference.make_inputs(problem)
    reference.assert_matches(problem, inputs, [run(problem, inputs)])


@pytest.mark.parametrize("contraction", ["forward", "data", "weights"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_types_run_where_the_cpu_has_them(contraction, dtype):
    problem = Conv(contraction, 1, 16, 16, CUBE, x_dtype=dtype, y_dtype=dtype, weight_dtype=dtype)
    if reason := dnnl.declines(problem):
        assert f"on this CPU for {dtype}" in reason
    else:
        inputs = reference.make_inputs(problem)
        reference.assert_matches(problem, inputs, [run(problem, inputs)])


@given(st.builds(Axis, *[st.integers(1, 5)] * 5, st.integers(0, 9)))
@settings(max_examples=500)
def test_empty_windows_are_found(axis):
    taps = (
        np.add.outer(np.arange(axis.out) * axis.stride, np.arange(axis.kernel) * axis.dilation) - axis.before
    )
    assert _has_empty_window(axis) == (not ((taps >= 0) & (taps < axis.size)).any(axis=1).all())


X, WEIGHT = normal(1, 4, 6, 6, 6), normal(8, 4, 3, 3, 3, seed=1)
LONG = np.ones((2, 1, 64, 64, 64), np.float32)
HALF = X.astype("bfloat16")


@pytest.mark.parametrize(
    ("op", "arguments", "options", "reason"),
    [
        ("conv3d", (X.astype("float64"), WEIGHT.astype("float64")), {}, "no float64"),
        ("conv3d", (X, WEIGHT), {"algorithm": "winograd"}, "Winograd"),
        ("conv3d", (normal(1, 1, 6, 6, 6, 8), WEIGHT), {"layout": "NCDHW8c"}, "unused lanes"),
        ("conv3d_backward_weights", (LONG, LONG, (1, 1, 3, 3, 3)), {"padding": 1}, "running sum"),
        ("conv3d_backward_weights", (HALF, HALF, (4, 4, 7, 7, 7)), {"padding": 3}, "few windows"),
        (
            "conv3d_backward_weights",
            (HALF[..., :2], HALF, (4, 4, 1, 1, 3)),
            {"stride": (1, 1, 3)},
            "few windows",
        ),
        ("deconv1d", (normal(1, 1, 4), normal(1, 1, 256)), {"stride": 2}, "256 taps"),
        ("conv1d", (normal(1, 1, 2**15), normal(1, 1, 1)), {"padding": 9}, "cannot be stopped"),
        ("max_pool3d", (X, 2), {"return_indices": True}, "no indices"),
        ("max_pool3d", (X, 2), {"padding": [(2, 0)] * 3}, "only padding"),
        ("avg_pool3d", (X, 3, 2), {"ceil_mode": True}, "ceil_mode"),
        ("avg_pool3d", (X, 2), {"divisor_override": 3}, "no divisor"),
        ("lp_pool3d", (X, 2, 2), {}, "Lp"),
        ("adaptive_avg_pool3d", (X, 4), {}, "adaptive"),
        ("lrn", (X, 2), {}, "odd size"),
        ("lrn_backward", (X[0], X[0], 1), {"layout": "NHWC"}, "three or more"),
        ("lrn_backward", (X, X, 7), {"layout": "NDHWC"}, "more than five"),
        ("lrn_backward", (HALF, HALF, 5), {}, "rounds"),
    ],
)
def test_declines_what_would_differ(op, arguments, options, reason):
    with pytest.raises(ValueError, match=f"backend='dnnl' cannot serve.*{reason}"):
        getattr(tvm_ops, op)(*arguments, backend="dnnl", **options)


def test_declines_a_field_that_it_does_not_know():
    @dataclass(frozen=True)
    class WithResidual(Conv):
        residual: bool = False

    assert dnnl.declines(WithResidual("forward", 1, 8, 8, CUBE)) is None
    assert "no residual" in dnnl.declines(WithResidual("forward", 1, 8, 8, CUBE, residual=True))


def test_is_not_asked_about_sizes_past_its_offsets(python):
    python(
        """
        from tvm_ops.problem.base import Axis
        from tvm_ops.problem.conv import Conv
        from tvm_ops.problem.fusion import Activation, Epilogue

        for channels, size, padding in ((1, 2048, 1), (32, 1024, 1), (1, 4, 1024)):
            axis = Axis(size, size + 2 * padding - 2, 3, before=padding)
            assert "2 GiB" in tvm_ops.dnnl.declines(Conv("forward", 1, channels, channels, (axis,) * 3))
        """
    )


@pytest.mark.parametrize("contraction", ["forward", "data"])
@pytest.mark.parametrize(("channels", "groups"), [(1, 1), (3, 1), (2, 2)])
def test_an_odd_count_of_16_bit_channels_does_not_spread_nan(contraction, channels, groups):
    axes = tuple(Axis(size, size, 3, before=1) for size in (6, 7, 9))
    widths = (channels, 16) if contraction == "forward" else (16, channels)
    types = dict.fromkeys(("x_dtype", "y_dtype", "weight_dtype"), "bfloat16")
    problem = Conv(contraction, 1, *widths, axes, groups, **types)
    if reason := dnnl.declines(problem):
        pytest.skip(reason)
    inputs = reference.make_inputs(problem)
    reference.assert_matches(problem, inputs, [run(problem, inputs)])
    inputs[0][0, 0, 3, 3, 3] = np.nan
    assert run(problem, inputs) is None


@pytest.mark.parametrize("value", [np.nan, -np.inf, np.finfo(np.float32).min])
def test_max_pooling_refuses_what_onednn_would_lose(value):
    x = X.copy()
    x[0, 0, :2, :2, :2] = value
    with pytest.raises(ValueError, match="NaN"):
        tvm_ops.max_pool3d(x, 2, backend="dnnl")
    with pytest.raises(ValueError, match="NaN"):
        tvm_ops.max_pool3d_backward(normal(1, 4, 3, 3, 3), x, 2, backend="dnnl")


@pytest.mark.parametrize(
    ("op", "twin", "weight_shape", "options"),
    [
        ("conv3d", "conv3d", (6, 2, 3, 2, 3), {"stride": (1, 2, 1), "dilation": (2, 1, 1), "groups": 2}),
        ("deconv3d", "conv_transpose3d", (4, 3, 3, 3, 3), {"stride": 2, "padding": 1, "output_padding": 1}),
    ],
)
def test_convolutions_and_their_gradients_match_pytorch(op, twin, weight_shape, options):
    torch = pytest.importorskip("torch")
    arrays = [X, normal(*weight_shape), normal(6 if op == "conv3d" else 3)]
    tensors = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays]
    want = getattr(torch.nn.functional, twin)(*tensors, **options)
    grad = normal(*want.shape, seed=2)
    want.backward(torch.tensor(grad))
    got = getattr(tvm_ops, op)(*arrays, backend="dnnl", **options)
    grads = getattr(tvm_ops, f"{op}_backward")(grad, *arrays[:2], backend="dnnl", **options)
    for ours, theirs in zip([got, *grads], [want.detach(), *(each.grad for each in tensors)], strict=True):
        assert reference.mismatch(ours, theirs.numpy(), 2e-5) is None


@pytest.mark.parametrize(
    ("op", "twin", "arguments", "options"),
    [
        ("max_pool3d", "max_pool3d", (3, 2, 1), {"ceil_mode": True}),
        ("avg_pool3d", "avg_pool3d", (3, 2, 1), {"count_include_pad": True}),
        ("avg_pool3d", "avg_pool3d", (3, 2, 1), {"count_include_pad": False, "ceil_mode": True}),
        ("lrn", "local_response_norm", (3,), {"alpha": 0.5}),
    ],
)
def test_pooling_and_lrn_and_their_gradients_match_pytorch(op, twin, arguments, options):
    torch = pytest.importorskip("torch")
    x = torch.tensor(X, dtype=torch.float64, requires_grad=True)
    want = getattr(torch.nn.functional, twin)(x, *arguments, **options)
    grad = normal(*want.shape, seed=2)
    want.backward(torch.tensor(grad))
    got = getattr(tvm_ops, op)(X, *arguments, backend="dnnl", **options)
    grad_x = getattr(tvm_ops, f"{op}_backward")(grad, X, *arguments, backend="dnnl", **options)
    assert reference.mismatch(got, want.detach().numpy(), 2e-5) is None
    assert reference.mismatch(grad_x, x.grad.numpy(), 2e-5) is None


def test_auto_follows_a_win_of_onednn_where_it_can(home, python):
    x = normal(1, 4, 6, 6, 6)
    assert "has won no tuning race" in tvm_ops.explain(tvm_ops.max_pool3d, x, 2).declined["dnnl"]
    problem, machine = Pool("max", 1, 4, (Axis(6, 3, 2, 2),) * 3), cpu.host_machine()
    threads = tvm_ops.get_num_threads()
    plan = planner.default_plan(problem, machine, threads)
    win = Record(problem, cpu.cpu_name(), machine.name, threads, plan, 1.0, backend="dnnl", dnnl_seconds=0.5)
    records.append(records.user_file(), [win])
    dispatch.forget()
    assert tvm_ops.explain(tvm_ops.max_pool3d, x, 2).backend == "dnnl"
    for value in (9.0, np.nan):  # oneDNN would drop the NaN, so our kernel takes over
        x[0, 0, 0, 0, 0] = value
        reference.assert_matches(problem, [x], [tvm_ops.max_pool3d(x, 2)])
    python(
        """
        x = np.ones((1, 4, 6, 6, 6), np.float32)
        found = tvm_ops.explain(tvm_ops.max_pool3d, x, 2)
        assert found.backend == "tvm" and "record" in found.source and "absent.so" in found.declined["dnnl"]
        assert (tvm_ops.max_pool3d(x, 2) == 1).all()
        """,
        TVM_OPS_DNNL_LIBRARY="absent.so",
        OMP_NUM_THREADS=threads,
    )


def test_a_constant_is_reordered_once_and_a_plain_weight_every_time(monkeypatch):
    packings, pack = [], dnnl.Kernel.pack
    monkeypatch.setattr(dnnl.Kernel, "pack", lambda *arguments: packings.append(1) or pack(*arguments))
    for weight, total in ((tvm_ops.constant(WEIGHT), 1), (WEIGHT, 4)):
        for _ in range(3):
            tvm_ops.conv3d(X, weight, backend="dnnl")
        assert len(packings) == total


def test_threads_share_one_primitive():
    """The 7x7x7 grouped kernel takes oneDNN's GEMM route, which works in a scratchpad."""
    weight = tvm_ops.constant(normal(6, 2, 7, 7, 7))

    def convolve(seed):
        return tvm_ops.conv3d(normal(1, 4, 9, 9, 9, seed=seed), weight, padding=3, groups=2, backend="dnnl")

    alone = [convolve(seed) for seed in range(48)]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(convolve, range(48))), alone)


def test_kernels_are_freed(python):
    python(
        """
        import ctypes
        from tvm_ops import dnnl
        from tvm_ops.problem.base import Axis
        from tvm_ops.problem.conv import Conv
        from tvm_ops.problem.fusion import Activation, Epilogue

        class Heap(ctypes.Structure):
            _fields_ = [(name, ctypes.c_size_t) for name in [*"abcdefg", "in_use", *"ij"]]

        heap = ctypes.CDLL(None).mallinfo2
        heap.restype = Heap
        relu = Epilogue(activation=Activation("relu"))
        problem = Conv("forward", 1, 16, 16, (Axis(6, 6, 3, before=1),) * 3, epilogue=relu)
        kernels = [dnnl.Kernel(problem, 2)]
        start = heap().in_use
        kernels += [dnnl.Kernel(problem, 2) for _ in range(200)]
        held = heap().in_use - start
        del kernels[1:]
        assert heap().in_use - start < held / 50, (held, heap().in_use - start)
        """
    )


def test_needs_no_tvm_and_survives_a_fork(python):
    python(
        """
        import os, signal, sys
        tvm_ops.set_num_threads(2)
        x = np.ones((1, 16, 32, 32, 32), np.float32)
        assert (tvm_ops.max_pool3d(x, 2, backend="dnnl") == 1).all()
        assert "tvm" not in sys.modules
        if not (child := os.fork()):
            signal.alarm(60)
            os._exit(int((tvm_ops.max_pool3d(x, 2, backend="dnnl") != 1).any()))
        assert os.waitpid(child, 0)[1] == 0
        """
    )


def test_the_variable_names_the_library(python, tmp_path):
    script = """
        try:
            print(tvm_ops.avg_pool1d(np.ones((1, 1, 4), np.float32), 2, backend="dnnl"))
        except ValueError as error:
            print(tvm_ops.dnnl.version(), error)
    """
    (tmp_path / "other.so").symlink_to(library.path())
    assert python(script, TVM_OPS_DNNL_LIBRARY=tmp_path / "other.so").stdout == "[[[1. 1.]]]\n"
    for wrong, cause in ((tmp_path / "absent.so", "No such file"), ("libm.so.6", "dnnl_version")):
        printed = python(script, TVM_OPS_DNNL_LIBRARY=wrong).stdout
        assert printed.startswith("None") and str(wrong) in printed and cause in printed
