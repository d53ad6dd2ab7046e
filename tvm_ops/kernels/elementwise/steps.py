"""A formula's steps. Each rounds as it would in a pass of its own, since users compare the results."""

import math

from tvm import ir, tirx

from tvm_ops.kernels.elementwise.integers import cast, on_integers, selected
from tvm_ops.kernels.elementwise.periodic import PERIODIC, periodic
from tvm_ops.kernels.stages.axes import At, own_memory
from tvm_ops.kernels.stages.elementary import Shared, expanded, fence
from tvm_ops.kernels.stages.markers import Expr, dtype_of, put
from tvm_ops.kernels.stages.operators import operated
from tvm_ops.problem.base import INTEGERS
from tvm_ops.problem.formula import CASTS

# Each is one instruction or two, and reads its operands once.
_SIMPLE = {
    "add",
    "sub",
    "mul",
    "div",
    "neg",
    "abs",
    "sqrt",
    "floor",
    "ceil",
    "round",
    "less",
    "equal",
    *CASTS,
}
_MOST_NESTED = 3  # of those


@expanded
def _fenced(_: Shared, x: Expr) -> Expr:
    """Or LLVM would contract a product and the sum after it, and x * y - x * y would not be zero."""
    return fence(x)


@expanded
def _through_float16(shared: Shared, x: Expr) -> Expr:
    single = "float32" + shared.suffix
    return x.astype(single).astype("float16" + shared.suffix).astype(single).astype(dtype_of(x))


@expanded
def _refined(shared: Shared, power: Expr, size: Expr) -> Expr:
    """The power with that size, unless it is one of the special cases."""
    zero = shared.number(0)
    usual = tirx.And(zero < tirx.abs(power), size < shared.number(math.inf))
    return tirx.Select(usual, tirx.Select(power < zero, zero - size, size), power)


class Steps:
    """Those of one vector. `puts` must run, in order, before the last step's value is used.

    TVM's analysis takes time exponential in the depth of an expression. So the result of any operator but a
    few simple ones in a row reaches the next through memory.
    """

    def __init__(self, at: At, lanes: int, live: Expr) -> None:
        self._at, self._lanes, self._live = at, lanes, live
        self._depths: list[tuple[Expr, int]] = []
        self.puts: list[Expr] = []

    def __call__(self, operator: str, dtype: str, *given: Expr) -> Expr:
        """`dtype` is the result's."""
        operands = [self._held(x) if self._depth(x) >= _MOST_NESTED else x for x in given]
        if all(isinstance(x, ir.Constant) for x in given):  # TVM would fold them, and bind their name twice
            operands[0] = self._held(given[0])
        value = cast(self._operated(operator, *operands), dtype)
        if dtype not in INTEGERS and (operator == "mul" or operator not in _SIMPLE):
            value = _fenced(value)
        self._depths.append(
            (value, max(map(self._depth, operands)) + (1 if operator in _SIMPLE else _MOST_NESTED))
        )
        return value

    def _operated(self, operator: str, *operands: Expr) -> Expr:
        if operator in CASTS:
            return operands[0]
        if operator == "where":
            return selected(*operands[::-1])
        if dtype_of(operands[0]) in INTEGERS:
            return on_integers(operator, *operands)
        if operator in PERIODIC:
            return periodic(operator, *operands)
        if operator == "float16":
            return _through_float16(*operands)
        return self._power(*operands) if operator == "pow" else operated(operator, *operands)

    def _depth(self, value: Expr) -> int:
        return next((depth for step, depth in self._depths if step.same_as(value)), 0)

    def _held(self, value: Expr) -> Expr:
        cell = own_memory(f"step{len(self.puts)}", {"lane": self._lanes}, dtype_of(value))(self._at)
        self.puts.append(put(cell, value, self._live))
        return cell

    def _power(self, base: Expr, exponent: Expr) -> Expr:
        """Its size is found in float64, or 10 ** 2 would be a little less than 100."""
        known = exponent.value if isinstance(exponent, tirx.FloatImm) else None
        if known in (0.5, 2, 3):
            return operated("sqrt", base) if known == 0.5 else operated("pow", base, exponent)
        base, exponent = self._held(base), self._held(exponent)  # TVM also fails on some constants here
        power = self._held(operated("pow", base, exponent))
        log = self._held(operated("log", operated("abs", base).astype("float64")))
        size = self._held(operated("exp", operated("mul", log, exponent.astype("float64"))))
        return _refined(power, size.astype(dtype_of(power)))
