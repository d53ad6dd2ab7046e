"""A kernel's exported functions, which work out its open sizes, share out its scratch and call its launches.

build.py describes them. They are a few hundred integer operations, and are written in LLVM's language, since
that compiles in a tenth of the time of TIR or C. They run once for each call, so they are not optimised.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm import ir, tirx

from tvm_ops.compiler.ir import Node
from tvm_ops.compiler.source import LaunchSource, symbol_of
from tvm_ops.kernels.algorithm import Launches
from tvm_ops.kernels.stages.findings import FINDINGS, FINDINGS_BYTES
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.markers import SIZE_OF_VARIABLE
from tvm_ops.kernels.stages.status import STATUS
from tvm_ops.machine.system import TRIPLE
from tvm_ops.machine.table import LINE_BYTES, Machine
from tvm_ops.problem.base import Problem
from tvm_ops.problem.sizes import Extent, Size, evaluator, is_open

_MOST_WORK = 2**63 - 1
_UNNAMED = "@kernel"  # until its code is known
_ARITHMETIC = {tirx.Add: operator.add, tirx.Sub: lambda a, b: a + -1 * b, tirx.Mul: operator.mul}
# TVM's own definition of the pointer is weak and null, so this one wins by being linked first.
_PREAMBLE = f"""
target triple = "{TRIPLE}"
declare void @tvm_ops_begin(ptr, i64, i64, i32, i64)
declare i32 @tvm_ops_end(i32)
declare i32 @tvm_ops_launch(ptr, ptr, i32)
@__TVMBackendParallelLaunch = weak hidden global ptr @tvm_ops_launch
"""


@dataclass(frozen=True)
class _Value:
    """An int64 in a function's body. Arithmetic on it writes instructions there."""

    body: "_Body"
    name: str

    def __str__(self) -> str:
        return self.name

    def __add__(self, other: Any) -> "_Value":
        return self if other == 0 else self.body.value(f"add i64 {self}, {other}")

    def __mul__(self, other: Any) -> "_Value":
        return self if other == 1 else self.body.value(f"mul i64 {self}, {other}")

    __radd__, __rmul__ = __add__, __mul__


class _Body:
    """The instructions of a function that has the parameter %extents."""

    def __init__(self, extents: int) -> None:
        self.lines: list[str] = []
        self._values: dict[str, _Value] = {}
        arguments = [self.load("%extents", slot) for slot in range(extents)]
        self.size = evaluator(arguments, {"quotient": self.quotient, "smaller": self.smaller})

    def value(self, instruction: str) -> _Value:
        """Each is written once."""
        if instruction not in self._values:
            self._values[instruction] = _Value(self, f"%v{len(self._values)}")
            self.lines.append(f"{self._values[instruction]} = {instruction}")
        return self._values[instruction]

    def address(self, pointer: str, offset: Any) -> _Value:
        return self.value(f"getelementptr i8, ptr {pointer}, i64 {offset}")

    def load(self, pointer: str, slot: int) -> _Value:
        return self.value(f"load i64, ptr {self.address(pointer, 8 * slot)}")

    def quotient(self, dividend: Any, divisor: Any) -> _Value:
        """Rounded down, by a positive divisor."""
        if isinstance(divisor, int) and divisor.bit_count() == 1:
            return self.value(f"ashr i64 {dividend}, {divisor.bit_length() - 1}")
        truncated, rest = (self.value(f"{each} i64 {dividend}, {divisor}") for each in ("sdiv", "srem"))
        return truncated + self.value(f"ashr i64 {rest}, 63")

    def smaller(self, first: Any, second: Any) -> _Value:
        return self.value(f"call i64 @llvm.smin.i64(i64 {first}, i64 {second})")

    def bytes_of(self, buffer: Node) -> Any:
        return math.prod(map(self._extent, buffer.shape), start=buffer.dtype.itemsize)

    def _extent(self, extent: Node) -> Any:
        if isinstance(extent, ir.Var):
            return self.size(SIZE_OF_VARIABLE[extent.name])
        if isinstance(extent, tirx.IntImm):
            return extent.value
        return _ARITHMETIC[type(extent)](self._extent(extent.a), self._extent(extent.b))

    def scratch(self, calls: Sequence["_LaunchCall"], operands: Sequence[str]) -> tuple[dict[str, Any], Any]:
        """The offset of each buffer in the scratch that these launches share, and its size."""
        offsets: dict[str, Any] = {}
        used: Any = 0
        for name, buffer in (pair for call in calls for pair in call.buffers):
            if name not in (*offsets, *operands, STATUS, FINDINGS):
                offsets[name] = used
                used += self.quotient(self.bytes_of(buffer) + (LINE_BYTES - 1), LINE_BYTES) * LINE_BYTES
        return offsets, used

    def call(self, function: str, pointers: Sequence[Any], sizes: Sequence[Size]) -> str:
        arguments = [*(f"ptr {each}" for each in pointers), *(f"i64 {self.size(each)}" for each in sizes)]
        return f"call i32 @{function}({', '.join(arguments)})"

    def defining(self, heading: str) -> str:
        return "\n".join([f"define {heading} noinline optnone {{", *self.lines, "}\n"])


