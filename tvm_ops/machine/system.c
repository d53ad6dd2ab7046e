#define _GNU_SOURCE
#include "system.h"

#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#ifndef ROOT
#define ROOT "" /* of /proc and /sys */
#endif

int is_main_thread(void) { return syscall(SYS_gettid) == getpid(); }

int64_t coarse_milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

/* Pages */

void *map_pages(size_t bytes) {
    void *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) return NULL;
    madvise(start, bytes, MADV_HUGEPAGE);
    return start;
}

void unmap_pages(void *start, size_t bytes) { munmap(start, bytes); }

void release_pages(const void *start, size_t bytes) {
    size_t page = getpagesize(), first = ((size_t)start + page - 1) & -page, last = ((size_t)start + bytes) & -page;
    if (first < last) madvise((void *)first, last - first, MADV_DONTNEED);
}

/* The number in a file's first line that follows so many spaces, counted from the last ")" if there is one. 0 for
   none, "max" or -1. With the headers of glibc 2.38, strtol would make an exported library need that release. */
static uint64_t number_in(const char *folder, const char *name, int spaces) {
    char path[PATH_MAX], line[512];
    FILE *file = snprintf(path, sizeof path, "%s/%s", folder, name) < PATH_MAX ? fopen(path, "re") : NULL;
    const char *at = file ? fgets(line, sizeof line, file) : NULL;
    if (file) fclose(file);
    if (!at) return 0;
    if (strchr(line, ')')) at = strrchr(line, ')');
    while (*at && spaces) spaces -= *at++ == ' ';
    uint64_t number = 0;
    while (*at >= '0' && *at <= '9') number = number * 10 + (*at++ - '0');
    return number;
}

/* Control groups. OpenMP's default is every CPU that a container sees, however little time it is allowed.
   system.py reads them alike, since it cannot count on a compiler. */

static int most_threads = INT_MAX;

static void obey_quota(uint64_t quota, uint64_t period) {
    if (quota && period && (quota - 1) / period < (uint64_t)most_threads) most_threads = (quota - 1) / period + 1;
}

static void obey_group(const char *mount, const char *group) {
    char folder[PATH_MAX];
    /* A container mounts its own group as the root, which hides the start of the path. */
    while (snprintf(folder, sizeof folder, "%s%s/", mount, group), *group && access(folder, F_OK))
        group = strchrnul(group + 1, '/');
    for (char *slash; (slash = strrchr(folder + strlen(mount), '/'));) { /* its ancestors bind it too */
        *slash = 0;
        obey_quota(number_in(folder, "cpu.max", 0), number_in(folder, "cpu.max", 1));
        obey_quota(number_in(folder, "cpu.cfs_quota_us", 0), number_in(folder, "cpu.cfs_period_us", 0));
    }
}

__attribute__((constructor)) static void examine_quota(void) {
    const char *wanted = getenv("OMP_NUM_THREADS");
    FILE *file = wanted && *wanted ? NULL : fopen(ROOT "/proc/self/cgroup", "re");
    for (char line[PATH_MAX]; file && fgets(line, sizeof line, file);) {
        char *rest = line;
        strsep(&rest, ":");
        char *controllers = strsep(&rest, ":"), *group = strsep(&rest, "\n");
        if (group && !*controllers) obey_group(ROOT "/sys/fs/cgroup", group);
        while (group && controllers)
            if (!strcmp(strsep(&controllers, ","), "cpu")) obey_group(ROOT "/sys/fs/cgroup/cpu", group);
    }
    if (file) fclose(file);
}

int default_threads(void) {
    int threads = omp_get_max_threads();
    return threads < most_threads ? threads : most_threads;
}

/* Forks. The thread that survives one still holds its OpenMP team, whose threads are gone, and would wait for
   them for ever. libgomp keeps the team in thread-local storage, so we reset all of that to what a new thread
   gets. tests/machine/test_forks.py names the releases for which this holds.

   The documented omp_pause_resource_all needs GCC 9's libgomp. It also waits for the team, so it can only be
   called before the fork, and we may be loaded after it, in the child of a process that ran PyTorch. */

typedef struct { size_t module, offset; } TlsIndex;
void *__tls_get_addr(TlsIndex *index);
/* pthread_atfork, which is not in the shared C library. */
int __register_atfork(void (*before)(void), void (*in_parent)(void), void (*in_child)(void), void *library);

static struct { TlsIndex index; const void *image; size_t image_bytes, bytes; } libgomp;
static __thread int checked;

static int find_libgomp(struct dl_phdr_info *library, size_t size, void *unused) {
    const ElfW(Phdr) *storage = NULL;
    int holds_openmp = 0;
    for (int i = 0; i < library->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &library->dlpi_phdr[i];
        if (segment->p_type == PT_TLS) storage = segment;
        if (segment->p_type == PT_LOAD)
            holds_openmp |= (size_t)GOMP_parallel - library->dlpi_addr - segment->p_vaddr < segment->p_memsz;
    }
    if (holds_openmp && storage) {
        libgomp.index.module = library->dlpi_tls_modid;
        libgomp.image = (const void *)(library->dlpi_addr + storage->p_vaddr);
        libgomp.image_bytes = storage->p_filesz;
        libgomp.bytes = storage->p_memsz;
    }
    return holds_openmp;
}

static void forget_team(void) {
    checked = 1;
    if (!libgomp.bytes || omp_get_level()) return;
    int threads = omp_get_max_threads(); /* lives there too, and is PyTorch's setting */
    char *storage = __tls_get_addr(&libgomp.index);
    memcpy(memset(storage, 0, libgomp.bytes), libgomp.image, libgomp.image_bytes);
    omp_set_num_threads(threads);
}

/* For a fork that came before we were loaded. Linux marks a task that was forked and has not called exec. */
void survive_fork(void) {
    enum { FLAGS_FIELD = 7, PF_FORKNOEXEC = 0x40 };
    if (!checked && is_main_thread() && number_in("/proc/self", "stat", FLAGS_FIELD) & PF_FORKNOEXEC) forget_team();
    checked = 1;
}

__attribute__((constructor)) static void handle_forks(void) {
    dl_iterate_phdr(find_libgomp, NULL);
    __register_atfork(NULL, NULL, forget_team, NULL);
    survive_fork();
}
