"""optimize, the torch.compile backend and report. Models share shapes, so that they share kernels."""

import copy
import ctypes
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import tvm_ops
from support.torch_models import Custom, agrees, close, conv, kernels, trains_alike
from tvm_ops.runtime.kernel import Code
from tvm_ops.torch import optimize, report
from tvm_ops.torch.capture.execution import _graphs

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(conv(), nn.InstanceNorm3d(4, affine=True), nn.LeakyReLU(0.1, True))
        self.second, self.norm = conv(), nn.BatchNorm3d(4)
        self.up = nn.ConvTranspose3d(4, 4, 2, 2)
        self.mix = nn.Parameter(torch.randn(4, 8, 1, 1, 1))

    def forward(self, x):
        skip = self.first(x)
        y = self.norm(self.second(skip))
        y += skip
        y = self.up(F.max_pool3d(y.relu_(), 2))
        return F.conv3d(torch.cat([y, skip], 1), self.mix).view(x.size(0), -1)


@pytest.mark.parametrize("form", ["module", "script", "trace", "compile"])
def test_inference(form, x):
    model = UNet()
    model(x)  # moves the running statistics
    model.eval()
    fast = {
        "module": lambda: optimize(model),
        "script": lambda: optimize(torch.jit.script(model)),
        "trace": lambda: optimize(torch.jit.trace(model, x)),
        "compile": lambda: torch.compile(model, backend="tvm_ops"),
    }[form]()
    agrees(fast, model, x)
    with torch.inference_mode():
        ran = kernels(fast, x)
    assert [each.replace("_convolution", "conv3d").replace("_transpose", "") for each in ran] == [
        "conv3d", "instance_norm + leaky_relu", "conv3d + batch_norm + add + relu", "max_pool3d", "conv3d",
        "cat + conv3d",
    ]  # fmt: skip


@pytest.mark.parametrize("prepare", [lambda model: model, torch.jit.script], ids=["module", "script"])
def test_training_and_a_change_of_mode(prepare, x):
    model = UNet()
    fast = optimize(prepare(copy.deepcopy(model)))
    trains_alike(fast, model, x)
    assert all(row.backward_ms > 0 for row in report(fast) if row.kernel)
    agrees(fast.eval(), model.eval(), x)


def test_batch_norm_is_folded_and_follows_its_statistics(x):
    model = nn.Sequential(conv(), nn.BatchNorm3d(4), nn.ReLU()).eval()
    fast = optimize(model)
    for _ in range(2):
        agrees(fast, model, x)
        model[1].running_var.data *= 3
        model[1].running_mean.data += 1
    assert kernels(fast) == ["conv3d + batch_norm + relu"]


@pytest.fixture
def packings(monkeypatch):
    """It grows whenever the executor packs a weight."""
    calls, wrappers, address = [], [], Code.address
    pack = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int, *[ctypes.c_void_p] * 3)

    def counting(code, role):
        found = address(code, role)
        if role != "pack" or not found:
            return found
        wrappers.append(pack(lambda *arguments: calls.append(1) or pack(found)(*arguments)))
        return ctypes.cast(wrappers[-1], ctypes.c_void_p).value

    monkeypatch.setattr(Code, "address", counting)
    tvm_ops.dispatch.forget()
    yield calls
    tvm_ops.dispatch.forget()


def test_packed_weights_are_reused_and_never_stale(x, packings):
    model = conv()
    fast, weight, as_array = optimize(model), model.weight, model.weight.detach().numpy()
    weight.grad = torch.ones_like(weight)
    edits = [
        lambda: None,
        torch.optim.SGD([weight], 0.1).step,
        lambda: fast.load_state_dict({"weight": torch.rand_like(weight)}, strict=False),
        lambda: weight.data[-1, -1].add_(1),
        lambda: as_array[1].fill(0),
        lambda: setattr(weight, "data", -weight.data),
    ]
    for number, edit in enumerate(edits, 1):
        edit()
        agrees(fast, model, x)
        agrees(fast, model, x)
        assert len(packings) == number


@pytest.mark.parametrize("prepare", [lambda model: model, torch.jit.script], ids=["module", "script"])
def test_state_copies_and_pickles(prepare, x):
    model = prepare(UNet().eval())
    fast = optimize(model)
    assert isinstance(fast, type(model)) and optimize(fast) is fast
    assert list(fast.state_dict()) == list(model.state_dict())
    assert all(ours is theirs for ours, theirs in zip(fast.parameters(), model.parameters(), strict=True))
    agrees(fast, model, x)
    saved = io.BytesIO()
    torch.save(fast, saved)
    for twin in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        agrees(twin, model, x)
        assert kernels(twin) == kernels(fast) and twin.mix.data_ptr() != model.mix.data_ptr()


