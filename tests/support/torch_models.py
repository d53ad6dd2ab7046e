"""Small PyTorch models, and the check that an optimised one agrees with the plain one."""

import torch
from torch import nn

from tvm_ops.torch import report

SHAPE = (2, 4, 4, 6, 6)


def conv():
    return nn.Conv3d(4, 4, 3, padding=1)


class Custom(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.a, self.b, self.norm, self.body = conv(), conv(), nn.GroupNorm(2, 4), body

    def forward(self, x):
        return self.body(self, x)


def close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def agrees(fast, model, x):
    with torch.no_grad():
        got, want = fast(x.clone()), model(x.clone())
    close(got, want)
    assert got.stride() == want.stride()


def trains_alike(fast, model, x):
    """`model` must be a copy of what `fast` was made from."""
    results = []
    for each in (fast, model):
        given = x.clone().requires_grad_()
        y = each(given)
        y.square().mean().backward()
        results.append((y, given.grad, [p.grad for p in each.parameters()], each.state_dict()))
    close(*results)


def kernels(model, *args):
    return [row.operation for row in report(model, *args) if row.kernel]
