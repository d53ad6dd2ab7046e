"""Situations in which compilers for PyTorch are known to change what a model does."""

import copy
import io
import threading
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import tvm_ops.torch
from support.random_programs import Tagged
from support.torch_models import Custom, agrees, close, conv, kernels, trains_alike
from tvm_ops.torch import optimize, report
from tvm_ops.torch.capture import huge_pages
from tvm_ops.torch.capture.execution import _graphs

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")


def alike(body, x):
    model = Custom(body)
    model.batch = nn.BatchNorm3d(4)
    fast = optimize(copy.deepcopy(model))
    trains_alike(fast, model, x)
    assert kernels(fast)
    agrees(fast, model, x)
    close(fast.state_dict(), model.state_dict())


def doubles_a_contiguous_crop(model, x):
    whole = torch.cat([x, x], 4)
    y = whole[..., 1:7].contiguous()
    y *= 2
    return model.a(y).view(-1) + whole.sum()


def adds_to_an_activation(model, x):
    y = F.leaky_relu(model.a(x))
    y += x
    return y


def drops_an_activation_in_place(model, x):
    torch.manual_seed(0)
    return F.dropout(F.leaky_relu(model.a(x)), inplace=True)


def updates_statistics_twice(model, x):
    return model.batch(x) + model.batch(x + 10)


def uses_another_thread(model, x):
    y, found = model.a(x), []
    thread = threading.Thread(target=lambda: found.append(y.detach().numpy().sum()))
    thread.start()
    thread.join()
    return model.b(y) * float(found[0]) / 100


def holds_a_weak_reference(model, x):
    y = model.a(x)
    watch = weakref.ref(y)
    y.mul_(2)
    return model.b(watch()).view(-1) + y.reshape(-1)


def makes_a_parameter_and_a_capsule(model, x):
    parameter = nn.Parameter(model.a(x))
    assert type(parameter) is nn.Parameter and torch.autograd.Variable(model.a(x)).is_contiguous()
    return model.b(x).view(-1) * parameter.view(-1) + torch.from_dlpack(torch.to_dlpack(model.a(x))).view(-1)


def starts_a_transform_and_a_mode(model, x):
    slope = torch.func.grad(lambda y: y.view(-1).sin().sum())(model.a(x).detach())
    y = model.b(slope)
    with FakeTensorMode():
        torch.ones(3)
    return y


def convolves_by_a_result(model, x):
    return F.conv3d(x, F.max_pool3d(model.a(x), 2)).view(-1)


def adds_a_subclass_in_place(model, x):
    return model.a(x).add_(x.as_subclass(Tagged)).view(-1).as_subclass(torch.Tensor)


def edits_a_weight_through_numpy(model, x):
    array, y = model.a.bias.detach().numpy(), model.a(x)
    array += 1
    return y


@pytest.mark.parametrize(
    "body",
    [
        makes_a_parameter_and_a_capsule,
        starts_a_transform_and_a_mode,
        convolves_by_a_result,
        adds_a_subclass_in_place,
        edits_a_weight_through_numpy,
        doubles_a_contiguous_crop,
        adds_to_an_activation,
        drops_an_activation_in_place,
        updates_statistics_twice,
        uses_another_thread,
        holds_a_weak_reference,
    ],
)
def test_training_and_inference(body, x):
    alike(body, x)


def test_higher_derivatives_of_a_layer_that_is_used_twice(x):
    def penalty_gradients(model):
        given = x.clone().requires_grad_()
        first = torch.autograd.grad(
            model(given).pow(3).mean(), [given, *model.parameters()], create_graph=True
        )
        return first, torch.autograd.grad(sum(each.square().sum() for each in first), [*model.parameters()])

    norm = nn.InstanceNorm3d(4, affine=True)
    model = nn.Sequential(norm, conv(), norm)
    close(penalty_gradients(optimize(model)), penalty_gradients(model))


