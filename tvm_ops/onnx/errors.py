"""A malformed model raises a plain ValueError."""


class Unsupported(ValueError):
    """The model is valid, but asks for something that no kernel does."""


def quoted(name: str) -> str:
    """A name from the file, on one line of bounded length."""
    return ascii(name if len(name) <= 120 else f"{name[:60]}...{name[-57:]}")
