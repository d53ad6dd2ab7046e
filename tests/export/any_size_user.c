/* Uses a bundle for any size as the manual shows, for test_any_size.py. Prints y's shape and its first cell. */
#include <stdio.h>
#include <stdlib.h>

#include "net.h"

static float *ones(const int64_t *size, const char *tensor) {
    int64_t shape[6], count = 1;
    if (net_conv_forward_shape(size, tensor, shape)) exit(puts(net_last_error()) < 0);
    for (int axis = 0; axis < 6 && shape[axis]; axis++) count *= shape[axis];
    float *array = (float *)malloc(count * sizeof(float));
    while (count--) array[count] = 1;
    return array;
}

int main(int count, char **words) {
    int64_t size[3] = {atoll(words[1]), atoll(words[2]), atoll(words[3])}, shape[6];
    float *y = ones(size, "y");
    void *packed = malloc(net_conv_forward_packed_bytes(size));
    if (net_conv_forward_pack(size, ones(size, "weight"), packed, NULL, 0, 0) ||
        net_conv_forward(size, ones(size, "x"), packed, ones(size, "bias"), y, NULL, 0, 0) ||
        net_conv_forward_shape(size, NULL, shape))
        return 1;
    for (int axis = 0; axis < 6; axis++) printf("%d ", (int)shape[axis]);
    return printf("%.1f\n", y[0]) < 0;
}
