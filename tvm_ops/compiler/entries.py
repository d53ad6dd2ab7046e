"""A kernel's own functions, which work out its open sizes, share out its scratch and call its launches.

build.py describes what they export. They run once for each call, so LLVM does not optimise them.
"""

import functools
from collections.abc import Sequence

from tvm import ir, tirx

from tvm_ops.compiler.ir import Node, sequence
from tvm_ops.compiler.lower import Scratch, bytes_of
from tvm_ops.compiler.module import c_function, int64_array
from tvm_ops.compiler.source import LaunchSource, symbol_of
from tvm_ops.kernels.algorithm import Program
from tvm_ops.kernels.stages.findings import FINDINGS, FINDINGS_BYTES
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.markers import SIZE_OF_VARIABLE, index
from tvm_ops.kernels.stages.status import STATUS
from tvm_ops.machine.system import TRIPLE
from tvm_ops.machine.table import Machine
from tvm_ops.problem.base import Problem
from tvm_ops.problem.sizes import evaluator, is_open

_MOST_STEPS = 512  # in working out a kernel's open sizes
_MOST_WORK = 2**63 - 1
# The exported functions are in LLVM's language, since TVM compiles that in 3 ms and gcc needs 100 for C.
# TVM's own definition of the pointer is weak and null, so this one wins by being linked first.
_PREAMBLE = f"""
target triple = "{TRIPLE}"
declare void @tvm_ops_begin(ptr, i64, i64, i32, i64)
declare i32 @tvm_ops_end(i32)
declare i32 @tvm_ops_launch(ptr, ptr, i32)
@__TVMBackendParallelLaunch = weak hidden global ptr @tvm_ops_launch
"""


class Entries:
    """`functions` holds run_body and any pack_body, which take the extents, their `operands`, the status word
    and the findings. Its `measure` takes the extents, and fills in the packed, shared and thread's bytes, and
    the work. `launches` holds the text of what they call, by symbol."""

    def __init__(self, problem: Problem, program: Program, machine: Machine) -> None:
        run = [operand.name for operand in (*problem.inputs, *problem.outputs)]
        self.operands = (
            {"run": [*run, "packed"], "pack": ["weight", "packed"]} if program.pack else {"run": run}
        )
        self.launches: dict[str, str] = {}
        self._machine, self._extents = machine, len(problem.extents)
        self._packed_bytes = self._shared_bytes = index(0)
        self._sizes: list[tuple[str, list[Node]]] = []  # that each launch is given
        self.functions = {
            f"{role}_body": self._body([*names, STATUS, FINDINGS], getattr(program, role))
            for role, names in self.operands.items()
        }
        work = index(problem.work if is_open(problem.work) else min(problem.work, _MOST_WORK))
        measures = (self._packed_bytes, self._shared_bytes, index(0), work)
        pointer, declaration, measured = int64_array("measured", len(measures))
        stores = [tirx.BufferStore(measured, measure, [place]) for place, measure in enumerate(measures)]
        most = tirx.address_of(tirx.BufferLoad(measured, [2]))
        calls = [tirx.call_extern("int32", f"{name}_scratch", most, *sizes) for name, sizes in self._sizes]
        statements = [declaration, *stores, *map(tirx.Evaluate, calls)]
        self.functions["measure"] = _with_extents([pointer], statements, self._extents)

    def _body(self, operands: Sequence[str], launches: Sequence[Launch]) -> Node:
        pointers = {name: ir.Var(f"{name}_data", ir.PointerType(ir.PrimType("int8"))) for name in operands}
        shared, calls = Scratch("shared"), []
        for source in map(LaunchSource.of, launches):
            text, open_sizes = source.to_text()
            self.launches[symbol := symbol_of(text, self._machine)] = text
            addresses = [
                pointers[buffer.name] if buffer.name in pointers else shared.address(buffer, buffer.name)
                for buffer in source.passed
            ]
            sizes = list(map(index, open_sizes))
            calls.append(tirx.call_extern("int32", symbol, *addresses, *sizes))
            self._sizes.append((symbol, sizes))
            for buffer in source.passed:
                if buffer.name == "packed":  # the last to use it are those that pack it
                    self._packed_bytes = bytes_of(buffer) + FINDINGS_BYTES
        self._shared_bytes = tirx.max(self._shared_bytes, shared.used)
        # Ctrl-C leaves a launch's results unfinished, so none may follow it.
        in_turn = functools.reduce(
            lambda rest, call: tirx.IfThenElse(tirx.EQ(call, 0), rest, None),
            reversed(calls),
            tirx.Evaluate(0),
        )
        return _with_extents(list(pointers.values()), [in_turn], self._extents)

    def exported(self, symbol: str) -> tuple[str, str]:
        """The exported functions' definitions for LLVM, and their declarations for C."""
        source = f"{_PREAMBLE}declare i32 @{symbol}_measure(ptr, ptr)\n"
        declarations = f"void {symbol}_measure(const int64_t *extents, int64_t found[4]);\n"
        for role, operands in self.operands.items():
            source += _definition(symbol, role, operands)
            pointers = ", void *" * len(operands)
            declarations += (
                f"int {symbol}_{role}(void *scratch, int threads, const int64_t *extents{pointers});\n"
            )
        return source, declarations


