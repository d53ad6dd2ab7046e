"""What a kernel returns."""

import enum


class Status(enum.IntEnum):
    DONE = 0
    NON_FINITE = 1  # oneDNN would misplace a NaN or an infinity among the inputs
    INDEX_OUT_OF_RANGE = 2  # an index lies outside the volume