@dataclass(frozen=True)
class _LaunchCall:
    symbol: str
    text: str
    buffers: list[tuple[str, Node]]  # each with the name of the kernel's memory that it is
    sizes: list[Size]

    @staticmethod
    def of(launch: Launch, machine: Machine) -> "_LaunchCall":
        source = LaunchSource.of(launch)
        text, sizes = source.to_text()
        buffers = [(launch.bound.get(each.name, each.name), each) for each in source.passed]
        return _LaunchCall(symbol_of(text, machine), text, buffers, sizes)

    @property
    def declarations(self) -> str:
        sizes = ["i64"] * len(self.sizes)
        return (
            f"declare i32 @{self.symbol}({', '.join(['ptr'] * len(self.buffers) + sizes)})\n"
            f"declare i32 @{self.symbol}_scratch({', '.join(['ptr', *sizes])})\n"
        )


class Entries:
    """`source` defines them for LLVM, and `declarations` declares them for C. Their names begin with
    `symbol`. `launches` holds the text of what they call, by symbol."""

    def __init__(self, problem: Problem, launches: Launches, machine: Machine) -> None:
        run = [operand.name for operand in (*problem.inputs, *problem.outputs)]
        self._operands = (
            {"run": [*run, "packed"], "pack": ["weight", "packed"]} if launches.pack else {"run": run}
        )
        self._calls = {
            role: [_LaunchCall.of(launch, machine) for launch in getattr(launches, role)]
            for role in self._operands
        }
        self._extents, calls = len(problem.extents), [call for each in self._calls.values() for call in each]
        self.launches = {call.symbol: call.text for call in calls}
        declared = dict.fromkeys(call.declarations for call in calls)
        source = "".join(
            [_PREAMBLE, *declared, self._measure(problem.work), *map(self._entry, self._operands)]
        )
        # It names the launches that it calls, so this covers all of the kernel's code.
        self.symbol = symbol_of(source, machine)
        self.source = source.replace(_UNNAMED, f"@{self.symbol}")
        self.declarations = f"void {self.symbol}_measure(const int64_t *extents, int64_t found[4]);\n"
        for role, names in self._operands.items():
            parameters = "void *scratch, int threads, const int64_t *extents" + ", void *" * len(names)
            self.declarations += f"int {self.symbol}_{role}({parameters});\n"

    def _measure(self, work: Extent) -> str:
        body, packed = _Body(self._extents), 0
        shared: Any = 0
        for role, calls in self._calls.items():
            used = body.scratch(calls, self._operands[role])[1]
            shared = body.value(f"call i64 @llvm.smax.i64(i64 {shared}, i64 {used})")
        for name, buffer in (pair for call in self._calls.get("pack", ()) for pair in call.buffers):
            if name == "packed":
                packed = body.bytes_of(buffer) + FINDINGS_BYTES
        found = (packed, shared, 0, body.size(work) if is_open(work) else min(work, _MOST_WORK))
        for slot, value in enumerate(found):
            body.lines.append(f"store i64 {value}, ptr {body.address('%found', 8 * slot)}")
        for call in (call for calls in self._calls.values() for call in calls):
            body.lines.append(body.call(f"{call.symbol}_scratch", [body.address("%found", 16)], call.sizes))
        body.lines.append("ret void")
        return body.defining(f"void {_UNNAMED}_measure(ptr %extents, ptr %found)")

    def _entry(self, role: str) -> str:
        body, operands, words = (
            _Body(self._extents),
            self._operands[role],
            f"<{FINDINGS_BYTES // 8} x double>",
        )
        pointers: dict[str, Any] = {name: f"%operand{place}" for place, name in enumerate(operands)}
        parameters = ", ".join(f"ptr {each}" for each in pointers.values())
        # The packed weight begins with the findings of packing, and each run with a copy of those.
        kept, findings = pointers.get("packed"), "zeroinitializer"
        if kept:
            pointers["packed"] = body.address(kept, FINDINGS_BYTES)
            findings = findings if role == "pack" else str(body.value(f"load {words}, ptr {kept}"))
        pointers[FINDINGS] = kept if role == "pack" else body.value(f"alloca {words}")
        pointers[STATUS] = status = body.value("alloca i32")
        body.lines += [
            f"store {words} {findings}, ptr {pointers[FINDINGS]}",
            f"store i32 0, ptr {status}",
            "%found = alloca [4 x i64]",
            f"call void {_UNNAMED}_measure(ptr %extents, ptr %found)",
        ]
        packed, shared, thread, work = (body.load("%found", slot) for slot in range(4))
        measures = f"i64 {shared}, i64 {thread}, i32 %threads, i64 {packed if role == 'pack' else work}"
        body.lines.append(f"call void @tvm_ops_begin(ptr %scratch, {measures})")
        for name, offset in body.scratch(self._calls[role], operands)[0].items():
            pointers[name] = body.address("%scratch", offset)
        for number, call in enumerate(self._calls[role]):
            result = body.call(call.symbol, [pointers[name] for name, _ in call.buffers], call.sizes)
            # Ctrl-C leaves a launch's results unfinished, so none may follow it.
            body.lines += [
                f"%stopped{number} = {result}",
                f"switch i32 %stopped{number}, label %end [i32 0, label %after{number}]",
                f"after{number}:",
            ]
        body.lines += [
            "br label %end",
            "end:",
            f"%status = load i32, ptr {status}",
            "%result = call i32 @tvm_ops_end(i32 %status)",
            "ret i32 %result",
        ]
        return body.defining(f"i32 {_UNNAMED}_{role}(ptr %scratch, i32 %threads, ptr %extents, {parameters})")
