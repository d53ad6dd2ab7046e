/* Uses the exported `unet` of onnx_models.py on x.bin, writes y.bin, and prints the error of each misuse. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "net.h"

#define CHECK(condition) if (!(condition)) return printf("line %d: %s\n", __LINE__, net_last_error()), 1
#define REFUSED(call) CHECK((call) == NET_BAD_ARGUMENT); puts(net_last_error())

typedef struct { net_shape shape; const void *x[1]; void *y[NET_OUTPUTS]; size_t bytes[NET_OUTPUTS]; int error; } Job;

static int prepare(Job *job, net_shape shape, const float *x) {
    net_shape shapes[NET_OUTPUTS];
    *job = (Job){shape, {x}};
    CHECK(!net_measure(&shape, 1, shapes, NULL));
    for (int i = 0; i < NET_OUTPUTS; i++) {
        job->bytes[i] = net_output(i)->item_bytes;
        for (int axis = 0; axis < shapes[i].rank; axis++) job->bytes[i] *= shapes[i].sizes[axis];
        job->y[i] = malloc(job->bytes[i]);
    }
    return 0;
}

static void *repeat(void *given) {
    Job *job = given;
    for (int i = 0; i < 10; i++) job->error |= net_run(&job->shape, job->x, job->y, NULL, 0, 1);
    return NULL;
}

int main(void) {
    static float x[64 * 64 * 64];
    /* Of two classes of volume, so that calls contend for the packed weights. */
    const net_shape sizes[] = {{5, {1, 1, 6, 8, 10}}, {5, {1, 1, 64, 64, 64}}}, odd = {5, {1, 1, 5, 8, 10}};
    CHECK(fread(x, sizeof x, 1, fopen("x.bin", "rb")) == 1);
    CHECK(!strcmp(net_input(0)->name, "x") && net_input(0)->shape.sizes[2] == -1 && !net_input(NET_INPUTS));

    Job alone[2], together[4];
    pthread_t threads[4];
    size_t room;
    for (int i = 0; i < 2; i++) {
        CHECK(!prepare(&alone[i], sizes[i], x) && !net_measure(&sizes[i], 2, NULL, &room));
        char *workspace = malloc(room + 2);
        memset(workspace, 0xff, room + 2);
        CHECK(!net_run(&sizes[i], alone[i].x, alone[i].y, workspace + 1, room, 2));
        CHECK(workspace[0] == -1 && workspace[room + 1] == -1);
    }
    FILE *file = fopen("y.bin", "wb");
    CHECK(fwrite(alone[1].y[0], alone[1].bytes[0], 1, file) == 1 && !fclose(file));
    for (int i = 0; i < 4; i++) CHECK(!prepare(&together[i], sizes[i % 2], x) && !pthread_create(&threads[i], NULL, repeat, &together[i]));
    for (int i = 0; i < 4; i++) {
        CHECK(!pthread_join(threads[i], NULL) && !together[i].error);
        CHECK(!memcmp(together[i].y[0], alone[i % 2].y[0], together[i].bytes[0]));
    }

    Job *job = alone;
    REFUSED(net_measure(NULL, 0, NULL, NULL));
    REFUSED(net_measure(&(net_shape){4, {1, 1, 4, 4}}, 0, NULL, NULL));
    REFUSED(net_measure(&(net_shape){5, {1, 2, 4, 4, 4}}, 0, NULL, NULL));
    REFUSED(net_measure(&(net_shape){5, {1 << 30, 1, 1 << 30, 1 << 30, 1 << 30}}, 0, NULL, NULL));
    REFUSED(net_run(&odd, job->x, job->y, NULL, 0, 0));
    REFUSED(net_run(sizes, job->x, job->y, NULL, 0, -1));
    REFUSED(net_run(sizes, job->x, job->y, x, 8, 0));
    REFUSED(net_run(sizes, job->x, (void *[]){job->y[0], NULL}, NULL, 0, 0));
    REFUSED(net_run(sizes, job->x, (void *[]){x + 1, job->y[1]}, NULL, 0, 0));
    REFUSED(net_run(sizes, (const void *[]){(char *)x + 1}, job->y, NULL, 0, 0));
    return 0;
}
