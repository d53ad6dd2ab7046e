/* The CPU_ macros come from cpu.py. __builtin_cpu_supports would need GCC 11, and its static library. */
#include "cpu.h"

#include <cpuid.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

static const struct { unsigned leaf, subleaf, word, bit, state; } flags[] = CPU_FLAGS;
static const struct { int isa; unsigned flags; } machines[] = CPU_MACHINES;
static const char *const isas[] = CPU_ISAS; /* best first */

static unsigned found;
static int first_isa; /* -1 if TVM_OPS_ISA names no instruction set */

static int cpuid_bit(unsigned leaf, unsigned subleaf, int word, int bit) {
    unsigned words[4] = {0};
    __get_cpuid_count(leaf, subleaf, &words[0], &words[1], &words[2], &words[3]);
    return words[word] >> bit & 1;
}

__attribute__((constructor)) static void examine_cpu(void) {
    enum { ECX = 2, OSXSAVE = 27 };
    unsigned saved = 0, high;
    if (cpuid_bit(1, 0, ECX, OSXSAVE)) __asm__ volatile("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
    for (size_t i = 0; i < sizeof flags / sizeof *flags; i++)
        if (!(flags[i].state & ~saved))
            found |= cpuid_bit(flags[i].leaf, flags[i].subleaf, flags[i].word, flags[i].bit) << i;

    const char *cap = getenv("TVM_OPS_ISA");
    if (!cap || !*cap) return;
    first_isa = -1;
    for (size_t isa = 0; isa < sizeof isas / sizeof *isas; isa++)
        if (!strcasecmp(cap, isas[isa])) first_isa = isa;
}

int cpu_runs(int machine) {
    return first_isa >= 0 && machines[machine].isa >= first_isa && !(machines[machine].flags & ~found);
}

const char *cpu_isa_of(int machine) { return isas[machines[machine].isa]; }

void cpu_explain(char *text, size_t room) {
    if (first_isa < 0)
        snprintf(text, room, "TVM_OPS_ISA must be avx512, avx2 or generic");
    else
        snprintf(text, room, "the library holds kernels for " CPU_ISAS_HELD ", which this CPU%s does not run",
                 first_isa ? ", as TVM_OPS_ISA caps it," : "");
}
