"""PyTorch in float64 as the second opinion on the public operators."""

import numpy as np
import torch
import torch.nn.functional as F


def integers(shape, seed=0, dtype=np.float32):
    """Small enough that sums of their products are exact."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def normal(shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def channels_last(array):
    return np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1)


def blocked(array, block, fill=0):
    padding = [(0, 0), (0, -array.shape[1] % block)] + [(0, 0)] * (array.ndim - 2)
    padded = np.pad(array, padding, constant_values=fill)
    return np.moveaxis(padded.reshape(len(array), -1, block, *array.shape[2:]), 2, -1).copy()


def torch_function(op):
    return getattr(F, op.replace("deconv", "conv_transpose"))


def expected(op, *arrays, **options):
    tensors = (torch.from_numpy(np.array(array, np.float64)) for array in arrays)
    return torch_function(op)(*tensors, **options).numpy()


def expected_gradients(op, grad, *arrays, **options):
    tensors = [torch.from_numpy(np.array(array, np.float64)).requires_grad_() for array in arrays]
    y = torch_function(op)(*tensors, **options)
    return [
        each.numpy() for each in torch.autograd.grad(y, tensors, torch.from_numpy(np.array(grad, np.float64)))
    ]


def assert_close(got, want, bound=2e-5):
    assert got.shape == want.shape
    assert np.abs(got.astype(np.float64) - want).max() <= bound * np.abs(want).max()
