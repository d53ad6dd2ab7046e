/* Two probes of the machine's limits. VECTOR_BYTES comes from the command line. */
#include "launch.h"

typedef float vector __attribute__((vector_size(VECTOR_BYTES)));

/* Enough independent sums to cover the latency of two FMA units, and few enough for 16 registers. */
enum { CHAINS = 12, READ_STREAMS = 4 };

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

typedef struct { const vector *memory; int64_t length; } Streams;

/* One core needs several streams at once to keep the memory busy. */
static void read_share(void *streams) {
    int64_t length = ((Streams *)streams)->length;
    const vector *share = ((Streams *)streams)->memory + omp_get_thread_num() * READ_STREAMS * length;
    vector sums[READ_STREAMS] = {0};
    for (int64_t at = 0; at < length; at++)
#pragma GCC unroll 4
        for (int stream = 0; stream < READ_STREAMS; stream++) sums[stream] += share[stream * length + at];
    for (int stream = 0; stream < READ_STREAMS; stream++) sink = sums[stream];
}

/* Returns the bytes read. */
int64_t read_memory(int threads, const vector *memory, int64_t bytes) {
    Streams streams = {memory, bytes / sizeof(vector) / READ_STREAMS / threads};
    GOMP_parallel(read_share, &streams, threads, 0);
    return threads * streams.length * READ_STREAMS * sizeof(vector);
}
