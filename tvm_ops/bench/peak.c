/* Two probes of the machine's limits. VECTOR_BYTES comes from the command line. */
#include <stdint.h>

typedef float vector __attribute__((vector_size(VECTOR_BYTES)));

/* Enough independent sums to cover the latency of two FMA units, and few enough for 16 registers. */
enum { CHAINS = 12, READ_STREAMS = 4 };

static volatile float sink;

/* Returns the floating-point operations done. */
int64_t multiply_and_add(int threads, int64_t steps) {
#pragma omp parallel num_threads(threads)
    {
        vector sums[CHAINS], zero = {0}, half = zero + 0.5f, one = zero + 1.0f;
        for (int chain = 0; chain < CHAINS; chain++) sums[chain] = zero + (sink + chain);
        for (int64_t step = 0; step < steps; step++)
#pragma GCC unroll 12
            for (int chain = 0; chain < CHAINS; chain++) sums[chain] = sums[chain] * half + one;
        for (int chain = 0; chain < CHAINS; chain++) sink = sums[chain][0] + sums[chain][1];
    }
    return 2 * threads * steps * CHAINS * (int64_t)(sizeof(vector) / sizeof(float));
}

/* One core needs several streams at once to keep the memory busy. Returns the bytes read. */
int64_t read_memory(int threads, const vector *memory, int64_t bytes) {
    int64_t length = bytes / sizeof(vector) / READ_STREAMS;
#pragma omp parallel num_threads(threads)
    {
        vector sums[READ_STREAMS] = {0};
#pragma omp for
        for (int64_t at = 0; at < length; at++)
#pragma GCC unroll 4
            for (int stream = 0; stream < READ_STREAMS; stream++) sums[stream] += memory[stream * length + at];
        for (int stream = 0; stream < READ_STREAMS; stream++) sink = sums[stream][0] + sums[stream][1];
    }
    return length * READ_STREAMS * sizeof(vector);
}
