"""A result is pending or channels last only while known code runs, so nothing can tell that it was."""

import contextlib
import copy
import cProfile
import ctypes
import functools
import itertools
import pstats
import sys
import threading

import numpy as np
import pytest
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.dlpack import to_dlpack

from support.random_programs import SHAPE, Tagged, address_of, cells_at, in_a_thread
from support.torch_models import Custom, agrees, close, conv, kernels, trains_alike
from tvm_ops.torch import optimize, report
from tvm_ops.torch.capture import huge_pages
from tvm_ops.torch.runtime import arena

REFUSAL = RuntimeError if torch.__version__ >= "2.8" else (RuntimeError, SystemError)


def fusable():
    return nn.Sequential(conv(), nn.ReLU())


def hands_an_extension_a_product(m, x):
    y = m.a(x) * 2
    return m.b(cells_at(address_of(y), y)) + y


def maps_an_extension(m, x):
    y = m.a(x)
    return m.b(cells_at(*map(address_of, [y]), y)) + y


def calls_a_partial_extension(m, x, extensions=(functools.partial(address_of),)):  # noqa: B008
    y = m.a(x)
    return m.b(cells_at(extensions[0](y), y)) + y


def zeroes_a_saved_result(m, x):
    y = F.relu(m.a(x))
    y.data[:, :2] = 0
    return m.b(y)


def zeroes_a_result_that_pytorch_saved(m, x):
    y = m.a(x).exp()
    y.data[:, :2] = 0
    return m.b(y)


def doubles_a_saved_input(m, x):
    y = m.a(x)
    z = m.b(y)
    y.data.mul_(2)
    return z


def rebinds_a_saved_input(m, x):
    y = m.a(x)
    z = m.b(y)
    y.data = y.data * 2
    return z


def zeroes_an_activated_normalisation(m, x):
    y = m.norm(m.a(x)).relu_()
    y.data[:, :2] = 0
    return m.b(y)


def shifts_a_normalisation_afterwards(m, x):
    y = m.b(m.norm(m.a(x)).relu_())
    m.norm.bias.data += 1
    return y


def refills_a_buffer_in_a_thread(m, x):
    buffer, results = torch.empty(SHAPE), []
    for level in (1, 2, 3):
        in_a_thread(lambda level: buffer.data.fill_(level), level)
        results.append(m.a(buffer))
    return m.b(sum(results) + x)


def views_in_a_thread(m, x):
    return m.b(in_a_thread(Tensor.view, m.a(x), -1).view(SHAPE))


def hands_over_to_a_polling_thread(m, x):
    def poll():
        while not asked:
            pass
        answers.append(asked[0].view(-1).view(SHAPE))

    def ask():
        asked.append(m.a(x))
        while not answers and thread.is_alive():
            pass

    asked, answers = [], []
    (thread := threading.Thread(target=poll, daemon=True)).start()
    ask()
    return m.b(answers[0])


def asks_for_the_type(m, x):
    y = m.a(x)
    return m.b(y * 2 if type(y) is Tensor and y.__class__ is Tensor else y)


def makes_a_capsule(m, x):
    return m.b(x) + m.a(torch.from_dlpack(to_dlpack(m.a(x))).view(-1).view(SHAPE))


def calls_legacy_constructors(m, x):
    return m.b(Tensor(m.a(x)).view(-1).view(SHAPE) + Tagged(m.a(x))).as_subclass(Tensor)


def packs_what_is_saved(m, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: cells_at(address_of(t), t), lambda t: t):
        return m.b(m.a(x) * 2)


def falls_back_when_a_result_cannot_fit(m, x):
    y = m.a(x)
    try:
        return F.interpolate(y, scale_factor=1 << 14)
    except RuntimeError:
        return m.b(y)


@pytest.mark.parametrize(
    "body",
    [
        hands_an_extension_a_product,
        maps_an_extension,
        calls_a_partial_extension,
        zeroes_a_saved_result,
        zeroes_a_result_that_pytorch_saved,
        doubles_a_saved_input,
        rebinds_a_saved_input,
        zeroes_an_activated_normalisation,
        shifts_a_normalisation_afterwards,
        refills_a_buffer_in_a_thread,
        views_in_a_thread,
        hands_over_to_a_polling_thread,
        asks_for_the_type,
        makes_a_capsule,
        calls_legacy_constructors,
        packs_what_is_saved,
        falls_back_when_a_result_cannot_fit,
    ],
)
def test_unknown_code_finds_what_pytorch_would_have_made(body, x):
    model = Custom(lambda m, x: body(m, x) * 30)  # so that gradients are well above the tolerance
    fast = optimize(copy.deepcopy(model))
    results = []
    for each in (fast, model):
        y = each(given := x.clone().requires_grad_())
        grads = torch.autograd.grad((y * x).mean(), [given, each.a.weight, each.b.weight])
        results.append((y / 30, grads))
    close(*results)
    assert "conv3d" in kernels(fast)
    agrees(lambda x: fast(x) / 30, lambda x: model(x) / 30, x)


