"""tvm_ops.torch.export: a library does what its model does, or refuses."""

import functools
import itertools
import math
import operator
import random
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.fft import next_fast_len
from torch import nn
from torch.nn import functional as F

import tvm_ops.torch
from support.onnx_models import assert_close, interpret, volume
from tvm_ops.export import models as exporting
from tvm_ops.export.sampling import Sampler
from tvm_ops.machine.detection import host_machine
from tvm_ops.problem.sizes import argument, evaluated
from tvm_ops.torch.tracer import tracing
from tvm_ops.torch.tracer.comparison import check_on_example
from tvm_ops.torch.tracer.sizes import Conditions, OpenNumber, open_int
from tvm_ops.torch.tracer.tracing import traced

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
EXAMPLE = torch.zeros(1, 1, 8, 8, 8)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.down, self.norm = nn.Conv3d(1, 4, 3, 2, 1), nn.GroupNorm(2, 4)
        self.head, self.batch = nn.Conv3d(5, 2, 1), nn.BatchNorm3d(2)

    def forward(self, scan, prior):
        low = F.gelu(self.norm(self.down(scan)))
        y = torch.cat([F.interpolate(low, size=scan.shape[2:], mode="trilinear"), prior], 1)
        return self.batch(self.head(y)).softmax(1), low.mean((2, 3, 4))


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *xs):
        return self.function(*xs)


def test_a_library_takes_other_sizes_and_the_model_is_left_alone(tmp_path):
    """A last window that passes the end is averaged as in PyTorch, not as in ONNX."""
    model = Function(nn.Sequential(nn.BatchNorm3d(1), nn.Dropout(), nn.AvgPool3d(2, ceil_mode=True)))
    model.function[1].eval()
    path = tvm_ops.torch.export(model, EXAMPLE, tmp_path / "libnet.so", isa=host_machine().isa)
    assert [each.training for each in model.function] == [True, False, True]
    assert path.with_name("net.h").is_file()
    x = volume(2, 1, 4, 10, 7)
    assert_close(tvm_ops.load_model(path)(x), model.eval()(torch.from_numpy(x)).detach().numpy())


@pytest.mark.parametrize(
    "form",
    [
        lambda net: net,
        tvm_ops.torch.optimize,
        torch.jit.script,
        lambda net: torch.jit.trace(net, (EXAMPLE, EXAMPLE)),
    ],
)
def test_batch_and_spatial_sizes_stay_open(form):
    source = traced(form(Net().eval()), (EXAMPLE, EXAMPLE))
    shape = ("batch", 1, "depth", "height", "width")
    assert source.inputs == (("scan", "float32", shape), ("prior", "float32", shape))
    assert "/down/Conv" in [label.name for label in source.labels]
    arrays = [volume(2, 1, 5, 6, 9, seed=seed) for seed in (1, 2)]
    wanted = Net().eval().double()(*(torch.from_numpy(each).double() for each in arrays))
    for got, want in zip(interpret(source, *arrays), wanted, strict=True):
        assert_close(got, want.detach().numpy())


SHAPES = {
    "example": (1, 2, 8, 8, 8), "batch": (2, 2, 8, 8, 8), "shallow": (1, 2, 5, 8, 8),
    "deeper": (1, 2, 9, 8, 8), "twice": (1, 2, 16, 8, 8), "wide": (1, 2, 8, 6, 11),
}  # fmt: skip
DEPTHS, NONE = {"shallow", "deeper", "twice"}, set()
OTHERS = SHAPES.keys() - {"example"}
EXTENSION = next_fast_len.__wrapped__  # any compiled function
FILTER = torch.from_numpy(volume(2, 1, 3, 3, 3))
TABLE = nn.Parameter(torch.from_numpy(volume(1, 2, 32, 1, 1)))


