"""Softmax, layer normalisation and argmax by their definitions."""

import numpy as np

from tvm_ops.problem.across_channels import ArgMax, LayerNorm, Softmax
from tvm_ops.reference.base import Arrays, evaluate


@evaluate.register
def _softmax(problem: Softmax, inputs: Arrays) -> tuple[np.ndarray, ...]:
    with np.errstate(all="ignore"):
        if problem.backward:
            grad_y, y = (array.astype(np.float64) for array in inputs)
            if problem.log:
                return (grad_y - np.exp(y) * grad_y.sum(1, keepdims=True),)
            return (y * (grad_y - (grad_y * y).sum(1, keepdims=True)),)
        x = inputs[0].astype(np.float64)
        x = x - x.max(1, keepdims=True)
        total = np.exp(x).sum(1, keepdims=True)
        return (x - np.log(total) if problem.log else np.exp(x) / total,)


@evaluate.register
def _layer_norm(problem: LayerNorm, inputs: Arrays) -> tuple[np.ndarray, ...]:
    wide = [array.astype(np.float64) for array in inputs]
    x, gamma = wide[problem.backward], wide[problem.backward + 1].reshape(-1, 1, 1, 1)
    with np.errstate(all="ignore"):
        deviation = np.sqrt(x.var(1, keepdims=True) + problem.eps)
        standard = (x - x.mean(1, keepdims=True)) / deviation
        if not problem.backward:
            return (standard * gamma + wide[2].reshape(gamma.shape),)
        grad_y, others = wide[0], (0, 2, 3, 4)
        grad = grad_y * gamma
        common = grad.mean(1, keepdims=True) + standard * (grad * standard).mean(1, keepdims=True)
        return ((grad - common) / deviation, (grad_y * standard).sum(others), grad_y.sum(others))


@evaluate.register
def _argmax(problem: ArgMax, inputs: Arrays) -> tuple[np.ndarray, ...]:
    x = inputs[0].astype(np.float64)
    if problem.last:
        return (problem.channels - 1 - x[:, ::-1].argmax(1, keepdims=True),)
    return (x.argmax(1, keepdims=True),)
