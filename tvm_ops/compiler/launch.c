/* The few runtime services that TVM's generated code calls. All are hidden, so that libraries do not
   share them and a TVM runtime in the same process cannot put its own thread pool in their place. */
#include <omp.h>
#include <pthread.h>

#include "launch.h"

#define HIDDEN __attribute__((visibility("hidden")))

typedef struct { void *sync_handle; int32_t num_task; } TaskGroup;
typedef int (*Task)(int index, TaskGroup *group, void *closure);

/* A thread takes several slices of the loop in turn, so that one slow core does not hold up the rest.
   Results do not depend on which thread runs a slice. */
enum { SLICES_PER_THREAD = 16 };

static __thread struct { char *shared, *per_thread; int64_t thread_bytes; int threads; } call;
static __thread char *own_scratch;

void tvm_ops_begin(void *scratch, int64_t shared_bytes, int64_t thread_bytes, int threads) {
    call.shared = scratch;
    call.per_thread = own_scratch = (char *)scratch + shared_bytes;
    call.thread_bytes = thread_bytes;
    call.threads = threads;
}

/* The compiler places each buffer at a fixed offset from one of these. */
HIDDEN void *tvm_ops_shared_scratch(int64_t offset) { return call.shared + offset; }
HIDDEN void *tvm_ops_thread_scratch(int64_t offset) { return own_scratch + offset; }

static int launch(Task task, void *closure, int requested_tasks) {
    (void)requested_tasks;
    int threads = call.threads;
    TaskGroup group = {0, threads == 1 ? 1 : threads * SLICES_PER_THREAD};
    if (threads == 1) {
        task(0, &group, closure);
        __builtin_ia32_sfence();
        return 0;
    }
    char *per_thread = call.per_thread;
    int64_t thread_bytes = call.thread_bytes;
    struct { _Alignas(64) int taken; } shares[threads];
    for (int owner = 0; owner < threads; owner++) shares[owner].taken = 0;
#pragma omp parallel num_threads(threads)
    {
        own_scratch = per_thread + omp_get_thread_num() * thread_bytes;
        /* Its own share first, which it may still hold in its caches from the last kernel. */
        for (int turn = 0; turn < threads; turn++) {
            int owner = (omp_get_thread_num() + turn) % threads, *taken = &shares[owner].taken, slice;
            while (__atomic_load_n(taken, __ATOMIC_RELAXED) < SLICES_PER_THREAD &&
                   (slice = __atomic_fetch_add(taken, 1, __ATOMIC_RELAXED)) < SLICES_PER_THREAD)
                task(owner * SLICES_PER_THREAD + slice, &group, closure);
        }
        __builtin_ia32_sfence(); /* streaming stores are not ordered without it */
    }
    return 0;
}

HIDDEN int (*__TVMBackendParallelLaunch)(Task, void *, int) = launch;

/* A forked child has none of the pool's threads and would wait for them for ever. */
static void release_pool(void) { omp_pause_resource_all(omp_pause_soft); }

__attribute__((constructor)) static void handle_forks(void) { pthread_atfork(release_pool, 0, 0); }