def writes_through_a_view(model, x):
    y = model.a(x)
    y.view(-1)[::3] = 0
    return model.b(y)


def writes_an_operand_between_fusable_layers(model, x):
    y = model.a(x)
    z = model.norm(y)
    y.mul_(y)
    return z.relu() + y


def writes_its_input(model, x):
    y = x * 1
    view = y[:]
    y += model.norm(model.a(x))
    return view.relu_() + y


def reads_a_tensor_again(model, x):
    y = model.a(x)
    return model.b(model.norm(y).sigmoid() + y.tanh()).softmax(1)


def scales_by_a_number_from_the_data(model, x):
    return model.b(model.a(x / x.max().item()))


@pytest.mark.parametrize(
    "body",
    [
        writes_through_a_view,
        writes_an_operand_between_fusable_layers,
        writes_its_input,
        reads_a_tensor_again,
        scales_by_a_number_from_the_data,
    ],
)
def test_aliases_and_writes_mean_what_they_do_in_pytorch(body, x):
    model = Custom(body)
    fast = optimize(model)
    agrees(fast, model, x)
    assert "conv3d" in kernels(fast)


class Branch(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


def test_a_branch_on_the_data_inside_a_loop(x):
    model = nn.Sequential(conv(), Branch(), conv())
    fast = optimize(model)
    for sign in (9, -9):
        agrees(fast, model, x + sign)
    assert kernels(fast) == ["conv3d", "conv3d"]


def test_a_script_inside_a_module_and_one_with_nothing_for_us(x):
    model = nn.Sequential(torch.jit.script(conv()), torch.jit.script(Branch()))
    plain = copy.deepcopy(model)
    fast = optimize(model)
    agrees(fast, plain, x)
    assert kernels(fast) == ["conv3d"] and "no convolution" in str(report(fast))


def test_a_hook_added_later_runs(x):
    model, seen = nn.Sequential(conv(), conv()), []
    fast = optimize(model)
    with torch.no_grad():
        fast(x)
        model[0].register_forward_hook(lambda module, given, y: seen.append(y))
        fast(x)
        model(x)
    close(seen[0].view(-1), seen[1].view(-1))


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: 2 * grad)


@pytest.mark.parametrize(
    "body",
    [
        lambda model, x: model.b(Doubled.apply(model.a(x))),
        lambda model, x: checkpoint(model.b, model.a(x), use_reentrant=False),
    ],
    ids=["custom gradient", "checkpoint"],
)
def test_autograd_extensions(body, x):
    model = Custom(body)
    fast = optimize(copy.deepcopy(model))
    trains_alike(fast, model, x)
    assert kernels(fast) == ["conv3d", "conv3d"]


def test_fallbacks_give_their_reasons(x):
    model = nn.Sequential(conv(), nn.Softsign())
    fast = optimize(model)
    agrees(fast, model, x)
    assert report(fast)[-1].reason == "we have no such kernel"
    agrees(fast, model, x[0])
    assert "no batch axis" in str(report(fast))
    agrees(fast, model, x[:0])


def test_bad_input_gets_pytorch_s_error_and_spoils_nothing(x):
    model = nn.Sequential(conv(), conv())
    fast = optimize(model)
    with pytest.raises(RuntimeError, match="to have 4 channels"):
        fast(x[:, :3])
    with pytest.raises(ValueError, match="that has run"):
        report(fast)
    with pytest.raises(TypeError, match="Module, not OrderedDict"):
        optimize(model.state_dict())
    agrees(fast, model, x)
    assert [row.name for row in report(fast)] == ["0", "1"]


def test_a_tensor_subclass_comes_back(x):
    class Tagged(torch.Tensor):
        pass

    fast = optimize(conv())
    with torch.no_grad():
        assert type(fast(x.as_subclass(Tagged))) is Tagged
    assert kernels(fast) == ["conv3d"]


def test_threads_follow_pytorch(x):
    fast, before = optimize(conv()), torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        with torch.no_grad():
            fast(x)
        graph = list(_graphs.values())[-1]
    finally:
        torch.set_num_threads(before)
    assert graph.sized._plan._plan.threads == 3
