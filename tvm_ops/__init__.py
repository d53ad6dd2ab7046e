"""Fast 3D convolution, deconvolution and pooling for x86 CPUs. docs/api.md lists what is public."""

import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tvm_ops.exporting import export as export
    from tvm_ops.ops.public import *  # noqa: F403
else:
    # `export` names a function and a package. Python binds a package to its parent only when it first imports
    # it, so doing that now, while it is empty, leaves the name to the function.
    importlib.import_module(f"{__name__}.export")
    globals().pop("export", None)

# All is imported on first use: a program that runs a model needs no operators, nor the other way round.
_LAZY_FUNCTIONS = {
    "tune": "tuning",
    "export": "exporting",
    "load_bundle": "export.loading",
    "load_model": "models.loading",
    "resample": "predict.resampling",
    "segment": "predict.segmenting",
    "sliding_window": "predict.sliding",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY_FUNCTIONS:
        return getattr(importlib.import_module(f"{__name__}.{_LAZY_FUNCTIONS[name]}"), name)
    if name.isidentifier() and name[0] != "_" and importlib.util.find_spec(f"{__name__}.{name}"):
        return importlib.import_module(f"{__name__}.{name}")
    _add_operators()
    if name not in globals():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals()[name]


def __dir__() -> list[str]:
    _add_operators()
    return [*globals(), *_LAZY_FUNCTIONS]


def _add_operators() -> None:
    public = importlib.import_module(f"{__name__}.ops.public")
    for name in public.__all__:
        globals().setdefault(name, getattr(public, name))
    globals()["__all__"] = [*public.__all__, *_LAZY_FUNCTIONS]
