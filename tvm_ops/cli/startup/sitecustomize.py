"""Calls tvm_ops.torch.enable() once torch has been imported. `tvm-ops run` puts this folder on PYTHONPATH.

Every Python under the command runs this first, whatever its version, so it imports next to nothing.
"""

import os
import sys


def _enable() -> None:
    try:
        from tvm_ops.torch.all_models import enable

        enable(precision=os.environ.get("TVM_OPS_RUN_PRECISION"))
    except Exception as error:  # the command must still work
        print(f"tvm-ops: warning: {sys.executable} runs on PyTorch alone: {error!r}", file=sys.stderr)


class _TorchFinder:
    _asking = False  # another finder that asks all the rest, as another install's does, comes back here

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name != "torch" or self._asking:
            return None
        self._asking = True
        try:
            finders = (each for each in sys.meta_path if hasattr(each, "find_spec"))
            spec = next(filter(None, (each.find_spec(name, None) for each in finders)), None)
        finally:
            self._asking = False
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _Enabling(spec, self)  # type: ignore[assignment]
        return spec


class _Enabling:
    """Stands in for torch's loader until that has run."""

    def __init__(self, spec: object, finder: object) -> None:
        self._spec, self._loader, self._finder = spec, spec.loader, finder  # type: ignore[attr-defined]

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: object) -> None:
        self._spec.loader = module.__loader__ = self._loader  # type: ignore[attr-defined]
        self._loader.exec_module(module)
        sys.meta_path[:] = [each for each in sys.meta_path if each is not self._finder]
        _enable()


def _step_aside() -> None:
    """Leaves the path, and runs any sitecustomize that this one hides."""
    folder, this = os.path.dirname(__file__), sys.modules.pop(__name__)
    sys.path[:] = [each for each in sys.path if each != folder]
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _TorchFinder())  # type: ignore[arg-type]
    _step_aside()
