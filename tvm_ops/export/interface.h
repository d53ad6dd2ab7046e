/* Between a library's documented functions and the executor. tables.py writes the tables. None of it is exported. */
#pragma once
#include "executor.h"

#pragma GCC visibility push(hidden)

enum { OK, BAD_ARGUMENT, UNSUPPORTED_CPU, OUT_OF_MEMORY }; /* as in the headers' templates */
static const int64_t MAX_EXTENT = 2147483647;

/* As in model.template.h, whose port ends after the shape. `label` names it in messages, and the last block of a
   blocked layout ends with `fill` unused lanes. */
enum { MAX_RANK = 8 };
typedef struct { int rank; int64_t sizes[MAX_RANK]; } Shape;
typedef struct { const char *name, *type; size_t item_bytes; Shape shape; const char *label; size_t fill; } Port;
typedef struct { const char *name, *operation, *kernel; Shape shape; double seconds; } Timing;

/* A function's latest plan, which saves a repeated call from planning. One call at a time is its user. */
typedef struct { int in_use, is_valid; int64_t size[4]; Plan plan; void *tables; } LastPlan;

/* A model, or a function of a bundle. Its program's first shapes are those of its ports. */
typedef struct {
    const char *prefix; /* of its messages */
    const Program *program;
    int argument_count, input_count, port_count, kernel_count, machine_count;
    const Port *ports; /* the inputs and then the outputs */
    const Kernel *kernels;
    const int *machines; /* best first */
    Kept *const *kept;   /* a model's, for each step */
    LastPlan *last;      /* a function's */
} Entry;

/* interface.c. FAIL starts this thread's message, and `say` adds to it. Both give `code`. */
#define FAIL(entry, code, ...) (begin_message(entry), say(code, __VA_ARGS__))
void begin_message(const Entry *entry);
int say(int code, const char *format, ...);
const char *error_text(void);
const char *isa_of(const Entry *entry);

/* Sets what the executor's caller must. */
int begin_plan(const Entry *entry, int threads, Plan *plan);
Shape shape_of(const Plan *plan, int number);

/* Memory that a call is given, with the bytes of all of it and of an element. */
typedef struct { const char *label; const void *start; size_t bytes, item; } Span;
/* The spans from `written` on are outputs. The workspace may be NULL. */
int check_spans(const Entry *entry, const Span *spans, int count, int written, Span workspace, const Plan *plan);

/* bundle.c */
int shape_of_tensor(const Entry *entry, const int64_t *size, const char *tensor, int64_t *shape);
size_t scratch_bytes_of(const Entry *entry, const int64_t *size, int threads);
size_t packed_bytes_of(const Entry *entry, const int64_t *size);
int pack_weight(const Entry *entry, const int64_t *size, const void *weight, void *packed, void *scratch,
                size_t scratch_bytes, int threads);
int run_function(const Entry *entry, const int64_t *size, void **operands, void *scratch, size_t scratch_bytes,
                 int threads);

/* model.c */
int measure_model(const Entry *entry, const Shape *shapes, int threads, Shape *output_shapes, size_t *workspace_bytes);
int run_model(const Entry *entry, const Shape *shapes, const void *const *inputs, void *const *outputs,
              void *workspace, size_t workspace_bytes, int threads, Timing *timings);

#pragma GCC visibility pop
