/* The threads of a call that names no count. OpenMP's default is every CPU that a container sees, however
   little time its control groups allow. runtime/cgroups.py reads the same files for Python. */
#define _GNU_SOURCE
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

/* The first or second number of a file. 0 if that is missing, or says "max" or -1. */
static uint64_t number_in(const char *folder, const char *name, int second) {
    char path[3 * LINE], text[64];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    const char *start = file ? fgets(text, sizeof text, file) : NULL;
    if (file) fclose(file);
    if (start && second) start = strchr(start, ' ');
    return start ? read_decimal(start + second) : 0;
}

static int cpus_of(const char *folder) {
    uint64_t quota = number_in(folder, "cpu.max", 0), period = number_in(folder, "cpu.max", 1);
    if (!period) {
        quota = number_in(folder, "cpu.cfs_quota_us", 0);
        period = number_in(folder, "cpu.cfs_period_us", 0);
    }
    return quota && period && quota / period < INT_MAX ? (quota - 1) / period + 1 : INT_MAX;
}

/* In place. mountinfo writes a space, a tab, a newline and a backslash in octal. */
static char *unescaped(char *field) {
    char *to = field;
    for (const char *from = field; *from; to++) {
        int octal = *from == '\\' && strspn(from + 1, "01234567") >= 3;
        *to = octal ? (from[1] - '0') << 6 | (from[2] - '0') << 3 | (from[3] - '0') : *from;
        from += octal ? 4 : 1;
    }
    *to = 0;
    return field;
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
    char *line = NULL, unified[LINE] = "", separate[LINE] = ""; /* the groups of versions 2 and 1 */
    size_t room = 0;
    FILE *file = fopen(PROCESS "/cgroup", "re");
    while (file && getline(&line, &room, file) > 0) {
        char *rest = line;
        strsep(&rest, ":");
        const char *controllers = strsep(&rest, ":"), *group = strsep(&rest, "\n");
        if (group && (!*controllers || lists_cpu(controllers)))
            snprintf(*controllers ? separate : unified, LINE, "%s", group);
    }
    if (file) fclose(file);

    enum { ROOT = 3, MOUNT, FIELDS };
    int least = INT_MAX;
    file = fopen(PROCESS "/mountinfo", "re");
    while (file && getline(&line, &room, file) > 0) {
        const char *group = strstr(line, " - cgroup2 ") ? unified : strstr(line, " - cgroup ") ? separate : NULL;
        char *rest = line, *fields[FIELDS];
        for (int i = 0; i < FIELDS; i++) fields[i] = strsep(&rest, " ");
        if (!group || !rest || strlen(fields[MOUNT]) >= LINE) continue;
        int cpus = cpus_under(unescaped(fields[MOUNT]), unescaped(fields[ROOT]), group);
        if (cpus < least) least = cpus;
    }
    if (file) fclose(file);
    free(line);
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
