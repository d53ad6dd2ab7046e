/* Runs a function compiled by TVM on OpenMP threads and caller-owned scratch, with no TVM library. */
#ifndef TVM_OPS_LAUNCH_H
#define TVM_OPS_LAUNCH_H
#include <stdint.h>

enum { TVM_OPS_DONE = 0, TVM_OPS_NON_FINITE = 1 };

/* Call before each compiled function, on the thread that calls it. `scratch` is 64-byte aligned and
   holds shared_bytes + threads * thread_bytes. */
__attribute__((visibility("hidden")))
void tvm_ops_begin(void *scratch, int64_t shared_bytes, int64_t thread_bytes, int threads);

#endif