class Slabs(nn.Module):
    def forward(self, x):
        return torch.cat([x[:, :, 8 * i : 8 * i + 8] * 2 for i in range(x.shape[2] // 8)], 2)


class Padded(nn.Module):
    def forward(self, x):
        y = F.pad(x, [0, (4 - x.size(4) % 4) % 4])[:, :, : x.size(2) - 1]
        first, second = y.chunk(2, 1)
        return F.instance_norm(first + second).view(x.size(0), -1) / x.size(2)


class Asserting(nn.Module):
    def forward(self, x):
        assert x.size(2) % 8 == 0
        return torch.cat([x] * 2)


class Result(NamedTuple):
    value: torch.Tensor


class Named(nn.Module):
    def forward(self, x):
        with torch.no_grad():
            print(x.dim())
            return Result(x * 2 if x.size(2) > 8 else x + 1)


class Forking(nn.Module):
    def forward(self, x):
        return torch.jit.wait(torch.jit.fork(torch.relu, x))


class Caching(nn.Module):
    ramp = None

    def forward(self, x):
        self.last = x.relu()
        if self.ramp is None:
            self.ramp = torch.arange(x.shape[4])
        return self.last + self.ramp


class WarmingUp(nn.Module):
    warm = False

    def forward(self, x):
        depth, warm, self.warm = x.shape[2], self.warm, True
        return x * 2 if warm and depth > 8 else x + 1


class Unchanged(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x


def silenced(x):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return x / int(x.shape[2])


def counted_down(x):
    depth = left = x.shape[2]
    left -= 1
    return x * depth + left


def masked(x):
    x[x < 0] = 0.0
    return x.mul_(2)


ramp = functools.cache(torch.arange)


def case(model, refused, name=None):
    return pytest.param(model, refused, id=name or getattr(model, "__name__", None))


def line(text, refused):
    return case(eval(f"lambda x: {text}", globals() | {"math": math}), refused, text)


@pytest.mark.filterwarnings("ignore:the library takes only")
@pytest.mark.parametrize(
    ("build", "refused"),
    [
        line("x / x.shape[2] + x * (1 / x.numel())", NONE),
        line("x[:, :, : math.ceil(x.shape[2] / 3), x.shape[3] // 2]", NONE),
        line("F.pad(x, (0, -x.shape[4] % 4))", NONE),
        line("x + torch.ones(x.shape) + TABLE[:, :, : x.shape[2]] + TABLE.mean().item()", NONE),
        line("F.conv3d(x, FILTER[:1].expand(x.shape[1], 1, 3, 3, 3), groups=x.shape[1])", NONE),
        line("F.interpolate(x, scale_factor=1.5, recompute_scale_factor=True)", NONE),
        line("x.chunk(2, 2)[1].roll(11, 3)", NONE),
        line("x + x.relu().data", NONE),
        line("Unchanged.apply(x.relu()) * 2", NONE),
        line("torch.inference_mode()(lambda: F.instance_norm(F.dropout(x, training=False)).relu_())()", NONE),
        line("x * 2 if isinstance(x.shape[2], int) else x + 1", NONE),
        line("x * 2 if type(x.shape[2]) is int and x.shape[2] > 8 else x + 1", OTHERS),
        line("x * 2 if type(x) is torch.Tensor else x + 1", NONE),
        line("x * EXTENSION(7)", OTHERS),
        line("x * 2 if torch.jit.is_tracing() or torch.onnx.is_in_onnx_export() else x + 1", NONE),
        line("x * 2 if not torch.jit.is_tracing() and x.shape[2] > 8 else x + 1", {"deeper", "twice"}),
        line("x * 2 if x.shape[2] == 9 else x + 1", {"deeper"}),
        line("x * 2 if x.shape[2] % 2 else x + 1", {"shallow", "deeper"}),
        line("x * 2 if x.shape[2] in {8, 9} else x + 1", DEPTHS),
        line("x * int(x.shape[2] / 2)", {"shallow", "twice"}),
        line("x * float(x.shape[2])", DEPTHS),
        line("x * math.sqrt(x.shape[3])", {"wide"}),
        line("x * len(x)", {"batch"}),
        line("x * len(f'{x.shape[2]}')", DEPTHS),
        line("x / np.prod(x.shape[2:])", OTHERS - {"batch"}),
        line("x / x.shape.numel()", OTHERS),
        line("x * x.stride(1)", OTHERS),
        line("x + torch.tensor(x.shape)[2]", OTHERS),
        line("x + ramp(x.shape[4])", {"wide"}),
        line("x[:, :, [0, x.shape[2] - 1]]", DEPTHS),
        line("torch.stack([each * 2 for each in x])", {"batch"}),
        line("sum(x.unbind(2))", DEPTHS),
        line("sum(each.mean(2) for each in x.split(3, 2))", {"shallow", "twice"}),
        line("x.mean(1, keepdim=True).squeeze()", {"batch"}),
        line("F.pad(x, (1, 1), value=x.shape[2])", DEPTHS),
        line(
            "F.interpolate(x, scale_factor=16 / x.shape[2])", DEPTHS if torch.__version__ >= "2.6" else OTHERS
        ),
        line("F.avg_pool3d(x, x.shape[2:])", OTHERS - {"batch"}),
        line("F.conv3d(x, FILTER / int(x.shape[2]), groups=2)", DEPTHS),
        line("F.adaptive_avg_pool3d(x, 2)", OTHERS),
        line("x.reshape(1, 1024).relu()", OTHERS),
        line("torch.zeros(1, 2, 8, 8, 8).add_(x)", OTHERS),
        case(silenced, DEPTHS),
        case(counted_down, NONE),
        case(masked, NONE),
        case(Caching, {"wide"}),
        case(WarmingUp, {"deeper", "twice"}),
        case(Slabs, {"shallow", "twice"}),
        case(functools.partial(lambda: torch.jit.script(Slabs())), {"shallow", "twice"}, "scripted loop"),
        case(
            functools.partial(lambda: nn.Sequential(torch.jit.script(Asserting()))),
            {"shallow", "deeper"},
            "inner script",
        ),
        case(functools.partial(lambda: torch.jit.script(Padded())), NONE, "scripted sizes"),
        case(
            functools.partial(lambda: torch.jit.trace(Padded(), torch.zeros(SHAPES["example"]))),
            NONE,
            "traced sizes",
        ),
        case(functools.partial(lambda: torch.jit.script(Named())), {"deeper", "twice"}, "named tuple"),
        case(
            functools.partial(lambda: torch.jit.script(Forking())), OTHERS, "script that is not interpreted"
        ),
    ],
)
def test_a_size_is_refused_only_where_the_python_could_do_otherwise(build, refused):
    def fresh():
        return build() if isinstance(build, type | functools.partial) else Function(build)

    source = traced(fresh(), (torch.zeros(SHAPES["example"]),))
    for name, shape in SHAPES.items():
        x = volume(*shape)
        if name in refused:
            with pytest.raises(ValueError, match=r"cannot (take|have)"):
                source.inputs[0].check(shape)
                source.at([shape])
        else:
            want = fresh()(torch.tensor(x))
            assert_close(
                interpret(source, x)[0], (want[0] if isinstance(want, tuple) else want).detach().numpy()
            )


ARITHMETIC = [
    operator.add,
    operator.sub,
    operator.mul,
    operator.truediv,
    operator.floordiv,
    operator.mod,
    min,
    max,
]
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
UNARY = [operator.neg, abs, math.floor, math.ceil, math.trunc, round, int, float, bool]
FORMULAS = st.recursive(
    st.sampled_from(["d", "h", "d", "h", -3, 0, 2, 3, 0.5, 0.7]),
    lambda inner: (
        st.tuples(st.sampled_from(ARITHMETIC + COMPARISONS), inner, inner)
        | st.tuples(st.sampled_from(UNARY), inner)
    ),
    max_leaves=6,
)


def value_of(formula, d, h):
    if isinstance(formula, tuple):
        return formula[0](*(value_of(each, d, h) for each in formula[1:]))
    return {"d": d, "h": h}.get(formula, formula)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(FORMULAS, st.integers(1, 9), st.integers(1, 9))
def test_open_sizes_calculate_as_python_does_wherever_their_conditions_hold(formula, d, h):
    conditions = Conditions(str)
    try:
        got = value_of(
            formula, *(open_int(conditions, size, argument(slot, size)) for slot, size in enumerate((d, h)))
        )
    except ZeroDivisionError:
        return
    relations = {"==": operator.eq, "!=": operator.ne, "<=": operator.le}
    for sizes in itertools.product(range(1, 10), repeat=2):
        at = functools.partial(evaluated, arguments=sizes)
        if all(relations[relation](at(left), at(right)) for left, relation, right in conditions.found):
            want = value_of(formula, *sizes)
            assert (at(got.dividend) / at(got.divisor) if isinstance(got, OpenNumber) else got) == want
            assert isinstance(got, float) == isinstance(want, float)
        else:
            assert sizes != (d, h)


def test_the_library_names_the_line_and_export_warns_of_it(tmp_path):
    with pytest.warns(UserWarning, match=r"only some sizes.*test_torch_export.py:\d+ `return torch.cat"):
        path = tvm_ops.torch.export(Slabs(), EXAMPLE, tmp_path / "libnet.so", isa=host_machine().isa)
    library, x = tvm_ops.load_model(path), volume(2, 1, 11, 3, 5)
    assert_close(library(x), x[:, :, :8] * 2)
    with pytest.raises(ValueError, match=r"test_torch_export.py:\d+ `.*x.shape\[2\] // 8.*\(4 against 1\)"):
        library(volume(1, 1, 32, 8, 8))


def test_large_volumes_are_planned_for_on_the_axes_that_stay_open():
    with pytest.warns(UserWarning, match="only some sizes"):
        source = traced(Function(lambda x: x * len(x) * int(x.shape[2])), (torch.zeros(2, 1, 8, 8, 8),))
    rows = Sampler([port.shape for port in source.inputs], source.requirements).usual([(2, 1, 8, 8, 8)])
    assert (rows[:, :3] == (2, 1, 8)).all() and (rows[:, 3:] > 100).all()


class Rescaling(nn.Module):
    def forward(self, x):
        return x / 1000 if x.max() > 10 else x


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * 2 if self.calls > 100 else x


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(1))

    def forward(self, x):
        self.total.add_(1)
        return x / self.total


class Remembering(nn.Module):
    last = None

    def forward(self, x):
        y, self.last = x if self.last is None else x + self.last, x
        return y


def caught(x, attempt):
    try:
        return attempt(x)
    except Exception:
        return x


def in_a_thread(x):
    with ThreadPoolExecutor() as pool:
        return x * pool.submit(len, x).result()


VALUES = r"test_torch_export.py:\d+ `.*`, it reads values"


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (
            Rescaling(),
            r"test_torch_export.py:\d+ `return x / 1000 if x.max\(\) > 10 else x`, it reads values",
        ),
        (lambda x: x / x.max().item(), VALUES),
        (lambda x: x * x.numpy().max(), VALUES),
        (lambda x: x * x.flatten().tolist()[0], VALUES),
        (lambda x: x * len(f"{x.max():.1f}"), VALUES),
        (lambda x: x * torch.equal(x, x.relu()), VALUES),
        (lambda x: x * torch.allclose(x, x.relu()), VALUES),
        (lambda x: x * torch.tensor([x.max()]), VALUES),
        (lambda x: x * torch.Tensor([x.max()]), VALUES),
        (lambda x: F.leaky_relu(x, x.mean()), VALUES),
        (lambda x: x[:, :, : x.argmax() + 1], VALUES),
        (lambda x: caught(x, lambda x: x * float(x.max())), VALUES),
        (lambda x: caught(x, lambda x: x.view(9, -1)), "it catches RuntimeError"),
        (lambda x: x * len(x[x > 0]), "size depends on the values"),
        (lambda x: (x.view(-1).mul_(2), x + 1), "written through an alias"),
        (in_a_thread, "pool.submit.*another thread"),
        (lambda x: x + torch.from_dlpack(torch.utils.dlpack.to_dlpack(x)), "one call differs from the next"),
        (lambda x: x * time.perf_counter(), "one call differs from the next"),
        (lambda x: x + torch.rand(1), "random numbers"),
        (lambda x: F.dropout(x), "random numbers"),
        (lambda x: x * (random.random() < 2), "Python's random state changes"),
        (lambda x: x * (np.random.rand() < 2), "NumPy's random state changes"),
        (Counting(), "self.calls changes with each call"),
        (Averaging(), "self.total.add_.*outlives the call"),
        (Remembering(), "kept from an earlier call"),
        (lambda x: (x, 1), "must return tensors"),
        (lambda x: x[..., :2, :].topk(2).values.det(), "TopK.*Det"),
        (torch.lgamma, "lgamma"),
    ],
)
def test_what_no_library_can_do_is_refused(model, message, tmp_path):
    model = model if isinstance(model, nn.Module) else Function(model)
    with pytest.raises(ValueError, match=f"cannot export {type(model).__name__}: .*{message}"):
        tvm_ops.torch.export(model, EXAMPLE, tmp_path / "libnet.so")
    assert not any(tmp_path.iterdir())
    assert not any(getattr(model, name, None) for name in ("calls", "total", "last"))


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (Rescaling, "x.max.*reads values"),
        (Counting, "changes its attribute calls"),
        (Averaging, "total.add_.*outlives"),
    ],
)
def test_a_script_is_refused_at_its_line(kind, message):
    with pytest.raises(ValueError, match=rf"test_torch_export.py:\d+ `.*{message}"):
        traced(torch.jit.script(kind()), (EXAMPLE,))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model": np.sin}, TypeError, "model must be"),
        ({"example": EXAMPLE.numpy()}, TypeError, "example must be"),
        ({"algorithm": "winograd"}, ValueError, "algorithm"),
    ],
)
def test_a_bad_argument_is_named(arguments, error, message, tmp_path):
    with pytest.raises(error, match=message):
        tvm_ops.torch.export(
            **{"model": nn.ReLU(), "example": EXAMPLE, "path": tmp_path / "libnet.so"} | arguments
        )


