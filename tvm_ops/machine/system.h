/* What our C asks of Linux, glibc and libgomp. None of it is exported. */
#pragma once
#include <stddef.h>
#include <stdint.h>

/* libgomp's interface, in place of pragmas and omp.h, which a compiler may lack. */
void GOMP_parallel(void (*body)(void *), void *data, unsigned threads, unsigned flags);
int omp_get_thread_num(void), omp_get_max_threads(void), omp_get_level(void);
void omp_set_num_threads(int threads);

#pragma GCC visibility push(hidden)

int is_main_thread(void);
int64_t coarse_milliseconds(void);

void *map_pages(size_t bytes); /* huge ones if there are any. NULL on failure */
void unmap_pages(void *start, size_t bytes);
void release_pages(const void *start, size_t bytes); /* the whole ones within. A file's come back when read */

int default_threads(void); /* for a call that names no count */
void survive_fork(void);   /* call before a parallel region */

#pragma GCC visibility pop
