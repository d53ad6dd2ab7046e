/* The executor runs a program: it works out the sizes, picks each step's kernel, plans the memory, and runs the
   steps. It is part of the launcher and of every exported library. */
#ifndef TVM_OPS_EXECUTOR_H
#define TVM_OPS_EXECUTOR_H
#include <stddef.h>
#include <stdint.h>

enum { ALIGNMENT = 64 };
static inline int64_t rounded(int64_t value, int64_t step) { return (value + step - 1) / step * step; }

/* A program is one block of memory without pointers, which encoding.py writes. Offsets count from its start. */
typedef struct { int64_t offset, count; } List;
#define ITEMS(type, program, list) ((const type *)((const char *)(program) + (list).offset))

/* A plan works out a list of numbers from its arguments, each from earlier ones. A Number is a place in it. */
typedef int64_t Number;
enum { ARGUMENT, CONSTANT, SUM, PRODUCT, QUOTIENT, SMALLER };
typedef struct { int64_t kind, first, second; } Formula;

/* That left == right, or else that left <= right. `failure` is the offset of a text. */
typedef struct { Number left, right; int64_t equal, failure; } Requirement;

/* `at` is the number of an input or an output, or the offset of a STORED constant. Only a program that lies in a
   library's file may have those, since their pages are dropped. Steps `first` to `last` use the buffer. */
enum { INPUT, OUTPUT, STORED, WORKING };
typedef struct { int64_t home, at; Number bytes; int64_t first, last; } Buffer;

/* Lists of numbers and of buffers, and the weight's place among the latter or -1. */
typedef struct { List extents, operands; int64_t weight; } Step;

/* A step runs the first of its variants for the plan's machine none of whose `conditions` is negative. Where its
   extents are among the program's `reserved` ones only an `exact` variant serves, and elsewhere only another. */
typedef struct { int64_t step, kernel, machine, exact; List conditions; } Variant;

typedef struct {
    List formulas, requirements, buffers, steps, variants;
    List reserved;      /* lists of values: the extents that a tuning record or a bundle has a kernel for */
    List shapes, texts; /* lists of numbers, and offsets: for the program's owner */
    int64_t parallel_from_work;
} Program;

/* As compiler/build.py describes it. Kernels that pack a weight differently differ in `form`, which is not 0. One
   without functions is run by the caller. */
typedef struct {
    const char *algorithm;
    int64_t form;
    void (*measure)(const int64_t *extents, int64_t found[4]);
    int (*pack)(void *scratch, int threads, const int64_t *extents, void *weight, void *packed);
    void *run;
} Kernel;

enum { PACKED, SHARED, PER_THREAD, WORK };
typedef struct { const Kernel *kernel; int64_t threads, measured[4]; } Choice;

typedef struct {
    /* The caller sets these. */
    const Program *program;
    const Kernel *kernels;
    int64_t machine, threads;
    int64_t aligned;   /* whether large outputs will be aligned to 64 */
    int64_t prepacked; /* whether every weight will come with its form, so that none needs room */
    char *message;
    size_t message_bytes;
    /* These follow. The workspace may have any alignment. */
    int64_t workspace_bytes, *numbers;
    Choice *choices; /* one for each step */
    struct Block *blocks, **order;
} Plan;

/* A weight in one kernel's form, all zero at first. `users` counts the calls that read it, or is -1 while one
   fills it; so an owner that counts as a user keeps its own `packed` from being replaced. With `may_change`, a
   copy of the weight follows the form, and each call compares the two. */
typedef struct { int64_t users, may_change, form; char *packed; size_t bytes; } Kept;

/* `kept` has one for each step, or NULL where the weight is to be packed in each call. */
typedef struct { const void *const *inputs; void *const *outputs; char *workspace; Kept *const *kept; } Memory;

enum { PLANNED, REFUSED, LACKS_KERNELS };

/* A process may use the executor of a bundle that it has loaded, if this is the same as its own. Raise it with any
   change to this file. */
enum { EXECUTOR_FORMAT = 1 };
int tvm_ops_executor_format(void);

/* `tables` has that many bytes, and lasts as long as the plan. REFUSED leaves the cause in the message. With
   LACKS_KERNELS, the choice of each step that no variant serves has no kernel. */
size_t tvm_ops_executor_plan_bytes(const Program *program);
int tvm_ops_executor_plan(Plan *plan, const int64_t *arguments, void *tables);

/* Returns the rank of one of the program's shapes. */
int tvm_ops_executor_shape(const Plan *plan, int number, int64_t *sizes);

/* Runs the steps from `first` to before `end`, and returns 0 or the status of the kernel that stopped it. `seconds`
   has a place for each step, or is NULL. Any number of threads may run one plan at once. */
int tvm_ops_executor_run(const Plan *plan, const Memory *memory, int first, int end, double *seconds);

/* The addresses of a step's inputs and outputs. */
void tvm_ops_executor_operands(const Plan *plan, const Memory *memory, int step, void **operands);

/* Only packs a step's weight, into `measured[PACKED]` bytes aligned to 64. It uses no memory but the workspace. */
int tvm_ops_executor_pack(const Plan *plan, const Memory *memory, int step, const void *weight, void *packed);

void tvm_ops_executor_free(Kept *kept);

#endif
