/* Runs the network of record.py from its bundle, and compares the result with Python's. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "edges.h"

enum { THREADS = 0 /* all cores */, POOLED = 16 * 16 * 16 * 16 };

static struct { float x[8 * 32 * 32 * 32], weight[16 * 8 * 3 * 3 * 3], bias[16], y[POOLED]; } saved;
static float features[16 * 32 * 32 * 32], y[POOLED];

static void check(int status) {
    if (status == EDGES_OK) return;
    fprintf(stderr, "%s\n", edges_last_error());
    exit(1);
}

int main(void) {
    FILE *file = fopen("edges.bin", "rb");
    if (!file || fread(&saved, sizeof saved, 1, file) != 1) {
        fprintf(stderr, "cannot read edges.bin: run record.py first\n");
        return 1;
    }

    /* Once: one scratch for all layers, and the packed weight. */
    size_t conv_bytes = edges_conv3d_1_forward_scratch_bytes(THREADS);
    size_t pool_bytes = edges_max_pool3d_2_forward_scratch_bytes(THREADS);
    size_t bytes = conv_bytes > pool_bytes ? conv_bytes : pool_bytes;
    void *scratch = malloc(bytes), *packed = malloc(edges_conv3d_1_forward_packed_bytes());
    check(edges_conv3d_1_forward_pack(saved.weight, packed, scratch, bytes, THREADS));

    /* For each volume. */
    check(edges_conv3d_1_forward(saved.x, packed, saved.bias, features, scratch, bytes, THREADS));
    check(edges_max_pool3d_2_forward(features, y, scratch, bytes, THREADS));

    int wrong = 0;
    for (int i = 0; i < POOLED; i++) wrong += !(fabsf(y[i] - saved.y[i]) < 2e-3f);
    printf("Ran the %s kernels from C: %d of %d values differ from Python's.\n", edges_isa(), wrong, POOLED);
    return wrong != 0;
}
