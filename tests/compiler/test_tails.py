"""Masked loads and stores in every type and instruction set, with every count of live lanes."""

import re
from dataclasses import dataclass
from types import SimpleNamespace

import ml_dtypes  # noqa: F401  (names bfloat16 to NumPy)
import numpy as np
import pytest
from tvm import te, tirx

from support.guarded import Guarded, build_launches, in_child
from tvm_ops.compiler.build import assembly_of_launches
from tvm_ops.kernels.algorithm import Launches
from tvm_ops.kernels.stages.axes import Task, stage
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.markers import all_of, index, only_if, put
from tvm_ops.kernels.stages.views import decode, encode, flat
from tvm_ops.machine.detection import host_machine
from tvm_ops.machine.table import ISAS, MACHINES
from tvm_ops.problem.base import ITEM_BYTES, Operand
from tvm_ops.problem.sizes import argument
from tvm_ops.runtime.kernel import code_at
from tvm_ops.schedules.loops import loops_of, registers

TYPES = ("float32", "float64", "float16", "bfloat16", "int8", "uint8", "int32", "int64")
COUNT, FORM = argument(0, 1), argument(1, 1, 0)


@dataclass(frozen=True)
class Tail:
    """A vector whose `count` first or last lanes are live. What is known of that, and to whom, decides
    which instructions it gets."""

    count: int
    last: bool = False
    hidden: bool = False  # a constant to LLVM, but not to our vectoriser

    def cell(self, lane, lanes):
        return lane - (lanes - index(self.count)) if self.last else lane

    def live(self, lane, lanes):
        inside = self.cell(lane, lanes) >= 0 if self.last else lane < index(self.count)
        return all_of(inside, lane * lane < lanes**2 - lanes) if self.hidden else inside


def tails(lanes):
    forms = ({}, {"hidden": True}, {"last": True})
    known = [Tail(count, **form) for count in range(1, lanes) for form in forms]
    return [*known, Tail(COUNT), Tail(COUNT, last=True)]


def launches_for(machine, dtype, tails, lanes, compute=None):
    """y = x + 1 in a wider type, by the tail that the kernel's second extent picks."""
    x, y = (Operand(name, (lanes,), dtype) for name in "xy")
    source, target = flat(x), flat(y)
    wide = dtype if ITEM_BYTES[dtype] >= 4 else "float32"

    def written(number, tail, lane):
        cell, live = tail.cell(lane, lanes), tail.live(lane, lanes)
        value = te.if_then_else(live, decode(source(offset=cell), dtype, wide), tirx.const(0, wide))
        value = compute(value) if compute else encode(value + 1, dtype)
        return only_if(tirx.EQ(index(FORM), index(number)), put(target(offset=cell), value, live))

    stages = [
        stage(f"tail{number}", {"lane": lanes}, lambda at, which=(number, tail): written(*which, at.lane))
        for number, tail in enumerate(tails)
    ]
    launch = Launch(Task(), *stages)
    for each in stages:
        registers(launch.schedule, loops_of(launch.schedule, each).lane)
    problem = SimpleNamespace(inputs=[x], outputs=[y], extents=(COUNT, FORM), work=1)
    return problem, Launches([launch]), machine


def loaded(launches, folder):
    build_launches(*launches, folder / "tails.so")
    return code_at(folder / "tails.so")


def runnable(isa):
    if not MACHINES[isa].cpu_flags <= host_machine().cpu_flags:
        pytest.skip(f"this CPU lacks {isa}")
    return MACHINES[isa]


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("isa", ISAS)
def test_a_tail_touches_only_its_live_lanes(isa, dtype, tmp_path):
    machine = runnable(isa)
    lanes = machine.lanes(max(4, ITEM_BYTES[dtype]))
    code, calls = loaded(launches_for(machine, dtype, tails(lanes), lanes), tmp_path), []
    for number, tail in enumerate(tails(lanes)):
        for count in range(1, lanes + 1) if tail.count is COUNT else [tail.count]:
            x = np.arange(3, 3 + count).astype(dtype)
            arrays = Guarded(x, not tail.last, writable=False), Guarded(np.zeros_like(x), not tail.last)
            calls.append((tail, code.at((count, number)), *arrays))

    assert in_child(lambda: any(kernel.run(0, 1, x.address, y.address) for _, kernel, x, y in calls)) == 0
    for tail, _, x, y in calls:
        assert y.array.tolist() == [value + 1 for value in x.array.tolist()], tail
        assert (y.slack == 0xFF).all(), tail


