"""Lowers the product of two words of packed channels, added to a sum."""

from tvm import tirx

from tvm_ops.compiler.ir import Node, lanes_of, shuffle, vector_type
from tvm_ops.machine.table import Machine

_REGISTER_LANES = {"x86-64": 4, "x86-64-v3": 8, "x86-64-v4": 16}
_PMADDWD = {4: "llvm.x86.sse2.pmadd.wd", 8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}


def _by_parts(part: str, total: Node, source: Node, weight: Node) -> Node:
    """The definition, for a CPU without the instruction."""
    lanes = lanes_of(total)

    def field(word: Node, place: int, signed: bool) -> Node:
        if part == "bfloat16":
            return tirx.reinterpret(vector_type("float32", lanes), word >> (16 * place) << 16)
        bits = 8 if part == "int8" else 16
        value = word << (32 - bits * (place + 1)) >> (32 - bits)
        return value if signed else value & 0xFF

    for place in range(4 if part == "int8" else 2):
        total = total + field(source, place, part != "int8") * field(weight, place, True)
    return total


def _bfloat16_definition(name: str, lanes: int) -> str:
    """TIR has no type for the instruction's operands."""
    sums, words, parts = f"<{lanes} x float>", f"<{lanes} x i32>", f"<{2 * lanes} x bfloat>"
    intrinsic = f"{sums} @llvm.x86.avx512bf16.dpbf16ps.{32 * lanes}"
    return f"""
declare {intrinsic}({sums}, {parts}, {parts})
define {sums} @{name}({sums} %total, {words} %source, {words} %weight) alwaysinline {{
  %a = bitcast {words} %source to {parts}
  %b = bitcast {words} %weight to {parts}
  %sum = call {intrinsic}({sums} %total, {parts} %a, {parts} %b)
  ret {sums} %sum
}}"""


def add_dot(
    part: str, total: Node, source: Node, weight: Node, machine: Machine, definitions: dict[str, str]
) -> Node:
    lanes, features = lanes_of(total), set(machine.llvm_features)
    if lanes > _REGISTER_LANES[machine.llvm_cpu]:
        halves = [range(lanes // 2), range(lanes // 2, lanes)]
        parts = ([shuffle([operand], half) for operand in (total, source, weight)] for half in halves)
        return shuffle([add_dot(part, a, b, c, machine, definitions) for a, b, c in parts], range(lanes))

    def call(name: str, element: str, per_lane: int, *leading: Node) -> Node:
        operands = [
            tirx.reinterpret(vector_type(element, per_lane * lanes), word) for word in (source, weight)
        ]
        return tirx.call_llvm_pure_intrin(total.ty, name, *leading, *operands)

    if lanes in _PMADDWD and part == "int16":  # LLVM fuses the two into vpdpwssd where that is faster
        return total + call(_PMADDWD[lanes], "int16", 2)
    if lanes in _PMADDWD and part == "int8" and features & {"+avx512vnni", "+avxvnni"}:
        return call(f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", "int8", 4, total)
    if lanes in _PMADDWD and part == "bfloat16" and "+avx512bf16" in features:
        name = f"dot_bfloat16x{lanes}"
        definitions[name] = _bfloat16_definition(name, lanes)
        return tirx.call_pure_extern(total.ty, name, total, source, weight)
    return _by_parts(part, total, source, weight)
