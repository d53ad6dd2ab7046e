"""How many channels a 32-bit lane holds, for the dot-product instructions."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Word:
    """`size` neighbouring channels of type `part`. A word of one channel is just that value."""

    size: int
    part: str