_FIXED_BYTES = {
    r"v(movd|extractps|insertps)": 4,
    r"vmov(q|[lh]p[sd]|ddup)": 8,
    r"v(extract|insert|broadcast)[fi](128|32x4|64x2)": 16,
    r"v(extract|insert|broadcast)[fi](32x8|64x4)": 32,
}
_SUFFIX_BYTES = {"b": 1, "w": 2, "l": 4, "d": 4, "q": 8, "ss": 4, "sd": 8}


def accessed_bytes(mnemonic, operands):
    for pattern, width in _FIXED_BYTES.items():
        if re.fullmatch(pattern, mnemonic):
            return width
    scalar = r"vp(?:insr|extr|broadcast)(.)|mov[sz](.).|(?:mov|add|inc)(.)|v(?!p)\w+(ss|sd)|vcvtsi2s.(.)"
    if found := re.fullmatch(scalar, mnemonic):
        return _SUFFIX_BYTES[next(filter(None, found.groups()))]
    register = max({"x": 16, "y": 32, "z": 64}[letter] for letter in re.findall(r"%(.)mm", operands))
    if found := re.fullmatch(r"vpmov(?:[sz]x|u?s)?([bwdq])([bwdq])", mnemonic):
        narrow, wide = sorted(_SUFFIX_BYTES[letter] for letter in found.groups())
        return register * narrow // wide
    if spread := re.search(r"{1to(\d+)}", operands):
        return register // int(spread[1])
    return register // 2 if re.search("ph2ps|ps2ph", mnemonic) else register


def unmasked_accesses(assembly):
    """Each instruction that reaches x or y with no mask, and the bytes of the operand that it covers."""
    for line in assembly.partition(".Lfunc_begin0:")[2].partition(".Lfunc_end")[0].splitlines():
        mnemonic, _, operands = line.split("#")[0].strip().partition("\t")
        place = re.search(r"(-?\d*)\(%(rdi|rsi)\)", operands)
        if place and "{%k" not in operands and not re.search("maskmov|^lea", mnemonic):
            start = int(place[1] or 0)
            yield line, range(start, start + accessed_bytes(mnemonic, operands))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("isa", ISAS[:2])
def test_the_assembly_of_a_tail_is_no_wider_than_its_live_bytes(isa, dtype):
    """For a CPU that cannot run it. Where this one can, the shortest and the longest tail do."""
    machine, checked = MACHINES[isa], 0
    lanes = machine.lanes(max(4, ITEM_BYTES[dtype]))
    for count in (1, lanes - 1) if machine.cpu_flags <= host_machine().cpu_flags else range(1, lanes):
        known = [tail for tail in tails(lanes) if tail.count == count]
        assembly = assembly_of_launches(*launches_for(machine, dtype, known, lanes))
        for line, covered in unmasked_accesses(assembly):
            assert covered.start >= 0 and covered.stop <= count * ITEM_BYTES[dtype], f"{line}, {count} live"
            checked += 1
    assert checked


@pytest.mark.parametrize("isa", ISAS)
def test_unsigned_integers_wrap_in_a_tail_of_one_lane(isa, tmp_path):
    """LLVM gives this hash another value if it is told that nothing overflows."""

    def hashed(value, constant):
        return (value + constant(0x9E3779B1)) * constant(0x85EBCA6B) >> constant(15)

    def on_bits(value):
        result = hashed(tirx.reinterpret("uint32", value), lambda number: tirx.const(number, "uint32"))
        return tirx.reinterpret("int32", result)

    x, y = np.array([0x72345677], np.uint32), np.zeros(1, np.uint32)
    code = loaded(launches_for(runnable(isa), "int32", [Tail(1)], 4, on_bits), tmp_path)
    code.at((1, 0)).run(0, 1, x.ctypes.data, y.ctypes.data)
    assert y == hashed(x, np.uint32)
