"""Lowers `put`, `only_if` and prefetches to statements under conditions, tested as far out as can be."""

import tvm_ffi
from tvm import ir, sym, tirx

from tvm_ops.compiler.intrinsics import prefetch
from tvm_ops.compiler.ir import Node, conjuncts, guarded, marker_name, sequence, substitute, uses
from tvm_ops.kernels.stages.markers import (
    AFTER,
    ALSO_PUT,
    CLAIMING,
    FETCHING,
    ONLY_IF,
    PREFETCH,
    PROCEED_IF,
    PUT,
    WITH_PRODUCERS,
)

_SHORT_LOOP = 4  # turns. LLVM unrolls such a loop, if its length stays constant.


def _lower_store(store: Node) -> Node:
    if marker_name(store.value) == PROCEED_IF:
        return store
    needed: list[Node] = []
    earlier: list[Node] = []
    stores: list[Node] = []

    def take_marker(call: Node) -> Node:
        name = marker_name(call)
        if name == ONLY_IF:
            needed.extend(conjuncts(call.args[1]))
            return call.args[2]
        if name == AFTER:
            return call.args[2]
        if name == FETCHING:
            _, cell, wanted, value = call.args
            earlier.append(guarded(conjuncts(wanted), prefetch(cell)))
            return value
        if name == CLAIMING:
            _, ahead, value = call.args
            earlier.append(prefetch(tirx.BufferLoad(store.buffer, [store.indices[0] + ahead]), near=True))
            return value
        if name == ALSO_PUT:
            _, cell, stored, valid, value = call.args
            earlier.append(guarded(conjuncts(valid), tirx.BufferStore(cell.source, stored, cell.indices)))
            return value
        if name == PREFETCH:
            stores.append(prefetch(call.args[1]))
        if name == PUT:
            _, cell, value, valid = call.args
            stores.append(guarded(conjuncts(valid), tirx.BufferStore(cell.source, value, cell.indices)))
        return call

    value = tvm_ffi.structural_map(store.value, (ir.Call, take_marker))
    stores = stores or [tirx.BufferStore(store.buffer, value, store.indices)]
    return guarded(needed, _merged(earlier + stores))


def _split_guard(statement: Node) -> tuple[list[Node], Node]:
    if not isinstance(statement, tirx.IfThenElse) or statement.else_case is not None:
        return [], statement
    inner, body = _split_guard(statement.then_case)
    return conjuncts(statement.condition) + inner, body


def _merged(statements: list[Node]) -> Node:
    """The statements in order, with the conditions that all of them share tested once."""

    def among(condition: Node, others: list[Node]) -> bool:
        return any(tvm_ffi.structural_equal(condition, other) for other in others)

    parts = [_split_guard(statement) for statement in statements]
    shared = [c for c in parts[0][0] if all(among(c, conditions) for conditions, _ in parts)]
    rest = [guarded([c for c in conditions if not among(c, shared)], body) for conditions, body in parts]
    return guarded(shared, sequence(rest))


def _covers_producers(condition: Node) -> bool:
    return marker_name(condition) == WITH_PRODUCERS


def _plain(condition: Node) -> Node:
    return condition.args[1] if _covers_producers(condition) else condition


def _guard_of_turn(body: Node) -> tuple[list[Node], Node]:
    """A loop's own stage is its last statement, and those before it are that one's producers."""
    if not isinstance(body, tirx.SeqStmt):
        return _split_guard(body)
    *producers, last = body.seq
    conditions, rest = _split_guard(last)
    if not (wide := list(filter(_covers_producers, conditions))):
        return [], body
    return wide, sequence([*producers, guarded([c for c in conditions if not _covers_producers(c)], rest)])


def _before(loop: Node, condition: Node) -> Node | None:
    """The condition outside the loop, if it is the same in every turn."""
    if not uses(condition, loop.loop_var):
        return condition
    if not _covers_producers(condition):
        return None
    analyzer = sym.Analyzer()
    analyzer.bind(loop.loop_var, ir.Range.from_min_extent(loop.min, loop.extent))
    varies = uses(analyzer.simplify(_plain(condition)), loop.loop_var)
    return None if varies else substitute(condition, loop.loop_var, loop.min)


def _hoist(loop: Node) -> Node:
    conditions, body = _guard_of_turn(loop.body)
    if not conditions:
        return loop
    hoisted = [_before(loop, condition) for condition in conditions]
    inner = [_plain(condition) for condition, found in zip(conditions, hoisted, strict=True) if found is None]
    outer = [found for found in hoisted if found is not None]
    extent = loop.extent
    is_short = isinstance(extent, tirx.IntImm) and extent.value <= _SHORT_LOOP
    for condition in inner[:] if loop.kind == tirx.ForKind.SERIAL and not is_short else ():
        if (end := _end_under(condition, loop.loop_var)) is not None:
            extent, inner = tirx.min(extent, end), [each for each in inner if not each.same_as(condition)]
    return guarded(
        outer,
        tirx.For(loop.loop_var, loop.min, extent, loop.kind, guarded(inner, body), None, loop.annotations),
    )


def _end_under(condition: Node, variable: Node) -> Node | None:
    """Where a loop may as well end, if the condition holds only up to some turn."""
    if not isinstance(condition, tirx.LT) or str(condition.a.ty.dtype) != "int64":
        return None
    linear = sym.detect_linear_equation(condition.a - condition.b, [variable])
    if len(linear) and isinstance(linear[0], tirx.IntImm) and linear[0].value > 0:
        return (linear[0] - 1 - linear[1]) // linear[0]
    return None


def _settled(branch: Node) -> Node:
    conditions = conjuncts(branch.condition)
    if not any(map(_covers_producers, conditions)):
        return branch
    return guarded(list(map(_plain, conditions)), branch.then_case)


def _proceeding(statements: list[Node]) -> Node:
    """Puts all that follows a `proceeding` stage under its condition."""
    for place, statement in enumerate(statements):
        if isinstance(statement, tirx.BufferStore) and marker_name(statement.value) == PROCEED_IF:
            rest = guarded([statement.value.args[1]], _proceeding(statements[place + 1 :]))
            return sequence([*statements[:place], rest])
    return sequence(statements)


def lower_guards(body: Node) -> Node:
    body = tvm_ffi.structural_map(body, [(tirx.BufferStore, _lower_store), (tirx.For, _hoist)])
    return _proceeding(list(tirx.stmt_list(tvm_ffi.structural_map(body, (tirx.IfThenElse, _settled)))))
