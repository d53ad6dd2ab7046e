/* The threads of a call that names no count. OpenMP's default is every CPU that a container sees, however
   little time its control groups allow. runtime/cgroups.py reads the same files for Python. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cpu.h"
#include "launch.h"

#ifndef PROCESS
#define PROCESS "/proc/self"
#endif

enum { LINE = 4096 };

/* Leaves the numbers as they are if the file is missing or says "max". */
static void read_numbers(const char *folder, const char *name, long long *first, long long *second) {
    char path[3 * LINE];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file) return;
    if (fscanf(file, "%lld %lld", first, second) < 1) *first = -1;
    fclose(file);
}

static int cpus_of(const char *folder) {
    long long quota = -1, period = -1, unused;
    read_numbers(folder, "cpu.max", &quota, &period);
    read_numbers(folder, "cpu.cfs_quota_us", &quota, &unused);
    read_numbers(folder, "cpu.cfs_period_us", &period, &unused);
    return quota > 0 && period > 0 && quota / period < INT_MAX ? (quota - 1) / period + 1 : INT_MAX;
}

static int lists_cpu(const char *names) {
    char padded[LINE + 2];
    snprintf(padded, sizeof padded, ",%s,", names);
    return strstr(padded, ",cpu,") != NULL;
}

/* The least over a group and its ancestors, as far as they are mounted. A container mounts its own as the root. */
static int cpus_under(const char *mount, const char *root, const char *group) {
    size_t hidden = strcmp(root, "/") ? strlen(root) : 0;
    if (!*group || strncmp(group, root, hidden) || (group[hidden] && group[hidden] != '/')) return INT_MAX;
    char folder[2 * LINE];
    snprintf(folder, sizeof folder, "%s%s/", mount, group + hidden);
    int least = INT_MAX;
    for (char *slash; (slash = strrchr(folder + strlen(mount), '/'));) {
        *slash = 0;
        int cpus = cpus_of(folder);
        if (cpus < least) least = cpus;
    }
    return least;
}

static int cpu_quota(void) {
    char line[LINE], first[LINE], second[LINE], unified[LINE] = "", separate[LINE] = ""; /* versions 2 and 1 */
    FILE *file = fopen(PROCESS "/cgroup", "re");
    while (file && fgets(line, LINE, file))
        if (sscanf(line, "%*d::%[^\n]", unified) < 1 && sscanf(line, "%*d:%[^:]:%[^\n]", first, second) == 2 &&
            lists_cpu(first))
            strcpy(separate, second);
    if (file) fclose(file);

    int least = INT_MAX;
    file = fopen(PROCESS "/mountinfo", "re");
    while (file && fgets(line, LINE, file)) {
        const char *kind = strstr(line, " - cgroup");
        if (!kind || sscanf(line, "%*s %*s %*s %s %s", first, second) < 2) continue;
        int cpus = cpus_under(second, first, strstr(kind, " - cgroup2 ") ? unified : separate);
        if (cpus < least) least = cpus;
    }
    if (file) fclose(file);
    return least;
}

static int most_threads = INT_MAX;

__attribute__((constructor)) static void examine_quota(void) {
    const char *wanted = getenv("OMP_NUM_THREADS");
    if (!wanted || !*wanted) most_threads = cpu_quota();
}

int default_threads(void) {
    int threads = omp_get_max_threads();
    return threads < most_threads ? threads : most_threads;
}
