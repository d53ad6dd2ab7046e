/* What our C asks of an x86-64 CPU. None of it is exported. */
#pragma once
#include <stddef.h>

#pragma GCC visibility push(hidden)

/* Whether the CPU runs the code of that row of table.py, and TVM_OPS_ISA allows it. */
int cpu_runs(int machine);
const char *cpu_isa_of(int machine);
/* Why none of the library's machines will do. */
void cpu_explain(char *text, size_t room);

#pragma GCC visibility pop

/* A thread's floating-point mode. As a process starts it rounds to nearest, keeps denormals and traps nothing. */
enum { PLAIN_ARITHMETIC = 0x1f80 };
static inline unsigned get_arithmetic(void) { return __builtin_ia32_stmxcsr(); }
static inline void set_arithmetic(unsigned mode) { __builtin_ia32_ldmxcsr(mode); }

/* Streaming stores are not ordered without it. */
static inline void fence_stores(void) { __builtin_ia32_sfence(); }
