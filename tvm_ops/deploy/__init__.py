"""Bundles: a workload's kernels in one shared library that needs neither TVM nor a compiler."""

from tvm_ops.deploy.exporting import export
from tvm_ops.deploy.loading import load_bundle

__all__ = ["export", "load_bundle"]
