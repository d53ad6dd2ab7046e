"""Lowers vectorised loops.

TVM's own pass falls back to scalar code at the first condition that varies across lanes, which is every
channel tail and every padded edge. This one masks the loads and stores instead.
"""

from collections.abc import Sequence

import tvm_ffi
from tvm import ir, sym, tirx

from tvm_ops.compiler import intrinsics
from tvm_ops.compiler.bfloat16 import to_bfloat16
from tvm_ops.compiler.dot import add_dot
from tvm_ops.compiler.ir import (
    Node,
    conjuncts,
    guarded,
    is_call,
    lanes_of,
    marker_name,
    ramp,
    sequence,
    shuffle,
    substitute,
    uses,
    vector_type,
)
from tvm_ops.kernels.stages.elementary import expansion_of
from tvm_ops.kernels.stages.markers import DOT, STREAM, TO_BFLOAT16, dtype_of
from tvm_ops.machine.table import Machine
from tvm_ops.schedules.loops import TRANSPOSED, TRANSPOSED_ROWS

_ORDERINGS = (tirx.LT, tirx.LE, tirx.GT, tirx.GE)
_BINARY = (tirx.expr.BinaryOpExpr, tirx.expr.CmpExpr, tirx.And, tirx.Or)
_WRAPPING = {tirx.Add: "add", tirx.Sub: "sub", tirx.Mul: "mul"}
_MAX_PIECES = 4  # more vector loads than this to assemble one vector, and scalar loads are as fast


