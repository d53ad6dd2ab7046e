"""Sees each of PyTorch's functions that a model calls, and defers ours into a lazy graph."""
