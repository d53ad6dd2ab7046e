"""Packs neighbouring channels into 32-bit words, and multiplies words."""

from collections.abc import Callable

from tvm import te, tirx

from tvm_ops.kernels.stages.markers import DOT, Expr, all_of, dtype_of
from tvm_ops.kernels.stages.views import decode
from tvm_ops.kernels.stages.word import Word
from tvm_ops.problem.base import ITEM_BYTES
from tvm_ops.problem.sizes import Extent, divides

# A channel -> its value as stored, and whether that may be read
Stored = Callable[[Expr], tuple[Expr, Expr]]


def word_dtype(word: Word) -> str:
    return word.part if word.size == 1 else "int32"


def read_word(
    word: Word, number: Expr, channels: Extent, dtype: str, stored: Stored, linear: bool = False
) -> Expr:
    """Word `number` of `channels` channels of type `dtype`. What cannot be read counts as zero.

    A `linear` word is the sum of its shifted parts, so words can be added; `settled` undoes the borrows.
    """
    if word.size > 1:
        value, valid = stored(number * word.size)
        if dtype_of(value) == f"uint{8 * ITEM_BYTES[dtype] * word.size}":  # from a JoinedView
            value = _spread(value, dtype, linear) if dtype_of(value) == "uint16" else value.astype("int32")
            return value if valid is True else te.if_then_else(valid, value, tirx.const(0, "int32"))
    total, bits = None, 32 // word.size
    for place in range(word.size):
        channel = number * word.size + place
        value, valid = stored(channel)
        value = decode(value, dtype, word.part) if word.size == 1 else value.astype("int32")
        valid = all_of(valid, True if divides(word.size, channels) else channel < channels)
        value = value if valid is True else te.if_then_else(valid, value, tirx.const(0, word_dtype(word)))
        if word.size > 1:
            value = (value if linear else value & (2**bits - 1)) << (bits * place)
        total = value if total is None else total + value
    return total


def _spread(pair: Expr, dtype: str, linear: bool) -> Expr:
    """Two bytes as the 16-bit halves of a word."""
    low, high = pair.astype("int32") & 0xFF, pair.astype("int32") >> 8
    if dtype == "int8":
        low, high = ((part ^ 0x80) - 0x80 for part in (low, high))
        low = low if linear else low & 0xFFFF
    return low + (high << 16)


def settled(word: Word, value: Expr) -> Expr:
    """A linear pair with its high half repaid what a negative low half borrowed."""
    return value if word.size == 1 else value + ((value & 0x8000) << 1)


def exact_quotient(multiple: Expr, divisor: int) -> Expr:
    """Of an int32 that may have wrapped, if the quotient times the divisor's power of two fits."""
    doubling = divisor & -divisor
    if doubling < divisor:
        inverse = tirx.const(pow(divisor // doubling, -1, 2**32), "uint32")
        multiple = tirx.reinterpret("int32", tirx.reinterpret("uint32", multiple) * inverse)
    return multiple >> (doubling.bit_length() - 1)


def multiply(word: Word, source: Expr, weight: Expr) -> Expr:
    """The sum of the parts' products."""
    if word.size == 1:
        return source * weight
    return tirx.call_pure_extern(
        "float32" if word.part == "bfloat16" else "int32", DOT + word.part, source, weight
    )
