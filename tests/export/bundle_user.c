/* Uses two bundles as a C or C++ program would, for test_bundles.py. Prints the instruction set. */
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "net.h"
#include "other.h"

#define CHECK(condition) \
    do { if (!(condition)) { printf("line %d: %s; %s\n", __LINE__, #condition, net_last_error()); exit(1); } } while (0)
#define REFUSED(call, words) CHECK((call) == NET_BAD_ARGUMENT && strstr(net_last_error(), words))

enum { CHANNELS = 8, SIDE = 6, VOXELS = SIDE * SIDE * SIDE, CELLS = CHANNELS * VOXELS, THREADS = 2 };
static char *packed;

static float *floats(size_t count, float value) {
    float *array = (float *)malloc((count + 1) * sizeof(float)) + 1; /* aligned to its element only */
    for (size_t i = 0; i < count; i++) array[i] = value;
    return array;
}

/* All ones, with a NaN in the first corner if `poisoned` is not NULL. */
static void *convolve(void *poisoned) {
    float *x = floats(CELLS, 1), *bias = floats(CHANNELS, 0.5f), *y = floats(CELLS, -1);
    if (poisoned) x[0] = NAN;
    size_t bytes = net_stem_1_forward_scratch_bytes(THREADS);
    CHECK(net_stem_1_forward(x, packed, bias, y, (char *)malloc(bytes + 1) + 1, bytes, THREADS) == NET_OK);
    for (int i = 0; i < CELLS; i++) {
        int taps = CHANNELS, near_corner = 1;
        for (int axis = 0, rest = i; axis < 3; axis++, rest /= SIDE) {
            taps *= rest % SIDE == 0 || rest % SIDE == SIDE - 1 ? 2 : 3;
            near_corner &= rest % SIDE < 2;
        }
        CHECK(poisoned && near_corner ? isnan(y[i]) : fabsf(y[i] - taps - 0.5f) < 5e-3f);
    }
    return NULL;
}

static void refuse_bad_arguments(void) {
    float *x = floats(CELLS, 1), *bias = floats(CHANNELS, 0), *y = floats(CELLS, 0);
    void *unpacked = calloc(net_stem_1_forward_packed_bytes(), 1);
    REFUSED(net_stem_1_forward(NULL, packed, bias, y, NULL, 0, 1), "net_stem_1_forward: x is NULL");
    REFUSED(net_stem_1_forward(x, packed, bias, x, NULL, 0, 1), "y overlaps x");
    REFUSED(net_stem_1_forward(x, packed, bias, (float *)((char *)y - 1), NULL, 0, 1), "y is not aligned");
    REFUSED(net_stem_1_forward(x, unpacked, bias, y, NULL, 0, 1), "packed was not filled");
    REFUSED(net_stem_1_forward(x, packed, bias, y, unpacked, 1, 1), "scratch has 1 bytes");
    REFUSED(net_stem_1_forward(x, packed, bias, y, NULL, 0, -1), "threads must be");
    int64_t indices[2] = {0, 99};
    REFUSED(net_pool_data(x, indices, y, NULL, 0, 0), "indices");
    indices[1] = 3;
    CHECK(net_pool_data(x, indices, y, NULL, 0, 0) == NET_OK && y[0] == 1 && y[1] == 0 && y[3] == 1);
}

/* Three channels in a block of eight. */
static void use_the_other_bundle(void) {
    float weight[3] = {1, 2, 3}, *x = floats(2 * 8, 2), *y = floats(2 * 8, NAN);
    void *blocked = malloc(other_conv1d_1_forward_packed_bytes());
    CHECK(other_conv1d_1_forward_pack(weight, blocked, NULL, 0, 0) == OTHER_OK);
    CHECK(other_conv1d_1_forward(x, blocked, y, NULL, 0, 0) == OTHER_OK);
    for (int i = 0; i < 2 * 8; i++) CHECK(y[i] == (i % 8 < 3 ? 2 * weight[i % 8] : 0));
}

int main(void) {
    packed = (char *)malloc(net_stem_1_forward_packed_bytes() + 3) + 3;
    int status = net_stem_1_forward_pack(floats(CHANNELS * CHANNELS * 27, 1), packed, NULL, 0, THREADS);
    if (status == NET_UNSUPPORTED_CPU && !net_isa()) return puts(net_last_error()) < 0;
    CHECK(status == NET_OK);
    pthread_t threads[4];
    for (int i = 0; i < 4; i++) pthread_create(&threads[i], NULL, convolve, i % 2 ? packed : NULL);
    for (int i = 0; i < 4; i++) pthread_join(threads[i], NULL);
    refuse_bad_arguments();
    use_the_other_bundle();
    return puts(net_isa()) < 0;
}
