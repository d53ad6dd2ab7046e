"""Random small PyTorch programs, and the check that an optimised one does all that the plain one does."""

import contextlib
import copy
import ctypes
import functools
import itertools
from concurrent.futures import ThreadPoolExecutor
from random import Random

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tvm_ops.torch import optimize, report

SHAPE = (2, 4, 4, 6, 6)  # of every value that a statement reads, so that programs share kernels


class Tagged(torch.Tensor):
    pass


class Tripled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x)
        return F.conv3d(x, weight, padding=1) * 3

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].view(grad.shape).cos(), None


_SCRIPTS = torch.jit.CompilationUnit("""
def rolled(x):
    return x.view(-1).roll(1).view(x.shape)

def halve(x):
    return x.mul_(0.5)
""")


# A pybind11 function that is handed a tensor and tells no mode, as a C++ extension's is.
address_of = torch._C._data_address


def cells_at(address, like):
    """What C++ would read there, taking it for a contiguous tensor."""
    memory = bytearray(ctypes.string_at(address + like.storage_offset() * like.itemsize, like.nbytes))
    return torch.frombuffer(memory, dtype=like.dtype).view(like.shape)


class Extension(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return cells_at(address_of(x), x) * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


def in_a_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def _through_an_extension(m, a, b):
    a = a.contiguous()
    return cells_at(address_of(a), a)


def _through_an_unreported_call(m, a, b, address_of=functools.partial(address_of)):  # noqa: B008
    a = m.conv(a).contiguous()
    return cells_at(address_of(a), a)


def _refills_in_a_thread(m, a, b):
    y = m.conv(m.buffer)
    in_a_thread(m.buffer.add_, 1)
    return y + m.conv(m.buffer)


def _writes_to_shared_arrays(m, a, b):
    y = m.conv(m.shared) + m.conv(a)
    for array in m.arrays():
        array *= 0.9
    return y


def _zeroes_through_data(m, a, b):
    b.data[:, :2] = 0
    return a


def _rebinds_data(m, a, b):
    b.data = b.data * 0.5
    return a


def _is_interrupted(m, a, b):
    m.kept.append(m.conv(a))
    if m.calls or m.training:
        raise KeyboardInterrupt
    return b


def _through_numpy(m, a, b):
    array = a.detach().numpy().copy()
    y = m.conv(torch.from_numpy(array))
    array[:] = 1
    return y


def _edits_a_weight(m, a, b):
    y = m.conv(a)
    m.conv.weight.data.mul_(0.9)
    return y


def _writes_a_slice(m, a, b):
    a[:, 1] = b[:, 2] * 2
    return a


def _without_gradients(m, a, b):
    with torch.no_grad():
        return m.group(m.conv(a))


def _grouped(m, a, b):
    # PyTorch's own backward pass crashes on a channels-last input that needs no gradient.
    return m.group(a.contiguous() if torch.is_grad_enabled() and not a.requires_grad else a)


def _keeps(m, a, b):
    m.kept.append(a)
    m.calls += 1
    return b


# Each takes the model and two earlier values.
OURS = [
    lambda m, a, b: m.conv(a),
    lambda m, a, b: m.conv(m.instance(m.conv(a)).relu_()),
    lambda m, a, b: F.relu(m.batch(m.conv(a))),
    lambda m, a, b: m.instance(m.conv(a)).add_(b).relu_(),
    _grouped,
    lambda m, a, b: m.batch(a) + m.batch(b),
    lambda m, a, b: m.mix(torch.cat([m.conv(a), b], 1)),
    lambda m, a, b: m.up(F.max_pool3d(a, 2)),
    lambda m, a, b: m.mix(torch.cat([F.interpolate(F.max_pool3d(a, 2), scale_factor=2), b], 1)),
    lambda m, a, b: F.gelu(m.conv(a)),
    lambda m, a, b: F.pad(a, (0, 0)),
    lambda m, a, b: torch.as_tensor(a),
    lambda m, a, b: m.conv(F.pad(a, (1, 0, 0, 1)))[..., 1:, 1:],
    lambda m, a, b: F.silu(a, inplace=True),
    lambda m, a, b: a * F.adaptive_avg_pool3d(b, 1).sigmoid(),
    lambda m, a, b: F.interpolate(F.avg_pool3d(a, 2), SHAPE[2:], mode="trilinear"),
    lambda m, a, b: F.conv3d(a, F.adaptive_avg_pool3d(b, 1)).repeat(1, 2, 1, 1, 1),
    lambda m, a, b: m.conv(a).softmax(1),
    lambda m, a, b: F.relu(a),
    lambda m, a, b: F.relu(a, inplace=True),
    lambda m, a, b: a + b,
    lambda m, a, b: a.add_(b),
]
# They take the last axis for the channels, and the last two for matrices.
ON_TOKENS = [
    lambda m, a, b: m.linear(a),
    lambda m, a, b: a + m.linear(F.gelu(m.linear(m.layer(a)))),
    lambda m, a, b: a @ b.mT,
    lambda m, a, b: (a @ b.mT * 0.4).softmax(-1),
    lambda m, a, b: a @ b,
    lambda m, a, b: (a @ b.mT + b).softmax(-1) @ a,
    lambda m, a, b: F.scaled_dot_product_attention(a[0], b[1], a[1]).expand(SHAPE).contiguous(),
    lambda m, a, b: a.view(8, 4, 6, 6).view(SHAPE),
    lambda m, a, b: a.masked_fill(m.buffer > 0.9, -3),
    lambda m, a, b: a.softmax(-1),
    lambda m, a, b: m.layer(a),
    lambda m, a, b: m.conv(a),
    lambda m, a, b: F.relu(a, inplace=True),
    lambda m, a, b: a + b,
    lambda m, a, b: a.add_(b),
]
THEIRS = [
    lambda m, a, b: a * b.sigmoid(),
    lambda m, a, b: a.mul_(0.5),
    lambda m, a, b: a - a.mean((2, 3, 4), keepdim=True),
    lambda m, a, b: a.view(-1).view(SHAPE),
    lambda m, a, b: a.transpose(3, 4),
    lambda m, a, b: a.transpose(3, 4).contiguous(),
    lambda m, a, b: a.contiguous(),
    lambda m, a, b: a.contiguous(memory_format=torch.channels_last_3d),
    lambda m, a, b: a[:1].expand(SHAPE),
    lambda m, a, b: a.detach(),
    lambda m, a, b: a.clone(),
    lambda m, a, b: a.as_subclass(Tagged),
    lambda m, a, b: a if a.flatten()[5] > b.flatten()[7] + 0.01 else -b,
    lambda m, a, b: a * (1 + a.stride(1) % 5),
    lambda m, a, b: F.dropout(a, 0.3, m.training),
    lambda m, a, b: F.dropout3d(a, 0.3, m.training, inplace=True),
    lambda m, a, b: Tripled.apply(a, m.conv.weight),
    lambda m, a, b: checkpoint(lambda t: m.group(m.conv(t)), a, use_reentrant=False),
    lambda m, a, b: _SCRIPTS.rolled(a),
    lambda m, a, b: _SCRIPTS.halve(a),
    _through_numpy,
    _edits_a_weight,
    _writes_a_slice,
    _without_gradients,
    _keeps,
    _through_an_extension,
    _through_an_unreported_call,
    lambda m, a, b: Extension.apply(a.contiguous()),
    lambda m, a, b: in_a_thread(lambda: a.view(-1).view(SHAPE)),
    _refills_in_a_thread,
    _writes_to_shared_arrays,
    _zeroes_through_data,
    _rebinds_data,
    lambda m, a, b: (b.data.mul_(1.5), a)[1],
    lambda m, a, b: a * 2 if type(a) is torch.Tensor else a,
    _is_interrupted,
]


class Program(nn.Module):
    def __init__(self, random, ours):
        super().__init__()
        self.conv, self.mix, self.up = (
            nn.Conv3d(4, 4, 3, padding=1),
            nn.Conv3d(8, 4, 1),
            nn.ConvTranspose3d(4, 4, 2, 2),
        )
        self.instance, self.group, self.batch = (
            nn.InstanceNorm3d(4, affine=True),
            nn.GroupNorm(2, 4),
            nn.BatchNorm3d(4),
        )
        if ours is ON_TOKENS:
            self.linear, self.layer = nn.Linear(6, 6), nn.LayerNorm(6)
        self.kept, self.calls, self.statements = [], 0, []
        for count in range(1, random.randint(3, 8)):
            statement = random.choice(ours[:4] if count == 1 else random.choice([ours, THEIRS]))
            # Forgetting a value lets it die, and so be fused away.
            self.statements.append((statement, random.random() < 0.6, random.randrange(99)))
        self.hooked = random.choice([None, None, "conv", "instance"])

    def forward(self, given):
        values = [given["x"]]
        for statement, forgets, other in self.statements:
            second = values[other % len(values)]
            values.append(
                statement(self, values.pop() if forgets and len(values) > 1 else values[-1], second)
            )
        return {"last": values[-1], "others": values[:-1]}


def _facts(tensors):
    """All that code can tell of them, apart from their values."""
    shared = [
        (a is b, a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr())
        for a, b in itertools.combinations(tensors, 2)
    ]
    return [(type(t), t.dtype, t.stride(), t.requires_grad, t.is_inference()) for t in tensors], shared


def _outcome(model, x, mode, kind):
    """Its tensors, which must be close, and the rest, which must be equal."""
    torch.manual_seed(1)
    if model.hooked:
        getattr(model, model.hooked).register_forward_hook(lambda module, given, y: model.kept.append(y))
    model.buffer, model.shared = x.cos(), torch.from_numpy(array := x.sin().numpy().copy())
    if any(statement is _writes_to_shared_arrays for statement, *_ in model.statements):
        capsuled = torch.from_dlpack(model.conv.weight.detach())  # NumPy's own may be read-only
        arrays = [array, model.conv.bias.detach().numpy(), capsuled.numpy()]
        model.arrays = lambda: arrays
    x = x.clone().as_subclass(kind).requires_grad_(mode is contextlib.nullcontext)
    try:
        with mode():
            given = x * 1
            try:
                result = model({"x": given})
            except KeyboardInterrupt:
                given.data.zero_()
                result = {"last": model.kept[-1], "others": []}
                model.calls = None
        tensors = [result["last"], *result["others"], *model.kept]
        facts, grads = _facts(tensors), []
        if result["last"].requires_grad:
            wanted = [x, *model.parameters(), *(each for each in model.kept if each.requires_grad)]
            grads = torch.autograd.grad((result["last"] * x.detach().sin()).sum(), wanted, allow_unused=True)
    except RuntimeError as error:
        return [], str(error)[:40]
    found = [*tensors, *model.state_dict().values(), *grads, torch.rand(1)]
    return [each for each in found if each is not None], (
        facts,
        model.calls,
        [each is None for each in grads],
    )


def check(seed, dtype=torch.float32, ours=OURS):
    """Returns how many of its layers ran on our kernels."""
    random = Random(seed)
    torch.manual_seed(seed)
    model, x = Program(random, ours).to(dtype).train(random.random() < 0.4), torch.randn(SHAPE, dtype=dtype)
    mode = random.choice([torch.no_grad, torch.inference_mode, contextlib.nullcontext])
    kind = random.choice([torch.Tensor] * 3 + [Tagged])
    fast, wide = optimize(copy.deepcopy(model)), copy.deepcopy(model).double()
    (got, told), (want, expected) = (_outcome(each, x, mode, kind) for each in (fast, model))
    assert told == expected
    largest = max((float(each.detach().abs().max()) for each in want), default=0)
    in_float64 = functools.cache(lambda: _outcome(wide, x.double(), mode, kind)[0])
    for number, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        bound = 2e-4 * float(theirs.detach().abs().max()) + 1e-5 * largest  # some gradients are all rounding
        # PyTorch has no one value where it differs from itself, as at a ReLU of a normalised constant.
        if (ours - theirs).abs().max() > bound and (theirs - in_float64()[number]).abs().max() > bound:
            continue
        torch.testing.assert_close(ours, theirs, rtol=0, atol=bound)
    return sum(bool(row.kernel) for row in report(fast)) if got and fast.calls is not None else 0
