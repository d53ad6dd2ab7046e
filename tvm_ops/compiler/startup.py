"""How a worker imports TVM: in a fraction of the usual time, by leaving out what no kernel needs."""

import functools
import gc
import importlib
import os
import pkgutil
import sys
from types import ModuleType
from typing import Any

_CONVERTED_FOR = ("torch", "ml_dtypes")  # TVM imports these, if it can, only to convert their arrays
_UNUSED = (
    "tvm.relax", "tvm.s_tir.meta_schedule", "tvm.s_tir.dlight", "tvm.runtime.disco", "tvm.support.rocm",
    "tvm.support.nvcc",
)  # fmt: skip
_CHECKER = "tvm.s_tir.schedule._type_checker"  # of each primitive's arguments, which C++ checks again
_ALLOCATIONS_PER_COLLECTION = 100_000  # at Python's 700, collecting takes longer than our passes


@functools.cache
def import_compiler() -> None:
    os.environ["TVM_DEVICE_BACKEND_AUTOLOAD"] = "0"  # the GPUs'
    sys.modules.update(dict.fromkeys(_CONVERTED_FOR))  # type: ignore[arg-type]
    sys.modules.update({name: ModuleType(name) for name in _UNUSED})
    sys.modules[_CHECKER] = checker = ModuleType(_CHECKER)
    vars(checker).update(type_checked=lambda method: method)
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    importlib.import_module("tvm_ops.compiler.build")
    gc.freeze()
    del sys.modules["ml_dtypes"]


def call(function: str, arguments: tuple[Any, ...]) -> Any:
    import_compiler()
    return pkgutil.resolve_name(function)(*arguments)
