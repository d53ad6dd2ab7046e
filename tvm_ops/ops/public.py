"""The functions on arrays that `tvm_ops` offers under its own name."""

# ruff: noqa: F401, I001
# fmt: off
from tvm_ops.dispatch import record
from tvm_ops.ops.call import explain, operators as _operators
from tvm_ops.ops.channelwise import lrn, lrn_backward, reorder
from tvm_ops.ops.constant import constant
from tvm_ops.ops.conv import (
    conv1d, conv1d_backward, conv1d_backward_data, conv1d_backward_weights,
    conv2d, conv2d_backward, conv2d_backward_data, conv2d_backward_weights,
    conv3d, conv3d_backward, conv3d_backward_data, conv3d_backward_weights,
)
from tvm_ops.ops.deconv import (
    deconv1d, deconv1d_backward, deconv1d_backward_data, deconv1d_backward_weights,
    deconv2d, deconv2d_backward, deconv2d_backward_data, deconv2d_backward_weights,
    deconv3d, deconv3d_backward, deconv3d_backward_data, deconv3d_backward_weights,
)
from tvm_ops.ops.adaptive_pool import (
    adaptive_avg_pool1d, adaptive_avg_pool1d_backward,
    adaptive_avg_pool2d, adaptive_avg_pool2d_backward,
    adaptive_avg_pool3d, adaptive_avg_pool3d_backward,
    adaptive_max_pool1d, adaptive_max_pool1d_backward,
    adaptive_max_pool2d, adaptive_max_pool2d_backward,
    adaptive_max_pool3d, adaptive_max_pool3d_backward,
)
from tvm_ops.ops.lp_pool import (
    lp_pool1d, lp_pool1d_backward, lp_pool2d, lp_pool2d_backward, lp_pool3d, lp_pool3d_backward,
)
from tvm_ops.ops.pool import (
    avg_pool1d, avg_pool1d_backward, avg_pool2d, avg_pool2d_backward, avg_pool3d, avg_pool3d_backward,
    max_pool1d, max_pool1d_backward, max_pool2d, max_pool2d_backward, max_pool3d, max_pool3d_backward,
)
from tvm_ops.runtime.threads import get_num_threads, set_num_threads
# fmt: on

__all__ = [*_operators, "constant", "explain", "get_num_threads", "record", "set_num_threads"]
