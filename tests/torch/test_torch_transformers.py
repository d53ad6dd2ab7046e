"""Linear layers, layer normalisation and attention in an optimised model."""

import copy
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from support.random_programs import ON_TOKENS, Tagged, check
from support.torch_models import kernels, trains_alike
from tvm_ops.machine import cpu
from tvm_ops.torch import optimize
from tvm_ops.torch.capture import attention, entry, support_check
from tvm_ops.torch.garbage_collection import collector_paused

WINDOWS, HEADS, TOKENS, WIDTH = 4, 2, 20, 8
CHANNELS = HEADS * WIDTH


@pytest.fixture(autouse=True)
def _any_size_is_worth_it(monkeypatch):
    monkeypatch.setattr(attention, "_LEAST_SCORES", 1)
    monkeypatch.setattr(entry, "_SMALL_IMAGE_CELLS", 1)
    for name in ("_LEAST_FLAT_FLOPS", "_LEAST_LINEAR_FLOPS", "_LEAST_NORMALIZED"):
        monkeypatch.setattr(support_check, name, 1)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_collections():
    """One would run Hypothesis's callback or an earlier test's finaliser, and unknown code ends a fusion."""
    with collector_paused():
        yield


class Block(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.up, self.down = nn.Linear(CHANNELS, 2 * CHANNELS), nn.Linear(2 * CHANNELS, CHANNELS)
        self.norm, self.conv, self.body = nn.LayerNorm(CHANNELS), nn.Conv1d(TOKENS, TOKENS, 1), body

    def forward(self, *inputs):
        return self.body(self, *inputs)


def run(body, *inputs, mode=torch.no_grad):
    """What ran on our kernels. The results must be PyTorch's, and so must what becomes of the inputs."""
    plain = Block(body)
    fast = optimize(copy.deepcopy(plain))
    results = []
    for model in (fast, plain):
        own = [
            copy.deepcopy(each.as_subclass(torch.Tensor).detach()).as_subclass(type(each)) for each in inputs
        ]
        with mode():
            returned = model(*own)
        results.append([*(returned if isinstance(returned, tuple) else [returned]), *own])
    torch.testing.assert_close(*results, rtol=1e-4, atol=2e-5, equal_nan=True, check_stride=True)
    assert [*map(type, results[0])] == [*map(type, results[1])]
    return kernels(fast)


def mlp(m, x):
    return x + F.dropout(m.down(F.gelu(m.up(m.norm(x)))), 0.1, training=False)


def tokens(*batch):
    return torch.randn(*batch, TOKENS, CHANNELS)


FUSED = ["layer_norm", "linear + gelu", "linear + add"]


@pytest.mark.parametrize("batch", [(WINDOWS,), (1, 2, 3)])
@pytest.mark.parametrize("planar", [False, True])
def test_an_mlp_is_fused_in_either_order_of_memory(batch, planar):
    x = tokens(*batch)
    x = x.movedim(-1, 1).contiguous().movedim(1, -1) if planar else x
    assert run(mlp, x) == FUSED + ["reorder"] * planar


def test_an_mlp_takes_a_matrix_a_subclass_and_inference_mode():
    assert run(mlp, tokens(WINDOWS).flatten(0, 1)) == ["layer_norm", "linear", "linear"]
    assert run(mlp, tokens(WINDOWS).as_subclass(Tagged)) == FUSED
    assert run(mlp, tokens(WINDOWS), mode=torch.inference_mode) == FUSED


def _edits_the_weight(m, x):
    y = m.up(x)
    m.up.weight.data.mul_(2)
    return y, m.up(x)


def _edits_the_input(m, x):
    y = m.norm(x)
    x.numpy()[:] *= 2
    return y + m.norm(x)


def _edits_shared_memory(m, x):
    array = x.numpy()
    y = m.up(x)
    np.negative(array, out=array)
    return y


def _works_in_place(m, x):
    y = m.down(m.up(x).relu_())
    y += x
    x += y
    return y


@pytest.mark.parametrize(
    "body",
    [
        _edits_the_weight,
        _edits_the_input,
        _edits_shared_memory,
        _works_in_place,
        lambda m, x: m.up(m.conv(x)),
        lambda m, x: m.conv(m.norm(x)) + m.norm(x),
        lambda m, x: m.norm(x).softmax(1) * m.norm(x),
        lambda m, x: m.up(x[:, ::2]),
        lambda m, x: m.norm(x) + x[:1],
        lambda m, x: m.norm(x) + x.transpose(0, 1).contiguous().transpose(0, 1),
        lambda m, x: F.linear(x, m.down.weight.t()),
    ],
)
def test_linear_layers_mix_with_edits_views_and_volumes(body):
    assert run(body, tokens(WINDOWS))


def test_linear_layers_leave_gradients_autocast_and_errors_to_pytorch():
    model = Block(mlp)
    trains_alike(optimize(copy.deepcopy(model)), model, tokens(WINDOWS))
    with torch.autocast("cpu"):
        assert not run(mlp, tokens(WINDOWS))
    with torch.no_grad(), pytest.raises(RuntimeError, match="cannot be multiplied"):
        optimize(Block(lambda m, x: m.down(x)))(tokens(WINDOWS))


def packed(images=1):
    return torch.randn(images * WINDOWS, TOKENS, 3, HEADS, WIDTH)


def heads(qkv):
    return qkv.permute(2, 0, 3, 1, 4)


def window_mask(labels):
    mask = labels.unsqueeze(1) - labels.unsqueeze(2)
    return mask.masked_fill(mask != 0, -100.0).masked_fill(mask == 0, 0.0)


def shifted_windows(m, qkv, bias, labels, make_mask=window_mask):
    mask, (q, k, v) = make_mask(labels), heads(qkv)
    scores = (q * 0.3) @ k.transpose(-2, -1) + bias.unsqueeze(0)
    scores = scores.view(-1, WINDOWS, HEADS, TOKENS, TOKENS) + mask.unsqueeze(1).unsqueeze(0)
    weights = F.softmax(scores.view(-1, HEADS, TOKENS, TOKENS), -1)
    return F.dropout(weights, 0.5, False).to(v.dtype) @ v


def bias_and_labels():
    return torch.randn(HEADS, TOKENS, TOKENS), torch.randint(3, (WINDOWS, TOKENS)).float()


@pytest.mark.parametrize("images", [1, 3])
def test_shifted_windows_run_as_one_kernel(images):
    assert run(shifted_windows, packed(images), *bias_and_labels()) == ["attention"]
    fast = optimize(Block(shifted_windows))
    with torch.no_grad():
        fast(packed(images), *bias_and_labels())
    assert not {"sub", "masked_fill", "softmax"} & {row.operation for row in entry.model_info(fast).last_run}


def test_shifted_windows_take_any_mask_a_subclass_and_inference_mode():
    bias, labels = bias_and_labels()
    assert run(shifted_windows, packed().as_subclass(Tagged), bias, labels) == ["attention"]
    assert run(shifted_windows, packed(), bias, labels, mode=torch.inference_mode) == ["attention"]
    labels[0, 0] = math.inf  # which differs from itself
    assert run(shifted_windows, packed(2), bias, labels) == ["attention"]


@pytest.mark.skipif("amx_bf16" in cpu.flags(), reason="PyTorch runs autocast's layers")
def test_attention_under_autocast_has_pytorchs_types_and_no_more_error():
    def body(m, qkv, bias, labels):
        kept = _keeps_the_weights(m, qkv)
        return shifted_windows(m, qkv, bias, labels), F.scaled_dot_product_attention(*heads(qkv)), *kept

    plain, (qkv, *others) = Block(body), (packed().bfloat16(), *bias_and_labels())
    with torch.no_grad():
        exact = plain(qkv.float(), *others)
        with torch.autocast("cpu"):
            ours, theirs = (fast := optimize(plain))(qkv, *others), plain(qkv, *others)
    assert len(kernels(fast)) == 3
    for got, want, right in zip(ours, theirs, exact, strict=True):
        assert (got.dtype, got.stride()) == (want.dtype, want.stride())
        assert (got - right).norm() <= 1.1 * (want - right).norm()


def by_einsum(m, qkv, hidden):
    q, k, v = heads(qkv)
    scores = (torch.einsum("blxd,blyd->blxy", q, k) * 0.3).masked_fill(hidden, -math.inf)
    return torch.einsum("bhxy,bhyd->bhxd", scores.softmax(dim=-1), v)


@pytest.mark.parametrize("count", [1, WINDOWS])
def test_einsum_with_a_row_that_is_all_masked_gives_nan_as_pytorch_does(count):
    hidden = torch.rand(TOKENS, TOKENS) < 0.3
    hidden[3] = True
    assert run(by_einsum, packed()[:count], hidden) == ["attention"]


def _scores(qkv):
    q, k, v = heads(qkv)
    return q @ k.mT, v


def _edits_an_operand(m, qkv):
    scores, v = _scores(qkv)
    qkv.mul_(2)
    return (scores / 2).softmax(-1) @ v


def _edits_the_scores(m, qkv):
    scores, v = _scores(qkv)
    halved, view = scores / 2, scores.view(-1, TOKENS, TOKENS)
    view[0] = 0
    return halved.softmax(-1) @ v, scores


def _keeps_the_weights(m, qkv):
    scores, v = _scores(qkv)
    weights = (scores * 0.5).softmax(-1)
    return weights @ v, weights


def _drops_weights(m, qkv):
    scores, v = _scores(qkv)
    torch.manual_seed(1)
    return F.dropout(scores.softmax(-1), 0.5) @ v


def _scales_late(m, qkv):
    scores, v = _scores(qkv)
    return ((scores + scores[0]) * 2).softmax(-1) @ v, (scores + 1).softmax(-2) @ v, scores @ v


def _leaves_for_autocast(m, qkv):
    scores, _ = _scores(qkv)
    with torch.autocast("cpu"):
        return scores.exp()


def _returns_a_mask(m, qkv):
    labels = qkv[:, :, 0, 0, 0].round()
    difference = labels.unsqueeze(1) - labels.unsqueeze(2)
    return window_mask(labels), difference.masked_fill(difference == 0, 5), difference != 0


@pytest.mark.parametrize(
    ("body", "fused"),
    [
        (_edits_an_operand, True),
        (_keeps_the_weights, True),
        (_edits_the_scores, False),
        (_drops_weights, False),
        (_scales_late, False),
        (_leaves_for_autocast, False),
        (_returns_a_mask, False),
    ],
)
def test_deferred_scores_cannot_be_told_from_stored_ones(body, fused):
    assert run(body, packed()) == ["attention"] * fused


def test_attention_leaves_gradients_and_errors_to_pytorch():
    bias, labels = bias_and_labels()

    def both(m, qkv):
        return shifted_windows(m, qkv, bias, labels) + F.scaled_dot_product_attention(*heads(qkv))

    model = Block(both)
    trains_alike(optimize(copy.deepcopy(model)), model, packed())
    for body in (
        lambda m, qkv: _scores(qkv)[0].view(3, -1, TOKENS, TOKENS),
        lambda m, qkv: _scores(qkv)[0].masked_fill(bias, 0),
        lambda m, qkv: F.scaled_dot_product_attention(*heads(qkv), bias[:, 1:]),
    ):
        with torch.no_grad(), pytest.raises(RuntimeError):
            optimize(Block(body))(packed())


@st.composite
def laid_out(draw, shape):
    """In any order of its outer axes, and with any gap between its rows."""
    order = [*draw(st.permutations(range(len(shape) - 1))), len(shape) - 1]
    memory = torch.randn(*(shape[axis] for axis in order[:-1]), shape[-1] * draw(st.integers(1, 2)))
    return memory[..., : shape[-1]].permute(*np.argsort(order))


@settings(max_examples=25)
@given(st.data(), st.sampled_from([(1, 2), (3, 2), (3, 1)]), st.sampled_from(["", "causal", "bias", "keeps"]))
def test_one_call_has_pytorchs_values_and_strides(data, batch, masking):
    q, k, v = (data.draw(laid_out((*batch, count, WIDTH))) for count in (TOKENS, 23, 23))
    bias = torch.randn(batch[1], TOKENS, 23)[None]
    bias[..., 5, :] = -math.inf  # a row that is all masked
    mask = {"bias": [bias], "keeps": [bias > -1]}.get(masking, [])

    def body(m, *inputs):
        return F.scaled_dot_product_attention(*inputs, is_causal=masking == "causal")

    assert run(body, q, k, v, *mask) == ["scaled_dot_product_attention"]


@pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_a_script_is_fused_too():
    def body(m, x, qkv):
        return mlp(m, x), _keeps_the_weights(m, qkv)[0], m.conv(x)

    plain, inputs = Block(body), (tokens(WINDOWS), packed())
    with torch.no_grad():
        fast = optimize(torch.jit.trace(plain, inputs))
        torch.testing.assert_close(fast(*inputs), plain(*inputs), rtol=1e-4, atol=2e-5)
    assert sorted(kernels(fast)) == sorted([*FUSED, "attention", "_convolution"])


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_random_programs_on_tokens_behave_as_in_pytorch():
    assert sum(check(seed, ours=ON_TOKENS) for seed in range(8)) > 4
