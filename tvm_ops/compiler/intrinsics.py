"""The instruction sequences that the vectoriser emits."""

from collections.abc import Sequence

from tvm import ir, tirx

from tvm_ops.compiler.ir import Node, lanes_of, ramp, shuffle, vector_type
from tvm_ops.kernels.stages.markers import dtype_of
from tvm_ops.problem.base import ITEM_BYTES
from tvm_ops.problem.sizes import ceil_div

_LLVM_TYPES = {"float32": "float", "float64": "double", "int32": "i32", "int64": "i64"}


def reduce_mask(operator: str, mask: Node) -> Node:
    """Whether all ("and") or any ("or") of a mask's lanes are set."""
    return tirx.call_llvm_pure_intrin("bool", f"llvm.vector.reduce.{operator}", mask)


def prefetch(cell: Node, near: bool = False) -> Node:
    """Into L2, or if `near` into L1. An address outside the operand does no harm."""
    read, locality, data = (tirx.IntImm("int32", flag) for flag in (0, 3 if near else 2, 1))
    return tirx.Evaluate(
        tirx.call_intrin("void", "tirx.prefetch", tirx.address_of(cell), read, locality, data)
    )


def load_pieces(
    buffer: Node, base: Node, distances: Sequence[int], pieces: Sequence[range], live: Node
) -> Node:
    """buffer[base + distances], from contiguous loads and one shuffle. Dead lanes touch no memory."""
    lanes, dtype = len(distances), str(buffer.dtype)
    # Named, or TVM's passes would walk a copy of it for every lane that shares a cell.
    mask = ir.Var("live", live.ty) if live is not None and len(set(distances)) < lanes else live

    def load(piece: range) -> Node:
        cells = ramp(base + piece.start, len(piece))
        if live is None:
            return tirx.BufferLoad(buffer, [cells])
        readers = [[lane for lane, at in enumerate(distances) if at == cell] for cell in piece]
        dead = tirx.Broadcast(tirx.const(False, "bool"), lanes)
        wanted = None
        for turn in range(max(map(len, readers))):
            picks = [group[turn] if turn < len(group) else lanes for group in readers]
            these = mask if picks == list(range(lanes)) else shuffle([mask, dead], picks)
            wanted = these if wanted is None else tirx.Or(wanted, these)
        return tirx.op.masked_load(vector_type(dtype, len(piece)), buffer, cells, wanted)

    cells = [cell for piece in pieces for cell in piece]
    loads = [load(piece) for piece in pieces]
    if cells == list(distances) and len(loads) == 1:
        return loads[0]
    # A shuffle may not widen its operands.
    filler = tirx.Broadcast(tirx.const(0, dtype), len(pieces[0]))
    loads += [filler] * ceil_div(max(0, lanes - len(cells)), len(pieces[0]))
    vector = shuffle(loads, [cells.index(d) for d in distances])
    # TVM bounds whatever is named, and fails on a comparison of vectors unless a shuffle hides it.
    return vector if mask is live else tirx.Let(mask, shuffle([live, live], range(lanes)), vector)


def transpose(buffer: Node, base: Node, stride: Node, lanes: int) -> tuple[list[Node], list[Node]]:
    """Four vectors, row r being buffer[base + r + lane * stride], and the bindings that define them.

    Quads are loaded straight into their 128-bit lanes, which leaves only in-lane shuffles.
    """
    bindings: list[Node] = []

    def bind(value: Node) -> Node:
        bindings.append(tirx.Bind(ir.Var("transposed", value.ty), value))
        return bindings[-1].var

    def quads(first: int) -> Node:
        loads = [tirx.BufferLoad(buffer, [ramp(base + lane * stride, 4)]) for lane in range(first, lanes, 4)]
        return bind(shuffle(loads, range(lanes)))

    def mix(left: Node, right: Node, picks: Sequence[int]) -> Node:
        return bind(shuffle([left, right], [quad + pick for quad in range(0, lanes, 4) for pick in picks]))

    a, b, c, d = (quads(first) for first in range(4))
    rows = []
    for half in (0, 2):
        interleave = (half, lanes + half, half + 1, lanes + half + 1)
        top, bottom = mix(a, b, interleave), mix(c, d, interleave)
        rows += [mix(top, bottom, (pair, pair + 1, lanes + pair, lanes + pair + 1)) for pair in (0, 2)]
    return bindings, rows


class Definitions(dict[str, str]):
    """Collects the LLVM IR for what TIR cannot say, by name."""

    def imports(self) -> list[Node]:
        source = ir.StringImm("\n".join(self.values()))
        return [tirx.AttrStmt(0, "pragma_import_llvm", source, tirx.Evaluate(0))] if self else []

    def unforeseen(self, mask: Node) -> Node:
        """The mask, hidden from LLVM 22, which widens some accesses whose masks it knows."""
        lanes = lanes_of(mask)
        name, vector = f"unforeseen_{lanes}", f"<{lanes} x i1>"
        self[name] = f"""
define {vector} @{name}({vector} %mask) alwaysinline {{
  %bits = bitcast {vector} %mask to i{lanes}
  %word = zext i{lanes} %bits to i128
  %short = trunc i128 %word to i64
  %hidden = call i64 asm "", "=r,0"(i64 %short) memory(none) nounwind willreturn
  %long = zext i64 %hidden to i128
  %again = trunc i128 %long to i{lanes}
  %result = bitcast i{lanes} %again to {vector}
  ret {vector} %result
}}"""
        return tirx.call_pure_extern(mask.ty, name, mask)

    def wrapping(self, instruction: str, left: Node, right: Node) -> Node:
        """TVM tells LLVM that integers of 32 bits never overflow, and LLVM then folds them as if so."""
        name, vector = f"wrapping_{instruction}_{dtype_of(left)}", f"<{lanes_of(left)} x i32>"
        self[name] = f"""
define {vector} @{name}({vector} %left, {vector} %right) alwaysinline {{
  %result = {instruction} {vector} %left, %right
  ret {vector} %result
}}"""
        return tirx.call_pure_extern(left.ty, name, left, right)

    def stream(self, buffer: Node, base: Node, vector: Node, wanted: Node) -> Node:
        """A non-temporal store where one is wanted and the address is aligned for it, else a plain store."""
        dtype, lanes = str(buffer.dtype), lanes_of(vector)
        if dtype not in _LLVM_TYPES or lanes & (lanes - 1):
            return tirx.BufferStore(buffer, vector, [ramp(base, lanes)])
        name, size = f"stream_{dtype_of(vector)}", lanes * ITEM_BYTES[dtype]
        value = f"<{lanes} x {_LLVM_TYPES[dtype]}> %value"
        self[name] = f"""
define void @{name}(ptr %to, {value}, i1 %wanted) alwaysinline {{
  %address = ptrtoint ptr %to to i64
  %offset = and i64 %address, {size - 1}
  %aligned = icmp eq i64 %offset, 0
  %both = and i1 %aligned, %wanted
  br i1 %both, label %streamed, label %plain
streamed:
  store {value}, ptr %to, align {size}, !nontemporal !{{i32 1}}
  call void asm sideeffect "", ""()
  ret void
plain:
  store {value}, ptr %to, align 1
  ret void
}}"""  # The empty asm keeps LLVM from merging the two stores into a plain one.
        return tirx.Evaluate(
            tirx.call_extern("void", name, tirx.address_of(tirx.BufferLoad(buffer, [base])), vector, wanted)
        )
