"""The instruction sets as a table. Importing this does not import TVM."""

from dataclasses import dataclass

LINE_BYTES = 64


def lanes_for(extent: int, widest: int) -> int:
    """The narrowest vector that holds the extent, or else the widest."""
    return min(widest, max(4, 1 << (extent - 1).bit_length()))


@dataclass(frozen=True)
class Machine:
    """What a schedule may assume about a CPU. Cache sizes are the smallest in common use per core."""

    name: str
    isa: str
    vector_bytes: int
    registers: int
    l1_bytes: int
    l2_bytes: int
    llvm_cpu: str
    llvm_features: tuple[str, ...]
    cpu_flags: frozenset[str]  # as /proc/cpuinfo spells them
    last_level_bytes: int = 16 << 20  # what a kernel can count on keeping in the cache that cores share

    @property
    def streamed_bytes(self) -> int:
        """A larger result is written past the caches. On Zen 3 that halves the speed of one that L3 holds."""
        return self.last_level_bytes if self.isa == "avx512" else 40 << 20

    @property
    def has_fma(self) -> bool:
        return "fma" in self.cpu_flags

    @property
    def has_masked_loads(self) -> bool:
        return "avx" in self.cpu_flags

    @property
    def has_mask_registers(self) -> bool:
        return "avx512bw" in self.cpu_flags

    def lanes(self, item_bytes: int) -> int:
        """Elements in a vector. Never under four, the width of the transposition intrinsic."""
        return max(4, self.vector_bytes // item_bytes)


_AVX2 = frozenset({"avx", "avx2", "fma", "f16c", "bmi1", "bmi2", "movbe", "abm"})
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
_KIB = 1024

# Best first. A name with a suffix adds instructions that only low-precision kernels use.
# Without fast-dpwssd, LLVM splits that instruction in two to shorten a chain of sums.
MACHINES = {
    machine.name: machine
    for machine in (
        Machine("avx512_bf16", "avx512", 64, 32, 32 * _KIB, 1024 * _KIB, "x86-64-v4",
                ("+avx512vnni", "+avx512bf16", "+fast-dpwssd"), _AVX512 | {"avx512_vnni", "avx512_bf16"}),
        Machine("avx512_vnni", "avx512", 64, 32, 32 * _KIB, 1024 * _KIB, "x86-64-v4",
                ("+avx512vnni", "+fast-dpwssd"), _AVX512 | {"avx512_vnni"}),
        Machine("avx512", "avx512", 64, 32, 32 * _KIB, 1024 * _KIB, "x86-64-v4", (), _AVX512),
        Machine("avx2_vnni", "avx2", 32, 16, 32 * _KIB, 512 * _KIB, "x86-64-v3",
                ("+avxvnni", "+fast-dpwssd"), _AVX2 | {"avx_vnni"}),
        Machine("avx2", "avx2", 32, 16, 32 * _KIB, 512 * _KIB, "x86-64-v3", (), _AVX2),
        Machine("generic", "generic", 16, 16, 32 * _KIB, 256 * _KIB, "x86-64", (), frozenset()),
    )
}  # fmt: skip

ISAS = ("avx512", "avx2", "generic")
