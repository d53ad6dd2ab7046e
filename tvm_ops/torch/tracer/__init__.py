"""Runs a model's Python under PyTorch's tracer, and notes all that the trace alone would lose."""
