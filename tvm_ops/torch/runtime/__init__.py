"""Runs kernels on tensors: their layouts, memory, packed weights and threads."""
