"""Lowers the rounding of float32 to the bits of bfloat16."""

from tvm import ir, tirx

from tvm_ops.compiler.ir import Node, lanes_of, vector_type
from tvm_ops.machine.table import Machine

_DEFINITIONS = """
declare <16 x i1> @llvm.is.fpclass.v16f32(<16 x float>, i32)
declare <16 x bfloat> @llvm.x86.avx512bf16.cvtneps2bf16.512(<16 x float>)
define i32 @subnormal_lanes(<16 x float> %value) alwaysinline {
  %lanes = call <16 x i1> @llvm.is.fpclass.v16f32(<16 x float> %value, i32 144)
  %bits = bitcast <16 x i1> %lanes to i16
  %word = zext i16 %bits to i32
  ret i32 %word
}
define <16 x i16> @to_bfloat16(<16 x float> %value) alwaysinline {
  %rounded = call <16 x bfloat> @llvm.x86.avx512bf16.cvtneps2bf16.512(<16 x float> %value)
  %bits = bitcast <16 x bfloat> %rounded to <16 x i16>
  ret <16 x i16> %bits
}"""


def to_bfloat16(given: Node, machine: Machine, definitions: dict[str, str]) -> Node:
    """To nearest even. The instruction for it would flush subnormal values to zero."""
    value, lanes = given if isinstance(given, ir.Var) else ir.Var("unrounded", given.ty), lanes_of(given)
    words, shorts = (vector_type(dtype, lanes) if lanes > 1 else dtype for dtype in ("uint32", "uint16"))
    bits, nan = tirx.reinterpret(words, value), tirx.const(0x7FC0, "uint32").astype(words)
    # Rounding could carry a NaN's payload into its exponent and sign.
    result = tirx.Select(tirx.isnan(value), nan, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(shorts)
    if lanes == 16 and "+avx512bf16" in machine.llvm_features:
        definitions["to_bfloat16"] = _DEFINITIONS
        subnormal = tirx.call_pure_extern("int32", "subnormal_lanes", value) > 0
        result = tirx.if_then_else(subnormal, result, tirx.call_pure_extern(result.ty, "to_bfloat16", value))
    return result if value is given else tirx.Let(value, given, result)
