"""Offload to oneDNN, from the dispatcher or from a Relax module. Only `partition` imports TVM.

`partition` and `version` are public. The rest serves the dispatcher and the tuner.
"""

from typing import TYPE_CHECKING

from tvm_ops.dnnl.kernel import NON_FINITE, Kernel, declines
from tvm_ops.dnnl.library import version

if TYPE_CHECKING:
    from tvm import IRModule

__all__ = ["NON_FINITE", "Kernel", "declines", "partition", "version"]


def partition(mod: "IRModule") -> "IRModule":
    """Marks the operators of a Relax module that oneDNN can run, and registers their codegen.

    Follow it with `relax.transform.RunCodegen()` and `tvm.compile`. Every other operator stays with TVM.
    """
    from tvm_ops.dnnl.byoc import offload

    return offload(mod)
