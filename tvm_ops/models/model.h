/* The tables that tables.py writes, and the code in model.c that runs them. None of it is exported. */
#pragma once
#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(hidden)

/* As in model.template.h. */
enum { MAX_RANK = 8 };
typedef struct { int rank; int64_t sizes[MAX_RANK]; } Shape;
typedef struct { const char *name, *type; size_t item_bytes; Shape shape; } Port;
typedef struct { const char *name, *operation, *kernel; Shape shape; double seconds; } Timing;

/* A call works out a list of numbers from its inputs' sizes, each from earlier ones. A Number is a place in it. */
typedef int Number;
typedef struct { enum { ARGUMENT, CONSTANT, SUM, PRODUCT, QUOTIENT, SMALLER } kind; int64_t first, second; } Formula;
typedef struct { int count; const int *items; } List;

/* That left == right, or else that left <= right. */
typedef struct { Number left, right; int equal; const char *failure; } Requirement;

/* `at` is the number of an input or an output, or an offset in the weights. Steps `first` to `last` use it. */
typedef struct { enum { INPUT, OUTPUT, STORED, WORKING } home; int64_t at; Number bytes; int first, last; } Buffer;

/* As compiler/build.py describes them. */
typedef struct {
    const char *algorithm;
    void (*measure)(const int64_t *extents, int64_t found[4]);
    int (*pack)(void *scratch, int threads, const int64_t *extents, void *weight, void *packed);
    int (*run)(void *scratch, int threads, const int64_t *extents, void **operands);
} Kernel;

/* It serves a call in which none of its `conditions` is negative, and best from its `least` volume on. */
typedef struct { int machine; List conditions; int64_t least; const Kernel *kernel; } Variant;

typedef struct {
    const char *name, *operation;
    List extents, shape, operands; /* numbers, numbers and buffers */
    Number volume;
    int weight; /* its place among the operands, or -1 */
    int variant_count;
    const Variant *variants;
} Step;

/* A weight in one kernel's form. `users` counts the calls that read it, or is -1 while one fills it. */
typedef struct { int users; const Kernel *kernel; char *form; size_t bytes; } Kept;

typedef struct {
    int input_count, output_count, formula_count, requirement_count, buffer_count, step_count;
    List machines; /* best first */
    const Port *inputs, *outputs;
    const char *const *input_names, *const *input_texts; /* for messages */
    const List *output_shapes;
    const Formula *formulas;
    const Requirement *requirements;
    const Buffer *buffers;
    const Step *steps;
    const char *weights;
    Kept *kept; /* one for each step */
    int64_t parallel_from_work, most_kept_bytes;
} Model;

/* A library may hold several models. The functions after this serve the one that their thread chose last. */
void tvm_ops_model_choose(const Model *chosen);
const char *tvm_ops_model_error(void);
const char *tvm_ops_model_instructions(void);
int tvm_ops_model_ask(const Shape *shapes, int threads, Shape *output_shapes, size_t *workspace_bytes);
int tvm_ops_model_call(const Shape *shapes, const void *const *inputs, void *const *outputs, void *workspace,
                       size_t workspace_bytes, int threads, Timing *timings);

#pragma GCC visibility pop
