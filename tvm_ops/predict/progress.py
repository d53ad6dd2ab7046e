"""Progress bars, which the light install may lack."""

import contextlib
import importlib.util
from types import SimpleNamespace
from typing import Any


def progress_bar(shown: bool, **options: Any) -> Any:
    """A context with `update`. The options are tqdm's."""
    if not shown or not importlib.util.find_spec("tqdm"):
        return contextlib.nullcontext(SimpleNamespace(update=lambda: None))
    from tqdm import tqdm

    return tqdm(**options)
