"""Checks and normalises options, for calls and workload files alike. Every error names its option."""

import difflib
import math
import numbers
import reprlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from tvm_ops.problem.base import LAYOUTS
from tvm_ops.problem.sizes import MAX_EXTENT

MAX_WINDOW = 2**24  # of a kernel, a padding or a pooling's stride
MAX_STEP = 2**16  # of a dilation, or of a convolution's stride, whose gradient is planned phase by phase
MAX_ELEMENTS = 2**40
FLOATS = ("float32", "float64", "bfloat16", "float16")

Padding = str | tuple[int | tuple[int, int], ...]
shown = reprlib.repr


class TooLarge(MemoryError, ValueError):
    """An array past MAX_ELEMENTS."""


def integer(name: str, value: Any, least: int = 1, most: int = MAX_EXTENT) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {shown(value)}")
    if not least <= int(value) <= most:
        raise ValueError(f"{name} must be from {least} to {most}, not {shown(value)}")
    return int(value)


def real(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {shown(value)}")
    largest = float(np.finfo(np.float32).max)
    if value < -largest or not value <= largest:
        raise ValueError(f"{name} must be a finite number within float32's range, not {shown(value)}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, numbers.Integral | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} must be true or false, not {shown(value)}")
    return bool(value)


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {shown(value)}")
    return value


def suggestion(word: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word[:100], list(known), n=1, cutoff=0.5)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""


def one_of(name: str, value: Any, choices: Iterable[str]) -> str:
    """The choice that `value` spells in any letter case."""
    by_spelling = {choice.lower(): choice for choice in choices}
    spelling = text(name, value).strip().lower()
    if spelling not in by_spelling:
        listed = ", ".join(map(repr, by_spelling.values()))
        hint = suggestion(value, by_spelling.values())
        raise ValueError(f"{name} must be one of {listed}, not {shown(value)}{hint}")
    return by_spelling[spelling]


def is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def spread(name: str, value: Any, rank: int) -> tuple[Any, ...]:
    """One item per axis, from that many or from one."""
    if not is_sequence(value):
        return (value[()] if isinstance(value, np.ndarray) else value,) * rank
    if len(value) not in (1, rank):
        raise ValueError(f"{name} must have one value or one per axis ({rank}), not {shown(value)}")
    return tuple(value) * (rank // len(value))


def per_axis(name: str, value: Any, rank: int, least: int = 1, most: int = MAX_WINDOW) -> tuple[int, ...]:
    return tuple(integer(name, item, least, most) for item in spread(name, value, rank))


def whole_shape(name: str, value: Any, length: int, least: int = 1) -> tuple[int, ...]:
    if not is_sequence(value):
        raise TypeError(f"{name} must be a sequence of {length} integers, not {shown(value)}")
    if len(value) != length:
        raise ValueError(f"{name} must have {length} axes, not {shown(value)}")
    return tuple(integer(name, item, least) for item in value)


def padding_of(value: Any, rank: int) -> Padding:
    """Either "same", or for each axis a width or a (before, after) pair."""
    if isinstance(value, str):
        return "same" if one_of("padding", value, ("same", "valid")) == "same" else (0,) * rank
    return tuple(
        (*per_axis("a pair in padding", item, 2, least=0),)  # type: ignore[misc]
        if is_sequence(item)
        else integer("padding", item, 0, MAX_WINDOW)
        for item in spread("padding", value, rank)
    )


def axis_letters(rank: int) -> str:
    return "DHW"[3 - rank :]


def layout_of(name: str, value: Any, rank: int = 3) -> str:
    """One of LAYOUTS. A 1D or 2D layout may leave out the letters of the axes that it lacks."""
    spellings = {layout: layout for layout in LAYOUTS}
    spellings |= {layout.replace("DHW", axis_letters(rank)): layout for layout in LAYOUTS}
    return spellings[one_of(name, value, spellings)]


def weight_layout_of(value: Any, rank: int) -> str:
    """An order of O, I and the letters of `rank` axes. Those of the missing axes may be given too."""
    letters, given = "OI" + axis_letters(rank), text("weight_layout", value).strip().upper()
    if sorted(given) not in (sorted(letters), sorted("OIDHW")):
        raise ValueError(f"weight_layout must be an order of the letters {letters}, not {shown(value)}")
    return "".join(letter for letter in given if letter in letters)


def dtype_of(name: str, value: Any, choices: Iterable[str]) -> str:
    if not isinstance(value, str):
        if not isinstance(value, type | np.dtype):
            raise TypeError(f"{name} must be a NumPy type or its name, not {shown(value)}")
        value = np.dtype(value).name
    return one_of(name, value, choices)


def check_mixable(**dtypes: str) -> None:
    """Floating-point tensors share one type, or mix float32 with one 16-bit type."""
    found = set(dtypes.values())
    if not any(found <= {"float32", half} for half in ("bfloat16", "float16")) and found != {"float64"}:
        listed = ", ".join(f"{name} is {dtype}" for name, dtype in dtypes.items())
        raise TypeError(f"{listed}: expected one floating-point type, or float32 with one 16-bit type")


def check_fits(name: str, shape: tuple[int, ...]) -> None:
    if math.prod(shape) > MAX_ELEMENTS or max(shape) > MAX_EXTENT:
        raise TooLarge(f"{name} would have shape {shape}; the limits are 2^40 elements and 2^31 - 1 an axis")
