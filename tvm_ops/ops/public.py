"""The functions on arrays that `tvm_ops` offers under its own name. Editors read the names from here."""

# ruff: noqa: F401
from tvm_ops.dispatch import record
from tvm_ops.ops import conv, pool
from tvm_ops.ops.call import explain, in_each_rank, operators
from tvm_ops.ops.channelwise import lrn, lrn_backward, reorder
from tvm_ops.ops.constant import constant
from tvm_ops.runtime.threads import get_num_threads, set_num_threads

conv1d, conv2d, conv3d = in_each_rank(conv.conv)
conv1d_backward, conv2d_backward, conv3d_backward = in_each_rank(conv.conv_backward)
conv1d_backward_data, conv2d_backward_data, conv3d_backward_data = in_each_rank(conv.conv_backward_data)
conv1d_backward_weights, conv2d_backward_weights, conv3d_backward_weights = in_each_rank(
    conv.conv_backward_weights
)
deconv1d, deconv2d, deconv3d = in_each_rank(conv.deconv)
deconv1d_backward, deconv2d_backward, deconv3d_backward = in_each_rank(conv.deconv_backward)
deconv1d_backward_data, deconv2d_backward_data, deconv3d_backward_data = in_each_rank(
    conv.deconv_backward_data
)
deconv1d_backward_weights, deconv2d_backward_weights, deconv3d_backward_weights = in_each_rank(
    conv.deconv_backward_weights
)
max_pool1d, max_pool2d, max_pool3d = in_each_rank(pool.max_pool)
max_pool1d_backward, max_pool2d_backward, max_pool3d_backward = in_each_rank(pool.max_pool_backward)
avg_pool1d, avg_pool2d, avg_pool3d = in_each_rank(pool.avg_pool)
avg_pool1d_backward, avg_pool2d_backward, avg_pool3d_backward = in_each_rank(pool.avg_pool_backward)
lp_pool1d, lp_pool2d, lp_pool3d = in_each_rank(pool.lp_pool)
lp_pool1d_backward, lp_pool2d_backward, lp_pool3d_backward = in_each_rank(pool.lp_pool_backward)
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = in_each_rank(pool.adaptive_avg_pool)
adaptive_avg_pool1d_backward, adaptive_avg_pool2d_backward, adaptive_avg_pool3d_backward = in_each_rank(
    pool.adaptive_avg_pool_backward
)
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = in_each_rank(pool.adaptive_max_pool)
adaptive_max_pool1d_backward, adaptive_max_pool2d_backward, adaptive_max_pool3d_backward = in_each_rank(
    pool.adaptive_max_pool_backward
)

__all__ = [*operators, "constant", "explain", "get_num_threads", "record", "set_num_threads"]
