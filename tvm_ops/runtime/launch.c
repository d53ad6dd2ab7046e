/* The few runtime services that TVM's generated code calls. */
#include "launch.h"

typedef struct { void *sync_handle; int32_t num_task; } TaskGroup;
typedef int (*Task)(int index, TaskGroup *group, void *closure);

/* A thread takes several slices of the loop in turn, so that one slow core does not hold up the rest. A long
   loop has more, since Ctrl-C is seen between them. Results do not depend on which thread runs a slice. */
enum { LEAST_SLICES = 16, MOST_SLICES = 1 << 16 };
static const int64_t WORK_PER_SLICE = 4000000000; /* under a second, even for a slow kernel */

typedef struct {
    char *per_thread;
    int64_t thread_bytes;
    int threads, slices, interrupted;
} KernelState;

static __thread KernelState call;
static __thread char *own_scratch;
static __thread struct { unsigned flags; int held; } users_arithmetic;

static void use_plain_arithmetic(void *unused) {
    if (!users_arithmetic.held++) users_arithmetic.flags = get_arithmetic();
    set_arithmetic(PLAIN_ARITHMETIC);
}

/* A thread that joined the team in between has nothing to restore. */
static void restore_arithmetic(void *unused) {
    if (users_arithmetic.held && !--users_arithmetic.held) set_arithmetic(users_arithmetic.flags);
}

void tvm_ops_enter_team(int threads) {
    survive_fork();
    GOMP_parallel(use_plain_arithmetic, 0, threads, 0);
}

void tvm_ops_leave_team(int threads) { GOMP_parallel(restore_arithmetic, 0, threads, 0); }

void tvm_ops_begin(void *scratch, int64_t shared_bytes, int64_t thread_bytes, int threads, int64_t work) {
    int64_t slices = work / WORK_PER_SLICE / threads, least = threads == 1 ? 1 : LEAST_SLICES;
    slices = slices < least ? least : slices > MOST_SLICES ? MOST_SLICES : slices;
    own_scratch = (char *)scratch + shared_bytes;
    call = (KernelState){own_scratch, thread_bytes, threads, slices, 0};
    use_plain_arithmetic(0);
}

int tvm_ops_end(int status) {
    restore_arithmetic(0);
    return call.interrupted ? TVM_OPS_INTERRUPTED : status;
}

/* The compiler places each of a thread's buffers at a fixed offset. */
void *tvm_ops_thread_scratch(int64_t offset) { return own_scratch + offset; }

typedef struct { _Alignas(64) int taken; } Share;
typedef struct { KernelState *call; Task task; void *closure; Share *shares; } Loop;

static void take_slices(const Loop *loop, int member) {
    int threads = loop->call->threads, slices = loop->call->slices, *interrupted = &loop->call->interrupted;
    TaskGroup group = {0, threads * slices};
    own_scratch = loop->call->per_thread + member * loop->call->thread_bytes;
    /* Its own share first, which it may still hold in its caches from the last kernel. */
    for (int turn = 0; turn < threads; turn++) {
        int owner = (member + turn) % threads, *taken = &loop->shares[owner].taken, slice;
        while (!__atomic_load_n(interrupted, __ATOMIC_RELAXED) &&
               __atomic_load_n(taken, __ATOMIC_RELAXED) < slices &&
               (slice = __atomic_fetch_add(taken, 1, __ATOMIC_RELAXED)) < slices) {
            loop->task(owner * slices + slice, &group, loop->closure);
            if (!member && slices > 1 && is_interrupted()) __atomic_store_n(interrupted, 1, __ATOMIC_RELAXED);
        }
    }
    fence_stores();
}

static void run_member(void *loop) {
    use_plain_arithmetic(0);
    take_slices(loop, omp_get_thread_num());
    restore_arithmetic(0);
}

/* TVM's parallel loop. The compiled function returns at once unless this returns 0. */
int tvm_ops_launch(Task task, void *closure, int requested_tasks) {
    Share shares[call.threads];
    for (int owner = 0; owner < call.threads; owner++) shares[owner].taken = 0;
    Loop loop = {&call, task, closure, shares};
    if (call.threads == 1) {
        take_slices(&loop, 0);
    } else {
        survive_fork();
        GOMP_parallel(run_member, &loop, call.threads, 0);
    }
    return call.interrupted;
}