def test_an_unused_input_stays_an_input():
    source = traced(Function(lambda x, y: y + 1), (EXAMPLE, EXAMPLE))
    x, y = volume(1, 1, 2, 3, 4), volume(2, 1, 4, 3, 2)
    assert_close(interpret(source, x, y)[0], y + 1)


@pytest.mark.filterwarnings("ignore:the library takes only")
def test_a_library_that_differs_on_the_example_replaces_nothing(tmp_path, monkeypatch):
    """The kernels are those of the test that names a line."""
    wrong = traced(Slabs(), (EXAMPLE,))
    monkeypatch.setattr(tracing, "traced", lambda *_: wrong)
    earlier = tmp_path / "libnet.so"
    earlier.write_text("earlier")
    with pytest.raises(ValueError, match=r"result 0 of the library differs .* in 100.0% of its cells"):
        tvm_ops.torch.export(nn.Identity(), EXAMPLE + 1, earlier, isa=host_machine().isa)
    assert list(tmp_path.iterdir()) == [earlier] and earlier.read_text() == "earlier"


def test_the_comparison_allows_for_rounding_that_the_model_magnifies():
    model, noise = nn.Sequential(nn.InstanceNorm3d(1), nn.InstanceNorm3d(1)), volume(*EXAMPLE.shape)
    check_on_example(lambda x: model(torch.from_numpy(x + 1e-6 * noise)).numpy(), model, (EXAMPLE,))
    for library, message in ((lambda x: x * 1.01, "differs"), (lambda x: x[0], r"is float32\[1, 8, 8, 8\]")):
        with pytest.raises(ValueError, match=message):
            check_on_example(library, nn.Identity(), (EXAMPLE,))


