"""Searches for the fastest plans, checks them and stores them. Only a call of `tune` imports TVM."""

from tvm_ops.tuning.api import tune
from tvm_ops.tuning.report import TuneResult

__all__ = ["TuneResult", "tune"]
