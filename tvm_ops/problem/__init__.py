"""Frozen, hashable descriptions of what a kernel computes. Nothing here imports TVM."""
