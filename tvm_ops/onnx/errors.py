"""A malformed model raises a plain ValueError."""

from typing import Any


class Unsupported(ValueError):
    """The model is valid, but asks for something that no kernel does."""


def supported(value: Any) -> Any:
    """What a file holds that cannot be read is kept as its error, which is raised only if it is used."""
    if isinstance(value, Unsupported):
        raise value
    return value


def quoted(name: str) -> str:
    """A name from the file, on one line of bounded length."""
    return ascii(name if len(name) <= 120 else f"{name[:60]}...{name[-57:]}")
