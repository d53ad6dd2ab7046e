"""PyTorch models on tvm-ops kernels. Importing this also defines torch.ops.tvm_ops. See docs/pytorch.md."""

import importlib.util

from tvm_ops.torch.garbage_collection import collector_paused

if not importlib.util.find_spec("torch"):
    raise ImportError("tvm_ops.torch needs PyTorch: pip install 'tvm-ops[torch]'")

with collector_paused():
    import torch

    if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 4):
        raise ImportError(f"tvm_ops.torch needs PyTorch 2.4 or later, not {torch.__version__}")

    from tvm_ops.torch import operators  # noqa: F401  (it defines the operators)
    from tvm_ops.torch.all_models import disable, enable
    from tvm_ops.torch.exporting import export
    from tvm_ops.torch.model import backend, optimize
    from tvm_ops.torch.options import algorithm, precision
    from tvm_ops.torch.reporting import report

__all__ = ["algorithm", "backend", "disable", "enable", "export", "optimize", "precision", "report"]