class _Loop:
    """One vectorised loop. `mask` arguments list the scalar conditions under which a lane is live."""

    def __init__(
        self, loop: Node, analyzer: Node, machine: Machine, definitions: intrinsics.Definitions
    ) -> None:
        self.lane, self.lanes = loop.loop_var, int(loop.extent)
        self.analyzer, self.machine, self.definitions = analyzer, machine, definitions
        self.preloaded: list[tuple[Node, Node]] = []

    def at(self, expr: Node, lane: int) -> Node:
        return self.analyzer.simplify(substitute(expr, self.lane, lane))

    def pattern(self, index: Node) -> tuple[Node, list[int]] | None:
        """The index in lane 0 and each lane's distance from it, if those distances are constants."""
        linear = sym.detect_linear_equation(index, [self.lane])
        if len(linear) and isinstance(coefficient := linear[0], tirx.IntImm):
            step = coefficient.value
            return linear[1], [step * lane for lane in range(self.lanes)]
        base = self.at(index, 0)
        distances = [self.analyzer.simplify(self.at(index, lane) - base) for lane in range(self.lanes)]
        return (
            (base, [d.value for d in distances])
            if all(isinstance(d, tirx.IntImm) for d in distances)
            else None
        )

    def split(self, condition: Node) -> tuple[list[Node], list[Node]]:
        """The conjuncts that all lanes agree on, and those that vary."""
        parts = [(part, uses(part, self.lane)) for part in conjuncts(condition)]
        return [part for part, varies in parts if not varies], [part for part, varies in parts if varies]

    def bound(self, condition: Node) -> tuple[Node, list[int]] | None:
        """An integer comparison as `base + distances[lane] < 0`."""
        if not isinstance(condition, _ORDERINGS) or not dtype_of(condition.a).startswith("int"):
            return None
        a, b = condition.a, condition.b
        excess = a - b if isinstance(condition, tirx.LT | tirx.LE) else b - a
        return self.pattern(excess - 1 if isinstance(condition, tirx.LE | tirx.GE) else excess)

    def all_live(self, mask: Sequence[Node]) -> list[Node]:
        bounds = [self.bound(condition) for condition in mask]
        return [
            bound[0] + max(bound[1]) < 0 if bound else intrinsics.reduce_mask("and", self.wide(condition))
            for condition, bound in zip(mask, bounds, strict=True)
        ]

    def any_live(self, mask: Sequence[Node]) -> Node:
        return intrinsics.reduce_mask("or", self.mask_vector(mask))

    def mask_vector(self, mask: Sequence[Node]) -> Node:
        vector = self.wide(mask[0])
        return tirx.And(vector, self.mask_vector(mask[1:])) if mask[1:] else vector

    def wide(self, expr: Node, mask: Sequence[Node] = ()) -> Node:
        value = self.expression(expr, mask)
        return tirx.Broadcast(value, self.lanes) if lanes_of(value) == 1 else value

    def expression(self, expr: Node, mask: Sequence[Node] = ()) -> Node:
        """A vector, or a scalar if every lane has the same value."""
        if isinstance(expr, ir.TensorLoad):
            return self.load(expr, mask)
        if isinstance(expr, ir.Constant | ir.Var):
            return ramp(tirx.IntImm(dtype_of(expr), 0), self.lanes) if expr.same_as(self.lane) else expr
        # Float arithmetic nearly always varies, and asking at every node would take quadratic time.
        if not mask and not dtype_of(expr).startswith("float") and not uses(expr, self.lane):
            return expr
        if (bound := self.bound(expr)) and max(map(abs, bound[1])) < 2**30:
            limit = tirx.max(tirx.min(-bound[0], 2**30), -(2**30)).astype("int32")  # 32-bit lanes are cheaper
            distances = shuffle([tirx.IntImm("int32", d) for d in bound[1]], range(self.lanes))
            return tirx.LT(distances, tirx.Broadcast(limit, self.lanes))
        if isinstance(expr, tirx.Add) and (name := marker_name(expr.b)) and name.startswith(DOT):
            total, source, weight = (self.wide(operand, mask) for operand in (expr.a, *expr.b.args[1:]))
            return add_dot(name.removeprefix(DOT), total, source, weight, self.machine, self.definitions)
        if type(expr) in _WRAPPING and dtype_of(expr) in ("int32", "uint32"):
            operands = self.wide(expr.a, mask), self.wide(expr.b, mask)
            return self.definitions.wrapping(_WRAPPING[type(expr)], *operands)
        if isinstance(expr, _BINARY):
            return type(expr)(self.wide(expr.a, mask), self.wide(expr.b, mask))
        if isinstance(expr, tirx.Not | tirx.BitwiseNot):
            return type(expr)(self.wide(expr.a, mask))
        if isinstance(expr, tirx.Cast):
            return tirx.Cast(vector_type(dtype_of(expr), self.lanes), self.wide(expr.value, mask))
        if isinstance(expr, tirx.Select):
            parts = (expr.condition, expr.true_value, expr.false_value)
            return tirx.Select(*(self.wide(part, mask) for part in parts))
        if is_call(expr, "if_then_else"):
            condition, then, otherwise = expr.args
            return self.branch(condition, then, otherwise, mask)
        if marker_name(expr) == TO_BFLOAT16:
            return to_bfloat16(self.wide(expr.args[1], mask), self.machine, self.definitions)
        if expand := expansion_of(marker_name(expr)):
            arguments = [self.wide(argument, mask) for argument in expr.args[1:]]
            return expand(*arguments)
        if isinstance(expr, ir.Call):
            arguments = [self.wide(argument, mask) for argument in expr.args]
            return ir.Call(expr.op, arguments, ret_ty=vector_type(dtype_of(expr), self.lanes))
        raise NotImplementedError(f"cannot vectorise {expr}")

    def branch(self, condition: Node, then: Node, otherwise: Node, mask: Sequence[Node]) -> Node:
        uniform, varying = self.split(condition)
        value = self.wide(then, [*mask, *varying])
        if varying:
            rest = self.wide(otherwise, [*mask, tirx.Not(tirx.all(*varying))])
            live = self.mask_vector(varying)
            # Given one mask for both, LLVM 22 folds a masked load into its shuffle, which reads every lane.
            if self.machine.has_mask_registers and self.has_shuffled_load(then):
                live = self.definitions.unforeseen(live)
            value = tirx.Select(live, value, rest)
            # Masked loads are a single instruction only for whole vectors of 32- or 64-bit elements.
            if not self.machine.has_masked_loads or not self.is_plain_load(then):
                value = tirx.if_then_else(tirx.all(*self.all_live(varying)), self.wide(then, mask), value)
        return tirx.if_then_else(tirx.all(*uniform), value, self.wide(otherwise, mask)) if uniform else value

    def has_shuffled_load(self, expr: Node) -> bool:
        loads: list[Node] = []
        tvm_ffi.structural_walk(expr, (ir.TensorLoad, loads.append))
        return any(uses(load, self.lane) and not self.is_plain_load(load) for load in loads)

    def is_plain_load(self, expr: Node) -> bool:
        found = isinstance(expr, ir.TensorLoad) and self.pattern(expr.indices[0])
        return bool(found and found[1] == list(range(self.lanes)))

    def load(self, load: Node, mask: Sequence[Node]) -> Node:
        for original, value in self.preloaded:
            if tvm_ffi.structural_equal(original, load):
                return value
        buffer, found = load.source, self.pattern(load.indices[0])
        if found and not any(found[1]):
            cell, zero = tirx.BufferLoad(buffer, [found[0]]), tirx.const(0, dtype_of(load))
            return tirx.if_then_else(self.any_live(mask), cell, zero) if mask else cell
        if found and (pieces := _pieces(found[1])) and len(pieces) <= min(_MAX_PIECES, self.lanes // 2):
            base, distances = found
            live = self.mask_vector(mask) if mask else None
            return intrinsics.load_pieces(buffer, base, distances, pieces, live)
        scalar = tirx.if_then_else(tirx.all(*mask), load, tirx.const(0, dtype_of(load))) if mask else load
        return shuffle([substitute(scalar, self.lane, lane) for lane in range(self.lanes)], range(self.lanes))

    def statement(self, statement: Node, mask: Sequence[Node] = ()) -> Node:
        if isinstance(statement, tirx.SeqStmt):
            return sequence([self.statement(part, mask) for part in statement.seq])
        if isinstance(statement, tirx.IfThenElse) and statement.else_case is None:
            uniform, varying = self.split(statement.condition)
            return guarded(uniform, self.statement(statement.then_case, [*mask, *varying]))
        if isinstance(statement, tirx.BufferStore):
            return self.store(statement, mask)
        if isinstance(statement, tirx.Evaluate):  # a prefetch, or what the simplifier leaves of a dead store
            return substitute(statement, self.lane, 0)
        raise NotImplementedError(f"cannot vectorise {statement}")

    def store(self, store: Node, mask: Sequence[Node]) -> Node:
        buffer, index, value = store.buffer, store.indices[0], store.value
        if not uses(index, self.lane) and not uses(value, self.lane):  # a flag that any lane may raise
            return guarded([self.any_live(mask)] if mask else [], store)
        value, streamed = value.args[1:] if marker_name(value) == STREAM else (value, None)
        found = self.pattern(index)
        contiguous = found is not None and found[1] == list(range(self.lanes))

        def write(live: Sequence[Node]) -> Node:
            vector = self.wide(value, live)
            if not (found and contiguous):
                return self.scatter(buffer, index, vector, live)
            if live:
                return self.store_tail(buffer, found[0], vector, live)
            if streamed is not None:
                return self.definitions.stream(buffer, found[0], vector, streamed)
            return tirx.BufferStore(buffer, vector, [ramp(found[0], self.lanes)])

        return guarded(self.all_live(mask), write([]), write(mask)) if mask else write([])

    def store_tail(self, buffer: Node, base: Node, vector: Node, mask: Sequence[Node]) -> Node:
        """Masked stores take tens of cycles on AMD's AVX2, so a tail of known length is stored as such."""
        bound = self.bound(mask[0]) if len(mask) == 1 else None
        if bound and bound[1] == list(range(self.lanes)):
            residue = self.analyzer.modular_set(bound[0])
            if residue.coeff % self.lanes == 0:
                length = -residue.base % self.lanes
                if not length:
                    return tirx.Evaluate(0)
                tail = tirx.BufferStore(buffer, shuffle([vector], range(length)), [ramp(base, length)])
                return guarded([bound[0] < 0], tail)
        live = self.mask_vector(mask)
        if self.machine.has_mask_registers and str(buffer.dtype) not in ("float32", "float64"):
            live = self.definitions.unforeseen(live)
        return tirx.Evaluate(tirx.op.masked_store(buffer, vector, ramp(base, self.lanes), live))

    def scatter(self, buffer: Node, index: Node, vector: Node, mask: Sequence[Node]) -> Node:
        held = ir.Var("scattered", vector.ty)
        stores = [
            guarded(
                [substitute(condition, self.lane, lane) for condition in mask],
                tirx.BufferStore(buffer, shuffle([held], [lane]), [substitute(index, self.lane, lane)]),
            )
            for lane in range(self.lanes)
        ]
        return sequence([tirx.Bind(held, vector), *stores])


def _pieces(distances: Sequence[int]) -> list[range]:
    """Contiguous loads that cover these distances and touch nothing outside their extremes."""
    low, end = min(distances), max(distances) + 1
    width = min(len(distances), end - low)
    pieces: list[range] = []
    for distance in sorted(distances):
        if not pieces or distance not in pieces[-1]:
            first = min(distance, end - width)
            pieces.append(range(first, first + width))
    return pieces


def _transposed(rows: Node, vector: _Loop, body: Node) -> Node:
    """The four rows of a nest marked by schedules.loops.transposed."""
    row, bindings = rows.loop_var, []
    columns: list[tuple[Node, list[Node]]] = []

    def preload(load: Node) -> None:
        linear = sym.detect_linear_equation(load.indices[0], [row, vector.lane])
        if len(linear) and isinstance(linear[0], tirx.IntImm) and linear[0].value == 1:
            known = any(tvm_ffi.structural_equal(load, other) for other, _ in columns)
            if not (isinstance(linear[1], tirx.IntImm) and linear[1].value <= 1) and not known:
                bound, values = intrinsics.transpose(load.source, linear[2], linear[1], vector.lanes)
                bindings.extend(bound)
                columns.append((load, values))

    if vector.lanes % TRANSPOSED_ROWS == 0:
        tvm_ffi.structural_walk(body, (ir.TensorLoad, preload))
    statements = []
    for position in range(TRANSPOSED_ROWS):
        vector.preloaded = [(substitute(load, row, position), values[position]) for load, values in columns]
        statements.append(vector.statement(substitute(body, row, position)))
    return sequence([*bindings, *statements])


def vectorize(body: Node, machine: Machine, definitions: intrinsics.Definitions) -> Node:
    analyzer = sym.Analyzer()

    def enter(loop: Node) -> None:
        analyzer.bind(loop.loop_var, ir.Range.from_min_extent(loop.min, loop.extent), True)

    def lower(loop: Node, mutator: Node) -> Node:
        enter(loop)
        if loop.kind == tirx.ForKind.VECTORIZED:
            return _Loop(loop, analyzer, machine, definitions).statement(loop.body)
        if TRANSPOSED in loop.annotations:
            inner, conditions = loop.body, []
            if isinstance(inner, tirx.IfThenElse) and inner.else_case is None:
                inner, conditions = inner.then_case, [inner.condition]
            if isinstance(inner, tirx.For) and inner.kind == tirx.ForKind.VECTORIZED:
                enter(inner)
                return _transposed(
                    loop, _Loop(inner, analyzer, machine, definitions), guarded(conditions, inner.body)
                )
        return mutator.default_mutate(loop)

    def lower_scalar(call: Node) -> Node:
        name = marker_name(call)
        if name == STREAM:  # a scalar store gains nothing from it
            return call.args[1]
        if name == TO_BFLOAT16:
            return to_bfloat16(call.args[1], machine, definitions)
        if is_call(call, "reinterpret") and isinstance(call.args[0], ir.Constant) and not call.args[0].value:
            return tirx.const(0, dtype_of(call))  # which TVM would take for a null pointer
        return expand(*call.args[1:]) if (expand := expansion_of(name)) else call

    return tvm_ffi.structural_map(tvm_ffi.structural_mutate(body, (tirx.For, lower)), (ir.Call, lower_scalar))
