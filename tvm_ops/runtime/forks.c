/* The thread that survives a fork still holds its OpenMP team, whose threads are gone, and would wait for
   them for ever. libgomp keeps the team in thread-local storage, so resetting that makes it start another.

   Ending the team before the fork, with omp_pause_resource_all, would need GCC 9's libgomp, and would miss a
   team that PyTorch started before we were loaded. */
#define _GNU_SOURCE
#include <link.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "launch.h"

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

/* Linux marks a task that was forked and has not called exec. Of a process's threads, that can be the first. */
static int came_through_fork(void) {
    enum { PF_FORKNOEXEC = 0x40, FIELDS_TO_FLAGS = 7 };
    char line[512] = "";
    FILE *file = syscall(SYS_gettid) == getpid() ? fopen("/proc/self/stat", "re") : NULL;
    if (!file) return 0;
    const char *field = fgets(line, sizeof line, file) ? strrchr(line, ')') : NULL;
    fclose(file);
    for (int skipped = 0; field && skipped < FIELDS_TO_FLAGS; skipped++) field = strchr(field + 1, ' ');
    return field && read_decimal(field + 1) & PF_FORKNOEXEC;
}

/* For a fork that came before we were loaded. */
void survive_fork(void) {
    if (!checked && came_through_fork()) forget_team();
    checked = 1;
}

__attribute__((constructor)) static void handle_forks(void) {
    dl_iterate_phdr(find_libgomp, NULL);
    __register_atfork(NULL, NULL, forget_team, NULL);
    survive_fork();
}
