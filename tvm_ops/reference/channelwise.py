"""Channel sums, local response normalisation, softmax, layer normalisation and argmax."""

import numpy as np

from tvm_ops.problem.across_channels import ArgMax, LayerNorm, Softmax
from tvm_ops.problem.channelwise import ChannelSum, ItemSum, Lrn
from tvm_ops.reference.base import Arrays, definition


@definition
def _channel_sum(problem: ChannelSum, inputs: Arrays) -> tuple[np.ndarray, ...]:
    if isinstance(problem, ItemSum):
        return (inputs[0].sum(axis=(2, 3, 4), keepdims=True) / problem.divisor,)
    return (inputs[0].sum(axis=(0, 2, 3, 4)),)


@definition
def _lrn(problem: Lrn, inputs: Arrays) -> tuple[np.ndarray, ...]:
    x = inputs[-1]
    base = problem.bias + problem.alpha * _window_sums(x * x, problem.before, problem.after)
    if not problem.backward:
        return (x * base**-problem.beta,)
    scaled = inputs[0] * base**-problem.beta
    shared = _window_sums(scaled * x / base, problem.after, problem.before)
    return (scaled - 2 * problem.alpha * problem.beta * x * shared,)


def _window_sums(values: np.ndarray, before: int, after: int) -> np.ndarray:
    channels = range(values.shape[1])
    return np.stack([values[:, max(0, c - before) : c + after + 1].sum(axis=1) for c in channels], axis=1)


@definition
def _softmax(problem: Softmax, inputs: Arrays) -> tuple[np.ndarray, ...]:
    if problem.backward:
        grad_y, y = inputs
        if problem.log:
            return (grad_y - np.exp(y) * grad_y.sum(1, keepdims=True),)
        return (y * (grad_y - (grad_y * y).sum(1, keepdims=True)),)
    x = inputs[0] - inputs[0].max(1, keepdims=True)
    total = np.exp(x).sum(1, keepdims=True)
    return (x - np.log(total) if problem.log else np.exp(x) / total,)


@definition
def _layer_norm(problem: LayerNorm, inputs: Arrays) -> tuple[np.ndarray, ...]:
    x, gamma = inputs[problem.backward], inputs[problem.backward + 1].reshape(-1, 1, 1, 1)
    mean, rstd = x.mean(1, keepdims=True), 1 / np.sqrt(x.var(1, keepdims=True) + problem.eps)
    if problem.moments and problem.backward:
        mean, rstd = (each.reshape(mean.shape) for each in inputs[3:])
    standard = (x - mean) * rstd
    if not problem.backward:
        moments = (mean.ravel(), rstd.ravel()) if problem.moments else ()
        return (standard * gamma + inputs[2].reshape(gamma.shape), *moments)
    grad_y, others = inputs[0], (0, 2, 3, 4)
    grad = grad_y * gamma
    common = grad.mean(1, keepdims=True) + standard * (grad * standard).mean(1, keepdims=True)
    return ((grad - common) * rstd, (grad_y * standard).sum(others), grad_y.sum(others))


@definition
def _argmax(problem: ArgMax, inputs: Arrays) -> tuple[np.ndarray, ...]:
    if problem.last:
        return (problem.channels - 1 - inputs[0][:, ::-1].argmax(1, keepdims=True),)
    return (inputs[0].argmax(1, keepdims=True),)
