"""What a kernel returns."""

import enum


class Status(enum.IntEnum):
    """After NON_FINITE or FLAT, the caller runs the problem's literal plan instead."""

    DONE = 0
    NON_FINITE = 1  # it met a NaN or an infinity, and may have misplaced it
    STRAY_INDEX = 2  # an index lies outside its window
    FLAT = 3  # a variance is so small that rounding would show once it is normalised


# A variance over this share of the mean square keeps four digits after float32's and Winograd's rounding.
FLAT_BELOW = 1e-3
