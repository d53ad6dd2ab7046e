"""The executor through ctypes. executor.h describes it, and these structures."""

import ctypes
import weakref
from array import array
from collections.abc import Iterator, Sequence
from ctypes import POINTER, Structure, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any

from tvm_ops.runtime import launcher
from tvm_ops.runtime.kernel import Code, PackedForms, raise_if_out_of_range, unless_interrupted
from tvm_ops.runtime.program import Program, RefusedError

_FORMAT = 1
_REFUSED = 1
_MESSAGE_BYTES = 1024
_MOST_KEPT_IF_IT_MAY_CHANGE = 4 << 20  # bytes, as in executor.c


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class _Kernel(Structure):
    _fields_ = (("algorithm", c_char_p), ("form", c_int64), *_fields(c_void_p, "measure pack run"))


class Kernels:
    """A program's, each with its algorithm's name. One without code is left to Python."""

    def __init__(self, kernels: Sequence[tuple[str, Code | None]]) -> None:
        self.codes, self.table = [code for _, code in kernels], (_Kernel * len(kernels))()
        for entry, (algorithm, code) in zip(self.table, kernels, strict=True):
            entry.algorithm = algorithm.encode()
            if code:
                entry.form = code.form
                entry.measure, entry.pack, entry.run = map(code.address, ("measure", "pack", "run"))


class _Choice(Structure):
    _fields_ = (("kernel", POINTER(_Kernel)), ("threads", c_int64), ("measured", c_int64 * 4))


class _Plan(Structure):
    _fields_ = (
        ("program", c_char_p),
        ("kernels", POINTER(_Kernel)),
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
        self.address, self._may_change = ctypes.addressof(state), may_change
        self._copy_and_forms: tuple[bytearray, PackedForms] = bytearray(), {}
        weakref.finalize(self, _free, state).atexit = False

    def forms(self, weight: "ctypes.Array[ctypes.c_char]", packed_bytes: int) -> PackedForms | None:
        """For a kernel that Python runs. None if its form is not worth keeping."""
        copy, forms = self._copy_and_forms
        if self._may_change:
            if packed_bytes > _MOST_KEPT_IF_IT_MAY_CHANGE:
                return None
            if copy != weight:
                self._copy_and_forms = bytearray(weight), (forms := {})
        return forms


def _free(state: _Kept) -> None:
    if state.packed:
        _libraries[0].tvm_ops_executor_free(ctypes.byref(state))


class MemoryPlan:
    """executor.h's Plan. It cannot run if it is `lacking` the kernels of any steps."""

    def __init__(
        self, program: Program, encoded: bytes, kernels: Kernels, arguments: Sequence[int], threads: int
    ) -> None:
        """Raises RefusedError. Large outputs must be aligned to 64."""
        library, self._steps, self._loaded = _libraries[0], program.steps, kernels
        self._tables = ctypes.create_string_buffer(library.tvm_ops_executor_plan_bytes(encoded))
        message = ctypes.create_string_buffer(_MESSAGE_BYTES)
        self._plan = plan = _Plan(encoded, kernels.table, 0, threads, True, False, message, _MESSAGE_BYTES)
        given = (c_int64 * len(arguments))(*arguments)
        status = library.tvm_ops_executor_plan(ctypes.byref(plan), given, self._tables)
        if status == _REFUSED:
            raise RefusedError(message.value.decode(errors="replace"))
        self.workspace_bytes: int = plan.workspace_bytes
        self._choices = (_Choice * len(program.steps)).from_address(plan.choices)
        self.lacking = [at for at, each in enumerate(self._choices) if not each.kernel] if status else []
        is_whole = status or all(kernels.codes)
        self._stops = [] if is_whole else [at for at, each in enumerate(self.kernels) if not each.run]

    @property
    def kernels(self) -> list[_Kernel]:
        return [choice.kernel[0] for choice in self._choices]

    def run(
        self,
        inputs: Sequence[int],
        outputs: Sequence[int],
        workspace: int,
        kept: Sequence[Kept | None],
        seconds: "array[float]",
    ) -> Iterator[tuple[int, list[int]]]:
        """Pauses at each step that is left to Python, with its number and its operands' addresses."""
        lists = array("Q", [*inputs, *outputs, *[each.address if each else 0 for each in kept]])
        start, library, first = lists.buffer_info()[0], _libraries[0], 0
        memory = array("Q", (start, start + 8 * len(inputs), workspace, start + 8 * (len(lists) - len(kept))))
        call = ctypes.addressof(self._plan), memory.buffer_info()[0]
        for stop in (*self._stops, len(kept)):
            if status := library.tvm_ops_executor_run(*call, first, stop, seconds.buffer_info()[0]):
                raise_if_out_of_range(unless_interrupted(status))
            if stop < len(kept):
                operands = (c_size_t * (len(self._steps[stop].reads) + len(self._steps[stop].writes)))()
                library.tvm_ops_executor_operands(*call, stop, operands)
                yield stop, list(operands)
                first = stop + 1