def _with_extents(pointers: Sequence[Node], statements: Sequence[Node], count: int) -> Node:
    """A function that first works out, from its extents, each open size that the statements use."""
    pointer, declaration, extents = int64_array("extents", count)
    body = sequence(statements)
    stores: list[Node] = []
    # Each step goes through memory. TVM would substitute bindings in every proof, which takes minutes.
    steps = tirx.decl_buffer((_MOST_STEPS,), "int64", "steps", scope="local")

    def step(value: Node) -> Node:
        stores.append(tirx.BufferStore(steps, value, [len(stores)]))
        return tirx.BufferLoad(steps, [len(stores) - 1])

    operators = {
        "quotient": lambda *operands: step(tirx.floordiv(*(step(index(each)) for each in operands))),
        "smaller": lambda *operands: step(tirx.min(*map(index, operands))),
    }
    value = evaluator([tirx.BufferLoad(extents, [slot]) for slot in range(count)], operators)
    variables = [
        each for each in tirx.analysis.undefined_vars(body, list(pointers)) if each.name in SIZE_OF_VARIABLE
    ]
    bindings = [tirx.Bind(variable, step(value(SIZE_OF_VARIABLE[variable.name]))) for variable in variables]
    assert len(stores) <= _MOST_STEPS
    return c_function([pointer, *pointers], [declaration, tirx.AllocBuffer(steps), *stores, *bindings, body])


def _findings(role: str, packs: bool) -> str:
    """Sets %findings, and %packed to what follows them in the packed weight, which is the last operand."""
    words = f"<{FINDINGS_BYTES // 8} x double>"
    lines = [
        "%findings = getelementptr i8, ptr %last, i64 0" if role == "pack" else f"%findings = alloca {words}",
        f"%packed = getelementptr i8, ptr %last, i64 {FINDINGS_BYTES}",
    ]
    if packs and role != "pack":
        return "\n".join([*lines, f"%kept = load {words}, ptr %last", f"store {words} %kept, ptr %findings"])
    return "\n".join([*lines, f"store {words} zeroinitializer, ptr %findings"])


def _definition(symbol: str, role: str, names: list[str]) -> str:
    name, count, packs = f"{symbol}_{role}", len(names), names[-1] == "packed"
    leading = "".join(f"ptr %operand{position}, " for position in range(count - 1))
    passed = f"ptr %extents, {leading}ptr {'%packed' if packs else '%last'}, ptr %status, ptr %findings"
    return f"""
declare i32 @{name}_body({passed})
define i32 @{name}(ptr %scratch, i32 %threads, ptr %extents, {leading}ptr %last) {{
    {_findings(role, packs)}
    %status = alloca i32
    %measured = alloca [4 x i64]
    store i32 0, ptr %status
    call i32 @{symbol}_measure(ptr %extents, ptr %measured)
    %all = load [4 x i64], ptr %measured
    %shared = extractvalue [4 x i64] %all, 1
    %thread = extractvalue [4 x i64] %all, 2
    %work = extractvalue [4 x i64] %all, {0 if role == "pack" else 3}
    call void @tvm_ops_begin(ptr %scratch, i64 %shared, i64 %thread, i32 %threads, i64 %work)
    call i32 @{name}_body({passed})
    %found = load i32, ptr %status
    %result = call i32 @tvm_ops_end(i32 %found)
    ret i32 %result
}}
"""
