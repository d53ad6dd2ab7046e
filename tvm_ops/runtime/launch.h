/* The launcher runs a function compiled by TVM on OpenMP threads and caller-owned scratch, with no TVM
   library. A process shares one launcher among its cached kernels, and a bundle holds its own. */
#ifndef TVM_OPS_LAUNCH_H
#define TVM_OPS_LAUNCH_H
#include <stdint.h>

/* libgomp's interface, in place of pragmas and omp.h, which a compiler may lack. */
void GOMP_parallel(void (*body)(void *), void *data, unsigned threads, unsigned flags);
int omp_get_thread_num(void), omp_get_max_threads(void), omp_get_level(void);
void omp_set_num_threads(int threads);

/* Call these around each compiled function, on the thread that calls it. `scratch` is 64-byte aligned and
   holds shared_bytes + threads * thread_bytes. `work` is a rough count of operations. The second returns
   `status`, or TVM_OPS_INTERRUPTED. */
enum { TVM_OPS_INTERRUPTED = -1 };
void tvm_ops_begin(void *scratch, int64_t shared_bytes, int64_t thread_bytes, int threads, int64_t work);
int tvm_ops_end(int status);

/* Call these around other code that uses this thread's OpenMP team, to give it a kernel's conditions. */
void tvm_ops_enter_team(int threads);
void tvm_ops_leave_team(int threads);

/* 0 unless `text` starts with a digit. With the headers of glibc 2.38, scanf and strtol would make an exported
   library need that release. */
static inline uint64_t read_decimal(const char *text) {
    uint64_t number = 0;
    while (*text >= '0' && *text <= '9') number = number * 10 + (*text++ - '0');
    return number;
}

#pragma GCC visibility push(hidden)
void survive_fork(void);  /* forks.c: call before a parallel region */
int is_interrupted(void); /* interrupts.c */
#pragma GCC visibility pop

#endif
