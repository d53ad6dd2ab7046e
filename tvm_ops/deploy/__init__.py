"""Bundles: a workload's kernels in one shared library that needs neither TVM nor a compiler."""
