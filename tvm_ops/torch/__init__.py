"""PyTorch models on tvm-ops kernels. Importing this also defines torch.ops.tvm_ops. See docs/pytorch.md."""

import gc
import importlib.util

if not importlib.util.find_spec("torch"):
    raise ImportError("tvm_ops.torch needs PyTorch: pip install 'tvm-ops[torch]'")

# Importing makes no garbage, and a full collection among PyTorch's objects takes as long as all the rest.
_was_collecting = gc.isenabled()
gc.disable()
try:
    from tvm_ops.torch import library  # noqa: F401  (it defines the operators)
    from tvm_ops.torch.everywhere import disable, enable
    from tvm_ops.torch.exactness import algorithm
    from tvm_ops.torch.exporting import export
    from tvm_ops.torch.model import backend, optimize
    from tvm_ops.torch.reporting import report
finally:
    if _was_collecting:
        gc.enable()

__all__ = ["algorithm", "backend", "disable", "enable", "export", "optimize", "report"]
