/* As strip.py, for an uncompressed float32 NIfTI-1 scan in RAS orientation: strip SCAN.nii MASK.nii */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "finder.h"
#include "outliner.h"

#define NEED(condition, why) if (!(condition)) fprintf(stderr, "%s\n", why), exit(1)
#define EACH(size) \
    for (long i = 0; i < (size)[0]; i++) for (long j = 0; j < (size)[1]; j++) for (long k = 0; k < (size)[2]; k++)

enum { EDGE = 256, FLOAT32 = 16 };
static union { short shorts[176]; float floats[88]; } header;
static float cube[EDGE * EDGE * EDGE], odds[2 * EDGE * EDGE * EDGE], *scan, *mask, low, high;
static long whole[3], start[3], size[3]; /* of the scan, and of the box to look in */

static long voxel(long i, long j, long k) { return start[0] + i + whole[0] * (start[1] + j + whole[1] * (start[2] + k)); }
static long nearest(long cell, long from, long to) { return (2 * cell + 1) * to / (2 * from); }
static int rising(const void *a, const void *b) { return (*(float *)a > *(float *)b) - (*(float *)a < *(float *)b); }

static void fill_cube(long edge) {
    long cells = 0, edges[] = {edge, edge, edge};
    double sum = 0, squares = 0;
    EACH(edges) {
        float x = scan[voxel(nearest(i, edge, size[0]), nearest(j, edge, size[1]), nearest(k, edge, size[2]))];
        cube[cells++] = x = fminf(fmaxf(x, low), high);
        sum += x, squares += (double)x * x;
    }
    double mean = sum / cells, deviation = sqrt(squares / cells - mean * mean);
    while (cells--) cube[cells] = 0.226 * (cube[cells] - mean) / deviation + 0.449;
}

static void fill_mask(long edge) {
    memset(mask, 0, whole[0] * whole[1] * whole[2] * sizeof *mask);
    EACH(size) {
        long row = (edge + nearest(i, size[0], edge)) * edge + nearest(j, size[1], edge); /* of channel 1 */
        mask[voxel(i, j, k)] = odds[row * edge + nearest(k, size[2], edge)] > 0.5f;
    }
}

static void shrink_box(void) {
    static long counts[3][1 << 15];
    EACH(whole) if (mask[voxel(i, j, k)]) counts[0][i]++, counts[1][j]++, counts[2][k]++;
    for (int axis = 0; axis < 3; axis++) {
        long first = 0, end = whole[axis], least = 0.02 * whole[0] * whole[1] * whole[2] / whole[axis];
        while (first < end && counts[axis][first] <= least) first++;
        while (first < end && counts[axis][end - 1] <= least) end--;
        NEED(first < end, "found no brain");
        long margin = 0.1 * (end - first);
        start[axis] = fmax(first - margin, 0), size[axis] = fmin(end + margin, whole[axis]) - start[axis];
    }
}

int main(int count, char **words) {
    NEED(count == 3, "usage: strip SCAN.nii MASK.nii");
    FILE *file = fopen(words[1], "rb");
    NEED(file && fread(&header, sizeof header, 1, file), "cannot read the scan");
    NEED(header.shorts[20] == 3 && header.shorts[35] == FLOAT32 && header.floats[27] == sizeof header,
         "expected an uncompressed 3D NIfTI-1 file of float32, with no extensions");
    size_t voxels = 1, brain = 0;
    for (int axis = 0; axis < 3; axis++) {
        voxels *= whole[axis] = size[axis] = header.shorts[21 + axis];
        NEED(whole[axis] > 0, "the scan is empty");
    }
    NEED((scan = calloc(voxels, sizeof *scan)) && (mask = calloc(voxels, sizeof *mask)), "out of memory");
    NEED(fread(scan, sizeof *scan, voxels, file) == voxels, "the scan is cut short");
    for (size_t n = 0; n < voxels; n++) mask[n] = scan[n] = isnan(scan[n]) ? 0 : scan[n];
    qsort(mask, voxels, sizeof *mask, rising);
    low = mask[voxels / 200], high = mask[voxels - 1 - voxels / 200];

    /* With no workspace given, each call allocates its own. 0 threads means all cores. */
    const void *inputs[] = {cube};
    void *outputs[] = {odds};
    fill_cube(128);
    NEED(!finder_run(&(finder_shape){5, {1, 1, 128, 128, 128}}, inputs, outputs, NULL, 0, 0), finder_last_error());
    fill_mask(128);
    shrink_box();
    fill_cube(EDGE);
    NEED(!outliner_run(&(outliner_shape){5, {1, 1, EDGE, EDGE, EDGE}}, inputs, outputs, NULL, 0, 0), outliner_last_error());
    fill_mask(EDGE);

    header.floats[28] = 1, header.floats[29] = 0; /* the mask's values are not scaled */
    NEED((file = fopen(words[2], "wb")) && fwrite(&header, sizeof header, 1, file) &&
         fwrite(mask, sizeof *mask, voxels, file) == voxels && !fclose(file), "cannot write the mask");
    for (size_t n = 0; n < voxels; n++) brain += mask[n] > 0;
    printf("C, on %s kernels: %zu voxels of brain\n", outliner_isa(), brain);
}
