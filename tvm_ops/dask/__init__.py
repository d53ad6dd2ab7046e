"""Forward convolution, deconvolution, pooling and whole models on Dask arrays larger than memory.

Each function takes the arguments of its namesake in tvm_ops, with a Dask array as x, and returns a lazy one.
"""

import importlib.util

if not importlib.util.find_spec("dask"):
    raise ImportError("tvm_ops.dask needs Dask: pip install 'tvm-ops[dask]'")

from tvm_ops.dask.chunked import chunked
from tvm_ops.dask.windows import sliding_window

conv1d, conv2d, conv3d = (chunked(f"conv{rank}d") for rank in (1, 2, 3))
deconv1d, deconv2d, deconv3d = (chunked(f"deconv{rank}d") for rank in (1, 2, 3))
max_pool1d, max_pool2d, max_pool3d = (chunked(f"max_pool{rank}d") for rank in (1, 2, 3))
avg_pool1d, avg_pool2d, avg_pool3d = (chunked(f"avg_pool{rank}d") for rank in (1, 2, 3))
lp_pool1d, lp_pool2d, lp_pool3d = (chunked(f"lp_pool{rank}d") for rank in (1, 2, 3))

__all__ = [
    f"{op}{rank}d" for op in ("conv", "deconv", "max_pool", "avg_pool", "lp_pool") for rank in (1, 2, 3)
]
__all__ += ["sliding_window"]
