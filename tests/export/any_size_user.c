/* Uses a bundle for any size as the manual shows, for test_any_size.py. For each size that it is given, prints y's
   shape and its last cell, or the error. */
#include <stdio.h>
#include <stdlib.h>

#include "net.h"

static float *ones(const int64_t *size, const char *tensor, int64_t *count) {
    int64_t shape[6] = {0};
    net_conv_forward_shape(size, tensor, shape);
    *count = 1;
    for (int axis = 0; axis < 6 && shape[axis]; axis++) *count *= shape[axis];
    float *array = (float *)malloc(*count * sizeof(float));
    for (int64_t i = 0; i < *count; i++) array[i] = 1;
    return array;
}

int main(int count, char **words) {
    int64_t usual[3] = {1, 9, 9}, shape[6], cells;
    void *packed = malloc(net_conv_forward_packed_bytes(usual));
    if (net_conv_forward_pack(usual, ones(usual, "weight", &cells), packed, NULL, 0, 0)) return 1;
    for (char **given = words + 1; given < words + count; given += 3) {
        int64_t size[3] = {atoll(given[0]), atoll(given[1]), atoll(given[2])};
        float *x = ones(size, "x", &cells), *bias = ones(size, "bias", &cells), *y = ones(size, "y", &cells);
        if (net_conv_forward(size, x, packed, bias, y, NULL, 0, 0) || net_conv_forward_shape(size, NULL, shape)) {
            puts(net_last_error());
            continue;
        }
        for (int axis = 0; axis < 6; axis++) printf("%d ", (int)shape[axis]);
        printf("%.1f\n", y[cells - 1]);
    }
    return 0;
}
