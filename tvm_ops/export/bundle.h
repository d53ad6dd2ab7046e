/* The tables that c_source.py writes, and the code in bundle.c that runs them. None of it is exported. */
#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(hidden)

enum { MAX_RANK = 6 };

/* The last block of a blocked layout ends with `fill` unused lanes. */
typedef struct { const char *name; size_t item; int rank; size_t fill; } Operand;

/* As compiler/build.py describes them. */
typedef struct {
    void (*measure)(const int64_t *extents, int64_t found[4]);
    int (*pack)(void *scratch, int threads, const int64_t *extents, void *weight, void *packed);
    int (*run)(void *scratch, int threads, const int64_t *extents, void **operands);
} Kernel;

typedef struct { int machine; Kernel kernel; } Variant;

typedef struct {
    const char *name;
    int inputs, operand_count, weight; /* the weight's place among the operands, or -1 */
    int size_count, extent_count;      /* the first is 0 for fixed sizes */
    void (*describe)(const int64_t *size, int64_t *extents, int64_t (*shapes)[MAX_RANK]);
    int (*serves)(int variant, const int64_t *size);
    const Operand *operands;
    int variant_count;
    const Variant *variants; /* by machine, best first */
} Function;

extern const int64_t bundle_parallel_from_work;

const char *bundle_last_error(void);
const char *bundle_isa(const Function *function);
int bundle_shape(const Function *function, const int64_t *size, const char *tensor, int64_t *shape);
size_t bundle_scratch_bytes(const Function *function, const int64_t *size, int threads);
size_t bundle_packed_bytes(const Function *function, const int64_t *size);
int bundle_pack(const Function *function, const int64_t *size, const void *weight, void *packed, void *scratch,
                size_t scratch_bytes, int threads);
int bundle_run(const Function *function, const int64_t *size, void **operands, void *scratch,
               size_t scratch_bytes, int threads);

#pragma GCC visibility pop