def test_a_custom_function_gets_a_contiguous_gradient(x):
    class Strict(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, grad: cells_at(address_of(grad), grad))

    def body(m, x):
        skip = Strict.apply(x)
        return m.b(m.a(x) + skip) * 30

    model = Custom(body)
    trains_alike(optimize(copy.deepcopy(model)), model, x)


def _on_an_array(layer):
    layer.weight = nn.Parameter(torch.from_numpy(array := layer.weight.detach().numpy().copy()))
    return array


@pytest.mark.parametrize(
    "share",
    [
        lambda layer: layer.weight.detach().numpy(),
        lambda layer: torch.from_dlpack(layer.weight.data).numpy(),
        _on_an_array,
    ],
    ids=["numpy", "dlpack", "from_numpy"],
)
def test_shared_memory_is_read_at_once(share, x):
    def doubles(m, x):
        y, array = m.a(x), m.array()
        array *= 2
        return y.relu()

    fast, model = (Custom(doubles) for _ in range(2))
    fast.load_state_dict(model.state_dict())
    for each in (fast, model):
        each.array = [share(each.a)].pop  # so that no frame names it
    agrees(fast := optimize(fast), model, x)
    assert kernels(fast) == ["conv3d + relu"]


def test_an_array_on_a_bare_address_is_unknown_code(x):
    def zeroes(m, x):
        y = m.a(x)
        m.array[:] = 0
        return y

    model = Custom(zeroes)
    model.array = np.ctypeslib.as_array((ctypes.c_float * 4).from_address(model.a.bias.data_ptr()))
    want = model.a(x)
    with torch.no_grad():
        close(optimize(model)(x), want)


def test_a_loaded_weight_is_not_taken_for_a_shared_one(x, tmp_path, monkeypatch):
    torch.save(fusable(), tmp_path / "model.pt")
    model = torch.load(tmp_path / "model.pt", weights_only=False)
    monkeypatch.delattr("tvm_ops.torch.capture.lazy_graph.LazyGraph._snapshot")
    agrees(optimize(model), model, x)


def test_a_use_that_nothing_reports_raises(x):
    for use in (functools.partial(to_dlpack), Tensor):
        model = Custom(lambda m, x, find=lambda use=use: use: find()(m.a(x)))
        for mode in (torch.no_grad, torch.enable_grad):
            with mode(), pytest.raises(RuntimeError, match="before tvm-ops had stored it"):
                optimize(model)(x)


def test_a_custom_operator_is_not_taken_for_its_namesake(x, monkeypatch):
    monkeypatch.setattr(huge_pages, "LEAST_CELLS", 1)
    kept = []
    with torch.library._scoped_library("mylib", "FRAGMENT") as library:
        library.define("softmax(Tensor x, int dim) -> Tensor")
        library.impl("softmax", lambda x, dim: x + kept[-1].view(-1).view(SHAPE), "CPU")
        model = Custom(lambda m, x: kept.append(m.a(x)) or torch.ops.mylib.softmax(x, 1))
        agrees(optimize(model), model, x)


def test_a_result_can_be_resized(x, monkeypatch):
    monkeypatch.setattr("tvm_ops.runtime.memory.POOLED_FROM_BYTES", 0)
    for mode, body in itertools.product((torch.no_grad, torch.enable_grad), (conv(), nn.GroupNorm(2, 4))):
        with mode():
            y = optimize(body)(x).detach()
        assert torch.equal(torch.cat([x, x], out=y.resize_(0)), torch.cat([x, x]))


def test_scratch_that_cannot_fit_raises_as_pytorch_does():
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        arena.allocate(1 << 50)


