"""What a launch finds out about the data, for later launches of the kernel.

Those of packing are kept at the start of the packed weight, and each run begins with a copy of them.
"""

import enum

from tvm import tirx

from tvm_ops.kernels.stages.axes import memory
from tvm_ops.kernels.stages.magnitudes import is_not_finite
from tvm_ops.kernels.stages.markers import Expr, all_of, put
from tvm_ops.machine.table import LINE_BYTES

FINDINGS, FINDINGS_BYTES = "findings", LINE_BYTES
_words = memory(FINDINGS, {"word": FINDINGS_BYTES // 8}, "float64")


class Finding(enum.IntEnum):
    """Each is a float64 that starts at zero."""

    SOME_TERMS = 0  # some results may have to be summed term by term
    ALL_TERMS = 1  # Winograd's rounding would show in every result
    MOMENTS = 2  # a mean or a variance that was gathered in float32 is not finite
    RATIO = 3  # how many times the largest value in one of its windows a tile may hold
    CEILING = 4  # the largest value that a tile may hold without overflow

    @property
    def number(self) -> Expr:
        return _words(word=int(self))

    @property
    def holds(self) -> Expr:
        return tirx.GT(self.number, tirx.const(0, "float64"))

    def note(self, where: Expr) -> Expr:
        """A put, to add to a result stage's others."""
        return put(self.number, tirx.const(1, "float64"), where)

    def note_unless_finite(self, value: Expr, valid: Expr = True) -> Expr:
        return self.note(all_of(valid, is_not_finite(value)))
