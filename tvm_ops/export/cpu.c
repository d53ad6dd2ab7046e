#include "cpu.h"

#include <cpuid.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

static int cpu_flags, first_isa; /* -1 if TVM_OPS_ISA names no instruction set */

static int cpuid_bit(unsigned leaf, unsigned subleaf, char letter, int bit) {
    unsigned words[4] = {0};
    __get_cpuid_count(leaf, subleaf, &words[0], &words[1], &words[2], &words[3]);
    return words[letter - 'a'] >> bit & 1;
}

__attribute__((constructor)) static void examine_cpu(void) {
    static const struct { int flag; unsigned leaf, subleaf; char letter; int bit; } bits[] = {
        {CPU_AVX, 1, 0, 'c', 28},       {CPU_FMA, 1, 0, 'c', 12},       {CPU_F16C, 1, 0, 'c', 29},
        {CPU_MOVBE, 1, 0, 'c', 22},     {CPU_AVX2, 7, 0, 'b', 5},       {CPU_BMI1, 7, 0, 'b', 3},
        {CPU_BMI2, 7, 0, 'b', 8},       {CPU_AVX512F, 7, 0, 'b', 16},   {CPU_AVX512DQ, 7, 0, 'b', 17},
        {CPU_AVX512CD, 7, 0, 'b', 28},  {CPU_AVX512BW, 7, 0, 'b', 30},  {CPU_AVX512VL, 7, 0, 'b', 31},
        {CPU_AVX512_VNNI, 7, 0, 'c', 11}, {CPU_AVX_VNNI, 7, 1, 'a', 4}, {CPU_AVX512_BF16, 7, 1, 'a', 5},
        {CPU_ABM, 0x80000001, 0, 'c', 5},
    };
    for (size_t i = 0; i < sizeof bits / sizeof *bits; i++)
        if (cpuid_bit(bits[i].leaf, bits[i].subleaf, bits[i].letter, bits[i].bit)) cpu_flags |= bits[i].flag;

    /* The operating system must also save the wider registers. */
    enum { OSXSAVE = 27, YMM_STATE = 0x06, ZMM_STATE = 0xe6 };
    unsigned saved = 0, high;
    if (cpuid_bit(1, 0, 'c', OSXSAVE)) __asm__ volatile("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
    if ((saved & YMM_STATE) != YMM_STATE) cpu_flags &= ~CPU_AVX;
    if ((saved & ZMM_STATE) != ZMM_STATE) cpu_flags &= ~CPU_AVX512F;

    const char *cap = getenv("TVM_OPS_ISA");
    if (!cap || !*cap) return;
    first_isa = -1;
    for (int isa = 0; cpu_isas[isa]; isa++)
        if (!strcasecmp(cap, cpu_isas[isa])) first_isa = isa;
}

int cpu_runs(int machine) {
    return first_isa >= 0 && cpu_machines[machine].isa >= first_isa && !(cpu_machines[machine].flags & ~cpu_flags);
}

void cpu_explain(char *text, size_t room) {
    if (first_isa < 0)
        snprintf(text, room, "TVM_OPS_ISA must be avx512, avx2 or generic");
    else
        snprintf(text, room, "the library holds kernels for %s, which this CPU%s does not run", cpu_isas_held,
                 first_isa ? ", as TVM_OPS_ISA caps it," : "");
}
