/* Two probes of the machine's limits. VECTOR_BYTES and STREAM come from the command line. */
#include <immintrin.h>

#include "launch.h"

typedef float vector __attribute__((vector_size(VECTOR_BYTES)));

/* Enough independent sums to cover the latency of two FMA units, and few enough for 16 registers. */
enum { CHAINS = 12, STREAMS = 4, RUN = 256 / VECTOR_BYTES };

/* Volatile, or a compiler would leave out the work. */
static volatile float seed;
static volatile vector sink;

static void compute(void *steps) {
    vector sums[CHAINS], zero = {0}, half = zero + 0.5f, one = zero + 1.0f;
    for (int chain = 0; chain < CHAINS; chain++) sums[chain] = zero + (seed + chain);
    for (int64_t left = *(int64_t *)steps; left; left--)
#pragma GCC unroll 12
        for (int chain = 0; chain < CHAINS; chain++) sums[chain] = sums[chain] * half + one;
    for (int chain = 0; chain < CHAINS; chain++) sink = sums[chain];
}

/* Returns the floating-point operations done. */
int64_t multiply_and_add(int threads, int64_t steps) {
    GOMP_parallel(compute, &steps, threads, 0);
    return 2 * threads * steps * CHAINS * (int64_t)(sizeof(vector) / sizeof(float));
}

typedef struct { const vector *source; vector *target; int64_t reads, writes; int streamed; } Traffic;

/* One core needs several streams of reads at once to keep the memory busy. The writes advance with them. */
static void move_share(void *argument) {
    Traffic traffic = *(Traffic *)argument;
    int64_t reads = traffic.reads, writes = traffic.writes, read = 0, written = 0;
    const vector *source = traffic.source + omp_get_thread_num() * STREAMS * reads;
    vector *target = traffic.target + omp_get_thread_num() * STREAMS * writes;
    vector sums[STREAMS] = {0}, value = sink;
    for (int64_t lead = 0; read < reads || written < writes;)
        if (read < reads && lead <= 0) {
#pragma GCC unroll 16
            for (int at = 0; at < STREAMS * RUN; at++) sums[at / RUN] += source[at / RUN * reads + read + at % RUN];
            read += RUN, lead += writes;
        } else {
            vector *run = target + STREAMS * written;
            if (traffic.streamed)
#pragma GCC unroll 16
                for (int at = 0; at < STREAMS * RUN; at++) STREAM((float *)(run + at), value);
            else
#pragma GCC unroll 16
                for (int at = 0; at < STREAMS * RUN; at++) run[at] = value;
            written += RUN, lead -= reads;
        }
    fence_stores();
    sink = sums[0] + sums[1] + sums[2] + sums[3];
}

/* Reads the source and writes the target, `streamed` past the caches. Returns the bytes moved, in whole runs. */
int64_t move_memory(int threads, const vector *source, int64_t source_bytes, vector *target, int64_t target_bytes,
                    int streamed) {
    int64_t step = threads * STREAMS * sizeof(vector);
    Traffic traffic = {source, target, source_bytes / step / RUN * RUN, target_bytes / step / RUN * RUN, streamed};
    GOMP_parallel(move_share, &traffic, threads, 0);
    return (traffic.reads + traffic.writes) * step;
}