class Stateful(nn.Sequential):
    def forward(self, x):
        self.state = self[0](x)
        return self[1](self.state)


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit, ValueError])
def test_state_is_stored_before_an_error_leaves(error, x):
    def fail(m, x):
        raise error

    model, given = Stateful(conv(), Custom(fail)), x.clone()
    with torch.no_grad(), pytest.raises(error):
        optimize(model)(given)
    given.zero_()
    close(model.state, model[0](x))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_an_interrupt_at_any_call_leaves_the_right_state(mode, x):
    model = Stateful(conv(), conv())
    fast, want, tracer, stored = optimize(model), model[0](x), sys.gettrace(), 0

    def interrupt(frame, event, argument):
        # Python would swallow one in a callback, and PyTorch's own `with` blocks do not survive one.
        ours = frame.f_globals["__name__"].startswith("tvm_ops.torch") and "<" not in frame.f_code.co_name
        if ours and next(calls) == at:
            raise KeyboardInterrupt

    with mode():
        fast(x)
        for at in itertools.count():  # noqa: B007
            model.state, given, calls = None, x.clone(), itertools.count()
            sys.settrace(interrupt)
            with contextlib.suppress(KeyboardInterrupt):
                fast(given)
                break
            assert sys.getprofile() is None and not torch._C._len_torch_function_stack()
            assert torch._C._is_torch_function_enabled() and torch.is_grad_enabled() == (
                mode is torch.enable_grad
            )
            if model.state is not None:
                given.zero_()
                close(model.state.view(-1), want.view(-1))
                stored += 1
    sys.settrace(tracer)
    assert stored > 20


def test_a_profiler_keeps_its_events_and_a_tracer_costs_no_fusion(x):
    model, lines, tracer = fusable(), [], sys.gettrace()
    fast = optimize(model)
    with cProfile.Profile() as profile:
        agrees(fast, model, x)
    assert (
        sum(
            calls
            for (*_, name), (calls, *_) in pstats.Stats(profile).stats.items()
            if name == "_conv_forward"
        )
        == 2
    )
    assert "conv3d" in kernels(fast)[0] and (
        sys.version_info >= (3, 12) or "profile function" in report(fast)[0].reason
    )
    sys.settrace(trace := lambda frame, event, argument: lines.append(frame.f_code.co_name) or trace)
    try:
        agrees(fast, model, x)
    finally:
        sys.settrace(tracer)
    assert kernels(fast) == ["conv3d + relu"] and "_conv_forward" in lines


def test_a_profiler_that_starts_inside_the_call_stays(x):
    def body(m, x):
        sys.setprofile(profile)
        return hands_an_extension_a_product(m, x)

    def profile(frame, event, argument):
        pass

    model = Custom(body)
    try:
        with torch.no_grad():
            got = optimize(model)(x)
        assert sys.getprofile() is profile
    finally:
        sys.setprofile(None)
    close(got, hands_an_extension_a_product(model, x))


def test_unknown_code_costs_only_its_own_fusions(x):
    model = Custom(lambda m, x: Tensor(m.block(Tensor(x))))
    model.block = fusable()
    agrees(fast := optimize(model), model, x)
    assert kernels(fast) == ["conv3d + relu"]


class KeepsItsHeads(nn.Module):
    """As MONAI's DynUNet does."""

    def __init__(self):
        super().__init__()
        self.a, self.heads = conv(), [None]

    def forward(self, x):
        self.heads[0] = self.a(x).relu()
        return self.heads[0]


def test_an_idle_thread_costs_no_fusion_to_a_module_that_stores_its_results(x):
    model, done = KeepsItsHeads(), threading.Event()
    threading.Thread(target=done.wait, daemon=True).start()
    try:
        agrees(fast := optimize(model), model, x)
    finally:
        done.set()
    assert kernels(fast) == ["conv3d + relu"]


@pytest.mark.parametrize("read", [Tensor.sum, Tensor.numpy, Tensor.tolist, Tensor.clone, F.relu, repr])
def test_another_thread_that_reads_a_pending_result_is_refused(x, read):
    model, looked, errors = KeepsItsHeads(), [], []

    def look():
        while model.heads[0] is None:
            pass
        try:
            read(model.heads[0])
        except REFUSAL as error:
            errors.append(error)
        finally:
            looked.append(True)

    def pause(frame, event, argument):
        """A tracer's own calls are not reported, so the result stays pending meanwhile."""
        if frame.f_code is KeepsItsHeads.forward.__code__:
            while model.heads[0] is not None and not looked:
                pass
            return pause

    tracer, fast = sys.gettrace(), optimize(model)
    threading.Thread(target=look, daemon=True).start()
    sys.settrace(pause)
    try:
        with torch.no_grad():
            y = fast(x)
    finally:
        sys.settrace(tracer)
    assert len(errors) == 1
    close(y, model(x))
