/* Which of a library's kernels this CPU runs. linking.py writes the tables. None of it is exported. */
#include <stddef.h>

#pragma GCC visibility push(hidden)

/* The flags of machine/table.py. */
enum {
    CPU_AVX = 1 << 0, CPU_AVX2 = 1 << 1, CPU_FMA = 1 << 2, CPU_F16C = 1 << 3, CPU_BMI1 = 1 << 4,
    CPU_BMI2 = 1 << 5, CPU_MOVBE = 1 << 6, CPU_ABM = 1 << 7, CPU_AVX_VNNI = 1 << 8, CPU_AVX512F = 1 << 9,
    CPU_AVX512BW = 1 << 10, CPU_AVX512CD = 1 << 11, CPU_AVX512DQ = 1 << 12, CPU_AVX512VL = 1 << 13,
    CPU_AVX512_VNNI = 1 << 14, CPU_AVX512_BF16 = 1 << 15,
};

typedef struct { int isa; int flags; } Machine;

extern const Machine cpu_machines[];
extern const char *const cpu_isas[]; /* best first, ending with NULL */
extern const char cpu_isas_held[];   /* those of this library, as text */

/* Whether the CPU runs that machine's code, and TVM_OPS_ISA allows it. */
int cpu_runs(int machine);
/* Why none of the library's machines will do. */
void cpu_explain(char *text, size_t room);
/* For a call that names no count. In quota.c. */
int default_threads(void);

#pragma GCC visibility pop
