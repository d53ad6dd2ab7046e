"""The executor through ctypes. executor.h describes it, and these structures."""

import ctypes
import weakref
from array import array
from collections.abc import Sequence
from ctypes import POINTER, Structure, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any

from tvm_ops.runtime import launcher
from tvm_ops.runtime.kernel import Code, PackedForms, unless_interrupted
from tvm_ops.runtime.program import RefusedError

_FORMAT = 1
_REFUSED, _LACKS_KERNELS = 1, 2
_MESSAGE_BYTES = 1024


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class KernelEntry(Structure):
    _fields_ = (("algorithm", c_char_p), ("form", c_int64), *_fields(c_void_p, "measure pack run"))

    @staticmethod
    def of(algorithm: str, code: Code | None) -> "KernelEntry":
        """Without code, it is one that Python runs. The caller keeps the code loaded."""
        functions = [code.address(role) for role in ("measure", "pack", "run")] if code else []
        return KernelEntry(algorithm.encode(), code.form if code else 0, *functions)


class _Choice(Structure):
    _fields_ = (("kernel", POINTER(KernelEntry)), ("threads", c_int64), ("measured", c_int64 * 4))


class _Plan(Structure):
    _fields_ = (
        ("program", c_char_p),
        ("kernels", POINTER(KernelEntry)),
        *_fields(c_int64, "machine threads aligned prepacked"),
        ("message", POINTER(ctypes.c_char)),
        ("message_bytes", c_size_t),
        ("workspace_bytes", c_int64),
        *_fields(c_void_p, "numbers choices blocks order"),
    )


class _Kept(Structure):
    _fields_ = (*_fields(c_int64, "users may_change form"), ("packed", c_void_p), ("bytes", c_size_t))


_libraries: list[ctypes.CDLL] = []  # that hold an executor. None is ever unloaded


def offer(library: ctypes.CDLL) -> None:
    """Lets a bundle's executor serve the process, which then needs no compiler."""
    if hasattr(library, "tvm_ops_executor_format") and library.tvm_ops_executor_format() == _FORMAT:
        library.tvm_ops_executor_plan_bytes.restype = c_size_t
        library.tvm_ops_executor_run.argtypes = (c_void_p, c_void_p, c_int, c_int, c_void_p)
        library.tvm_ops_executor_operands.argtypes = (c_void_p, c_void_p, c_int, c_void_p)
        _libraries.append(library)


def is_available() -> bool:
    """It is not where there is no compiler, and no bundle but those of formats 1 and 2, which hold none."""
    if not _libraries:
        try:
            offer(launcher.load())
        except (OSError, RuntimeError):
            return False
    return True


class Kept:
    """The packed form of one weight, between calls. The executor decides whether it is worth keeping."""

    def __init__(self, may_change: bool) -> None:
        state = _Kept(may_change=may_change)
        self.address = ctypes.addressof(state)
        self.forms: PackedForms | None = None if may_change else {}  # of kernels that Python runs
        weakref.finalize(self, _free, state).atexit = False


def _free(state: _Kept) -> None:
    if state.packed:
        _libraries[0].tvm_ops_executor_free(ctypes.byref(state))


class Addresses:
    """executor.h's Memory, for one call."""

    def __init__(
        self, inputs: Sequence[int], outputs: Sequence[int], workspace: int, kept: Sequence[Kept | None]
    ) -> None:
        self._lists = array("Q", [*inputs, *outputs, *[each.address if each else 0 for each in kept]])
        first = self._lists.buffer_info()[0]
        second = first + 8 * len(inputs)
        self._memory = array("Q", (first, second, workspace, second + 8 * len(outputs)))
        self.address = self._memory.buffer_info()[0]


class MemoryPlan:
    """executor.h's Plan. It cannot run if it is `lacking` the kernels of any steps."""

    def __init__(
        self, program: bytes, steps: int, kernels: Any, arguments: Sequence[int], threads: int
    ) -> None:
        """Raises RefusedError. Large outputs must be aligned to 64."""
        self._library = library = _libraries[0]
        self._tables = ctypes.create_string_buffer(library.tvm_ops_executor_plan_bytes(program))
        message = ctypes.create_string_buffer(_MESSAGE_BYTES)
        self._plan = plan = _Plan(program, kernels, 0, threads, True, False, message, _MESSAGE_BYTES)
        given = (c_int64 * len(arguments))(*arguments)
        status = library.tvm_ops_executor_plan(ctypes.byref(plan), given, self._tables)
        if status == _REFUSED:
            raise RefusedError(message.value.decode(errors="replace"))
        self._address, self._choices = ctypes.addressof(plan), (_Choice * steps).from_address(plan.choices)
        self.workspace_bytes: int = plan.workspace_bytes
        lacking = (step for step, choice in enumerate(self._choices) if not choice.kernel)
        self.lacking = list(lacking) if status == _LACKS_KERNELS else []

    def kernels(self) -> list[KernelEntry]:
        return [choice.kernel[0] for choice in self._choices]

    def run(self, addresses: Addresses, first: int, end: int, seconds: "array[float]") -> int:
        """Returns a Status."""
        status = self._library.tvm_ops_executor_run(
            self._address, addresses.address, first, end, seconds.buffer_info()[0]
        )
        return status and unless_interrupted(status)

    def operands(self, addresses: Addresses, step: int, count: int) -> list[int]:
        found = (c_size_t * count)()
        self._library.tvm_ops_executor_operands(self._address, addresses.address, step, found)
        return list(found)
