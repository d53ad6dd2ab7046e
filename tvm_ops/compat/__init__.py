"""Other libraries' calling conventions, over the public operators."""

from tvm_ops.compat import nd4j, systemds

__all__ = ["nd4j", "systemds"]
