"""Batched products and attention against PyTorch in float64, and against guard pages."""

import math
from dataclasses import replace
from random import Random

import numpy as np
import pytest
import torch

from support.default_kernel import run
from support.guarded import check, runnable_machines
from support.random_problems import random_case
from tvm_ops import reference
from tvm_ops.graph.products import MatrixProduct
from tvm_ops.kernels.registry import ALGORITHMS
from tvm_ops.problem.base import Problem
from tvm_ops.problem.plan import Plan
from tvm_ops.problem.products import Attention, BatchedProduct

WINDOWS, TOKENS, HEADS, WIDTH = 2, 141, 3, 8  # two blocks of keys, the second with a ragged tile
ROW = 3 * HEADS * WIDTH
PACKED = Attention(
    (WINDOWS,), (HEADS,), TOKENS, TOKENS, WIDTH, WIDTH,
    *((part * HEADS * WIDTH, TOKENS * ROW, WIDTH, ROW, 1) for part in range(3)), scale=WIDTH**-0.5,
)  # fmt: skip
BY_WINDOW = (0, TOKENS * TOKENS, 0, TOKENS, 1)


def random_tensor(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def scores_and_values(qkv):
    q, k, v = qkv.double().permute(2, 0, 3, 1, 4)
    return q @ k.mT * PACKED.scale, v


def assert_gives(problem, tensors, want):
    """Both the kernel and the reference. `want` has its heads before its tokens."""
    arrays = zip(tensors, problem.inputs, strict=True)
    inputs = [each.numpy().ravel()[: operand.elements].astype(operand.dtype) for each, operand in arrays]
    for (got,) in (run(problem, inputs), reference.evaluate(problem, inputs)):
        assert reference.mismatch(got, want.transpose(1, 2).numpy(), 2e-6) is None


@pytest.fixture
def qkv():
    return random_tensor(WINDOWS, TOKENS, 3, HEADS, WIDTH)


def test_shifted_windows(qkv):
    bias, labels = random_tensor(HEADS, TOKENS, TOKENS), random_tensor(WINDOWS, TOKENS).round()
    problem = replace(
        PACKED,
        bias=(0, 0, TOKENS * TOKENS, 1, TOKENS),
        mask=(0, TOKENS, 0, 1, 1),
        mask_kind="regions",
        fill=-100.0,
    )
    scores, v = scores_and_values(qkv)
    mask = (labels[:, None, :, None] != labels[:, None, None, :]) * -100.0
    assert_gives(problem, [qkv] * 3 + [bias.mT, labels], (scores + bias + mask).softmax(-1) @ v)
    assert Problem.from_json(problem.to_json()) == problem


@pytest.mark.parametrize("safe", [False, True])
def test_nan_infinities_and_rows_that_are_all_masked(qkv, safe):
    mask = random_tensor(WINDOWS, 1, TOKENS, TOKENS)
    mask[0, 0, 0] = -math.inf
    mask[0, 0, 1, :130] = mask[0, 0, 2, 100:] = -math.inf  # all of a block
    mask[0, 0, 3, 5], mask[0, 0, 4, 135], mask[0, 0, 5, 140] = math.nan, math.inf, math.nan
    mask[0, 0, 6] = torch.finfo(torch.float32).min  # all weights are then equal
    mask[0, 0, 7, 139], mask[0, 0, 8, 2] = 300, 300
    qkv[1, 9, 0, 0, 1], qkv[1, 133, 1, 1, 0], qkv[1, 3, 2, 2, 4] = math.inf, math.nan, -math.inf
    scores, v = scores_and_values(qkv)
    want = (scores + mask).softmax(-1) @ v
    if safe:
        assert want[0, :, 0].isnan().all()
        want[0, :, 0] = 0
    assert_gives(replace(PACKED, mask=BY_WINDOW, mask_kind="added", safe=safe), [qkv] * 3 + [mask], want)


def test_a_fill_that_replaces_hides_nan(qkv):
    hidden = random_tensor(WINDOWS, 1, TOKENS, TOKENS) > 0
    hidden[..., 7], hidden[..., 11, :], qkv[:, 7, 1] = True, True, math.nan
    scores, v = scores_and_values(qkv)
    later = torch.ones(TOKENS, TOKENS, dtype=bool).triu(1)
    want = scores.masked_fill(hidden, -1e9).masked_fill(later, -math.inf).softmax(-1) @ v
    problem = replace(PACKED, mask=BY_WINDOW, mask_kind="hides", fill=-1e9, band=(TOKENS, 0), replaces=True)
    assert want.isfinite().all()
    assert_gives(problem, [qkv] * 3 + [hidden], want)


def test_grouped_heads_with_other_keys_and_values():
    q, k, v = random_tensor(1, 6, 5, 4), random_tensor(1, 2, 20_000, 4), random_tensor(1, 2, 20_000, 9) + 1
    want = torch.nn.functional.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), enable_gqa=True
    )
    problem = Attention(
        (), (2, 3), 5, 20_000, 4, 9, (0, 60, 20, 4, 1), (0, 80_000, 0, 4, 1), (0, 180_000, 0, 9, 1), 0.5
    )
    (got,) = run(problem, [each.numpy().ravel() for each in (q, k, v)])
    np.testing.assert_allclose(got.reshape(5, 6, 9), want[0].transpose(0, 1), rtol=2e-6)


def test_a_product_broadcasts_and_transposes():
    a, b = random_tensor(2, 1, 300, 19), random_tensor(3, 37, 300)
    problem = BatchedProduct((2, 3), 19, 37, 300, (0, 5700, 0, 1, 19), (0, 0, 11_100, 1, 300))
    (got,) = run(problem, [a.numpy().ravel(), b.numpy().ravel()])
    assert reference.mismatch(got, (a.double().mT @ b.double().mT).numpy(), 2e-6) is None


@pytest.mark.parametrize("isa", ["avx512", "avx2", "generic"])
@pytest.mark.parametrize("name", ["tiled_product", "online_attention"])
def test_random_classes_stay_inside_their_buffers(name, isa):
    if not (machine := runnable_machines().get(isa)):
        pytest.skip(f"this CPU lacks {isa}")
    problem, plan, sizes = random_case(
        Random(name + isa), ALGORITHMS[name], "NCDHW", machine, True, opened=True
    )
    check(problem, plan, machine, sizes=sizes)


def test_a_band_keeps_the_guards_of_a_mask():
    """At a fixed size, the band's condition implies that a vector of queries is whole."""
    problem = Attention(
        (),
        (),
        25,
        1,
        4,
        4,
        *[(0, 4, 1)] * 3,
        mask=(0, 1, 25),
        mask_kind="added",
        band=(18, 39),
        replaces=True,
    )
    plan = Plan.of("online_attention", {"rows": 8, "columns": 2, "block": 128, "tasks": 1})
    check(problem, plan, runnable_machines()["avx512"])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"q": (0, 1, 1)}, "a start and 4 strides"),
        ({"k": (0, 0, 0, -1, 1)}, "none of them negative"),
        ({"width": 5000}, "a fixed width, up to 4096"),
        ({"mask_kind": "causal"}, "not one of added"),
    ],
)
def test_bad_problems_are_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        replace(PACKED, **fields)


def test_a_node_refuses_an_array_that_is_too_short():
    node = MatrixProduct(BatchedProduct((), 2, 3, 4, (0, 4, 1), (1, 3, 1)), ("", ""), (1, 1, 1, 2, 3))
    assert node.shape((8,), (13,)) == node.result
    with pytest.raises(ValueError, match="b does not fit"):
        node.shape((8,), (12,))
