/* The launcher runs a function compiled by TVM on OpenMP threads and caller-owned scratch, with no TVM
   library. A process shares one launcher among its cached kernels, and a bundle holds its own. */
#ifndef TVM_OPS_LAUNCH_H
#define TVM_OPS_LAUNCH_H
#include <stdint.h>

#include "../machine/cpu.h"
#include "../machine/system.h"

/* Call these around each compiled function, on the thread that calls it. `scratch` is 64-byte aligned and
   holds shared_bytes + threads * thread_bytes. `work` is a rough count of operations. The second returns
   `status`, or TVM_OPS_INTERRUPTED. */
enum { TVM_OPS_INTERRUPTED = -1 };
void tvm_ops_begin(void *scratch, int64_t shared_bytes, int64_t thread_bytes, int threads, int64_t work);
int tvm_ops_end(int status);

/* Call these around other code that uses this thread's OpenMP team, to give it a kernel's conditions. */
void tvm_ops_enter_team(int threads);
void tvm_ops_leave_team(int threads);

__attribute__((visibility("hidden"))) int is_interrupted(void); /* interrupts.c */

#endif
