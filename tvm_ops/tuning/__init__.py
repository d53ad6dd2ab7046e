"""Searches for the fastest plans, checks them and stores them. Only tuning on a fleet imports TVM."""

import os

from tvm_ops.tuning.api import tune
from tvm_ops.tuning.report import TuneResult

__all__ = ["TuneResult", "tune"]

# Otherwise TVM imports PyTorch, where that is installed, in the tuner and in each process that it starts.
os.environ.setdefault("TVM_FFI_DISABLE_TORCH_C_DLPACK", "1")