def test_a_kept_feature_has_a_contiguous_gradient(x):
    model, kept = nn.Sequential(conv(), conv()), []
    model[0].register_forward_hook(lambda module, given, y: kept.append(y))
    got, want = (torch.autograd.grad(each(x).sum(), kept[-1])[0] for each in (optimize(model), model))
    close(got.view(-1), want.view(-1))


def test_a_compiled_function_inside_a_model(x):
    def breaks(y):
        y = y + 1
        torch._dynamo.graph_break()
        return (y * 2).reshape(-1)

    compiled = torch.compile(breaks, backend="eager")
    alike(lambda model, x: compiled(model.a(x)), x)


def test_forward_mode_and_batched_gradients(x):
    model = Custom(lambda model, x: model.norm(model.a(x)) + x).requires_grad_(False)
    weight, fast = model.a.weight, optimize(model)

    def tangent(function):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent

    def jacobian(function):
        return torch.autograd.functional.jacobian(lambda t: function(t)[0, 0, 0, 0], x, vectorize=True)

    close(tangent(fast), tangent(model))
    close(tangent(lambda t: torch.ops.tvm_ops.conv3d(t, weight)), tangent(lambda t: F.conv3d(t, weight)))
    close(jacobian(fast), jacobian(model))
    close(torch.vmap(fast)(x[None]), torch.vmap(model)(x[None]))


