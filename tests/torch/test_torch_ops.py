"""torch.ops.tvm_ops against PyTorch's own operators, in float64."""

from random import Random

import pytest
import torch
from torch.nn import functional as F

from tvm_ops.torch.runtime.arena import Arena

ops = torch.ops.tvm_ops
VOLUME = (2, 4, 3, 4, 5)

# Our operator, the shapes of its tensors, its other arguments, and the same in PyTorch.
CASES = {
    "conv3d": ([VOLUME, (2, 2, 2, 2, 2), (2,)], ([1, 2, 1], [1, 0, 0], [1, 1, 2], 2), F.conv3d),
    "deconv2d": ([(1, 2, 3, 4), (2, 3, 3, 2), (3,)], ([2, 2], [1, 0], [1, 0]), F.conv_transpose2d),
    "max_pool3d": ([VOLUME], ([2, 2, 2],), F.max_pool3d),
    "avg_pool1d": ([(2, 3, 9)], ([3], [2], [1]), F.avg_pool1d),
    "adaptive_avg_pool3d": ([VOLUME], ([2, 3, 2],), F.adaptive_avg_pool3d),
    "lp_pool1d": ([(2, 3, 9)], (2.0, [3]), lambda x, *_: F.lp_pool1d(x, 2, 3)),
    "lrn": ([(2, 5, 3)], (3, 0.5), F.local_response_norm),
    "instance_norm": (
        [VOLUME, (4,), (4,)],
        (1e-5, 0.1),
        lambda x, gamma, beta, eps, slope: F.leaky_relu(F.instance_norm(x, None, None, gamma, beta), slope),
    ),
}


def tensors(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("name", CASES)
def test_values_gradients_and_registration(name):
    (shapes, options, theirs), ours = CASES[name], getattr(ops, name)
    inputs = tensors(*shapes)
    torch.testing.assert_close(ours(*inputs, *options), theirs(*inputs, *options), rtol=1e-10, atol=1e-10)
    assert torch.autograd.gradcheck(lambda *given: ours(*given, *options), inputs, fast_mode=True)
    torch.library.opcheck(ours.default, (*inputs, *options))


@pytest.mark.parametrize("name", ["conv3d", "deconv2d", "max_pool3d", "avg_pool1d", "instance_norm"])
def test_second_derivatives(name):
    shapes, options, _ = CASES[name]
    assert torch.autograd.gradgradcheck(
        lambda *given: getattr(ops, name)(*given, *options), tensors(*shapes), fast_mode=True
    )


def test_a_channels_last_input_is_not_copied_and_keeps_its_layout():
    x = torch.randn(VOLUME).contiguous(memory_format=torch.channels_last_3d)
    with torch.profiler.profile() as profile:
        y = ops.group_norm(x, 2)
    assert y.stride() == x.stride()
    assert not {"aten::copy_", "aten::clone"} & {event.name for event in profile.events()}
    torch.testing.assert_close(y, F.group_norm(x, 2))


def test_a_sliced_input_and_indices():
    x = tensors((2, 4, 3, 4, 10))[0][..., ::2]
    torch.testing.assert_close(ops.max_pool3d_with_indices(x, 2), F.max_pool3d(x, 2, return_indices=True))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.conv3d(x, torch.ones(2, 3, 1, 1, 1)), "weight must be .* shape"),
        (lambda x: ops.conv3d(x, torch.ones(2, 4, 1, 1, 1), torch.ones(3)), "bias must be .* shape"),
        (lambda x: ops.conv3d(x, torch.ones(2, 4, 1, 1, 1).double()), "type torch.float32"),
        (lambda x: ops.conv3d(x, torch.ones(2, 4, 9, 1, 1)), "empty on axis D"),
        (lambda x: ops.max_pool2d(x, 2), "must have 4 axes"),
        (lambda x: ops.group_norm(x, 3), "num_groups must divide"),
        (lambda x: ops.instance_norm(x, slope=-1.0), "slope must be"),
        (lambda x: ops.instance_norm(x.half()), "float32 or float64"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.ones(VOLUME))


def test_the_arena_never_overlaps_live_arrays_and_joins_freed_ranges():
    random, arena, alive = Random(0), Arena(1 << 20), []
    for mark in range(200):
        if (array := arena.allocate(random.randrange(1, 100_000))) is not None:
            alive.append((mark, torch.from_numpy(array[:]).fill_(mark)))
        if len(alive) > 12 or array is None:
            del alive[random.randrange(len(alive))]
        assert all((tensor == mark).all() for mark, tensor in alive)
    assert arena.allocate(1 << 20) is None
    del array, alive[:]
    assert arena.allocate(1 << 20) is not None
