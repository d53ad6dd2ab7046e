"""Runs a two-layer network once, and saves its layers, weights, input and result for main.c."""

import numpy as np

import tvm_ops

rng = np.random.default_rng(0)
x = rng.standard_normal((1, 8, 32, 32, 32), np.float32)
weight = rng.standard_normal((16, 8, 3, 3, 3), np.float32)
bias = rng.standard_normal(16, np.float32)

with tvm_ops.record() as seen:
    features = tvm_ops.conv3d(x, weight, bias, padding=1, activation="relu")
    y = tvm_ops.max_pool3d(features, 2)

seen.save("edges.json")
np.concatenate([x, weight, bias, y], axis=None).tofile("edges.bin")
