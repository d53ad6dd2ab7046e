"""What no convolution algorithm takes."""

from tvm_ops.problem.conv import Conv
from tvm_ops.problem.fusion import Activation, Epilogue
from tvm_ops.problem.sizes import is_open


def why_not_fused(problem: Conv, holds_filters: bool = True) -> str | None:
    """Why the prologue or the epilogue cannot be served, by a kernel whose vectors may hold filters."""
    parts, source, target = problem.prologue.parts, problem.source, problem.target
    if problem.contraction == "weights" and (parts or problem.epilogue != Epilogue()):
        return "a weight gradient has no prologue or epilogue"
    if parts and (source.layout, source.dtype, problem.sum_dtype) != ("NDHWC", "float32", "float32"):
        return "a prologue needs a float32 source with channels last"
    if parts and sum(part.channels for part in parts) != source.shape[1]:
        return "the parts of a prologue must add up to the source's channels"
    if any(
        not is_open(cells) and cells % by
        for part in parts
        for by, cells in zip(part.upsampling, source.shape[2:], strict=True)
    ):
        return "an upsampling must divide the source's size"
    if problem.sum_dtype == "float64" and problem.epilogue.activation == Activation("gelu"):
        return "our GELU has only float32's precision"
    groups, has_moments = problem.epilogue.moment_groups, problem.epilogue.has_moments
    if has_moments and (
        (target.layout, target.dtype, problem.sum_dtype) != ("NDHWC", "float32", "float32")
        or (not is_open(groups) and target.shape[1] % groups != 0)
    ):
        return "moments need a float32 result with channels last, which their groups divide"
    if has_moments and target.shape[1] == 1:  # it lies in rows, and is stored as they are
        return "moments need a result of several channels"
    return (
        "its vectors do not hold the filters that moments go by"
        if has_moments and not holds_filters
        else None
    )
