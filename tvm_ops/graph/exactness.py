"""Data on which Winograd's rounding, though within the error bound, would change what a network means."""

import numpy as np

_SAMPLE = 16  # a learnt weight shows itself within its first few values


def counts(weight: np.ndarray) -> bool:
    """Whether a flat weight is all whole numbers, or all of one size as a box filter's is.

    Such a filter counts the cells of a mask, and its users compare the result with zero.
    """
    sizes = {abs(float(each)) for each in weight[:_SAMPLE].tolist()} - {0.0}
    if len(sizes) > 1 and not all(each.is_integer() for each in sizes):
        return False
    magnitudes = np.abs(weight[weight != 0].astype(np.float32))
    return bool((magnitudes == np.rint(magnitudes)).all() or (magnitudes == magnitudes[0]).all())