@pytest.mark.parametrize("way", ["not at all", "keyword", "optimize", "block"])
def test_direct_convolutions_can_be_asked_for_in_each_way(way, tmp_path, monkeypatch):
    def write_library(source, *_):
        raise LookupError(
            {step.algorithm for step in source.program.steps if hasattr(step.problem, "filters")}
        )

    monkeypatch.setattr(exporting, "write_library", write_library)
    layer = nn.Conv3d(1, 4, 3)
    model = nn.Sequential(tvm_ops.torch.optimize(layer, algorithm="direct") if way == "optimize" else layer)
    options = {"algorithm": "direct"} if way == "keyword" else {}
    with (
        tvm_ops.torch.algorithm("direct" if way == "block" else "auto"),
        pytest.raises(LookupError) as raised,
    ):
        tvm_ops.torch.export(model, EXAMPLE, tmp_path / "libnet.so", **options)
    assert raised.value.args == ({"auto" if way == "not at all" else "direct"},)
    assert (model[0] is layer) == (way != "optimize")


def test_a_refusal_leaves_pytorchs_tracer_whole():
    with pytest.raises(ValueError, match=VALUES):
        traced(Function(lambda x: F.leaky_relu(x, x.mean())), (EXAMPLE,))
    assert torch.jit.trace(nn.LeakyReLU(0.5), EXAMPLE)(EXAMPLE - 2).max() == -1


@pytest.mark.parametrize("by_hand", [False, True])
def test_attention_is_one_step_at_any_size(by_hand):
    torch.manual_seed(0)
    embed, norm, qkv = nn.Conv3d(1, 16, 2, 2), nn.LayerNorm(16), nn.Linear(16, 48)

    def block(x):
        tokens = embed(x).flatten(2).transpose(1, 2)
        batch, count, _ = tokens.shape
        assert count > 1  # a size that is both asked about and used
        q, k, v = qkv(norm(tokens)).reshape(batch, count, 3, 2, 8).permute(2, 0, 3, 1, 4)
        y = (
            (q @ k.transpose(2, 3) * 0.3).softmax(-1) @ v
            if by_hand
            else F.scaled_dot_product_attention(q, k, v)
        )
        return tokens + y.transpose(1, 2).reshape(batch, count, 16)

    model = Function(block)
    model.parts = nn.ModuleList([embed, norm, qkv])
    source, x = traced(tvm_ops.torch.optimize(model), (EXAMPLE,)), volume(2, 1, 4, 10, 6)
    assert [step.problem.op for step in source.program.steps].count("attention") == 1
    assert_close(*interpret(source, x), model(torch.from_numpy(x)).detach().numpy())
