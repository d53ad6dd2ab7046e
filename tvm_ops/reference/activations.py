"""Activations by their definitions."""

import math

import numpy as np

from tvm_ops.problem.fusion import Activation


@np.errstate(all="ignore")
def activated(x: np.ndarray, activation: Activation | None) -> np.ndarray:
    if activation is None:
        return x
    alpha = activation.alpha
    return {
        "relu": lambda: np.where(x < 0, 0.0, x),
        "leaky_relu": lambda: np.where(x < 0, alpha * x, x),
        "elu": lambda: np.where(x < 0, alpha * np.expm1(x), x),
        "gelu": lambda: x / 2 * np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)),
        "gelu_tanh": lambda: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
        "silu": lambda: x / (1 + np.exp(-x)),
        "sigmoid": lambda: 1 / (1 + np.exp(-x)),
        "tanh": lambda: np.tanh(x),
    }[activation.kind]()
