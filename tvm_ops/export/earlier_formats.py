"""The kernels of bundles of formats 1 and 2, behind today's interface.

They take the packed weight in the plain one's place. One that meets a non-finite value or a flat result
returns a status, and a second kernel that the bundle holds for it then sums the call term by term.
"""

import ctypes
from collections.abc import Sequence

from tvm_ops.export.manifest import Variant
from tvm_ops.problem.base import Problem
from tvm_ops.problem.sizes import round_up
from tvm_ops.problem.status import Status
from tvm_ops.runtime.kernel import Code, Kernel, SizedCode
from tvm_ops.runtime.memory import ALIGNMENT


class _FixedCode(Code):
    """Of format 1: with constant sizes, and no extents."""

    def at(self, extents: Sequence[int]) -> Kernel:
        packed, shared, per_thread = (ctypes.c_int64 * 3).in_dll(self.library, f"{self.symbol}_sizes")
        return SizedCode(self, (packed, shared, per_thread), [])


class EarlierCode(Code):
    def __init__(self, library: ctypes.CDLL, format: int, variant: Variant, problem: Problem) -> None:
        super().__init__(library, variant.symbol)
        kind = _FixedCode if format == 1 else Code
        self._codes = [kind(library, each) for each in (variant.symbol, variant.literal) if each]
        names = [operand.name for operand in problem.inputs]
        self._weight = names.index("weight") if "weight" in names else None

    def at(self, extents: Sequence[int]) -> Kernel:
        return _Pair([code.at(extents) for code in self._codes], self._weight)


class _Pair:
    """A packed weight begins with its packing's status. The second kernel packs into the start of scratch."""

    def __init__(self, kernels: list[Kernel], weight: int | None) -> None:
        self._kernels, self._weight = kernels, weight
        packed, shared, per_thread = zip(*(kernel.sizes for kernel in kernels), strict=True)
        self._room = round_up(sum(packed[1:]), ALIGNMENT)
        self.sizes = (packed[0] and packed[0] + ALIGNMENT, self._room + max(shared), max(per_thread))

    def pack(self, scratch: int, threads: int, weight: int, packed: int, /) -> int:
        status = self._kernels[0].pack(scratch, threads, weight, packed + ALIGNMENT)
        ctypes.c_int.from_address(packed).value = status
        return Status.DONE

    def run(self, scratch: int, threads: int, /, *addresses: int) -> int:
        operands, status, at = list(addresses), 0, self._weight
        if at is not None:
            packed = operands.pop()
            status, operands[at] = ctypes.c_int.from_address(packed).value, packed + ALIGNMENT
        if not (status or self._kernels[0].run(scratch, threads, *operands)):
            return Status.DONE
        if len(self._kernels) == 1:  # format 1 had no status of its own for this
            return Status.INDEX_OUT_OF_RANGE
        if at is not None:
            self._kernels[1].pack(scratch + self._room, threads, addresses[at], scratch)
            operands[at] = scratch
        return self._kernels[1].run(scratch + self._room, threads, *operands)