def test_a_subclass_sees_each_operator_and_a_list_is_filled(x):
    class Counted(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_function__(func, types, args, kwargs)
            if func in (F.conv3d, F.relu):
                result.layers = args[0].layers + 1
            return result

    class Streaming(nn.Sequential):
        def forward(self, x, frames):
            frames.append(super().forward(x))
            return frames[0]

    x = x.as_subclass(Counted)
    x.layers, model = 0, Streaming(conv(), nn.ReLU(), conv())
    for grad in (False, True):
        with torch.set_grad_enabled(grad):
            y = (fast := optimize(model))(x, frames := [])
        assert (type(y), y.layers, y.is_contiguous()) == (Counted, 3, True) and frames[0] is y
        close(y, model(x, []))
        assert kernels(fast)[0] == ("conv3d" if grad else "conv3d + relu")


def test_a_subclass_reaches_a_kernel_from_a_checkpoint_and_an_operator(x):
    x = x.as_subclass(Tagged)
    alike(lambda model, x: checkpoint(model.b, model.a(x), use_reentrant=False), x)
    weight = conv().weight
    close(torch.ops.tvm_ops.conv3d(x, weight, padding=1), F.conv3d(x, weight, padding=1))


def test_lazy_modules_take_their_shapes(x):
    for model in (nn.Sequential(nn.LazyConv3d(4, 3, padding=1)), nn.LazyConv3d(4, 3, padding=1)):
        agrees(fast := optimize(model), model, x)
        assert kernels(fast) == ["conv3d"]


def test_global_hooks_fire_for_every_module_and_leave_no_trace(x):
    fast, seen = optimize(nn.Sequential(conv(), nn.ReLU())), []
    with torch.no_grad():
        fast(x)
        with nn.modules.module.register_module_forward_hook(lambda module, given, y: seen.append(y)):
            fast(x)
        assert [type(each) for each in seen] == [torch.Tensor] * 3 and seen[0].min() < 0
        fast(x)
    assert kernels(fast) == ["conv3d + relu"]


def test_counts_of_a_mask_are_exact():
    cells = torch.stack(torch.meshgrid(*[torch.arange(16) - 7.5] * 3, indexing="ij"))
    mask = (cells.square().sum(0) > 25).float().expand(1, 16, 16, 16, 16).contiguous()
    ones = torch.ones(16, 16, 3, 3, 3)
    for weight in (ones, ones / 432, ones * torch.tensor([0.27, 0.46, 0.27])):
        model = Custom(lambda model, x, weight=weight: F.conv3d(x, weight) > 0)
        assert torch.equal((fast := optimize(model))(mask), model(mask)) and kernels(fast) == ["conv3d"]


@pytest.mark.parametrize(
    ("padding", "grad"),
    [({}, False), ({"padding": 1, "padding_mode": "replicate"}, False), ({}, True)],
    ids=["none", "replicate", "training"],
)
def test_a_flat_field_stays_flat(padding, grad):
    torch.manual_seed(0)
    blocks = [
        (nn.Conv3d(16, 16, 3, **padding), nn.InstanceNorm3d(16, affine=True), nn.LeakyReLU())
        for _ in range(4)
    ]
    for _, norm, _ in blocks:
        nn.init.normal_(norm.bias)
    model = nn.Sequential(*sum(blocks, ())).requires_grad_(False)
    for level in (1.7, 0.0):
        x = torch.full((1, 16, 24, 24, 24), level, requires_grad=grad)
        torch.testing.assert_close(optimize(model)(x), model(x), rtol=0, atol=1e-3)


def test_python_state_and_a_size_that_the_model_refuses(x):
    def counts_and_joins(model, x):
        model.calls += 1
        return torch.cat([F.interpolate(F.max_pool3d(model.a(x), 2), scale_factor=2), x], 1)

    model = Custom(counts_and_joins).requires_grad_(False)
    model.calls, fast = 0, optimize(model)
    fast(x)
    programs = len(_graphs)
    fast(x)
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        fast(x[..., :5])
    assert model.calls == 3 and len(_graphs) <= programs + 1


@pytest.mark.parametrize(
    "body",
    [
        lambda x: x.transpose(1, 3) + x[0, :, 0, :, :1, None].permute(1, 2, 0, 3),
        lambda x: x.transpose(0, 4) / x.transpose(0, 4).exp(),
        lambda x: x.transpose(3, 4) @ x,
        lambda x: F.softmax(x.transpose(2, 4), -1),
    ],
    ids=["add", "div", "matmul", "softmax"],
)
def test_a_result_on_huge_pages_is_as_pytorch_makes_it(body, x, monkeypatch):
    advised, model = [], Custom(lambda model, x: body(x))
    monkeypatch.setattr(huge_pages, "LEAST_CELLS", 1)
    monkeypatch.setattr(huge_pages, "advise_huge_pages", lambda address, nbytes: advised.append(nbytes))
    got, want = optimize(model)(x), model(x)
    assert torch.equal(got, want) and got.stride() == want.stride()
    assert advised == [want.nbytes] == [got.untyped_storage().nbytes()]
    assert optimize(model)(x.requires_grad_()).requires_grad


def test_direct_can_be_asked_for():
    model, x = nn.Conv3d(16, 16, 3), torch.randn(1, 16, 16, 16, 16)
    with torch.no_grad():
        assert "winograd" in report(model, x)[0].kernel
        asked = copy.deepcopy(optimize(model, algorithm="direct"))
        torch.save(asked, saved := io.BytesIO())
        assert (
            "winograd"
            not in report(torch.load(io.BytesIO(saved.getvalue()), weights_only=False), x)[0].kernel
        )
        with tvm_ops.torch.algorithm("direct"):
            assert "winograd" not in report(model, x)[0].kernel
    with pytest.raises(ValueError, match="algorithm must be"):
        optimize(model, algorithm="quick")


def test_it_is_still_the_same_class(x):
    model = nn.Sequential(conv(), nn.ReLU(), conv())
    fast = optimize(copy.deepcopy(model))
    agrees(part := fast[:-1], model[:-1], x)
    assert kernels(part) == ["conv3d + relu"]
    inner = fast.forward
    fast.forward = lambda x: -inner(x)
    agrees(fast, lambda x: -model(x), x)


@pytest.mark.parametrize(
    "trace",
    [
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.jit.script(model),
        lambda model, x: torch.jit.trace(model, x),
        lambda model, x: torch.fx.symbolic_trace(model),
    ],
    ids=["export", "script", "trace", "fx"],
)
def test_other_tracers_see_the_plain_model(trace, x):
    model = nn.Sequential(conv(), nn.ReLU())
    agrees(trace(optimize(model), x), model, -x)


def test_numpy_integers_and_other_methods(x):
    class Coder(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Conv3d(4, 4, np.int64(3), padding=np.int64(1))

        def encode(self, x):
            return self.layer(x).relu() * float(np.prod(x.shape[:2]))

    model = Coder()
    agrees((fast := optimize(model)).encode, model.encode, x)
    assert kernels(fast) == ["conv3d + relu"]


@pytest.mark.parametrize("autocast", [True, False], ids=["autocast", "bfloat16"])
def test_bfloat16_has_pytorch_s_types(autocast, x):
    model = nn.Sequential(conv(), nn.GroupNorm(2, 4), nn.MaxPool3d(2))
    if not autocast:
        model, x = model.bfloat16(), x.bfloat16()
    fast, results = optimize(model), []
    for each in (fast, model):
        with torch.autocast("cpu", enabled=autocast), torch.no_grad():
            inferred = each(x)
        with torch.autocast("cpu", enabled=autocast):  # anew, or older releases reuse weights with no history
            y = each[:2](x)
        results.append((inferred, y, *torch.autograd.grad((y * x).sum(), [*model.parameters()])))
    for got, want in zip(*results, strict=True):
        torch.testing.assert_close(got, want, rtol=0, atol=0.03 * float(want.detach().abs().max()))
    assert "AMX" in str(report(fast)) or all(row.kernel for row in report(fast))


def test_enable_covers_models_with_a_3d_convolution(x):
    model, other = nn.Sequential(conv(), nn.ReLU()), nn.Linear(6, 6)
    want, frozen = model(x), torch.jit.freeze(torch.jit.script(model.eval()))
    tvm_ops.torch.enable()
    try:
        with torch.no_grad():
            close([model(x), frozen(x)], [want] * 2)
            other(x)
    finally:
        tvm_ops.torch.disable()
    assert kernels(model) == kernels(frozen) == ["conv3d + relu"]
    (later := conv())(x)
    for untouched in (other, later):
        with pytest.raises(ValueError, match="that has run"):
            report(untouched)


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.calls = conv(), 0

    def forward(self, x, times: int = 2):
        self.calls += 1
        if times < 0:
            raise ValueError("times is negative")
        found = [x]
        for _ in range(times):
            y = self.layer(found[-1])
            found.append(y.relu() if bool(x.sum() > 0) else -y)
        return found[1:]

    @torch.jit.export
    def once(self, x):
        return self.layer(x)


def test_a_script_that_repeats_a_list(x):
    class Repeats(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = conv()

        def forward(self, x):
            return torch.cat([self.layer(x)] * 2)

    model = torch.jit.script(Repeats())
    agrees(fast := optimize(model), model, x)
    assert kernels(fast)[0] == "conv3d"


def test_a_script_with_loops_branches_state_and_another_method(x):
    model = torch.jit.script(Scripted())
    fast = optimize(copy.deepcopy(model))
    with torch.no_grad(), warnings.catch_warnings(action="error"):
        for shift in (1, -1):
            close(fast(x + shift, times=3), model(x + shift, times=3))
            assert len(kernels(fast)) >= 3
        agrees(fast.once, model.once, x)
        assert kernels(fast) == ["conv3d"] and fast.calls == 2 and fast.code == model.code
        with pytest.raises(torch.jit.Error, match="times is negative"):
            fast(x, -1)
        with pytest.raises(RuntimeError, match="Expected a value of type 'int'"):
            fast(x, "twice")


@pytest.mark.parametrize("norm", [nn.LayerNorm(16), nn.LocalResponseNorm(3, alpha=1.0)])
def test_a_gradient_keeps_to_the_statistics_of_its_forward_pass(norm):
    """An edit through `.data` passes the check of autograd, which then mixes new values with old ones."""
    (x, grad), gradients = torch.randn(2, 1, 16, 20, 20, 16), []
    for model in (norm, fast := optimize(copy.deepcopy(norm))):
        y = model(own := x.clone().requires_grad_())
        own.data.mul_(1.5).add_(0.25)
        gradients += torch.autograd.grad(y, own, grad)
    assert bool(kernels(fast)) == isinstance(norm, nn.LayerNorm)
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
